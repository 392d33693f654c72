"""Turns a file's bytes into text."""

import codecs
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from evaluate.errors import UserError

log = logging.getLogger(__name__)
_ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256
    cp874 cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r""".split()
"""What spreadsheets and editors write. Offered all that it knows, chardet takes small Western files for others."""
_UNDECODED = re.compile("[\udc80-\udcff]")
_REMEDY = "Save the file as UTF-8, or for data.path set data.encoding."


def read_lines(file: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line, ending in \\n whatever the file's own endings. An encoding that is not given or UTF-8 is announced."""
    try:
        with file.open("rb") as stream:
            data = stream.read()
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise UserError(f"{file} {cause}. Check the path.") from None
    taken = (
        encoding or chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)["encoding"] or "utf-8"
    )
    announce = not encoding and codecs.lookup(taken).name not in ("ascii", "utf-8", "utf-8-sig")
    example = ""
    try:
        for number, line in enumerate(io.TextIOWrapper(io.BytesIO(data), taken, "surrogateescape"), 1):
            if not line.isascii() and _UNDECODED.search(line):
                raise UserError(f"{file}, line {number}: not text in {taken}, as the file was taken to be. {_REMEDY}")
            if announce and not example and (found := re.search(r"\w{0,10}[^\x00-\x7f].{0,20}", line)):
                example = f", so line {number} has {found[0]!r}"
            yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise UserError(f"{file} is not text in {taken}. {_REMEDY}") from None
    if announce:
        log.warning("%s is read as %s%s. Is that wrong? %s", file, taken, example, _REMEDY)


def read_text(file: Path, encoding: str | None = None) -> str:
    return "".join(read_lines(file, encoding))


def read_json(file: Path) -> Any:
    return parsed_json(file, read_text(file))


def parsed_json(file: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{file} has a number that is too long, or lists nested too deeply. Correct it.") from None
