"""What a sheet and a CSV file share: a header row, with rows of cells under it."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from evaluate.data.records import Record, column_name, listed
from evaluate.errors import UserError

log = logging.getLogger(__name__)
TITLE_LINES = 30
"""How far down the header is looked for."""

Cells = Mapping[int, Any]
"""A row's cells by column, counted from 1."""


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
        for column in filled.keys() - names.keys():
            is_index = column < first and filled[column].isdecimal()  # as pandas writes it
            if not is_index:
                left_out.append((number, column))
        if named and named != names:
            records.append(Record(f"{unit} {number}", {name: cells.get(column) for column, name in names.items()}))
    if left_out:
        addresses = listed([address(*cell) for cell in sorted(left_out)])
        log.warning(
            "%s: cells under no column name are left out: %s. Name their column, or move them.", file, addresses
        )
    return records


def address(row: int, column: int) -> str:
    """Such as D2."""
    from openpyxl.utils import get_column_letter

    return f"{get_column_letter(min(column, 18278))}{row}"
