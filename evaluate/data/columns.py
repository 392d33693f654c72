"""Warns of a column that is nearly one of ours, and so would be ignored."""

import difflib
import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from evaluate.data.records import Record

log = logging.getLogger(__name__)
_LABELS = ("private", "ambiguous", "ambiguity", "clear", "split", "group", "history")
_OTHER_WORDS = dict.fromkeys(["privacy", "confidential", "sensitive", "pii"], "private") | {"vague": "ambiguous"}
_SIMILARITY = 0.8


def warn_of_near_misses(file: Path, records: Sequence[Record], ours: Collection[str], targets: Collection[str]) -> None:
    present = dict.fromkeys(name for record in records for name in record.fields)
    wanted = [name for name in ours if name not in present]
    if not present.keys() & targets:
        wanted += targets
    for name in present:
        if name in ours or name in targets:
            continue
        meant = _meant(name, [*wanted, "private"])
        if meant:
            harm = " Its rows are not kept private." if meant == "private" else ""
            log.warning(
                "%s: the column %r looks like our column %s, but is not read as it.%s Rename it, or set %s.",
                file,
                name,
                meant,
                harm,
                f"data.columns.{meant}={name}",
            )


def _meant(name: str, wanted: list[str]) -> str | None:
    """By a slip in the whole name, or a label's name among its words, as in is_private."""
    if close := difflib.get_close_matches(name, wanted, 1, _SIMILARITY):
        return close[0]
    labels = [label for label in _LABELS if label in wanted]
    for word in re.findall(r"[a-z]+", name):
        if close := difflib.get_close_matches(_OTHER_WORDS.get(word, word), labels, 1, _SIMILARITY):
            return close[0]
    return next((label for label in labels if name.endswith(label)), None)
