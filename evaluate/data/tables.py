"""Reads files of rows, as people and spreadsheets save them, into records."""

import codecs
import csv
import functools
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.data.workbooks import parquet_rows, sheets
from evaluate.errors import UserError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
MAX_ROW = 5_000_000
"""Characters in a row of a text file."""
_SHOWN = 200
_TITLE_LINES = 30
_TOO_LONG = f"the row has over {MAX_ROW:,} characters. Keep images in files of their own."
_GUARDED = re.compile(r"'*[=+\-@\t\r]")
"""Cells that a spreadsheet would run as a formula, unless an apostrophe goes first."""

Columns = Mapping[str, str]
"""The user's name for each of our columns."""


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Such as "line 7"."""
    fields: dict[str, Any]
    problem: str = ""
    """Why the row could not be parsed, so that it can be listed with the other bad rows."""
    setting: Any = None
    """What the task's reader found for the row in other files."""


@dataclass(frozen=True, slots=True)
class Table:
    """Records in our own layout, and the folder that their image paths start from."""

    file: Path
    records: list[Record]
    images: Path


IN_MEMORY = Path("<rows>")
"""Stands where a file would, for rows that a program passed."""


class Reading(dict[str, str]):
    """The `Columns` that `load` gives a task's reader, with what else `read_records` must know of the source."""

    def __init__(self, columns: Columns, in_memory: Sequence[Record] = ()) -> None:
        super().__init__(columns)
        self.in_memory = in_memory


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
    except (ValueError, RecursionError):
        raise UserError(f"{file} has a number that is too long, or lists nested too deeply. Correct it.") from None


def data_file(path: Path, preferred: Sequence[Path] = ()) -> Path:
    """The file itself, or the one data file in a folder."""
    if not path.is_dir():
        return path
    found = preferred or sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES)
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "no data file"
        raise UserError(f"{path} holds {names}. Set data.path to the one file to use.")
    return found[0]


def read_records(file: Path, known: Collection[str], columns: Columns | None = None) -> list[Record]:
    """The rows of a file, under our names. A sheet's header is its first row with a `known` column name."""
    theirs = {_column(name): ours for ours, name in (columns or {}).items()}
    reading = columns if isinstance(columns, Reading) else Reading(columns or {})
    records = list(reading.in_memory) if file == IN_MEMORY else _records(file, [*theirs, *known])
    present = dict.fromkeys(name for record in records for name in record.fields) if theirs else {}
    if present and (absent := [name for name in theirs if name not in present]):
        raise UserError(
            f"data.columns.{theirs[absent[0]]}: {file} has no column {absent[0]!r}. It has: {', '.join(present)}."
        )
    for record in records if theirs else ():
        record.fields.update({ours: record.fields.pop(name, None) for name, ours in theirs.items()})
    return records


def _records(file: Path, known: Collection[str]) -> list[Record]:
    suffix = file.suffix.lower()
    if suffix == ".parquet" and file.is_file():
        return [to_record(f"row {number}", row) for number, row in enumerate(parquet_rows(file), 1)]
    if suffix == ".xlsx" and file.is_file():
        return _workbook(file, known)
    if suffix not in SUFFIXES and file.exists():
        raise UserError(f"{file} is not a {', '.join(SUFFIXES)} file. Save it as one of these.")
    text = read_text(file)
    if suffix in (".csv", ".tsv"):
        return _delimited(file, text, known)
    if text.lstrip().startswith("["):
        return item_records(read_json(file))
    return [_json_line(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def cell_value(cell: Any, column: str) -> Any:
    """A list or an object, which a spreadsheet holds as JSON text. Raises ValueError."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"{column} is {cell[:60]!r}, which is not JSON. Write it as a JSON list.") from None


def item_records(items: Iterable[Any]) -> list[Record]:
    return [to_record(f"item {number}", item) for number, item in enumerate(items, 1)]


def _json_line(number: int, line: str) -> Record:
    if len(line) > MAX_ROW:
        return Record(f"line {number}", {}, _TOO_LONG)
    try:
        return to_record(f"line {number}", json.loads(line))
    except json.JSONDecodeError as error:
        return Record(f"line {number}", {}, f"not valid JSON ({error.msg}). Write one whole object on each line.")
    except (ValueError, RecursionError):
        return Record(f"line {number}", {}, "a number is too long, or lists are nested too deeply. Correct it.")


def to_record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'not an object. Write each row as {"image": ..., "instruction": ...}.')
    return Record(place, {_column(name): cell for name, cell in value.items()})


@functools.lru_cache(maxsize=1024)
def _column(name: str) -> str:
    return name.strip().strip("\ufeff\u200b").lower()


def _header(file: Path, candidates: Iterable[tuple[int, str, list[str]]], known: Collection[str]) -> Any:
    """The first of the candidates with a known name: its line's index, its delimiter and its names."""
    for number, delimiter, cells in candidates:
        names = [_column(cell) for cell in cells]
        if sum(map(bool, names)) > 1 and any(name in known for name in names):
            if twice := sorted({name for name in names if name and names.count(name) > 1}):
                raise UserError(
                    f"{file}, line {number + 1}: the column {twice[0]} appears twice. Rename or remove one."
                )
            return number, delimiter, names
    return None


def _no_header(file: Path, known: Collection[str]) -> UserError:
    return UserError(
        f"{file} has no header row with any of: {', '.join(known)}. Add one, or give your own names, such as "
        "data.columns.image=photo."
    )


def _cells(place: str, names: list[str], cells: Sequence[Any]) -> list[Record]:
    """No record for a blank row, or for a header that is repeated."""
    texts = ["" if cell is None else str(cell).strip() for cell in cells]
    if not any(texts) or (texts[0].lower() == names[0] and [text.lower() for text in texts] == names):
        return []
    return [Record(place, {name: cell for name, cell in zip(names, cells, strict=False) if name})]


def _workbook(file: Path, known: Collection[str]) -> list[Record]:
    """The first sheet that has a header."""
    for rows in sheets(file):
        tops = ((n, "", ["" if c is None else str(c) for c in row]) for n, row in enumerate(rows[:_TITLE_LINES]))
        if found := _header(file, tops, known):
            start, _, names = found
            return [r for n, row in enumerate(rows[start + 1 :], start + 2) for r in _cells(f"row {n}", names, row)]
    raise _no_header(file, known)


def _delimited(file: Path, text: str, known: Collection[str]) -> list[Record]:
    lines = text.split("\n")
    refuse(file, [f"line {number}: {_TOO_LONG}" for number, line in enumerate(lines, 1) if len(line) > MAX_ROW])
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    tops = (
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in ",;\t|"
    )
    if not (found := _header(file, tops, known)):
        raise _no_header(file, known)
    start, delimiter, names = found
    body = (f"{line}\n" for line in lines[start + 1 :])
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
        else:
            records += _cells(place, names, [c[1:] if c[:1] == "'" and _GUARDED.match(c) else c for c in cells])


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """For a spreadsheet, which needs the byte order mark to take it for UTF-8. It reads back as the same rows."""

    def cell(value: Any) -> str:
        text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
        return f"'{text}" if _GUARDED.match(text) else text

    names, buffer = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    csv.writer(buffer).writerows([map(cell, names), *([cell(row.get(name)) for name in names] for row in rows)])
    return "\ufeff" + buffer.getvalue()
