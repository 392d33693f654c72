"""Reads the rows that a program passes: a list of dicts, a pandas DataFrame or a Hugging Face Dataset."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evaluate.data.cells import plain_value
from evaluate.data.class_labels import with_class_names
from evaluate.data.images import bytes_of
from evaluate.data.records import Record, to_record
from evaluate.errors import UserError

_ROWS_PER_BATCH = 256
_KINDS = "a list of dicts, a pandas DataFrame or a Hugging Face Dataset"


def records_of(rows: Iterable[Any]) -> list[Record]:
    """Makes a record of each row, with images as paths or bytes. The rows and their cells are left as they are."""
    bytes_by_id: dict[int, bytes] = {}
    held = []

    def read_once(image: Any) -> bytes:
        if id(image) not in bytes_by_id:
            bytes_by_id[id(image)] = bytes_of(image)
            held.append(image)  # so that no other object takes its id
        return bytes_by_id[id(image)]

    records = []

    for index, row in enumerate(_each_row(rows)):
        place = f"row {index + 1} (index {index})"
        try:
            records.append(to_record(place, plain_value(row, read_once)))
        except (OSError, ValueError, UserError) as error:
            records.append(Record(place, {}, f"an image cannot be read ({error}). Pass it open, or pass its path."))
    return records


def _each_row(rows: Any) -> Iterator[Any]:
    """pandas and datasets need not be installed, so their tables are known by their methods."""
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))[:200]
        raise UserError(f"rows is a {type(rows).__name__} with the keys {keys}. Pass {_KINDS}, such as one split.")
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        raise UserError(f"rows is of the type {type(rows).__name__}. Pass {_KINDS}.")
    if hasattr(rows, "itertuples"):
        return _data_frame_rows(rows)
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom":
        return _hugging_face_rows(rows)
    return iter(rows)


def _hugging_face_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    batches = dataset.with_format("arrow").iter(_ROWS_PER_BATCH)  # which leaves each image as the bytes of its file
    rows = (row for batch in batches for row in batch.to_pylist())
    return with_class_names(rows, dataset.features.arrow_schema)


def _data_frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)  # an index with a name is a column, as in the frame's file
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"rows has the column {twice[0]} twice. Rename or remove one.")
    columns = [_blank_where_missing(frame[name]) for name in frame.columns]
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def _blank_where_missing(column: Any) -> list[Any]:
    """A DataFrame's missing cell is a sheet's empty one, and no null."""
    return ["" if is_missing else cell for cell, is_missing in zip(column.array, column.isna(), strict=True)]
