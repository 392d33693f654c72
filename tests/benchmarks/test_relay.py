"""The relay must show a reader one prompt at a time, and nothing that names a row."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from benchmarks.batches import Asked, Message, Sorter
from benchmarks.relay import Relay, server_for
from evaluate.data.images import Picture, file_bytes
from evaluate.models import HostedModel, Request, Turn
from tests.commands import wait_until
from tests.jargon import write_rows

WORDS = ["the far one", "its shade", "lid on?"]


def photo(number):
    return file_bytes(Image.new("RGB", (8, 8), (number, 0, 0)), "PNG")


def asked(text, number, role="student"):
    return Asked((Message("user", (photo(number), text)),), is_for_the_teacher=role == "teacher")


@pytest.fixture
def sorter(tmp_path):
    return Sorter([write_rows(tmp_path / "rows.jsonl", [{"instruction": words} for words in WORDS])])


def test_a_batch_has_one_prompt(sorter):
    prompts = ("Q: {}", "A rule.\nQ: {}")
    batches = sorter.batches([asked(one.format(words), at) for one in prompts for at, words in enumerate(WORDS)])
    assert sorted(["A rule" in one.text for one in batch] for batch in batches) == [[False] * 3, [True] * 3]


def test_requests_that_differ_in_the_students_own_reply_have_one_prompt(sorter):
    requests = [asked(f"You said: I see {at} of {words}. Go on.", at) for at, words in enumerate(("cups", "lids"))]
    assert len(sorter.batches(requests)) == 2
    for one, reply in zip(requests, ("I see 0 of cups.", "I see 1 of lids."), strict=True):
        sorter.note_reply(one.photos, reply)
    assert len(sorter.batches(requests)) == 1


@pytest.mark.parametrize(
    "requests",
    [
        [asked(WORDS[0], 0), asked(WORDS[1], 0)],
        [asked(WORDS[0], 0), asked(WORDS[0], 1)],
        [asked("Reflect.", 0, "teacher"), asked("Reflect.", 1, "teacher")],
    ],
)
def test_the_same_photo_the_same_row_and_the_teachers_rounds_stay_apart(sorter, requests):
    assert len(sorter.batches(requests)) == 2


def test_a_batch_has_at_most_sixty_photos(sorter):
    assert [len(batch) for batch in sorter.batches([asked("Which?", at) for at in range(70)])] == [60, 10]


def test_a_reply_goes_from_its_folder_to_its_request_is_cut_at_the_limit_and_is_kept(tmp_path):
    relay = Relay(tmp_path, [], quiet_seconds=0)
    with server_for(relay, 0) as server, ThreadPoolExecutor() as pool:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        model = HostedModel(name="student", base_url=f"http://127.0.0.1:{server.server_port}/v1")
        turns = (Turn("user", "Which?", (Picture.of(photo(1)),)),)
        first = pool.submit(model.complete, [Request(turns, 24)])
        wait_until(lambda: relay.step() or (tmp_path / "001/task.md").exists())
        assert sorted(file.name for file in (tmp_path / "001").iterdir()) == ["1-1.png", "task.md"]
        (tmp_path / "001/replies.json").write_text("{}")
        relay.step()
        assert "a string for each request" in (tmp_path / "001/problem.txt").read_text()
        (tmp_path / "001/replies.json").write_text(json.dumps({"1": "A red square"}))
        relay.step()
        assert first.result()[0].text == "A red square"
        (cut,) = model.complete([Request(turns, 2)])
        assert (cut.text, cut.finish) == ("A red sq", "length")
        server.shutdown()
    assert not (tmp_path / "002").exists()
