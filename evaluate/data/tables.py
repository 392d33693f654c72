"""Reads a file of rows, as people and other tools save them, into records. A task's reader imports from here."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.data.cells import cell_value, flag_of
from evaluate.data.class_labels import with_class_names
from evaluate.data.json_rows import json_records
from evaluate.data.layouts import in_our_layout
from evaluate.data.paths import unpacked
from evaluate.data.records import IN_MEMORY, Columns, Reading, Record, column_name, listed, to_record
from evaluate.data.sample import SPLIT_NAMES, SPLITS
from evaluate.errors import UserError

log = logging.getLogger(__name__)
ALL_SHARDS = "*.parquet"
"""As a file's name, it stands for the shards in its folder and below."""
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test[_-]?dev|test[ab]?)(?![a-z])")
_NUMBERED = re.compile(r"\d{3,}|(part|shard|chunk|batch)[_.-]?\d")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
_METADATA = ("dataset_info.json", "dataset_infos.json")
_LEFTOVERS = ("~$", "._")
"""Excel and macOS leave files whose names start like this beside the real one."""
_CHAT_COLUMNS = ("messages", "conversations", "custom_id")


def shards(pattern: Path) -> list[Path]:
    """Lists the files that match, with 2 before 10. Those in hidden folders, or in such as _temporary, are left out."""
    folder = pattern.parent
    found = folder.rglob(pattern.name) if pattern.name == ALL_SHARDS else folder.glob(pattern.name)

    def is_hidden(file: Path) -> bool:
        return any(part.startswith((".", "_")) for part in file.relative_to(folder).parts)

    def with_padded_numbers(file: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(12), str(file))

    return sorted((file for file in found if not is_hidden(file) and file.is_file()), key=with_padded_numbers)


def are_one_data_set(files: list[Path], folder: Path) -> bool:
    """Whether their paths differ only in a split's name and a shard's number."""
    families = set()
    for file in files:
        name = file.relative_to(folder).as_posix().lower()
        if len(files) > 1 and not (_NUMBERED.search(file.name) or _SPLIT.search(name)):
            return False
        parent, _, stem = _SPLIT.sub("", name).rpartition("/")
        families.add((parent, re.sub(r"\d.*", "", stem)))
    return len(families) == 1


def shard_records(pattern: Path, wanted: str) -> Iterator[Record]:
    """Where the shards are of several splits, their names give the rows' `split`, and only the wanted one is read."""
    folder = pattern.parent
    subset_of = {file: _subset_in(file.relative_to(folder)) for file in shards(pattern)}
    if not subset_of:
        raise UserError(f"No file matches {pattern}. Check the path.")
    has_splits = len(set(subset_of.values())) > 1
    files = list(subset_of)
    if has_splits:
        files.sort(key=lambda file: ("", *SPLITS).index(_split_of(subset_of[file])))
        if wanted != "train" and wanted in subset_of.values():  # train is needed whole, to take other splits from it
            files = [file for file in files if subset_of[file] == wanted]
    log.info("Reading %s.", listed([file.name for file in files], 3))
    for file in files:
        subset = subset_of[file]
        for record in parquet_records(file, f"{file.relative_to(folder)}, "):
            if has_splits and subset:
                record.fields.setdefault("split", _split_of(subset))
                record.fields.setdefault("subset", subset)
            yield record


def _subset_in(path: Path) -> str:
    """Returns the last name of a split in the path, such as val or testdev, or ""."""
    names = _SPLIT.findall(path.as_posix().lower())
    return names[-1] if names else ""


def _split_of(subset: str) -> str:
    return SPLIT_NAMES.get(subset, "test")


def parquet_records(file: Path, prefix: str = "") -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(with_class_names(rows, table.schema_arrow), 1):
            yield to_record(f"{prefix}row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a Parquet file ({error}). Write it again.") from None


