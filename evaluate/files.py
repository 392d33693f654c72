"""Reading text, writes that leave either the old file or the whole new one, and stable hashes."""

import codecs
import csv
import hashlib
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from evaluate.errors import UserError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_GUARDED = re.compile(r"'*[=+\-@\t\r]")
"""Cells that a spreadsheet would run as a formula, unless an apostrophe goes first."""
_REMEDY = (
    'Save the file as UTF-8 (in Excel, as "CSV UTF-8"). Or, for a file of rows, name its encoding, such as '
    "data.encoding=cp1252, gbk or shift_jis."
)


def read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise UserError(f"{file} {cause}. Check the path.") from None


def decoded_lines(file: Path, data: bytes, encoding: str | None = None) -> Iterator[str]:
    """Yields each line with its \\n. The encoding is what a byte-order mark says, or `encoding`, or else UTF-8."""
    taken = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding or "utf-8")
    try:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), taken, "surrogateescape"), 1):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise UserError(f"{file}, line {number}: not text in {taken}. {_REMEDY}")
            yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise UserError(f"{file} is not text in {taken}. {_REMEDY}") from None


def read_text(file: Path) -> str:
    return "".join(decoded_lines(file, read_bytes(file)))


def read_json(file: Path) -> Any:
    return parsed_json(file, read_text(file))


def parsed_json(file: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{file} has a number that is too long, or lists nested too deeply. Correct it.") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Moves the file to the first free name such as notes.1.txt, and returns that."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def json_lines(rows: Any) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def digest(value: Any) -> str:
    """Returns the SHA-256 of bytes, or of a JSON value whatever the order of its keys."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()


def unguarded(cell: str) -> str:
    """Removes the apostrophe that `csv_text` puts before what looks like a formula."""
    return cell[1:] if cell.startswith("'") and _GUARDED.match(cell) else cell


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Writes CSV that reads back as the same rows. A spreadsheet needs the byte order mark to take it for UTF-8."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(_csv_cell(name) for name in names)
    for row in rows:
        writer.writerow(_csv_cell(row.get(name)) for name in names)
    return "\ufeff" + buffer.getvalue()


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _GUARDED.match(text) else text
