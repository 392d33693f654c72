"""Reads JSON Lines, JSON and CSV files, as people and spreadsheets save them, into records."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SHOWN = 50


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Such as "line 7"."""
    fields: dict[str, Any]
    problem: str = ""
    """Why the row could not be parsed, so that it can be listed with the other bad rows."""


@dataclass(frozen=True, slots=True)
class Table:
    """Records in our own layout, and the folder that their image paths start from."""

    file: Path
    records: list[Record]
    images: Path


def refuse(file: Path, problems: list[str]) -> None:
    """List all bad rows at once."""
    if problems:
        more = [f"... and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UserError("\n  ".join([f"{file} has {count}:", *problems[:_SHOWN], *more]))


def read_text(file: Path) -> str:
    try:
        data = file.read_bytes()
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise UserError(f"{file} {cause}. Check the path.") from None
    encodings = ["utf-8-sig", "cp1252"]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings:
        try:
            return re.sub(r"\r\n?", "\n", data.decode(encoding)).removesuffix("\x1a")
        except UnicodeDecodeError:
            continue
    raise UserError(f"{file} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")


def read_json(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from None


def read_records(file: Path, known: Collection[str]) -> list[Record]:
    """The rows of a file. A CSV's header is its first row with one of the `known` column names."""
    text, suffix = read_text(file), file.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return _delimited(file, text, known)
    if suffix not in SUFFIXES:
        raise UserError(f"{file} is not a {', '.join(SUFFIXES)} file. Save it as one of these.")
    if text.lstrip().startswith("["):
        return item_records(read_json(file))
    return [_json_line(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def item_records(items: Iterable[Any]) -> list[Record]:
    return [_record(f"item {number}", item) for number, item in enumerate(items, 1)]


def _json_line(number: int, line: str) -> Record:
    try:
        return _record(f"line {number}", json.loads(line))
    except json.JSONDecodeError as error:
        return Record(f"line {number}", {}, f"not valid JSON ({error.msg}). Write one whole object on each line.")


def _record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'not an object. Write each row as {"image": ..., "instruction": ...}.')
    return Record(place, {_column(name): cell for name, cell in value.items()})


def _column(name: str) -> str:
    return name.strip().strip("\ufeff\u200b").lower()


def _delimited(file: Path, text: str, known: Collection[str]) -> list[Record]:
    lines = text.split("\n")
    headers = (
        (number, delimiter, names)
        for number, line in enumerate(lines[:30])
        for delimiter in ",;\t|"
        if len(names := [_column(n) for n in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]) > 1
        and any(name in known for name in names)
    )
    if (found := next(headers, None)) is None:
        raise UserError(f"{file} has no header row. Add one that names the columns, such as {', '.join(known)}.")
    start, delimiter, names = found
    if twice := sorted({name for name in names if name and names.count(name) > 1}):
        raise UserError(f"{file}, line {start + 1}: the column {twice[0]} appears twice. Rename or remove one.")
    body = io.StringIO("\n".join(lines[start + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    records: list[Record] = []
    while True:
        place = f"line {start + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            records.append(Record(place, {}, f'not valid CSV ({error}). Close each quote, and write " inside as "".'))
            continue
        if cells is None:
            return records
        if any(cell.strip() for cell in cells[len(names) :]):
            records.append(Record(place, {}, f"more cells than columns. Put quotes around text with {delimiter!r}."))
        elif any(cell.strip() for cell in cells) and [_column(cell) for cell in cells] != names:
            records.append(Record(place, {name: cell for name, cell in zip(names, cells, strict=False) if name}))
