"""Reads rows from JSON Lines, and from one JSON document."""

import json
import logging
import mmap
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from evaluate.data.records import TOO_LONG, Record, column_name, is_too_long, item_records, listed, to_record
from evaluate.errors import UserError
from evaluate.files import decoded_lines, parsed_json, read_bytes

log = logging.getLogger(__name__)
_CAPTURED = re.compile(rb'\{"id": "[0-9a-f]{32}", "instruction": ')
"""How a row of the proxy's capture begins."""


def json_records(file: Path, known: Collection[str], encoding: str | None) -> list[Record]:
    data = read_bytes(file)
    if (torn := torn_row_at(data)) is not None:
        log.warning("%s: the last line is left out, since serve had not finished writing it.", file)
    lines = list(decoded_lines(file, data[:torn], encoding))
    del data  # so that the file is in memory only twice
    filled = [(number, line) for number, line in enumerate(lines, 1) if line and not line.isspace()]
    if filled and _opens_a_document(file, [line for _, line in filled[:2]]):
        return _document(file, parsed_json(file, "".join(lines)), known)
    records = [_line(number, line) for number, line in filled]
    if len(records) == 1 and not records[0].problem:
        return _document(file, json.loads(filled[0][1]), known, records[0].place)
    return records


def torn_row_at(data: bytes | mmap.mmap) -> int | None:
    """Where the last line of a capture starts, if the proxy was killed in it or is still writing it."""
    start = data.rfind(b"\n") + 1
    if not (_CAPTURED.match(data) or _CAPTURED.match(data, start)) or not data[start:].strip():
        return None
    try:
        json.loads(data[start:])
    except ValueError:
        return start
    return None


def _opens_a_document(file: Path, lines: list[str]) -> bool:
    """Its first line is no whole row. In JSON Lines that would be one bad row, and the next line is a whole one."""
    if len(lines) == 1:
        return file.suffix.lower() == ".json" or lines[0].lstrip().startswith("[")
    if not _line(0, lines[0]).problem:
        return False
    return lines[0].lstrip().startswith("[") or bool(_line(0, lines[1]).problem and not lines[0].rstrip().endswith("}"))


def _line(number: int, line: str) -> Record:
    place = f"line {number}"
    if is_too_long(line):
        return Record(place, {}, TOO_LONG)
    try:
        return to_record(place, _as_row(json.loads(line)))
    except json.JSONDecodeError as error:
        return Record(place, {}, f"not valid JSON ({error.msg}). Write one whole object on each line.")
    except (ValueError, RecursionError):
        return Record(place, {}, "a number is too long, or lists are nested too deeply. Correct it.")


def _as_row(value: Any) -> Any:
    """A list of turns is a request's messages."""
    is_chat = isinstance(value, list) and value and all(isinstance(one, dict) and "role" in one for one in value)
    return {"messages": value} if is_chat and "content" in value[0] else value


def _document(file: Path, content: Any, known: Collection[str], place: str = "item 1") -> list[Record]:
    """A list of rows, an object around one such list, a table as pandas writes it, or one row."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(column_name(name) in known for name in value)

    content = _as_row(content)
    if isinstance(content, list):
        return item_records(map(_as_row, content))
    is_one_row = not isinstance(content, dict) or {"data", "annotations"} <= content.keys()
    if is_one_row or any(isinstance(content.get(name), str) for name in {*known} - {"id"}):
        return [to_record(place, content)]
    lists = {name: value for name, value in content.items() if isinstance(value, list) and value and is_row(value[0])}
    lists = {name: rows for name, rows in lists.items() if "role" not in rows[0] or "content" not in rows[0]}
    if len(lists) > 1:
        raise UserError(f"{file} has several lists of rows: {listed([*lists])}. Keep one, or join them.")
    if lists:
        return item_records(*lists.values())
    if {"columns", "data"} <= content.keys() and isinstance(content["columns"], list):
        names = [str(name) for name in content["columns"]]
        return [
            to_record(f"item {number}", dict(zip(names, cells, strict=True)))
            if isinstance(cells, list) and len(cells) == len(names)
            else Record(f"item {number}", {}, f"not a list of {len(names)} cells. Give one for each column.")
            for number, cells in enumerate(content["data"], 1)
        ]
    values = list(content.values())
    if values and all(isinstance(value, dict) for value in values):
        if is_row(content):
            keys = dict.fromkeys(key for column in values for key in column)
            return item_records({name: column.get(key) for name, column in content.items()} for key in keys)
        if all(map(is_row, values)) and not content.keys() & {"body", "request", "input"}:
            return item_records({"id": key} | row for key, row in content.items())
    are_columns = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if are_columns and is_row(content) and "messages" not in content:
        return item_records(dict(zip(content, cells, strict=True)) for cells in zip(*values, strict=True))
    return [to_record(place, content)]
