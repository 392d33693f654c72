"""Reads rows from JSON Lines, and from one JSON document."""

import json
import logging
import mmap
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

from evaluate.data.records import TOO_LONG, Record, column_name, is_too_long, item_records, listed, to_record
from evaluate.errors import UserError
from evaluate.files import decoded_lines, parsed_json, read_bytes

log = logging.getLogger(__name__)
_CAPTURED = re.compile(rb'\{"id": "[0-9a-f]{32}", "instruction": ')
"""Every row of the proxy's capture begins like this."""
_LABEL_STUDIO_KEYS = frozenset({"data", "annotations"})
_REQUEST_KEYS = frozenset({"body", "request", "input"})
"""In a logged call, one of these holds the request. It looks like a row under its id, and is none."""


def json_records(file: Path, known: Collection[str], encoding: str | None) -> list[Record]:
    """Reads either form, whatever the file's ending. An object with one of the `known` columns is taken for a row."""
    lines = _finished_lines(file, encoding)
    filled = {number: line for number, line in enumerate(lines, 1) if line and not line.isspace()}
    first_lines = list(islice(filled.values(), 2))
    if filled and _opens_a_document(file, first_lines):
        return _document_records(file, parsed_json(file, "".join(lines)), known)
    records = [_line_record(number, line) for number, line in filled.items()]
    if len(records) == 1 and not records[0].problem:  # a whole document may stand on one line
        return _document_records(file, json.loads(first_lines[0]), known, records[0].place)
    return records


def _finished_lines(file: Path, encoding: str | None) -> list[str]:
    data = read_bytes(file)
    torn_at = torn_row_at(data)
    if torn_at is not None:
        log.warning("%s: the last line is left out, since serve had not finished writing it.", file)
    return list(decoded_lines(file, data[:torn_at], encoding))


def torn_row_at(data: bytes | mmap.mmap) -> int | None:
    """Returns where the last line of a capture starts, if the proxy was killed in it or is still writing it."""
    start = data.rfind(b"\n") + 1
    is_capture = _CAPTURED.match(data) or _CAPTURED.match(data, start)
    if not is_capture or not data[start:].strip():
        return None
    try:
        json.loads(data[start:])
    except ValueError:
        return start
    return None


def _opens_a_document(file: Path, first_lines: list[str]) -> bool:
    """Tells one JSON document from JSON Lines, by the first two lines that hold anything."""
    first = first_lines[0].strip()
    if len(first_lines) == 1:
        return file.suffix.lower() == ".json" or first.startswith("[")
    if _is_a_whole_row(first_lines[0]):
        return False
    if first.startswith("["):
        return True
    # JSON Lines may start with a bad row. That one mostly still ends in a brace, or the next is whole.
    return not first.endswith("}") and not _is_a_whole_row(first_lines[1])


def _is_a_whole_row(line: str) -> bool:
    return not _line_record(0, line).problem


def _line_record(number: int, line: str) -> Record:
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
    """Wraps a bare list of turns as a request's `messages`. Any other value is returned as it is."""
    if not isinstance(value, list) or not value:
        return value
    all_have_roles = all(isinstance(one, dict) and "role" in one for one in value)
    return {"messages": value} if all_have_roles and _is_turn(value[0]) else value


def _is_turn(value: dict[str, Any]) -> bool:
    return "role" in value and "content" in value


def _has_known_column(value: Any, known: Collection[str]) -> bool:
    return isinstance(value, dict) and any(column_name(name) in known for name in value)


def _document_records(file: Path, content: Any, known: Collection[str], place: str = "item 1") -> list[Record]:
    """Reads a list of rows, an object around one such list, a table as pandas writes it, or one row at `place`."""
    content = _as_row(content)
    if isinstance(content, list):
        return item_records(map(_as_row, content))
    if _is_plainly_one_row(content, known):
        return [to_record(place, content)]
    if rows := _wrapped_rows(file, content, known):
        return item_records(rows)
    if isinstance(content.get("columns"), list) and "data" in content:
        return _records_under_names(content["columns"], content["data"])
    if _is_columns_by_index(content, known):
        return item_records(_rows_of_indexed_columns(content))
    if _is_rows_by_id(content, known):
        return item_records({"id": key} | row for key, row in content.items())
    if _is_columns_as_lists(content, known):
        return item_records(dict(zip(content, cells, strict=True)) for cells in zip(*content.values(), strict=True))
    return [to_record(place, content)]


def _is_plainly_one_row(content: Any, known: Collection[str]) -> bool:
    """An `id` that is text proves nothing, since the object around a list of rows may have one too."""
    if not isinstance(content, dict) or content.keys() >= _LABEL_STUDIO_KEYS:
        return True
    return any(isinstance(content.get(name), str) for name in known if name != "id")


def _wrapped_rows(file: Path, content: dict[str, Any], known: Collection[str]) -> list[Any]:
    """Returns the rows of an object such as {"version": 1, "rows": [...]}, or none if it holds no list of rows."""
    names = [name for name, value in content.items() if _is_list_of_rows(value, known)]
    if len(names) > 1:
        raise UserError(f"{file} has several lists of rows: {listed(names)}. Keep one, or join them.")
    return content[names[0]] if names else []


def _is_list_of_rows(value: Any, known: Collection[str]) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return _has_known_column(value[0], known) and not _is_turn(value[0])


def _records_under_names(columns: list[Any], rows: Any) -> list[Record]:
    """Reads {"columns": [NAME, ...], "data": [[CELL, ...], ...]}, which pandas calls orient="split"."""
    names = [str(name) for name in columns]
    records = []
    for number, cells in enumerate(rows, 1):
        place = f"item {number}"
        if isinstance(cells, list) and len(cells) == len(names):
            records.append(to_record(place, dict(zip(names, cells, strict=True))))
        else:
            records.append(Record(place, {}, f"not a list of {len(names)} cells. Give one for each column."))
    return records


def _is_columns_by_index(content: dict[str, Any], known: Collection[str]) -> bool:
    """Recognises {NAME: {INDEX: CELL, ...}, ...}, which pandas writes by default."""
    return _has_known_column(content, known) and all(isinstance(column, dict) for column in content.values())


def _rows_of_indexed_columns(columns: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    indexes = dict.fromkeys(index for column in columns.values() for index in column)
    return [{name: column.get(index) for name, column in columns.items()} for index in indexes]


def _is_rows_by_id(content: dict[str, Any], known: Collection[str]) -> bool:
    """Recognises {ID: {NAME: CELL, ...}, ...}, which pandas calls orient="index"."""
    if not content or content.keys() & _REQUEST_KEYS:
        return False
    return all(_has_known_column(row, known) for row in content.values())


def _is_columns_as_lists(content: dict[str, Any], known: Collection[str]) -> bool:
    """Recognises {NAME: [CELL, ...], ...}, where all lists are of one length."""
    if "messages" in content or not _has_known_column(content, known):
        return False
    columns = list(content.values())
    return all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
