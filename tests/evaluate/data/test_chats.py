import base64
import functools
import http.server
import io
import json
import threading

import numpy as np
import pytest
from PIL import Image

from evaluate.data import paths
from evaluate.data.dataset import DataSpec, fingerprint, load, scorable
from evaluate.data.images import Picture
from evaluate.data.records import MAX_ROW
from evaluate.data.rows import to_row
from evaluate.errors import UserError
from evaluate.files import csv_text, json_lines
from evaluate.tasks.vqa import Vqa


def turn(role, text, *images):
    parts = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"role": role, "content": [{"type": "text", "text": text}, *parts] if images else text}


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


SYSTEM = turn("system", "Be kind.")
OPENING = [turn("user", "what is this", "0.png"), turn("assistant", "A mug.")]
CHAT = [SYSTEM, *OPENING, turn("user", "and the colour")]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "log").mkdir()
    for number in range(3):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"log/{number}.png")

    def read(rows, name="log.jsonl", **spec):
        (tmp_path / "log" / name).write_text(csv_text(rows) if name.endswith(".csv") else json_lines(rows))
        return load(Vqa(), DataSpec(path=tmp_path / "log" / name, **spec), 0, tmp_path / "cache")

    return read


@pytest.mark.parametrize(
    "line",
    [
        CHAT,
        {"messages": CHAT, "model": "m"},
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {"model": "m", "messages": CHAT}},
        {"messages": [*CHAT, turn("assistant", "Red.")]},
        {"image": "0.png", "instruction": "and the colour", "history": CHAT[:-1]},
    ],
)
def test_each_layout_gives_the_same_row(read, tmp_path, line):
    data = read([line])
    photo = Picture.of(tmp_path / "log/0.png")
    (row,) = data.samples
    assert (data.system, row.id, row.instruction) == ("Be kind.", "1", "and the colour")
    assert (row.images, row.target) == ((photo,), None)
    assert [(t.role, t.text, t.images) for t in row.history] == [
        ("user", "what is this", (photo,)),
        ("assistant", "A mug.", ()),
    ]


@pytest.mark.parametrize("name", ["again.jsonl", "again.csv"])
def test_a_turn_keeps_its_order_and_a_photo_that_is_shown_again(read, tmp_path, name):
    first = turn("user", "Before:", "0.png")["content"]
    second = turn("user", "After:", "1.png")["content"]
    last = {"role": "user", "name": "ann", "content": [*first, *second, {"type": "text", "text": "any better?"}]}
    data = read([{"messages": [*OPENING, last]}, {"messages": [*OPENING, turn("user", "this again", "0.png")]}])
    again = read([to_row(row, tmp_path / "log", Vqa()) for row in data.as_read.values()], name)
    for compared, repeated in (data.samples, again.samples):
        (asked,) = compared.question.turns("WORDS")
        assert asked.message(lambda image: image.source.name) == last | {
            "content": [*first, *second, {"type": "text", "text": "WORDS"}]
        }
        assert (compared.instruction, len(repeated.question.turns("")[0].images)) == ("any better?", 1)


