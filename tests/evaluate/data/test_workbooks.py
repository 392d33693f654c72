import datetime
import zipfile

import openpyxl
import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.data.spreadsheets import shown
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa

DAY = datetime.datetime(2024, 3, 4, 15, 5, 9)
SHOWN = [
    (0.5, "0%", "50%"),
    (0.125, "0.0%", "12.5%"),
    (2.675, "0.00", "2.68"),
    (-1234.5, "#,##0.00", "-1,234.50"),
    (0.1 + 0.2, "General", 0.3),
    (7, "000", "007"),
    (DAY, "yyyy\\-mm\\-dd;@", "2024-03-04"),
    (DAY, "YYYY-MM-DD HH:MM:SS", "2024-03-04 15:05:09"),
    (datetime.datetime(2024, 3, 4), "mm-dd-yy", "2024-03-04"),
]
REFUSED = [
    *((5, code) for code in ('[>100]"big";0', "[DBNum1]General", "0.00E+00", "000-0000", "0.0,,", "# ?/?", '"$"0.00')),
    (DAY, "[$-407]d. mmmm"),
    (DAY, "d-mmm"),
    (datetime.time(10, 30), "h:mm"),
    (datetime.timedelta(hours=25, minutes=30), "[h]:mm"),
]


def test_a_cell_is_what_it_shows_or_is_refused():
    assert [shown(value, code) for value, code, _ in SHOWN] == [text for *_, text in SHOWN]
    assert [shown(value, code) for value, code in REFUSED] == [None] * len(REFUSED)


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["image", "instruction", "answers", "private", "notes"])
    for number in range(3):
        book.active.append([f"{number}.png", "q", "red"])
    return book


@pytest.fixture
def read(tmp_path):
    for number in range(3):
        Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / f"{number}.png")

    def read(book, **spec):
        if book:
            book.save(tmp_path / "rows.xlsx")
        return load(Vqa(), DataSpec(path=tmp_path / "rows.xlsx", **spec), 0, tmp_path).samples

    return read


def test_a_merged_cell_holds_for_all_its_rows(book, read):
    book.active["D2"] = "yes"
    book.active.merge_cells("D2:D3")
    book.active["C3"], book.active["C3"].number_format = 0.5, "0%"
    book.active.merge_cells("C3:C9")
    assert [(row.private, *row.target) for row in read(book)] == [(True, "red"), (True, "50%"), (False, "50%")]


def test_an_error_value_is_a_bad_row_where_its_column_is_used(book, read):
    book.active["E2"] = "#DIV/0!"
    assert len(read(book)) == 3
    book.active["C3"], book.active["D4"] = "#N/A", "#REF!"
    with pytest.raises(UserError, match=r"(?s)row 3: cell C3 shows the error #N/A.*row 4: cell D4"):
        read(book)


def test_what_is_left_out_is_named_and_a_sheet_can_be_picked(book, read, caplog):
    book.active["G3"] = "pink"
    book.create_sheet("empty")
    for row in (["image", "question"], ["1.png", "other"]):
        (book["2024"] if "2024" in book else book.create_sheet("2024")).append(row)
    assert len(read(book)) == 3
    assert "and not '2024'." in caplog.text
    assert "left out: G3" in caplog.text
    assert [row.instruction for sheet in (2024, 3) for row in read(book, sheet=sheet)] == ["other"] * 2
    with pytest.raises(UserError, match="It has: Sheet, empty, 2024"):
        read(book, sheet="third")


def test_cells_far_out_and_a_formula_that_shows_nothing_are_empty(book, read, tmp_path):
    book.save(tmp_path / "plain.xlsx")
    blank = '<row r="5"><c r="B5" t="str"><f>IF(A5="","",1)</f><v></v></c></row>'
    padding = "".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(6, 20_000))
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as plain, zipfile.ZipFile(tmp_path / "rows.xlsx", "w") as padded:
        for name in plain.namelist():
            padded.writestr(name, plain.read(name).replace(b"</sheetData>", f"{blank}{padding}</sheetData>".encode()))
    assert len(read(None)) == 3
