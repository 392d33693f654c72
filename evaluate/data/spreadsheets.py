"""Reads CSV and Excel: a header row, with rows of cells under it."""

import csv
import datetime
import logging
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from evaluate.data.cells import BadCell
from evaluate.data.records import MAX_ROW, TOO_LONG, Record, column_name, is_too_long, listed, refuse
from evaluate.errors import UserError
from evaluate.files import decoded_lines, read_bytes, unguarded

log = logging.getLogger(__name__)
TITLE_LINES = 30
"""The header is looked for in so many lines from the top."""
_LAST_COLUMN = 18278
"""This is column ZZZ, the last that openpyxl has letters for."""

Cells = Mapping[int, Any]
"""A row's cells by column, counted from 1."""
Rows = dict[int, dict[int, Any]]
"""Only the cells that hold something, so that an empty cell far out costs nothing."""


@dataclass(frozen=True, slots=True)
class _Header:
    number: int
    """The number of its line or row, counted from 1."""
    cells: Cells
    delimiter: str = ""


def header_names(cells: Cells) -> dict[int, str]:
    names = {column: column_name(str(cell)) for column, cell in sorted(cells.items())}
    return {column: name for column, name in names.items() if name}


def is_header(cells: Cells, known: Collection[str], least: int = 2) -> bool:
    """A title is told from a header by having one cell."""
    names = header_names(cells).values()
    return len(names) >= least and any(name in known for name in names)


class NoHeader(UserError):
    """A table has no row with any of the names that its reader knows."""


def no_header(where: str, known: Collection[str]) -> NoHeader:
    return NoHeader(
        f"{where} has no header row with any of: {', '.join(known)}. Add one, or give your own names, such as "
        "data.columns.image=photo."
    )


def _grid_records(file: Path, unit: str, header: _Header, rows: Mapping[int, Cells]) -> list[Record]:
    """Makes a record of each row that is not blank or the header again. A warning names the cells under no name.

    `unit` is what a message calls a row: "line" or "row".
    """
    names = header_names(header.cells)
    spelled = list(names.values())
    if len(set(spelled)) < len(spelled):
        twice = next(name for name in spelled if spelled.count(name) > 1)
        raise UserError(f"{file}, {unit} {header.number}: the column {twice} appears twice. Rename or remove one.")
    first_named = min(names)
    records = []
    left_out = []
    for number, cells in rows.items():
        named = {}
        for column, cell in cells.items():
            text = str(cell).strip()
            is_index = column < first_named and text.isdecimal()  # as pandas writes it
            if text and column in names:
                named[column] = text.lower()
            elif text and not is_index:
                left_out.append(address(number, column))
        if named and named != names:
            records.append(Record(f"{unit} {number}", {name: cells.get(column, "") for column, name in names.items()}))
    if left_out:
        log.warning("%s: cells under no column name are left out: %s. Name their column.", file, listed(left_out))
    return records


def address(row: int, column: int) -> str:
    """Returns a cell's address, such as D2."""
    return f"{get_column_letter(min(column, _LAST_COLUMN))}{row}"


