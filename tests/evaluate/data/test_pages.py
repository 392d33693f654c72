"""A PDF or a TIFF of several pages is that many images."""

import base64
import json

import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.data.pages import MAX_PAGES
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa
from optimize.experience import question_of

COLOURS = ["red", "lime", "blue"]


def write_document(file, colours=COLOURS):
    first, *others = (Image.new("RGB", (40, 60), colour) for colour in colours)
    first.save(file, save_all=True, append_images=others)
    return file


def colours_of(pictures):
    centres = [picture.open().resize((1, 1)).getpixel((0, 0)) for picture in pictures]
    return [COLOURS[centre.index(max(centre))] for centre in centres]


def rows_of(folder, *rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return load(Vqa(), DataSpec(path=folder / "rows.jsonl", instruction="Total?"), 0, folder / "cache").samples


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_in_a_file_of_rows_and_in_python(tmp_path, name):
    file = write_document(tmp_path / name)
    (row,) = rows_of(tmp_path, {"image": name})
    assert colours_of(row.images) == COLOURS
    for given in (file, file.read_bytes()):
        assert [page.digest for page in question_of(given, "Total?").images] == [page.digest for page in row.images]


@pytest.mark.parametrize("kind", ["file", "input_file", "document", "image_url"])
def test_in_a_log(tmp_path, kind):
    data = base64.b64encode(write_document(tmp_path / "scan.pdf").read_bytes()).decode()
    url = f"data:application/pdf;base64,{data}"
    part = {
        "file": {"file": {"filename": "scan.pdf", "file_data": url}},
        "input_file": {"file_data": url},
        "document": {"source": {"type": "base64", "media_type": "application/pdf", "data": data}},
        "image_url": {"image_url": {"url": url}},
    }[kind]
    content = [{"type": "text", "text": "Sum?"}, {"type": kind, **part}]
    (row,) = rows_of(tmp_path, {"messages": [{"role": "user", "content": content}]})
    (turn,) = row.question.turns("Sum?")
    assert (turn.blocks[0].text, colours_of(turn.images)) == ("Sum?", COLOURS)
    assert colours_of(question_of(None, content).images) == COLOURS


def test_a_private_document_is_private_in_every_row(tmp_path):
    write_document(tmp_path / "scan.pdf")
    rows = rows_of(tmp_path, {"image": "scan.pdf", "private": True}, {"image": "scan.pdf"})
    assert [row.private for row in rows] == [True, True]


@pytest.mark.parametrize("name", ["scan.pdf", "scan.tif"])
def test_too_many_pages_are_refused(tmp_path, name):
    write_document(tmp_path / name, ["red"] * (MAX_PAGES + 1))
    with pytest.raises(UserError, match=f"{name} has more than {MAX_PAGES} pages"):
        rows_of(tmp_path, {"image": name})


def test_a_broken_pdf_is_named(tmp_path):
    (tmp_path / "scan.pdf").write_bytes(b"%PDF-1.7 and no more")
    with pytest.raises(UserError, match=r"scan\.pdf is an unreadable PDF"):
        rows_of(tmp_path, {"image": "scan.pdf"})
