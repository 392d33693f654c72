import json
import shutil
from collections import Counter

import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, fingerprint, load
from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa
from tests.scripted import write_world

CSV = 'id,image,instruction,answers,ambiguous\n007,a.png,"café, what",red|pink,yes\n8,b.png,How many?,2,\n'
ROWS = [("007", "a.png", "café, what", ("red", "pink"), True), ("8", "b.png", "How many?", ("2",), False)]


@pytest.fixture
def folder(tmp_path):
    for name, colour in (("a.png", "red"), ("b.png", "blue")):
        Image.new("RGB", (4, 4), colour).save(tmp_path / name)
    return tmp_path


def loaded(path, seed=0, **spec):
    return load(Vqa(), DataSpec(path=path, **spec), seed, path.parent).samples


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def essence(samples):
    return [(s.id, s.images[0].source.name, s.instruction, s.target, s.ambiguous) for s in samples]


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.replace("\n", "\r\n").encode(),
        ("My rows\n\n" + CSV.replace("id,image", "ID, Image") + ",,,,\n").encode(),
        CSV.replace(",", ";").replace("café;", "café,").encode(),
        CSV.replace("red|pink", "\"['red', 'pink']\"").encode(),
    ],
)
def test_a_csv_gives_the_same_rows_however_it_was_saved(folder, content):
    (folder / "rows.csv").write_bytes(content)
    assert essence(loaded(folder / "rows.csv")) == ROWS


def test_all_bad_rows_are_listed_at_once_with_their_lines(folder):
    good = {"id": 1, "image": "a.png", "instruction": "x"}
    lines = [
        json.dumps(good),
        "{oops",
        "",
        json.dumps({"image": "a.png"}),
        json.dumps(good),
        json.dumps(good | {"id": 2, "ambiguous": "maybe"}),
    ]
    (folder / "rows.jsonl").write_text("\n".join(lines))
    with pytest.raises(
        UserError, match=r"(?s)rows.jsonl.*line 2: not valid.*line 4: instruction.*line 5: id 1.*line 6: ambiguous"
    ):
        loaded(folder / "rows.jsonl")


def test_a_missing_and_a_cut_off_image_are_named_with_their_rows(folder):
    Image.effect_noise((200, 200), 50).save(folder / "cut.jpg")
    (folder / "cut.jpg").write_bytes((folder / "cut.jpg").read_bytes()[:2000])
    file = written(
        folder / "rows.jsonl", [{"image": name, "instruction": "x"} for name in ("a.png", "gone.png", "cut.jpg")]
    )
    with pytest.raises(UserError, match=r"(?s)line 2.*gone.png does not exist.*line 3.*cut.jpg is unreadable"):
        loaded(file)


def test_vizwiz_and_vqav2_are_read_in_their_own_layouts(folder):
    answers = [{"answer": "red"}]
    for name in ("val/v.png", "val2014/COCO_val2014_000000000009.jpg"):
        (folder / name).parent.mkdir()
        shutil.copy(folder / "a.png", folder / name)
    (folder / "val.json").write_text(json.dumps([{"image": "v.png", "question": "what", "answers": answers}]))
    questions = {"data_subtype": "val2014", "questions": [{"image_id": 9, "question": "what", "question_id": 9001}]}
    (folder / "v2_OpenEnded_mscoco_val2014_questions.json").write_text(json.dumps(questions))
    (folder / "v2_mscoco_val2014_annotations.json").write_text(
        json.dumps({"annotations": [{"question_id": 9001, "answers": answers}]})
    )
    assert essence(loaded(folder / "val.json")) == [("v.png", "v.png", "what", ("red",), False)]
    assert essence(loaded(folder)) == [("9001", "COCO_val2014_000000000009.jpg", "what", ("red",), False)]


def test_a_second_file_marks_rows_or_adds_them(folder):
    first = written(folder / "all.jsonl", [{"id": n, "image": "a.png", "instruction": f"q{n}"} for n in (1, 2, 3)])
    more = [{"id": 1}, {"image": "a.png", "instruction": "q2"}, {"id": 3, "image": "b.png", "instruction": "new"}]
    rows = loaded(first, ambiguous=written(folder / "vague.jsonl", more))
    assert [(row.id, row.ambiguous) for row in rows] == [("1", True), ("2", True), ("3", False), ("ambiguous-3", True)]


def test_groups_are_dealt_50_25_25_whatever_the_order_and_place(tmp_path):
    file = write_world(tmp_path)
    rows = loaded(file)
    assert Counter(row.split for row in rows) == {"train": 72, "validation": 36, "test": 36}
    assert len({(row.group, row.split) for row in rows}) == 48
    moved = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-moved")) / file.name
    assert fingerprint(loaded(moved), Vqa()) == fingerprint(rows, Vqa())
    moved.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    assert {row.id: row.split for row in loaded(moved)} == {row.id: row.split for row in rows}
    assert [row.split for row in loaded(file, seed=1)] != [row.split for row in rows]


def test_byte_identical_images_and_given_groups_join_up(folder):
    shutil.copy(folder / "a.png", folder / "copy.png")
    rows = [{"image": "a.png"}, {"image": "copy.png", "group": "g"}, {"image": "b.png", "group": "g"}]
    assert (
        len({row.group for row in loaded(written(folder / "rows.jsonl", [r | {"instruction": "x"} for r in rows]))})
        == 1
    )


def test_given_splits_are_honoured_and_a_missing_one_comes_out_of_train(tmp_path):
    file = write_world(tmp_path, photos=12)
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    found = loaded(written(file, [row | {"split": "TEST" if n < 9 else "train"} for n, row in enumerate(rows)]))
    assert [row.split for row in found[:9]] == ["test"] * 9
    assert Counter(row.split for row in found[9:]) == {"train": 18, "validation": 9}


def test_a_limit_keeps_both_kinds_of_a_sorted_file(folder):
    file = written(
        folder / "rows.jsonl", [{"image": "a.png", "instruction": "x", "ambiguous": n > 9} for n in range(20)]
    )
    assert [row.id for row in loaded(file, limit=4)] == ["1", "2", "11", "12"]


def test_a_photo_is_opened_upright_and_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (4, 2), (0, 0, 0, 0)).save(tmp_path / "turned.png", exif=exif)
    image = Picture.of(tmp_path / "turned.png").open()
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 255, 255))
