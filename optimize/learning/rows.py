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
_ROWS_PER_LESSON, _SAMPLED = 8, 0.125


def hashes_of(row: Sample) -> list[str]:
    """By which an experience knows a row again: its images, or without any, its instruction."""
    return [image.digest for image in row.telling_images] or [digest(row.instruction)]


def with_unseen_test(
    rows: Sequence[Sample], learned_from: Collection[str], fixed: Collection[str], seed: int
) -> list[Sample]:
    """Added rows change the deal. A test group that was learned from trades places with one that was not.

    The `fixed` groups have a split of the user's own, and are never moved into test.
    """
    known = set(learned_from)
    seen = {row.group for row in rows if not known.isdisjoint(hashes_of(row))}
    groups = shuffled_groups(rows, seed)
    tested = {row.group for row in rows if row.split == "test"}
    leaving = [group[0].group for group in groups if group[0].group in seen & tested]
    spare = [group[0] for group in groups if group[0].group not in {*seen, *tested, *fixed}]
    moves = dict(zip(leaving, cycle(("train", "train", "validation")), strict=False))
    for group, other in zip(leaving, spare, strict=False):
        moves |= {group: other.split, other.group: "test"}
    if overruled := set(leaving) & set(fixed):
        log.warning("%d photos or groups leave your test split, since start learned from them.", len(overruled))
    moved = [replace(row, split=moves.get(row.group, row.split)) for row in rows]
    if not any(row.split == "test" for row in moved):
        raise UserError("start has learned from all of these photos, so none can test it. Add rows about new photos.")
    return moved


def rows_to_revisit(
    rows: Sequence[Sample], known: Collection[str], old: Lessons, given: Sequence[Lesson]
) -> list[Sample]:
    """All new rows. Of the known ones: a few for each old lesson, the vague ones that none explains, those that the
    `given` lessons are about, and a sample of the rest."""
    kept, counts = [], Counter[str]()
    for row in sorted(rows, key=lambda row: (row.id in known, digest(row.group))):
        matched = [lesson.id for lesson in old.matching(row.instruction) if lesson.when]
        counts.update(matched)
        is_open = row.ambiguous and not matched and any(lesson.when for lesson in old.lessons)
        is_evidence = any(counts[name] <= _ROWS_PER_LESSON for name in matched)
        is_sampled = not matched and int(digest(row.group)[:2], 16) < 256 * _SAMPLED
        is_given = any(lesson.phrase_in(row.instruction) for lesson in given)
        if row.id not in known or is_open or is_evidence or is_sampled or is_given:
            kept.append(row)
    return kept
