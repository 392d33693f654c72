"""The rows that a continued run tests, and those that it revisits."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle

from evaluate.data.sample import Sample, shuffled_groups
from evaluate.errors import UserError
from evaluate.files import digest
from optimize.strategies.parts.lessons import Lesson, Lessons

log = logging.getLogger(__name__)
_ROWS_PER_LESSON = 8
"""An old lesson is tested again on so many of the rows that it applies to."""
_SAMPLED = 0.125
"""The share of the other known groups that is revisited, to notice any harm there."""


def hashes_of(row: Sample) -> list[str]:
    """Returns the hashes by which an experience knows a row again: of its images, or else of its instruction."""
    return [image.digest for image in row.telling_images] or [digest(row.instruction)]


def with_unseen_test(
    rows: Sequence[Sample], learned_from: Collection[str], fixed: Collection[str], seed: int
) -> list[Sample]:
    """Added rows change the deal. A test group that was learned from trades places with one that was not.

    The `fixed` groups have a split of the user's own, and are never moved into test.
    """
    known = set(learned_from)
    seen = {row.group for row in rows if not known.isdisjoint(hashes_of(row))}
    tested = {row.group for row in rows if row.split == "test"}
    first_rows = [group[0] for group in shuffled_groups(rows, seed)]
    leaving = [row.group for row in first_rows if row.group in seen and row.group in tested]
    unavailable = {*seen, *tested, *fixed}
    spare = [row for row in first_rows if row.group not in unavailable]
    # A group that finds no partner is dealt to train and validation, in their usual shares.
    moves = dict(zip(leaving, cycle(("train", "train", "validation")), strict=False))
    for group, partner in zip(leaving, spare, strict=False):
        moves[group] = partner.split
        moves[partner.group] = "test"
    if overruled := set(leaving) & set(fixed):
        log.warning("%d photos or groups leave your test split, since start learned from them.", len(overruled))
    moved = [replace(row, split=moves.get(row.group, row.split)) for row in rows]
    if not any(row.split == "test" for row in moved):
        raise UserError("start has learned from all of these photos, so none can test it. Add rows about new photos.")
    return moved


def rows_to_revisit(
    rows: Sequence[Sample], known: Collection[str], old: Lessons, given: Sequence[Lesson]
) -> list[Sample]:
    """Returns all new rows, and some known ones.

    Those are a few for each old lesson, the vague ones that no lesson explains, the ones that the `given` lessons are
    about, and a sample of the rest.
    """
    kept = []
    counts = Counter[str]()
    for row in sorted(rows, key=lambda row: (row.id in known, digest(row.group))):
        matched = [lesson.id for lesson in old.matching(row.instruction) if lesson.when]
        counts.update(matched)
        is_open = row.ambiguous and not matched and any(lesson.when for lesson in old.lessons)
        is_evidence = any(counts[name] <= _ROWS_PER_LESSON for name in matched)
        is_sampled = not matched and _is_sampled(row.group)
        is_given = any(lesson.phrase_in(row.instruction) for lesson in given)
        if row.id not in known or is_open or is_evidence or is_sampled or is_given:
            kept.append(row)
    return kept


def _is_sampled(group: str) -> bool:
    """The group's hash decides, so that every run takes the same sample."""
    first_byte = int(digest(group)[:2], 16)
    return first_byte / 256 < _SAMPLED
