"""Copies of a photo are one group, and are private together. Photos that only look alike are not."""

import random

import pytest
from PIL import Image, ImageDraw

from evaluate.data import copies
from evaluate.data.dataset import DataSpec, load
from evaluate.data.images import Picture, file_bytes
from evaluate.tasks.vqa import Vqa
from tests.jargon import write_rows


def scene(number):
    dice = random.Random(number)
    image = Image.new("RGB", (320, 240), "white")
    for _ in range(6):
        left = dice.randrange(240)
        top = dice.randrange(160)
        ImageDraw.Draw(image).ellipse((left, top, left + 80, top + 80), tuple(dice.choices(range(256), k=3)))
    return image


def invoice(total):
    page = Image.new("RGB", (620, 877), "white")
    for top in range(100, 600, 25):
        ImageDraw.Draw(page).text((50, top), "The same line on every invoice", "black", font_size=12)
    ImageDraw.Draw(page).text((450, 650), f"Total {total}", "black", font_size=12)
    return page


def rows_of(folder, images, **spec):
    rows = []
    for name, (image, columns) in images.items():
        image.save(folder / name)
        rows.append({"image": name, "instruction": "What?", **columns})
    return load(Vqa(), DataSpec(path=write_rows(folder / "rows.jsonl", rows), **spec), 0, folder).samples


def test_eight_scenes_in_25_sizes_each_are_eight_groups(tmp_path):
    sizes = [(200 + 8 * step, 150 + 6 * step) for step in range(25)]
    images = {
        f"{number}-{at}.{'png' if at % 2 else 'jpg'}": (scene(number).resize(size), {"scene": number})
        for number in range(8)
        for at, size in enumerate(sizes)
    }
    rows = rows_of(tmp_path, images)
    assert len({(row.extra["scene"], row.group, row.split) for row in rows}) == len({row.group for row in rows}) == 8


def test_a_copy_of_a_private_photo_is_private_also_where_that_lies_past_the_limit(tmp_path):
    images = {"small.jpg": (scene(0).resize((160, 120)), {}), "other.jpg": (scene(1), {})}
    rows = rows_of(tmp_path, images | {"secret.png": (scene(0), {"private": True})}, limit=2)
    assert [row.private for row in rows] == [True, False]


def test_invoices_that_differ_in_one_digit_stay_apart_after_a_few_comparisons_each(monkeypatch):
    compared = []
    monkeypatch.setattr(
        copies, "_blurred_grey", lambda *given, own=copies._blurred_grey: compared.append(1) or own(*given)
    )
    pictures = [Picture.of(file_bytes(invoice(1000 + number), "JPEG")) for number in range(30)]
    assert len(set(copies.originals(pictures).values())) == 30
    assert len(compared) <= 4 * 30


def test_documents_that_end_in_the_same_page_are_no_group(tmp_path):
    for number in range(3):
        scene(number).save(tmp_path / f"{number}.tif", save_all=True, append_images=[scene(9)])
    file = write_rows(tmp_path / "rows.jsonl", [{"image": f"{n}.tif", "instruction": "What?"} for n in range(3)])
    assert len({row.group for row in load(Vqa(), DataSpec(path=file), 0, tmp_path).samples}) == 3


@pytest.mark.parametrize(("name", "same_photo_twice"), [("catalogue", 2), ("receipts", 0), ("vqarad", 0)])
def test_different_real_photos_stay_apart(shared, name, same_photo_twice):
    found = copies.originals(Picture.of(file) for file in (shared / name).rglob("*.jpg"))
    assert len(found) - len(set(found.values())) == same_photo_twice