def delimited_records(file: Path, known: Collection[str], encoding: str | None, is_strict: bool = True) -> list[Record]:
    """Reads a CSV or TSV file. Unless `is_strict`, a row may have more cells than there are columns, or fewer."""
    lines = list(decoded_lines(file, read_bytes(file), encoding))
    refuse(file, [f"line {number}: {TOO_LONG}" for number, line in enumerate(lines, 1) if is_too_long(line)])
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW, *map(len, lines)))
    header = _header(file, lines, known)
    last_named = max(header_names(header.cells))
    reader = csv.reader(lines[header.number :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows: dict[int, Cells] = {}
    broken = []
    while True:
        number = header.number + reader.line_num + 1
        try:
            cells = next(reader)
            fault = _miscount(cells, header, last_named) if is_strict else ""
        except StopIteration:
            break
        except csv.Error as error:
            fault = f'not valid CSV ({error}). Close each quote, and write " inside as "".'
        if fault:
            broken.append(Record(f"line {number}", {}, fault))
        else:
            rows[number] = dict(enumerate(map(unguarded, cells), 1))
    return _grid_records(file, "line", header, rows) + broken


def _miscount(cells: Sequence[str], header: _Header, last_named: int) -> str:
    """Says what is wrong with the number of a row's cells, or returns "". A blank row may have any number."""
    if any(cell.strip() for cell in cells[len(header.cells) :]):
        return f"more cells than columns. Put quotes around text with {header.delimiter!r}."
    if len(cells) < last_named and any(cell.strip() for cell in cells):
        return f"{len(cells)} cells for {last_named} columns. Give each, an empty one by its {header.delimiter!r}."
    return ""


def _header(file: Path, lines: Sequence[str], known: Collection[str]) -> _Header:
    """Finds the header, and with it the delimiter. A file of one column is the last resort."""
    for least in (2, 1):
        for number, line in enumerate(lines[:TITLE_LINES], 1):
            for delimiter in ",;\t|":
                cells = dict(enumerate(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1))
                if is_header(cells, known, least):
                    return _Header(number, cells, delimiter)
    raise no_header(str(file), known)


def workbook_records(file: Path, known: Collection[str], wanted: str | None) -> list[Record]:
    """Returns the rows of the wanted sheet, or of the first visible one that has a header."""
    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for sheet in _candidates(file, book, wanted):
                parser = _Parser(sheet)
                rows = dict(parser)
                header_at = next((at for at in list(rows)[:TITLE_LINES] if is_header(rows[at], known)), None)
                if not header_at:
                    continue
                others = [repr(one.title) for one in book.worksheets if one is not sheet and any(_Parser(one))]
                if others and wanted is None:
                    message = "%s: the sheet %r is read, and not %s. data.sheet picks one."
                    log.warning(message, file, sheet.title, listed(others))
                return _sheet_records(file, rows, parser, header_at)
    except (zipfile.BadZipFile, LookupError, SyntaxError, ValueError, OSError) as error:
        raise UserError(f"{file} is not an Excel workbook ({error}). Save it as .xlsx or as CSV.") from None
    raise no_header(str(file) if wanted is None else f"The sheet {wanted} of {file}", known)


def _candidates(file: Path, book: Any, wanted: str | None) -> list[Any]:
    if wanted is None:
        return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    by_number = {str(number): sheet for number, sheet in enumerate(book.worksheets, 1)}
    by_name = {sheet.title.strip().casefold(): sheet for sheet in book.worksheets}
    if sheet := (by_number | by_name).get(wanted.strip().casefold()):
        return [sheet]
    raise UserError(f"data.sheet={wanted}: {file} has no such sheet. It has: {listed(book.sheetnames, 30)}.")


class _Parser(WorkSheetParser):
    """openpyxl's own row iterator pads each row to its last cell, and drops the merged ranges. Its parser does not."""

    def __init__(self, sheet: Any) -> None:
        self.sheet = sheet
        self.uncomputed: list[str] = []
        book = sheet.parent
        super().__init__(
            sheet._get_source(),
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )

    def __iter__(self) -> Iterator[tuple[int, dict[int, Any]]]:
        for number, cells in self.parse():
            if filled := {cell.column: _value(cell) for cell in cells if cell}:
                yield number, filled

    def parse_cell(self, element: Any) -> Any:
        if len(element) == 0:
            if element.get("r") is None:  # a cell without an address is placed by counting
                self.col_counter += 1
            return None
        cell = super().parse_cell(element)
        formula = element.find(FORMULA_TAG)
        is_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
        if cell["value"] is None and formula is not None and not is_empty_text:
            cell["value"] = f"={formula.text or ''}"
            self.uncomputed.append(address(cell["row"], cell["column"]))
        return None if cell["value"] is None else ReadOnlyCell(self.sheet, **cell)


def _value(cell: Any) -> Any:
    if cell.data_type == "e":
        return BadCell(cell.value, f"cell {cell.coordinate} shows the error {cell.value}. Correct it.")
    return plain_cell(cell.value)


def plain_cell(value: Any) -> Any:
    """Returns a cell's value, whatever its format shows. Dates and times are text, in ISO form."""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, float):
        return float(f"{value:.15g}")  # all that a spreadsheet keeps
    if isinstance(value, datetime.datetime):
        return f"{value.date()} {plain_cell(value.time())}".removesuffix(" 00:00")
    if isinstance(value, datetime.time):
        return value.isoformat("seconds").removesuffix(":00")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}".removesuffix(":00")
    return str(value) if isinstance(value, datetime.date) else value


def _sheet_records(file: Path, rows: Rows, parser: _Parser, header_at: int) -> list[Record]:
    header = _Header(header_at, rows[header_at])
    body = {number: cells for number, cells in rows.items() if number > header_at}
    if parser.merged_cells:
        _fill_merged_cells(body, header, parser.merged_cells.mergeCell)
    if hidden := [at for at in map(str, rows) if parser.row_dimensions.get(at, {}).get("hidden") in ("1", "true")]:
        log.warning("%s: hidden rows are read too: %s. Delete them to leave them out.", file, listed(hidden))
    if parser.uncomputed:
        message = "%s: formulas that were never computed are read as text: %s. Open it in a spreadsheet and save it."
        log.warning(message, file, listed(parser.uncomputed))
    return _grid_records(file, "row", header, body)


def _fill_merged_cells(body: Rows, header: _Header, areas: Iterable[Any]) -> None:
    """A merged area keeps its value in its first cell. This copies it to every row and column that it covers."""
    numbers = list(body)
    for area in areas:
        value = body.get(area.min_row, {}).get(area.min_col)
        if value is None:
            continue
        covered = {column: value for column in header.cells if area.min_col <= column <= area.max_col}
        for number in numbers[bisect_left(numbers, area.min_row) : bisect_right(numbers, area.max_row)]:
            body[number] |= covered
