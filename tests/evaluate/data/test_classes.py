"""Sets for classification, as people keep them."""

import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa

ASKED = "Which product is this?"


def save_photos(folder, *names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / name)


def read(path, rows=None, **spec):
    return load(Vqa(), DataSpec(path=None if rows else path, **spec), 0, path.parent / "cache", rows=rows).samples


def test_each_folder_is_a_class_and_the_first_rows_are_of_all_classes(tmp_path):
    save_photos(tmp_path / "set", "Pink Lady/a.JPG", "Pink Lady/b.png", "pear/a.png", ".ipynb_checkpoints/a.png")
    rows = read(tmp_path / "set", instruction=ASKED, limit=2)
    assert [(row.instruction, row.target) for row in rows] == [(ASKED, ("Pink Lady",)), (ASKED, ("pear",))]
    with pytest.raises(UserError, match=r"data\.instruction"):
        read(tmp_path / "set")


def test_folders_of_splits_are_honoured_and_a_photo_outside_a_class_is_named(tmp_path):
    save_photos(tmp_path / "set", "train/red/a.png", "val/red/b.png", "Test/blue/c.png")
    rows = read(tmp_path / "set", instruction=ASKED)
    assert {row.split: row.target[0] for row in rows} == {"train": "red", "validation": "red", "test": "blue"}
    save_photos(tmp_path / "set", "train/stray.png")
    with pytest.raises(UserError, match=r"stray\.png is not in the folder of one class"):
        read(tmp_path / "set", instruction=ASKED)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\nx/a.png,red\n"),
        ("metadata.jsonl", '{"file_name": "x/a.png", "label": "red"}'),
    ],
)
def test_a_folders_metadata_gives_its_labels(tmp_path, name, text):
    save_photos(tmp_path / "set", "x/a.png")
    (tmp_path / "set" / name).write_text(text)
    assert [(row.instruction, row.target) for row in read(tmp_path / "set", instruction=ASKED)] == [(ASKED, ("red",))]


def test_a_class_label_is_its_name_from_parquet_and_in_python(tmp_path):
    from datasets import ClassLabel, Dataset

    save_photos(tmp_path, "a.png", "b.png")
    columns = {
        "image": [str(tmp_path / name) for name in ("a.png", "b.png")],
        "answer": [1, -1],
        "question": ["?a"] * 2,
    }
    data = Dataset.from_dict(columns).cast_column("answer", ClassLabel(names=["red", "blue"]))
    data.to_parquet(tmp_path / "rows.parquet")
    for rows in (read(tmp_path / "rows.parquet"), read(tmp_path / "unused", rows=data)):
        assert [row.target for row in rows] == [("blue",), None]


@pytest.mark.parametrize("newest", ["", "no"])
def test_a_private_mark_on_any_of_label_studios_annotations_counts(tmp_path, newest):
    save_photos(tmp_path, "a.png")
    lines = [
        "id,image,question,annotation_id,answer,private",
        f"1,a.png,shade?,12,pink,{newest}",
        "1,a.png,shade?,11,red,yes",
    ]
    (tmp_path / "export.csv").write_text("\n".join(lines))
    assert [(row.target, row.private) for row in read(tmp_path / "export.csv")] == [(("pink", "red"), True)]
