import copy
import io
import json

import numpy as np
import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, fingerprint, load
from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa


@pytest.fixture
def photos(tmp_path):
    files = [tmp_path / f"{n}.png" for n in range(4)]
    for n, file in enumerate(files):
        Image.new("RGB", (8, 8), (60 * n, 0, 0)).save(file)
    return files


def loaded(tmp_path, rows, **spec):
    return load(Vqa(), DataSpec(**spec), 0, tmp_path / "cache", rows=rows).samples


def test_rows_in_memory_are_the_rows_of_a_file(tmp_path, photos, monkeypatch):
    rows = [{"photo": p.name, "Question": f"and {n}", "answers": ["a", "b"]} for n, p in enumerate(photos)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    columns = {"image": "photo"}
    expected = fingerprint(loaded(tmp_path, None, path=tmp_path / "rows.jsonl", columns=columns), Vqa())
    before = copy.deepcopy(rows)
    assert fingerprint(loaded(tmp_path, iter(rows), images=tmp_path, columns=columns), Vqa()) == expected
    assert rows == before

    stream = io.BytesIO(photos[2].read_bytes())
    stream.seek(5)
    images = [photos[0], photos[1].read_bytes(), stream, [{"bytes": photos[3].read_bytes(), "path": None}]]
    mixed = [row | {"photo": image} for row, image in zip(rows, images, strict=True)]
    assert fingerprint(loaded(tmp_path, mixed, columns=columns), Vqa()) == expected
    assert stream.tell() == 5

    monkeypatch.chdir(tmp_path)
    assert fingerprint(loaded(tmp_path, rows, columns=columns), Vqa()) == expected


def test_a_data_frame_with_numpy_cells_and_gaps(tmp_path, photos):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "id": [7, 9],
            "image": [Image.open(photos[1]), photos[2]],
            "instruction": ["this", "that"],
            "answers": [np.array(["red", "pink"]), np.float32(0.1)],
            "private": pd.array([True, pd.NA], dtype="boolean"),
            "clear": [np.nan, "What is that?"],
            "weight": [np.nan, 2.0],
        }
    ).set_index("id")
    first, second = loaded(tmp_path, frame)
    assert (first.id, first.target, first.private, first.clear, first.extra) == ("7", ("red", "pink"), True, "", {})
    assert (second.id, second.target, second.private, second.extra) == ("9", ("0.1",), False, {"weight": 2.0})
    assert first.images[0].open().getpixel((0, 0)) == (60, 0, 0)


def test_errors_name_the_row(tmp_path, photos):
    with photos[0].open("rb") as closed:
        pass
    rows = [{"image": photos[0], "instruction": "a"}, {"image": closed, "instruction": "b"}, "text"]
    with pytest.raises(UserError, match=r"row 2 \(index 1\): an image cannot be read.*\n.*row 3 .*not an object"):
        loaded(tmp_path, rows)
    with pytest.raises(UserError, match="keys train, test"):
        loaded(tmp_path, {"train": rows, "test": rows})


def test_a_photo_that_changes_is_not_read_under_its_old_hash(photos):
    picture = Picture.of(photos[0])
    photos[0].write_bytes(photos[1].read_bytes())
    for use in (picture.read, picture.open, picture.embedded):
        with pytest.raises(UserError, match=r"0\.png changed"):
            use()


def test_a_picture_made_in_memory_has_its_hash_and_is_still_checked(photos):
    assert Picture(photos[0].read_bytes()).digest == Picture.of(photos[0]).digest != Picture(b"other").digest
    with pytest.raises(UserError, match="unreadable"):
        Picture.of(Picture(b"other"))
