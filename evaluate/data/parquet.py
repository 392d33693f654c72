"""Reads Parquet files, and the shards of a data set as Hugging Face and Spark write them."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from evaluate.data.records import Record, listed, to_record
from evaluate.data.sample import SPLIT_NAMES, SPLITS
from evaluate.errors import UserError

log = logging.getLogger(__name__)
ALL_SHARDS = "*.parquet"
"""As a file's name, it stands for the shards in its folder and below."""
_SPLIT = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test[_-]?dev|test[ab]?)(?![a-z])")
_NUMBERED = re.compile(r"\d{3,}|(part|shard|chunk|batch)[_.-]?\d")


def shards(pattern: Path) -> list[Path]:
    found = pattern.parent.rglob(pattern.name) if pattern.name == ALL_SHARDS else pattern.parent.glob(pattern.name)
    hidden = re.compile(r"(^|/)[._]")
    files = [
        file for file in found if file.is_file() and not hidden.search(file.relative_to(pattern.parent).as_posix())
    ]
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(12), str(file)))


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
    named = {file: _split_in(file.relative_to(pattern.parent)) for file in shards(pattern)}
    if not named:
        raise UserError(f"No file matches {pattern}. Check the path.")
    several = len(set(named.values())) > 1
    files = list(named)
    if several:
        files.sort(key=lambda file: ("", *SPLITS).index(SPLIT_NAMES.get(named[file], "test")))
        if wanted != "train" and wanted in named.values():  # train is needed whole, to take other splits from it
            files = [file for file in files if named[file] == wanted]
    log.info("Reading %s.", listed([file.name for file in files], 3))
    for file in files:
        for record in parquet_records(file, f"{file.relative_to(pattern.parent)}, "):
            if several and named[file]:
                record.fields.setdefault("split", SPLIT_NAMES.get(named[file], "test"))
                record.fields.setdefault("subset", named[file])
            yield record


def _split_in(name: Path) -> str:
    found = _SPLIT.findall(name.as_posix().lower())
    return found[-1] if found else ""


def parquet_records(file: Path, prefix: str = "") -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield to_record(f"{prefix}row {number}", row)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a Parquet file ({error}). Write it again.") from None
