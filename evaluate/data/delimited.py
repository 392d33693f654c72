"""Reads and writes CSV as spreadsheets do."""

import csv
import io
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluate.data.grids import TITLE_LINES, Cells, grid_records, header_names, is_header, no_header
from evaluate.data.records import MAX_ROW, TOO_LONG, Record, is_too_long, refuse
from evaluate.data.text import decoded_lines, read_bytes

_GUARDED = re.compile(r"'*[=+\-@\t\r]")
"""Cells that a spreadsheet would run as a formula, unless an apostrophe goes first."""


def delimited_records(file: Path, known: Collection[str], encoding: str | None) -> list[Record]:
    lines = list(decoded_lines(file, read_bytes(file), encoding))
    refuse(file, [f"line {number}: {TOO_LONG}" for number, line in enumerate(lines, 1) if is_too_long(line)])
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW, *map(len, lines)))
    start, delimiter, header = _header(file, lines, known)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[tuple[int, Cells]] = []
    broken: list[Record] = []
    columns = max(header_names(header))
    while True:
        number = start + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fault = f'not valid CSV ({error}). Close each quote, and write " inside as "".'
            broken.append(Record(f"line {number}", {}, fault))
            continue
        if cells is None:
            return grid_records(file, "line", (start, header), rows) + broken
        if any(cell.strip() for cell in cells[len(header) :]):
            fault = f"more cells than columns. Put quotes around text with {delimiter!r}."
            broken.append(Record(f"line {number}", {}, fault))
        elif len(cells) < columns and any(cell.strip() for cell in cells):
            fault = f"{len(cells)} cells for {columns} columns. Give each, an empty one by its {delimiter!r}."
            broken.append(Record(f"line {number}", {}, fault))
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
