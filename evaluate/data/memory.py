"""Turns rows that a program holds into the plain values that a file would give. Imports neither pandas nor datasets."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evaluate.data.images import bytes_of
from evaluate.data.records import Record, plain_value, to_record
from evaluate.errors import UserError

_KINDS = "a list of dicts, a pandas DataFrame or a Hugging Face Dataset"


def records_of(rows: Iterable[Any]) -> list[Record]:
    """A record for each row, with images as paths or bytes. The rows and their cells are left as they are."""
    records, images = [], dict[int, tuple[Any, bytes]]()

    def read_once(image: Any) -> bytes:
        if id(image) not in images:
            images[id(image)] = image, bytes_of(image)  # held, so that no other object takes its id
        return images[id(image)][1]

    for index, row in enumerate(_each_row(rows)):
        place = f"row {index + 1} (index {index})"
        try:
            records.append(to_record(place, plain_value(row, read_once)))
        except (OSError, ValueError, UserError) as error:
            records.append(Record(place, {}, f"an image cannot be read ({error}). Pass it open, or pass its path."))
    return records


def _each_row(rows: Any) -> Iterator[Any]:
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))[:200]
        raise UserError(f"rows is a {type(rows).__name__} with the keys {keys}. Pass {_KINDS}, such as one split.")
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        raise UserError(f"rows is of the type {type(rows).__name__}. Pass {_KINDS}.")
    if hasattr(rows, "itertuples"):
        if named := [name for name in rows.index.names if name is not None and name not in rows.columns]:
            rows = rows.reset_index(named)  # an index with a name is a column, as in the frame's file
        if twice := list(rows.columns[rows.columns.duplicated()]):
            raise UserError(f"rows has the column {twice[0]} twice. Rename or remove one.")
        columns = [rows[name].array for name in rows.columns]
        return (dict(zip(rows.columns, cells, strict=True)) for cells in zip(*columns, strict=True))
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom":
        batches = rows.with_format("arrow").iter(256)  # which leaves each image as the bytes of its file
        return (row for batch in batches for row in batch.to_pylist())
    return iter(rows)
