"""Turns rows that a program holds into the plain values that a file would give. Imports neither pandas nor datasets."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from evaluate.data.images import as_png, file_bytes
from evaluate.data.records import Record, to_record
from evaluate.errors import UserError

_KINDS = "a list of dicts, a pandas DataFrame or a Hugging Face Dataset"


def records_of(rows: Iterable[Any]) -> list[Record]:
    """A record for each row, with images as paths or bytes. The rows and their cells are left as they are."""
    cells, records = _Cells(), []
    for index, row in enumerate(_each_row(rows)):
        place = f"row {index + 1} (index {index})"
        try:
            records.append(to_record(place, cells.plain(row)))
        except (OSError, ValueError, UserError) as error:
            records.append(Record(place, {}, f"an image cannot be read ({error}). Pass it open, or pass its path."))
    return records


def _each_row(rows: Any) -> Iterator[Any]:
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))[:200]
        raise UserError(f"rows is a {type(rows).__name__} with the keys {keys}. Pass {_KINDS}, such as one split.")
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise UserError(f"rows is of the type {type(rows).__name__}. Pass {_KINDS}.")
    if hasattr(rows, "itertuples"):
        return _frame_rows(rows)
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom":
        batches = rows.with_format("arrow").iter(256)  # which leaves each image as the bytes of its file
        return (row for batch in batches for row in batch.to_pylist())
    return iter(rows)


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """An index with a name is a column, as in the frame's file."""
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(named)
    if twice := list(frame.columns[frame.columns.duplicated()]):
        raise UserError(f"rows has the column {twice[0]} twice. Rename or remove one.")
    columns = [frame[name].array for name in frame.columns]
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


class _Cells:
    """Reads each image object once, however many rows share it."""

    def __init__(self) -> None:
        self._images: dict[int, tuple[Any, bytes]] = {}

    def plain(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3:
            return as_png(Image.fromarray(value))
        if isinstance(value, np.floating):
            value = float(str(value))  # 0.1 in 32 bits stays 0.1
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(name): self.plain(one) for name, one in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(one) for one in value]
        if isinstance(value, set | frozenset):
            return [self.plain(one) for one in sorted(value, key=str)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, bytearray | memoryview):
            return bytes(value)
        if isinstance(value, Image.Image) or hasattr(value, "read"):
            return self._image(value)
        if type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and np.isnan(value)):
            return None
        return value

    def _image(self, image: Any) -> bytes:
        if id(image) not in self._images:
            data = as_png(image) if isinstance(image, Image.Image) else file_bytes(image)
            self._images[id(image)] = image, data  # held, so that no other object takes its id
        return self._images[id(image)][1]
