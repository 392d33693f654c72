"""A private mark holds wherever it is written, and for its photo wherever that appears."""

import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.files import json_lines
from evaluate.tasks.vqa import Vqa
from tests.evaluate.data.test_chats import data_url, turn

PLAIN = {"image": "0.jpg", "instruction": "what is this"}
CHAT = [turn("user", "what is this", "0.jpg")]
OTHER = {"image": "1.jpg", "instruction": "and this"}


@pytest.fixture
def private(workplace):
    """Which rows are private."""
    for number in range(2):
        Image.new("RGB", (16, 16), (100 * number, 0, 0)).save(f"{number}.jpg")

    def private(rows, in_memory=False, **spec):
        if in_memory:
            return [row.private for row in load(Vqa(), DataSpec(), 0, workplace / "cache", rows=rows).samples]
        (workplace / "rows.jsonl").write_text(json_lines(rows))
        spec = DataSpec(path=workplace / "rows.jsonl", **spec)
        return [row.private for row in load(Vqa(), spec, 0, workplace / "cache").samples]

    return private


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"metadata": {"private": True}},
        PLAIN | {"metadata": '{"private": "yes"}'},
        PLAIN | {"private": False, "metadata": {"isPrivate": 1}},
        PLAIN | {"is_private": "true"},
        {"body": {"messages": CHAT, "private": True}},
        {"metadata": {"private": True}, "body": {"messages": CHAT, "metadata": {"app": "a"}}},
        {"messages": [CHAT[0] | {"private": True}]},
    ],
)
def test_a_mark_holds_at_any_depth(private, row):
    assert private([row, OTHER]) == [True, False]


@pytest.mark.parametrize(
    "mark", [{"private": "maybe"}, {"privte": True}, {"confidential": "yes"}, {"public": False}, {"tags": ["private"]}]
)
def test_a_mark_that_is_unclear_is_refused(private, mark):
    with pytest.raises(UserError, match=f"line 1.*{next(iter(mark))}"):
        private([PLAIN | mark, OTHER])


def test_a_column_that_only_looks_like_a_mark_can_be_named_as_one_or_as_none(private):
    rows = [PLAIN | {"confidential": "yes"}, OTHER]
    assert private(rows, columns={"private": "confidential"}) == [True, False]
    assert private(rows, columns={"notes": "confidential"}) == [False, False]
    assert private([PLAIN | {"instruction": '{"private": true}'}]) == [False]


def test_a_photo_is_private_as_a_path_as_bytes_and_as_a_pillow_image(private, workplace):
    data = (workplace / "0.jpg").read_bytes()
    images = ["0.jpg", data, Image.open("0.jpg"), data_url(data), "1.jpg"]
    for marked in range(4):
        rows = [{"image": image, "instruction": "x", "private": n == marked} for n, image in enumerate(images)]
        assert private(rows, in_memory=True) == [True] * 4 + [False]


def test_a_mark_holds_from_a_second_file_and_from_a_row_that_is_left_out(private, workplace):
    (workplace / "vague.jsonl").write_text(json_lines([PLAIN | {"private": True}]))
    rows = [PLAIN, PLAIN | {"instruction": "how many"}, OTHER]
    assert private(rows, ambiguous=workplace / "vague.jsonl") == [True, True, False]
    assert private([PLAIN, OTHER, PLAIN | {"private": True}], limit=2) == [True, False]
    assert private([{"messages": [turn("user", "", "0.jpg")], "private": True}, PLAIN, OTHER]) == [True, False]