def test_requests_for_responses_and_the_layouts_of_fine_tuning_tools(read):
    content = [{"type": "input_image", "image_url": "0.png"}, {"type": "input_text", "text": "what is this"}]
    texts = ["<image>\nwhat is this", "A mug.", "and the colour", "Red."]
    speakers = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
    lines = [
        {
            "input": [{"role": "user", "content": content}, *CHAT[2:]],
            "response": {"output": [turn("assistant", "Red.")]},
        },
        {"image": "0.png", "conversations": speakers},
        {"images": ["0.png"], "messages": [turn(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]},
    ]
    for row in read(lines, replies_are_answers=True).samples:
        assert (row.instruction, row.target, row.question.turns("x")[0].images) == ("and the colour", ("Red.",), ())
        assert [(one.text, len(one.images)) for one in row.history] == [("what is this", 1), ("A mug.", 0)]


def test_system_texts_that_differ_stay_with_their_rows(read):
    data = read([{"messages": CHAT}, {"messages": [turn("developer", "Be curt."), *CHAT[1:]]}])
    assert (data.system, [row.history[0].text for row in data.samples]) == ("", ["Be kind.", "Be curt."])


def test_a_reply_is_a_reference_only_if_the_user_says_so(read):
    reply = turn("assistant", "Red | white.")
    lines = [
        {"messages": [*CHAT, reply]},
        {"request": {"messages": CHAT}, "response": {"choices": [{"message": reply}]}},
        {"messages": [*CHAT, reply], "answers": ["pink"]},
        {"messages": [*CHAT, reply | {"weight": 0}]},
    ]
    data = read(lines, replies_are_answers=True)
    assert [row.target for row in data.samples] == [("Red | white.",), ("Red | white.",), ("pink",), None]
    assert [row.id for row in scorable(read(lines), Vqa())] == ["3"]
    with pytest.raises(UserError, match=r"metric=judge.*data\.replies_are_answers"):
        scorable(read(lines[:2]), Vqa())


def test_requests_that_are_no_question_about_a_photo_are_named_and_bad_ones_refused(read, caplog):
    audio = {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}
    tools = [{"role": "assistant", "content": None, "tool_calls": [{}]}, {"role": "tool", "content": "7"}]
    chats = [[turn("user", "hello")], [*OPENING, audio], [OPENING[0], *tools, *CHAT[2:]]]
    (row,) = read([{"messages": chat} for chat in chats]).samples
    assert (row.id, [one.role for one in row.history]) == ("3", ["user", "assistant", "tool", "assistant"])
    assert all(said in caplog.text for said in ("no image: line 1", "input_audio"))
    chats = [[turn("robot", "x")], [turn("user", "x", "data:image/png;base64,<cut>")], [turn("user", "x", "../a.png")]]
    with pytest.raises(UserError, match=r"(?s)line 1: .*'robot'.*line 2: .*base64.*line 3: .*outside"):
        read([{"messages": chat} for chat in chats])


def test_earlier_images_are_checked_grouped_and_kept_private(read, tmp_path):
    embedded = data_url((tmp_path / "log/0.png").read_bytes())
    follows = {"messages": [turn("user", "see", embedded), turn("assistant", "Yes."), turn("user", "this", "1.png")]}
    private = {"messages": OPENING, "metadata": {"private": "true"}}
    rows = read([follows, private, {"messages": [turn("user", "x", "2.png")]}]).samples
    assert [row.private for row in rows] == [True, True, False]
    assert rows[0].group == rows[1].group != rows[2].group
    assert read([follows, private], limit=1).as_read["1"].private
    with pytest.raises(UserError, match=r"line 1.*gone\.png does not exist"):
        read([{"image": "1.png", "instruction": "x", "history": [turn("user", "see", "gone.png")]}])


@pytest.mark.parametrize("name", ["again.jsonl", "again.csv"])
def test_a_log_with_a_large_photo_comes_back_from_its_preview(read, tmp_path, name):
    noise = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)).save(noise, "BMP")
    assert len(data_url(noise.getvalue())) > MAX_ROW
    data = read([{"messages": [SYSTEM, turn("user", "see", data_url(noise.getvalue())), *CHAT[2:]]}])
    again = read([to_row(row, tmp_path / "log", Vqa()) for row in data.as_read.values()], name)
    assert (again.system, again.samples) == (data.system, data.samples)


def test_history_is_in_the_fingerprint_only_where_there_is_some(read):
    row = {"image": "0.png", "instruction": "x"}
    histories = [{}, {"history": []}, {"history": OPENING[1:]}, {"history": [turn("assistant", "A cup.")]}]
    none, empty, *others = (fingerprint(read([row | one]).samples, Vqa()) for one in histories)
    assert none == empty
    assert len({none, *others}) == 3


def test_a_web_address_is_fetched_only_when_allowed_once_and_within_the_limits(read, tmp_path, monkeypatch):
    asked = []

    class Photos(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Photos, directory=tmp_path / "log"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def lines(name):
        return [{"messages": [turn("user", "x", f"http://127.0.0.1:{server.server_port}/{name}?key=secret")]}] * 2

    with server:
        with pytest.raises(UserError, match=r"0\.png\. Set data\.fetch_images=true"):
            read(lines("0.png"))
        for _ in range(2):
            photo = read(lines("0.png"), fetch_images=True).samples[1].images[0]
        assert (photo.digest, asked) == (Picture.of(tmp_path / "log/0.png").digest, ["/0.png?key=secret"])
        for name, cause in (("gone.png", "404"), ("log.jsonl", "not an image")):
            with pytest.raises(UserError, match=f"line 1.*{name} cannot be fetched.*{cause}"):
                read(lines(name), fetch_images=True)
        monkeypatch.setattr(paths, "MAX_FILE_BYTES", 10)
        with pytest.raises(UserError, match="over 10 bytes"):
            read(lines("1.png"), fetch_images=True)
        server.shutdown()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"title": "Chat", "question": "Is it on?"}, "No column seems to hold one"),
        ({"photo": "a.jpg", "question": "Is it on?"}, "set data.columns.image=photo"),
        ({"turns": [{"role": "user", "content": [{"image": "a.jpg"}]}]}, "inside the conversation in turns"),
    ],
)
def test_a_row_without_an_image_is_told_the_true_cause(tmp_path, row, cause):
    (tmp_path / "export.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    with pytest.raises(UserError, match=cause):
        load(Vqa(), DataSpec(path=tmp_path / "export.jsonl"), 0, tmp_path)
