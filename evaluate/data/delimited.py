"""Reads and writes CSV as spreadsheets do: a header row, with rows of cells under it."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluate.data.records import MAX_ROW, TOO_LONG, Record, column_name, is_too_long, listed, refuse
from evaluate.errors import UserError
from evaluate.files import decoded_lines, read_bytes

log = logging.getLogger(__name__)
TITLE_LINES = 30
"""How far down the header is looked for."""

Cells = Mapping[int, Any]
"""A row's cells by column, counted from 1."""
_GUARDED = re.compile(r"'*[=+\-@\t\r]")
"""Cells that a spreadsheet would run as a formula, unless an apostrophe goes first."""


def header_names(cells: Cells) -> dict[int, str]:
    names = {column: column_name(str(cell)) for column, cell in sorted(cells.items())}
    return {column: name for column, name in names.items() if name}


def is_header(cells: Cells, known: Collection[str], least: int = 2) -> bool:
    """A title is told from a header by having one cell."""
    names = header_names(cells).values()
    return len(names) >= least and any(name in known for name in names)


def no_header(where: str, known: Collection[str]) -> UserError:
    return UserError(
        f"{where} has no header row with any of: {', '.join(known)}. Add one, or give your own names, such as "
        "data.columns.image=photo."
    )


def grid_records(file: Path, unit: str, header: tuple[int, Cells], rows: Iterable[tuple[int, Cells]]) -> list[Record]:
    """No record for a blank row, or for a header that is repeated. Cells under no name are named in a warning."""
    names = header_names(header[1])
    spelled = list(names.values())
    if len(set(spelled)) < len(spelled):
        twice = next(name for name in spelled if spelled.count(name) > 1)
        raise UserError(f"{file}, {unit} {header[0]}: the column {twice} appears twice. Rename or remove one.")
    records, left_out, first = [], [], min(names)
    for number, cells in rows:
        filled = {column: text for column, cell in cells.items() if (text := str(cell).strip())}
        named = {column: text.lower() for column, text in filled.items() if column in names}
        index = {column for column, text in filled.items() if column < first and text.isdecimal()}  # as pandas writes
        left_out += [address(number, column) for column in filled if column not in {*names, *index}]
        if named and named != names:
            records.append(Record(f"{unit} {number}", {name: cells.get(column) for column, name in names.items()}))
    if left_out:
        log.warning("%s: cells under no column name are left out: %s. Name their column.", file, listed(left_out))
    return records


def address(row: int, column: int) -> str:
    """Such as D2."""
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(min(column, 18278))}{row}"


def delimited_records(file: Path, known: Collection[str], encoding: str | None) -> list[Record]:
    lines = list(decoded_lines(file, read_bytes(file), encoding))
    refuse(file, [f"line {number}: {TOO_LONG}" for number, line in enumerate(lines, 1) if is_too_long(line)])
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW, *map(len, lines)))
    start, delimiter, header = _header(file, lines, known)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[tuple[int, Cells]] = []
    columns, faults = max(header_names(header)), dict[int, str]()
    while True:
        number = start + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            faults[number] = f'not valid CSV ({error}). Close each quote, and write " inside as "".'
            continue
        if cells is None:
            broken = [Record(f"line {number}", {}, fault) for number, fault in faults.items()]
            return grid_records(file, "line", (start, header), rows) + broken
        if any(cell.strip() for cell in cells[len(header) :]):
            faults[number] = f"more cells than columns. Put quotes around text with {delimiter!r}."
        elif len(cells) < columns and any(cell.strip() for cell in cells):
            faults[number] = f"{len(cells)} cells for {columns} columns. Give each, an empty one by its {delimiter!r}."
        else:
            rows.append((number, dict(enumerate(map(_unguarded, cells), 1))))


def _header(file: Path, lines: Sequence[str], known: Collection[str]) -> tuple[int, str, Cells]:
    """The header's line number, its delimiter and its cells. A file of one column is the last resort."""
    for least in (2, 1):
        for number, line in enumerate(lines[:TITLE_LINES], 1):
            for delimiter in ",;\t|":
                cells = dict(enumerate(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1))
                if is_header(cells, known, least):
                    return number, delimiter, cells
    raise no_header(str(file), known)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _GUARDED.match(cell) else cell


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """For a spreadsheet, which needs the byte order mark to take it for UTF-8. It reads back as the same rows."""

    def cell(value: Any) -> str:
        if value is None:
            return ""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return f"'{text}" if _GUARDED.match(text) else text

    names, buffer = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    csv.writer(buffer).writerows([map(cell, names), *([cell(row.get(name)) for name in names] for row in rows)])
    return "\ufeff" + buffer.getvalue()
