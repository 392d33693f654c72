"""Groups rows that must stay together, and deals the groups into train, validation and test."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from evaluate.data.sample import SPLITS, Sample, by_group
from evaluate.errors import UserError
from evaluate.files import digest

log = logging.getLogger(__name__)
_DEAL = ("train", "validation", "test", "train")


def join_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Rows that share a given group, or an image by path or by bytes, become one group."""
    from scipy.cluster.hierarchy import DisjointSet

    keys = [_shared_keys(sample) for sample in samples]
    joined, names = DisjointSet(key for own in keys for key in own), dict[str, str]()
    for first, other in ((own[0], key) for own in keys for key in own[1:]):
        joined.merge(first, other)
    for sample, (key, *_) in zip(samples, keys, strict=True):
        # A group's name must not depend on the order of the rows, or on where the files are.
        name = sample.group or (sample.images[0].digest[:16] if sample.images else "") or key
        names[joined[key]] = min(name, names.get(joined[key], name))
    return [replace(sample, group=names[joined[own[0]]]) for sample, own in zip(samples, keys, strict=True)]


def _shared_keys(sample: Sample) -> list[str]:
    keys = [image.digest or image.name for image in sample.all_images]
    if sample.group:
        keys.append(f"group {sample.group}")
    return keys or [f"row {sample.id}"]


def shuffled_groups(samples: Sequence[Sample], seed: int | str) -> list[list[Sample]]:
    """The groups in a seeded order, those with ambiguous rows first, so that dealing them spreads both kinds."""
    groups = by_group(samples).values()
    return sorted(groups, key=lambda rows: (not any(row.ambiguous for row in rows), digest([seed, rows[0].group])))


def assign_splits(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Honour the given splits, and deal the other groups 50/25/25.

    Where every row has a split but validation or test has no rows, they come out of train.
    """
    given = {sample.split for sample in samples}
    groups = shuffled_groups(samples, seed)
    dealt: dict[str, str] = {}
    if "" in given:
        labelled = {sample.group: sample.split for sample in samples if sample.split}
        free = [rows[0].group for rows in groups if rows[0].group not in labelled]
        dealt = labelled | dict(zip(free, cycle(_DEAL), strict=False))
    elif "train" in given and given != set(SPLITS):
        log.warning("The data has no %s rows, so some are taken from train.", " or ".join(sorted({*SPLITS} - given)))
        free = [rows[0].group for rows in groups if any(row.split == "train" for row in rows)]
        dealt = dict(zip(free, cycle(name for name in _DEAL if name == "train" or name not in given), strict=False))
    movable = "" if "" in given else "train"
    samples = [replace(s, split=dealt[s.group]) if s.split == movable and s.group in dealt else s for s in samples]
    if leaking := [rows for rows in by_group(samples).values() if len({row.split for row in rows}) > 1]:
        log.warning(
            "%d photos or groups have rows in more than one split (see row %s). What is learned from is not tested "
            "on. Remove the split column to have them split by group.",
            len(leaking),
            leaking[0][0].id,
        )
    return samples


def with_training_rows(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """For learning on a file that holds only a benchmark's held-out splits. Its test rows stay, if it has others."""
    given = {sample.split for sample in samples}
    if "train" in given:
        return list(samples)
    both = given == {"validation", "test"}
    log.warning("The data has no train rows, so %s.", "half of validation is taken" if both else "it is split anew")
    groups = shuffled_groups([sample for sample in samples if not both or sample.split == "validation"], seed)
    dealt = dict(zip((rows[0].group for rows in groups), cycle(_DEAL[:2] if both else _DEAL), strict=False))
    return [s if both and s.split == "test" else replace(s, split=dealt[s.group]) for s in samples]


def held_out(rows: Sequence[Sample], learned_from: Sequence[Sample]) -> list[Sample]:
    """Those of the rows whose photos and groups are not among the others'."""
    seen = {row.group for row in learned_from}
    kept = [row for row in rows if row.group not in seen]
    if rows and not kept:
        raise UserError(
            "Every test row has a photo or a group that is also learned from. Correct the column split, or remove it."
        )
    return kept


def last_for_test(samples: Sequence[Sample], test_groups: int) -> list[Sample]:
    """For a generated set, whose groups come in a random order. A fourth of the others are for validation."""
    others = list(by_group(samples))[:-test_groups]
    split_of = dict(zip(others, cycle(("train", "validation", "train", "train")), strict=False))
    return [replace(sample, split=split_of.get(sample.group, "test")) for sample in samples]
