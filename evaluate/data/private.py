"""Finds a row's private mark, wherever a log or an export has put it."""

import difflib
import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from evaluate.data.cells import flag_of, quoted, text_of

_MARK = re.compile(r"(meta(data)?_)?(is_?)?private")
_SYNONYMS = ("private", "privacy", "confidential", "sensitive", "pii")
_OPPOSITES = ("not", "non", "no", "public")
_NO_MARKS = ("tools", "functions", "response_format", "response", "instruction", "question", "logged_reply", "text")
"""They hold a schema, or what a user or a model wrote."""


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
    if word.endswith("private") or difflib.get_close_matches(word, _SYNONYMS, 1, 0.85):
        return "privacy"
    return word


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
