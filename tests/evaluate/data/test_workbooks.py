import datetime
import zipfile

import openpyxl
import pytest
from PIL import Image

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.metrics import accuracy

DAY = datetime.datetime(2024, 3, 4)


@pytest.mark.parametrize(
    ("value", "code", "right", "wrong"),
    [
        (0.5, "0%", ["50%", "0.5", "1/2"], ["50", "5%"]),
        (4.5, '"$"0.00', ["$4.50", "The price is $4.50."], ["$45", "-4.5"]),
        (1 / 3, "0.00", ["0.33", "33.3%"], ["0.3", "0.34"]),
        (0.1 + 0.2, "General", ["0.3"], ["0.31"]),
        (7, "000", ["007", "7"], ["70"]),
        (
            DAY,
            "dd/mm/yyyy",
            ["04/03/2024", "March 4, 2024", "4 Mar", "2024-03-04"],
            ["2024-04-03", "2024", "4 Mar 2023"],
        ),
        (DAY.replace(hour=15, minute=5), "m/d/yy h:mm", ["4 March 2024, 3:05 pm"], ["2024-03-04", "2024-03-04 15:06"]),
        (datetime.time(15, 5), "h:mm AM/PM", ["3:05 PM", "15:05"], ["3:05", "3 pm"]),
        (datetime.timedelta(hours=25, minutes=30), "[h]:mm", ["25:30"], ["1:30"]),
        ("red_x000D_", "General", ["red"], ["x000D"]),
    ],
)
def test_an_answer_that_states_a_cells_value_is_right_whatever_its_format(book, read, value, code, right, wrong):
    book.active["C2"] = value
    book.active["C2"].number_format = code
    references = read(book)[0].target
    assert [accuracy(answer, references) for answer in right + wrong] == [1] * len(right) + [0] * len(wrong)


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
    book.active["C3"] = 0.5
    book.active["C3"].number_format = "0%"
    book.active.merge_cells("C3:C9")
    assert [(row.private, *row.target) for row in read(book)] == [(True, "red"), (True, "0.5"), (False, "0.5")]


def test_an_error_value_is_a_bad_row_where_its_column_is_used(book, read):
    book.active["E2"] = "#DIV/0!"
    assert len(read(book)) == 3
    book.active["C3"] = "#N/A"
    book.active["D4"] = "#REF!"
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
