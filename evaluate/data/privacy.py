"""Finds a row's private mark, and extends it to every row that shows the same photo.

A missed mark would send a photo to an endpoint. So whatever only looks like a mark is refused, and never ignored.
"""

import difflib
import functools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.cells import flag_of, quoted, text_of
from evaluate.data.images import Picture
from evaluate.data.pages import pictures_of
from evaluate.data.sample import Sample

_MARK = re.compile(r"(meta(data)?_)?(is_?)?private")
_SYNONYMS = ("private", "privacy", "confidential", "sensitive", "pii")
_OPPOSITES = ("not", "non", "no", "public")
_NO_MARKS = ("tools", "functions", "response_format", "response", "instruction", "question", "logged_reply", "text")
"""These keys hold a schema, or what a user or a model wrote."""
_MARKED_BY_VALUE = ("visibility", "access", "tags")
"""Under these names the value is the mark, as in visibility=private."""
_SLIP_SIMILARITY = 0.85
"""A word that is so similar to one of the synonyms is taken for a slip of it, as "privat" is."""
_PRINTED_PAIR = re.compile(r"""['"]([\w. -]{1,60})['"]: *['"]?([\w.]*)""")
"""This finds a key and the start of its value in an object as Python prints it."""


def is_private(fields: Mapping[str, Any], skipped: Collection[str] = ()) -> bool:
    """Tells whether any mark at any depth is true. Raises ValueError for a mark that is unclear.

    `skipped` are columns that hold no mark.
    """
    searched = {name: cell for name, cell in fields.items() if name not in skipped}
    found = False
    for path, value in _cells(searched, ""):
        if is_mark(path):
            if flag_of(text_of(value, path)) is None:
                raise ValueError(f"{path} is {quoted(value)}. Write true or false.")
            if flag_of(value):
                found = True  # the search goes on, since a later mark may be unclear
        elif _may_be_a_mark(_words(path.rpartition(".")[2]), value):
            raise ValueError(
                f"{path} is {quoted(value)}, which looks like a private mark, so nothing is sent. If true means "
                f"private, set data.columns.private={path}. If not, rename it: data.columns.notes={path}."
            )
    return found


def is_mark(path: str) -> bool:
    """Tells whether the path ends in `private`, in any spelling, as metadata.isPrivate does."""
    key = path.rpartition(".")[2]
    return bool(_MARK.fullmatch("_".join(_words(key))))


def _cells(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each value that is no object, under its dotted path. In a CSV, a cell holds an object as text."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            yield from ((f"{path}.{name}", cell) for name, cell in _PRINTED_PAIR.findall(value))
            return
    if isinstance(value, dict):
        for name, cell in value.items():
            is_message_text = name == "content" and not isinstance(cell, list)
            if name not in _NO_MARKS and not is_message_text:
                yield from _cells(cell, f"{path}.{name}" if path else str(name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for one in value:
            yield from _cells(one, path)
    elif value is not None:
        yield path, value


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """Splits a name such as isPrivate or is_private into its words, and corrects slips in the words for a mark."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:100]).lower()
    return tuple(_corrected(word) for word in re.findall(r"[a-z]+", snake_case))


def _corrected(word: str) -> str:
    """A near miss becomes "privacy", which is refused as unclear and is not read as the mark."""
    if word in ("private", "isprivate"):
        return word
    if word.endswith("private") or difflib.get_close_matches(word, _SYNONYMS, 1, _SLIP_SIMILARITY):
        return "privacy"
    return word


def _may_be_a_mark(words: tuple[str, ...], value: Any) -> bool:
    """Tells whether a cell, under a name with these words, might mean that its row is private."""
    if words and words[-1] in _MARKED_BY_VALUE:
        return any(word in _SYNONYMS for word in re.findall(r"[a-z]+", str(value).lower()))
    named = [word for word in words if word not in ("is", "has", "contains")]
    has_synonym = any(word in _SYNONYMS for word in named)
    is_negated = has_synonym and any(word in _OPPOSITES for word in named)
    if named == ["public"] or is_negated:  # such as not_private=false
        return value != "" and flag_of(value) is False
    if not has_synonym:
        return False
    if len(named) == 1:  # such as confidential, with any value but false
        return flag_of(value) is not False
    return flag_of(value) is True  # such as private_photo=true


def pages_of_private(private: set[Picture], samples: Sequence[Sample]) -> list[Picture]:
    """Checks the private photos, also those past data.limit, so that their copies among the samples can be found.

    If no sample's photo has been opened, these are not opened either.
    """
    checked = {image.name: image for sample in samples for image in sample.all_images if image.digest}
    if not checked:
        return []
    on_disk = [checked.get(photo.name, photo) for photo in private if os.path.isfile(photo.name)]
    return [page for photo in on_disk for page in pictures_of(photo)]


def with_privacy(samples: list[Sample], private: Iterable[Picture], original_of: Mapping[str, str]) -> list[Sample]:
    """A photo that is private in one row is private in all: in any turn, under any name, and as a copy."""

    def name_of(image: Picture) -> str:
        return original_of.get(image.digest, image.name)

    hidden = set(map(name_of, private))

    def shows_one(sample: Sample) -> bool:
        return any(name_of(image) in hidden for image in sample.all_images)

    return [replace(sample, private=True) if hidden and shows_one(sample) else sample for sample in samples]
