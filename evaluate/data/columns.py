"""Warns of a column that is nearly one of ours, and so would be ignored."""

import difflib
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from evaluate.data.private import is_mark
from evaluate.data.records import Record

log = logging.getLogger(__name__)
_LABELS = ("private", "ambiguous", "ambiguity", "clear", "split", "group", "history")
_SIMILARITY = 0.8


def warn_of_near_misses(file: Path, records: Sequence[Record], ours: Collection[str], targets: Collection[str]) -> None:
    present = dict.fromkeys(name for record in records for name in record.fields)
    wanted = [name for name in ours if name not in present]
    if not present.keys() & targets:
        wanted += targets
    for name in present:
        if name in ours or name in targets:
            continue
        if is_mark(name):
            log.warning("%s: the column %r looks like our column private, and is read as it.", file, name)
        elif (meant := _meant(name, wanted)) and meant != "private":  # what may be such a mark is refused
            remedy = f"Rename it, or set data.columns.{meant}={name}."
            log.warning(
                "%s: the column %r looks like our column %s, but is not read as it. %s", file, name, meant, remedy
            )


def _meant(name: str, wanted: list[str]) -> str | None:
    """By a slip in the whole name, or a label's name among its words, as in is_ambiguous."""
    if close := difflib.get_close_matches(name, wanted, 1, _SIMILARITY):
        return close[0]
    labels = [label for label in _LABELS if label in wanted]
    for word in re.findall(r"[a-z]+", name):
        if close := difflib.get_close_matches("ambiguous" if word == "vague" else word, labels, 1, _SIMILARITY):
            return close[0]
    return next((label for label in labels if name.endswith(label)), None)
