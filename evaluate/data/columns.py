"""Finds a row's private mark wherever it is, and warns of a column that is nearly one of ours."""

import difflib
import functools
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluate.data.records import Record, flag_of, quoted, text_of

_MARK = re.compile(r"(meta(data)?_)?(is_?)?private")
_SYNONYMS = ("private", "privacy", "confidential", "sensitive", "pii")
_OPPOSITES = ("not", "non", "no", "public")
_NO_MARKS = ("tools", "functions", "response_format", "response", "instruction", "question", "logged_reply", "text")
"""They hold a schema, or what a user or a model wrote."""
log = logging.getLogger(__name__)
_LABELS = ("private", "ambiguous", "ambiguity", "clear", "split", "group", "history")
_SIMILARITY = 0.8


def is_private(fields: Mapping[str, Any], skipped: Collection[str] = ()) -> bool:
    """Whether any mark at any depth is true. Raises ValueError for a mark that is unclear.

    `skipped` are columns that hold no mark.
    """
    found = False
    for path, value in _cells({name: cell for name, cell in fields.items() if name not in skipped}, ""):
        if is_mark(path):
            if flag_of(text_of(value, path)) is None:
                raise ValueError(f"{path} is {quoted(value)}. Write true or false.")
            found |= bool(flag_of(value))
        elif _may_be_a_mark(_words(path.rpartition(".")[2]), value):
            raise ValueError(
                f"{path} is {quoted(value)}, which looks like a private mark, so nothing is sent. If true means "
                f"private, set data.columns.private={path}. If not, rename it: data.columns.notes={path}."
            )
    return found


def is_mark(path: str) -> bool:
    """Whether it is `private`, in any spelling, such as metadata.isPrivate."""
    return bool(_MARK.fullmatch("_".join(_words(path.rpartition(".")[2]))))


def _cells(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each value that is no object, under its dotted path. In a CSV, a cell holds an object as text."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):  # such as an object as Python prints it
            pairs = re.findall(r"""['"]([\w. -]{1,60})['"]: *['"]?([\w.]*)""", value)
            yield from ((f"{path}.{name}", cell) for name, cell in pairs)
            return
    if isinstance(value, dict):
        for name, cell in value.items():
            if name not in _NO_MARKS and (name != "content" or isinstance(cell, list)):
                yield from _cells(cell, f"{path}.{name}" if path else str(name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for one in value:
            yield from _cells(one, path)
    elif value is not None:
        yield path, value


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """With a slip in one of the words for a mark put right."""
    found = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:100]).lower())
    return tuple(word if word in ("private", "isprivate") else _corrected(word) for word in found)


def _corrected(word: str) -> str:
    return "privacy" if word.endswith("private") or difflib.get_close_matches(word, _SYNONYMS, 1, 0.85) else word


def _may_be_a_mark(words: tuple[str, ...], value: Any) -> bool:
    """A name such as `confidential` with any value but false, or one such as `private_photo` with a flag."""
    if words[-1:] in (("visibility",), ("access",), ("tags",)):
        return any(word in _SYNONYMS for word in re.findall(r"[a-z]+", str(value).lower()))
    named = [word for word in words if word not in ("is", "has", "contains")]
    if named == ["public"] or (set(named) & set(_SYNONYMS) and set(named) & set(_OPPOSITES)):
        return value != "" and flag_of(value) is False
    if not set(named) & set(_SYNONYMS):
        return False
    return flag_of(value) is not False if len(named) == 1 else flag_of(value) is True


def warn_of_near_misses(file: Path, records: Sequence[Record], ours: Collection[str], targets: Collection[str]) -> None:
    present = dict.fromkeys(name for record in records for name in record.fields)
    wanted = [name for name in (*ours, *(() if present.keys() & targets else targets)) if name not in present]
    for name in (name for name in present if name not in (*ours, *targets)):
        if is_mark(name):
            log.warning("%s: the column %r looks like our column private, and is read as it.", file, name)
        elif (meant := _meant(name, wanted)) and meant != "private":  # what may be such a mark is refused
            found = f"{file}: the column {name!r} looks like our column {meant}, but is not read as it."
            log.warning("%s Rename it, or set data.columns.%s=%s.", found, meant, name)


def _meant(name: str, wanted: list[str]) -> str | None:
    """By a slip in the whole name, or a label's name among its words, as in is_ambiguous."""
    if close := difflib.get_close_matches(name, wanted, 1, _SIMILARITY):
        return close[0]
    labels = [label for label in _LABELS if label in wanted]
    for word in re.findall(r"[a-z]+", name):
        if close := difflib.get_close_matches("ambiguous" if word == "vague" else word, labels, 1, _SIMILARITY):
            return close[0]
    return next((label for label in labels if name.endswith(label)), None)