def data_file(path: Path, preferred: Sequence[Path] = ()) -> Path:
    """Returns the file itself, or the one data file in a folder or in its data/, or a name for its Parquet shards."""
    if not path.is_dir():
        return path
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.is_file())
    found = preferred or [file for file in files if file.name not in _METADATA and not file.name.startswith(_LEFTOVERS)]
    if len(found) == 1:
        return found[0]
    if all(file.suffix == ".parquet" for file in found):
        found = shards(path / ALL_SHARDS)
        if are_one_data_set(found, path):
            return path / ALL_SHARDS
    if not found and (path / "data").is_dir():
        return data_file(path / "data")
    names = listed([str(file.relative_to(path)) for file in found]) or "no data file"
    raise UserError(f"{path} holds {names}. Set data.path to the one file to use, or to the folder of its shards.")


def read_records(file: Path, known: Collection[str], columns: Columns | None = None) -> list[Record]:
    """Reads the rows of a file, under our names. A sheet's header is its first row with a `known` column name."""
    reading = columns if isinstance(columns, Reading) else Reading()
    theirs = {column_name(ours): column_name(name) for ours, name in (columns or {}).items()}
    records = []
    present: dict[str, None] = {}
    for record in in_our_layout(_records(file, [*theirs.values(), *known, *_CHAT_COLUMNS], reading)):
        present |= dict.fromkeys(record.fields)
        slots = {ours: _slot(record.fields, name) for ours, name in theirs.items()}
        present |= {theirs[ours]: None for ours, slot in slots.items() if slot.key in slot.holder}
        _move_to_our_columns(record.fields, slots)
        image = record.fields.get("image")
        if reading.cache_dir and isinstance(image, dict) and isinstance(image.get("bytes"), bytes):
            record.fields["image"] = unpacked(reading.cache_dir, image["bytes"], image.get("path"))
        records.append(record)
    for ours, name in theirs.items():
        if present and name not in present:
            raise UserError(f"data.columns.{ours}: {file} has no column {name!r}. It has: {listed([*present], 30)}.")
    return records


@dataclass(frozen=True, slots=True)
class _Slot:
    """Where a row has a cell, or would have it: in the row itself, or in an object inside it."""

    holder: dict[str, Any]
    key: str


def _slot(fields: dict[str, Any], path: str) -> _Slot:
    """Finds a column in a row. A path such as metadata.site leads into objects."""
    keys = {column_name(str(key)): key for key in fields}
    first, _, rest = path.partition(".")
    if path not in keys and rest and first in keys:
        key = keys[first]
        if isinstance(fields[key], str) and fields[key].startswith("{"):
            with suppress(ValueError):  # then it is text, and the column is reported as missing
                fields[key] = cell_value(fields[key], first)
        if isinstance(fields[key], dict):
            return _slot(fields[key], rest)
    return _Slot(fields, keys.get(path, path))


def _move_to_our_columns(fields: dict[str, Any], slots: dict[str, _Slot]) -> None:
    """`slots` says, for each of our columns, where the user's file has it."""
    cells = {ours: slot.holder.get(slot.key) for ours, slot in slots.items()}
    for ours, slot in slots.items():
        if ours != "group":  # which only borrows a column, such as the image's or the id's
            slot.holder.pop(slot.key, None)
    if "private" in cells and flag_of(fields.get("private")):  # a second mark takes none away
        del cells["private"]
    fields.update(cells)


def _records(file: Path, known: Collection[str], reading: Reading) -> Iterable[Record]:
    suffix = file.suffix.lower()
    if reading.sheet is not None and suffix != ".xlsx":
        raise UserError(f"data.sheet is for an .xlsx file, which {file} is not. Leave it out.")
    if file == IN_MEMORY:
        return reading.in_memory
    if suffix == ".parquet" and file.is_file():
        return parquet_records(file)
    if suffix == ".parquet" and "*" in file.name:
        return shard_records(file, reading.split)
    if suffix not in SUFFIXES and file.exists():
        raise UserError(f"{file} is not a {', '.join(SUFFIXES)} file. Save it as one of these.")
    if suffix not in (".csv", ".tsv", ".xlsx") or not file.is_file():
        return json_records(file, known, reading.encoding)
    from evaluate.data.spreadsheets import delimited_records, workbook_records  # openpyxl is slow to import

    if suffix == ".xlsx":
        return workbook_records(file, known, reading.sheet)
    return delimited_records(file, known, reading.encoding)
