"""Files as people have them."""

import base64
import csv
import io
import json
import unicodedata
from dataclasses import replace

import numpy as np
import openpyxl
import pillow_heif
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.data.images import Picture
from evaluate.data.records import MAX_ROW, column_name
from evaluate.data.sample import Sample, assign_splits, join_groups, with_training_rows
from evaluate.data.tables import read_records
from evaluate.errors import UserError
from evaluate.files import csv_text
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.metrics import accuracy, bleu1, token_f1

SEEDED = settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
CLEAN = [("007", "café; how many", ("2",), True), ("8", "=1+1", ("red",), False)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/phötos").mkdir(parents=True)
    Image.new("RGB", (4, 4), "red").save(tmp_path / "data/phötos/a.png")
    return tmp_path / "data"


def read(file, **spec):
    rows = load(Vqa(), DataSpec(path=file, **spec), 0, file.parent.parent / "cache").samples
    assert {row.images[0].open().getpixel((0, 0)) for row in rows} == {(255, 0, 0)}
    return [(row.id, row.instruction, row.target, row.ambiguous) for row in rows]


def test_an_excel_sheet_with_a_title_its_own_names_and_typed_cells(folder):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet()
    header = ["ID", "Photo ", "Ask", "Answers", "Ambiguous"]
    for row in (
        ["Export"],
        [],
        header,
        ["007", "phötos\\a.png", CLEAN[0][1], 2.0, True],
        [],
        [8, "phötos/a.png", "=1+1", "red"],
    ):
        sheet.append(row)
    book.save(folder / "rows.xlsx")
    assert read(folder / "rows.xlsx", columns={"image": "photo", "instruction": "ASK"}) == CLEAN


def test_parquet_with_the_images_inside(folder):
    image = {"bytes": (folder / "phötos/a.png").read_bytes(), "path": "../../elsewhere.png"}
    rows = [dict(zip(("id", "question", "answers", "ambiguous"), row, strict=True), image=image) for row in CLEAN]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    assert read(folder / "rows.parquet") == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_csv_with_paths_from_another_machine(folder, encoding):
    lines = [
        "Export;;",
        "",
        "ID;Image;Instruction;Answers;AMBIGUOUS",
        f'007;C:\\Users\\me\\phötos\\a.png;"{CLEAN[0][1]}";2;yes',
    ]
    (folder / "rows.csv").write_bytes("\r\n".join([*lines, ";;;;", "8;phötos/a.png;=1+1;red;FALSE"]).encode(encoding))
    assert read(folder / "rows.csv", encoding="cp1252") == CLEAN, "a byte-order mark comes first"


@pytest.mark.parametrize("name", ["rows.xlsx", "rows.parquet"])
def test_a_file_that_is_not_what_its_name_says(folder, name):
    (folder / name).write_text("image,instruction")
    with pytest.raises(UserError, match=f"{name} is not a"):
        read(folder / name)


def one_row(folder, **row):
    (folder / "rows.jsonl").write_text(json.dumps({"image": "phötos/a.png", "instruction": "x", **row}))
    return folder / "rows.jsonl"


def test_a_name_is_found_however_its_accents_are_stored(folder):
    assert read(one_row(folder, image=unicodedata.normalize("NFD", "phötos/a.png")))


@pytest.mark.parametrize("name", ["../secret.png", "link.png", "{outside}/secret.png"])
def test_a_path_out_of_the_image_folder_needs_leave(folder, name):
    Image.new("RGB", (4, 4), "red").save(folder.parent / "secret.png")
    (folder / "link.png").symlink_to(folder.parent / "secret.png")
    file = one_row(folder, image=name.format(outside=folder.parent))
    with pytest.raises(UserError, match=r"line 1.*data\.allow_outside=true"):
        read(file)
    assert read(file, allow_outside=True)


@pytest.mark.parametrize(
    ("row", "limit"), [({"instruction": "x" * 20_001}, "20,000"), ({"note": "x" * MAX_ROW}, "5,000,000")]
)
def test_a_row_past_a_limit_is_refused(folder, row, limit):
    with pytest.raises(UserError, match=limit):
        read(one_row(folder, **row))


def photo(mode, kind, **options):
    """Dark on the left and light on the right, as a viewer shows it."""
    pixels = np.repeat([[40] * 32 + [220] * 32], 32, axis=0)
    image = (
        Image.fromarray((pixels * 257).astype(np.uint16))
        if mode == "I;16"
        else Image.fromarray(pixels.astype(np.uint8)).convert(mode)
    )
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    exif = Image.Exif()
    file = io.BytesIO()
    exif[0x010F] = "a camera's maker"
    if options.pop("turned", False):
        image = image.rotate(90, expand=True)
        exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    image.save(file, kind, exif=exif.tobytes(), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(photo(mode, "JPEG") for mode in ("RGB", "L", "CMYK")),
        photo("RGB", "JPEG", progressive=True, comment="a camera's maker") + b"a camera's maker",
        *(photo("RGB", kind, turned=True) for kind in ("JPEG", "PNG", "WEBP")),
        *(photo(mode, "PNG") for mode in ("P", "RGBA", "I;16")),
        photo("RGB", "HEIF"),
    ],
    ids=range(11),
)
def test_any_photo_reaches_a_model_or_an_endpoint_upright_and_without_metadata(data):
    sent = base64.b64decode(Picture.of(data).address(1024).partition(",")[2])
    assert b"maker" not in sent
    for image in (Picture.of(data).open(), Image.open(io.BytesIO(sent)).convert("RGB")):
        assert (image.size, image.getpixel((8, 16))[1] // 25, image.getpixel((56, 16))[1] > 200) == ((64, 32), 1, True)


TEXT = (
    st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\n\"',;=@"), min_size=1)
    .map(str.strip)
    .filter(bool)
)


