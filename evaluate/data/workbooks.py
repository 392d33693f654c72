"""Reads an Excel workbook as it looks on the screen, for the usual formats in English."""

import datetime
import logging
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

from evaluate.data.delimited import TITLE_LINES, address, grid_records, is_header, no_header
from evaluate.data.records import BadCell, Record, listed
from evaluate.errors import UserError

_NUMBER = re.compile(r"([^#0?\[/]*)([#0,]+)(?:\.(0*)(#*))?([^#0?\[/]*)")
_BY_COUNTRY = re.compile(r"general$|mm-dd-yy$|m/d/yy h:mm$|\[\$-(f800|f400|x-sys)")
"""Formats that each computer shows in its own way."""
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "dddd": "%A", "ddd": "%a", "dd": "%d"}
_DATE_PARTS |= {"hh": "%H", "nn": "%M", "ss": "%S", "am/pm": "%p"}
log = logging.getLogger(__name__)


def shown(value: Any, code: str) -> Any:
    """Text, or a plain number as it is. Raises ValueError with the format if it is not one of the usual ones."""
    if not isinstance(value, int | float):
        return _moment(value, code)
    if code.lower() in ("general", "@"):
        return float(f"{value:.15g}") if isinstance(value, float) else value  # all that a spreadsheet keeps
    if re.fullmatch(r"# (\?+)/\1", code):
        whole, part = divmod(Fraction(abs(value)).limit_denominator(10 ** (code.count("?") // 2) - 1), 1)
        return "-" * (value < 0) + " ".join(str(one) for one in (whole, part) if one) or "0"
    pattern = re.sub(r'[_*].|["\\]', "", re.sub(r"\[\$([^\]-]*)[^\]]*\]", r"\1", code.partition(";")[0]))
    if not (found := _NUMBER.fullmatch(pattern)) or found[2].endswith(",") or found[5].startswith(","):
        raise ValueError(code)
    before, digits, decimals, optional, after = found.groups("")
    amount = abs(Decimal(str(value))) * (100 if "%" in after else 1)
    amount = amount.quantize(Decimal(1).scaleb(-len(decimals + optional)), ROUND_HALF_UP)
    text = f"{amount:,}" if "," in digits else f"{amount:0{digits.count('0') + bool(decimals) + len(decimals)}}"
    return f"{'-' * (value < 0)}{before}{text}{after}".strip()


def _moment(value: Any, code: str) -> str:
    form = re.sub(r'^\[\$-(0*409|en-us)\]|;@$|["\\]', "", code.lower())
    if isinstance(value, datetime.timedelta) and form in ("[h]:mm", "[h]:mm:ss"):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * form.endswith("ss")
    if isinstance(value, datetime.timedelta) or ("[" in form and not _BY_COUNTRY.match(form)) or ".0" in form:
        raise ValueError(code)
    if _BY_COUNTRY.match(form):
        return str(value.isoformat()).removesuffix("T00:00:00")
    form = re.sub(r"(?<=h:)m+|m+(?=:s)", lambda minutes: "n" * len(minutes[0]), form)

    def part(found: re.Match[str]) -> str:
        if (directive := _DATE_PARTS.get(found[0] * (2 if len(found[0]) == 1 else 1))) is None:
            raise ValueError(code)
        text: str = value.strftime("%I" if directive == "%H" and "am/pm" in form else directive)
        return str(int(text)) if len(found[0]) == 1 else text

    return re.sub(r"am/pm|([a-z])\1*", part, form)


@dataclass
class _Sheet:
    rows: dict[int, dict[int, Any]] = field(default_factory=dict)
    """Only the cells that hold something, so that an empty cell far out costs nothing."""
    merged: list[Any] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    uncomputed: list[str] = field(default_factory=list)


def workbook_records(file: Path, known: Collection[str], wanted: str | None) -> list[Record]:
    """The rows of the wanted sheet, or of the first visible one that has a header."""
    try:
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            for source in _candidates(file, book, wanted):
                sheet = _read(source)
                tops = list(sheet.rows)[:TITLE_LINES]
                if start := next((number for number in tops if is_header(sheet.rows[number], known)), None):
                    others = [one.title for one in book.worksheets if one is not source and _has_cells(one)]
                    if others and wanted is None:
                        names = listed([repr(name) for name in others])
                        log.warning(
                            "%s: the sheet %r is read, and not %s. data.sheet picks one.", file, source.title, names
                        )
                    return _records(file, sheet, start)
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

    def parse_cell(self, element: Any) -> dict[str, Any] | None:
        if len(element) == 0 and element.get("r") is None:
            self.col_counter += 1
        if len(element) == 0:
            return None
        cell: dict[str, Any] = super().parse_cell(element)
        formula = element.find(FORMULA_TAG)
        is_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
        if cell["value"] is None and formula is not None and not is_empty_text:
            cell |= {"value": f"={formula.text or ''}", "data_type": "f"}
        return None if cell["value"] is None else cell


def _parser(source: Any, stream: Any) -> _Parser:
    book = source.parent
    return _Parser(stream, source._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)


def _has_cells(source: Any) -> bool:
    with source._get_source() as stream:
        return any(any(cells) for _, cells in _parser(source, stream).parse())


def _read(source: Any) -> _Sheet:
    sheet = _Sheet()
    with source._get_source() as stream:
        parser = _parser(source, stream)
        for number, cells in parser.parse():
            for cell in filter(None, cells):
                sheet.rows.setdefault(number, {})[cell["column"]] = _value(ReadOnlyCell(source, **cell))
                if cell["data_type"] == "f":
                    sheet.uncomputed.append(address(number, cell["column"]))
            if parser.row_dimensions.pop(str(number), {}).get("hidden") in ("1", "true"):
                sheet.hidden.append(number)
    sheet.merged = list(parser.merged_cells.mergeCell) if parser.merged_cells else []
    return sheet


def _value(cell: Any) -> Any:
    if cell.data_type == "e":
        return BadCell(f"cell {cell.coordinate} shows the error {cell.value}. Correct it.")
    if isinstance(cell.value, str | bool):
        return cell.value
    code = cell.style_array.numFmtId
    try:
        if code < BUILTIN_FORMATS_MAX_SIZE and code not in BUILTIN_FORMATS:
            raise ValueError(f"number {code}, which depends on the country")
        return shown(cell.value, cell.number_format)
    except ValueError as error:
        return BadCell(f"cell {cell.coordinate} has a format that cannot be read ({error}). Format it as text.")


def _records(file: Path, sheet: _Sheet, start: int) -> list[Record]:
    numbers, header = [number for number in sheet.rows if number > start], sheet.rows[start]
    for area in sheet.merged:
        value = sheet.rows.get(area.min_row, {}).get(area.min_col)
        if area.min_row > start and value is not None:
            covered = {column: value for column in header if area.min_col <= column <= area.max_col}
            for number in numbers[bisect_left(numbers, area.min_row) : bisect_right(numbers, area.max_row)]:
                sheet.rows[number] |= covered
    if hidden := [str(number) for number in sheet.hidden if number in sheet.rows]:
        log.warning("%s: hidden rows are read too: %s. Delete them to leave them out.", file, listed(hidden))
    if sheet.uncomputed:
        log.warning(
            "%s: formulas that were never computed are read as text: %s. Open the file in a spreadsheet and save it.",
            file,
            listed(sheet.uncomputed),
        )
    return grid_records(file, "row", (start, header), ((number, sheet.rows[number]) for number in numbers))
