"""Keeps what an experience learned from out of any later test."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle

from evaluate.data.sample import Sample
from evaluate.data.splits import shuffled_groups
from evaluate.errors import UserError
from evaluate.files import digest

log = logging.getLogger(__name__)


def hashes_of(row: Sample) -> list[str]:
    """By which an experience knows a row again: its images, or without any, its instruction."""
    return [image.digest for image in row.all_images] or [digest(row.instruction)]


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
        log.warning(
            "%d photos or groups are moved out of your test split, since start learned from them.", len(overruled)
        )
    moved = [replace(row, split=moves.get(row.group, row.split)) for row in rows]
    if not any(row.split == "test" for row in moved):
        raise UserError("start has learned from all of these photos, so none can test it. Add rows about new photos.")
    return moved