@SEEDED
@given(st.lists(st.fixed_dictionaries({"id": TEXT, "instruction": TEXT}), min_size=1, max_size=4))
def test_any_text_comes_back_from_a_csv_and_is_no_formula(tmp_path, rows):
    text = csv_text(rows)
    (tmp_path / "rows.csv").write_text(text)
    assert [record.fields for record in read_records(tmp_path / "rows.csv", ["id"])] == rows
    assert not any(cell[0] in "=+-@" for row in csv.reader(io.StringIO(text)) for cell in row)


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.text(max_size=8), lambda inner: st.lists(inner, max_size=2)
)
NAMES = st.sampled_from(["id", "image", "instruction", "answers", "ambiguous", "split", "private"])


@SEEDED
@given(st.dictionaries(NAMES, VALUES))
def test_any_row_is_read_or_refused_by_its_line(folder, row):
    try:
        outcome = f"line 1 gave {len(read(one_row(folder, **row)))} row"
    except UserError as error:
        outcome = str(error)
    assert "line 1" in outcome


@SEEDED
@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["", "", "g", "h"]), st.booleans()), min_size=1),
    st.integers(0, 9),
)
def test_no_photo_or_group_is_in_two_splits_whatever_the_order(rows, seed):
    samples = [
        Sample(str(n), (Picture(b"", f"{p:016}"),), "", group=g, ambiguous=a) for n, (p, g, a) in enumerate(rows)
    ]
    splits = {sample.id: sample.split for sample in assign_splits(join_groups(samples), seed)}
    assert splits == {sample.id: sample.split for sample in assign_splits(join_groups(samples[::-1]), seed)}
    for key in (lambda s: s.images, lambda s: s.group or s.id):
        assert len({(key(s), splits[s.id]) for s in samples}) == len(set(map(key, samples)))


def test_a_benchmarks_file_without_train_rows_keeps_its_test_rows():
    samples = [Sample(str(n), (), "", group=str(n), split="validation" if n < 4 else "test") for n in range(6)]
    assert sorted(s.split for s in with_training_rows(samples, 0)[:4]) == ["train"] * 2 + ["validation"] * 2
    assert with_training_rows(samples, 0)[4:] == samples[4:]
    assert {s.split for s in with_training_rows([replace(s, split="test") for s in samples], 0)} == {
        "train",
        "validation",
        "test",
    }


@SEEDED
@given(st.text(max_size=12), st.lists(st.text("abc 12.", min_size=1), min_size=1, max_size=10))
def test_metrics_lie_between_0_and_1_and_ignore_the_order_of_references(answer, references):
    for metric in (accuracy, bleu1, token_f1):
        assert 0 <= metric(answer, references) == metric(answer, references[::-1]) <= 1


@pytest.mark.parametrize(("kind", "white"), [(np.int32, 255), (np.int32, 65535), (np.float32, 1), (np.float32, 255)])
def test_greys_in_32_bits_keep_their_brightness(kind, white):
    file = io.BytesIO()
    Image.fromarray((np.array([[0.2, 0.8]]) * white).astype(kind)).save(file, "TIFF")
    assert np.array(Picture.of(file.getvalue()).open())[0, :, 0] == pytest.approx([51, 204], abs=2)


@pytest.mark.parametrize("header", ["Logged Reply", "logged-reply", " LOGGED_REPLY"])
def test_the_logged_reply_is_found_under_a_header_as_people_type_it(header):
    assert column_name(header) == "logged_reply"
