"""Turns a file's bytes into text."""

import codecs
import io
import json
import re
from collections.abc import Iterator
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
    """Each line, ending in \\n. The encoding is what a byte-order mark says, or else `encoding`, or else UTF-8."""
    taken = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding or "utf-8")
    try:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), taken, "surrogateescape"), 1):
            if ("\0" in line or not line.isascii()) and _NOT_TEXT.search(line):
                raise UserError(f"{file}, line {number}: not text in {taken}. {_REMEDY}")
            yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise UserError(f"{file} is not text in {taken}. {_REMEDY}") from None


def read_text(file: Path, encoding: str | None = None) -> str:
    return "".join(decoded_lines(file, read_bytes(file), encoding))


def read_json(file: Path) -> Any:
    return parsed_json(file, read_text(file))


def parsed_json(file: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{file} has a number that is too long, or lists nested too deeply. Correct it.") from None
