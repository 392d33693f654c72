"""The traffic as rows."""

import os
import stat
from pathlib import Path

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.messages import Question
from evaluate.tasks.vqa import Vqa
from pipelines.proxy.capture import Capture
from tests.commands import hosted, wait_until
from tests.pipelines.proxy.servers import REWRITING, always, asking, chat_of, photo, proxy_of, running, save, user

FOLLOW_UP = [
    {"role": "system", "content": "Sé breve."},
    user("what is this", photo(1), photo(2, kind="JPEG")),
    {"role": "assistant", "content": "Two mugs."},
    {"role": "user", "content": "¿y el color?\u2028\x00"},
]


def question(messages):
    return Question.at_end_of((chat := chat_of({"messages": messages})).decoded(chat.turns))


def add(capture):
    chat = chat_of({"messages": FOLLOW_UP})
    capture.add(chat, chat.question(), "red", "applied")


def samples(file):
    return load(Vqa(), DataSpec(path=file), 0, Path("cache")).samples


def seen(one):
    question = getattr(one, "question", one)
    turns = [turn.content_key() for turn in (*one.history, *question.turns(one.instruction))]
    return one.instruction, [image.digest for image in one.images], turns


@pytest.mark.parametrize("strategy", [REWRITING, None])
def test_the_rows_are_the_questions_that_were_answered_and_no_others(workplace, upstream, strategy):
    keys = [save(strategy)] if strategy else []
    with running(proxy_of(*keys, *hosted(upstream, "student"), "capture=new/traffic.jsonl")) as proxy:
        upstream.respond = always("red")
        proxy.post({"messages": FOLLOW_UP, "metadata": {"split": "no such", "answers": "mine"}})
        list(proxy.create(asking(stream=True)))
        for url in (f"{upstream.url}/a.png", "e.json", photo(1, (500, 500), "JPEG")[:1003]):
            assert proxy.post(asking(url=url)).status_code == 200
        proxy.post(asking("x" * 20_001))
        proxy.post({"messages": [user("no photo")]})
        upstream.respond = lambda _: (401, {})
        proxy.post(asking("refused"))
    rows = sorted(samples("new/traffic.jsonl"), key=lambda row: -len(row.history))
    assert list(map(seen, rows)) == [seen(question(FOLLOW_UP)), seen(question(asking()["messages"]))]
    assert [(row.target, row.extra["logged_reply"].strip()) for row in rows] == [(None, "red")] * 2
    assert stat.S_IMODE(os.stat("new/traffic.jsonl").st_mode) == 0o600


def test_it_adds_to_a_file_and_starts_anew_when_that_is_moved(workplace):
    file = Path("traffic.jsonl")
    add(Capture(file))
    file.chmod(0o644)
    capture = Capture(file)
    add(capture)
    moved = file.rename("monday.jsonl")
    add(capture)
    assert [(len(samples(one)), stat.S_IMODE(one.stat().st_mode)) for one in (moved, file)] == [(2, 0o600), (1, 0o600)]


def test_a_file_that_could_not_be_read_back_is_refused(workplace):
    with pytest.raises(UserError, match=r"End its name in \.jsonl"):
        Capture(Path("traffic.csv"))


@pytest.mark.parametrize(("lost", "whole"), [(1, 2), (2, 1), (300, 1)])
def test_a_kill_within_a_row_costs_that_row_alone(workplace, lost, whole):
    file = Path("traffic.jsonl")
    for _ in range(2):
        add(Capture(file))
    file.write_bytes(file.read_bytes()[:-lost])
    assert len(samples(file)) == whole
    add(Capture(file))
    assert len(samples(file)) == whole + 1


def test_a_private_request_is_a_private_row(serve):
    proxy = serve(None, "capture=traffic.jsonl")
    for number, mark in enumerate([{"metadata": {"private": "true"}}, {"private": True}, {"metadata": {"a": "b"}}]):
        proxy.post(asking(str(number), photo(number), **mark))
    wait_until(lambda: Path("traffic.jsonl").read_text().count("\n") == 3, 30)
    assert {row.instruction: row.private for row in samples("traffic.jsonl")} == {"0": True, "1": True, "2": False}


def test_a_full_disk_leaves_whole_rows(workplace, caplog):
    resource = pytest.importorskip("resource")
    capture = Capture(Path("traffic.jsonl"))
    add(capture)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (capture.file.stat().st_size + 500, limits[1]))
    try:
        add(capture)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(samples("traffic.jsonl")) == 1
    assert "cannot be written" in caplog.text
