"""Groups rows that must stay together, and deals the groups into train, validation and test."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from evaluate.data.sample import SPLITS, Sample, by_group
from evaluate.files import digest

log = logging.getLogger(__name__)
_DEAL = ("train", "validation", "test", "train")


def join_groups(samples: Sequence[Sample]) -> list[Sample]:
    """Rows that share a given group, or an image by path or by bytes, become one group."""
    parent: dict[str, str] = {}

    def root(key: str) -> str:
        while parent.setdefault(key, key) != key:
            parent[key] = parent[parent[key]]
            key = parent[key]
        return key

    firsts = []
    for sample in samples:
        keys = [image.digest or image.name for image in sample.images] + [f"group {sample.group}"] * bool(sample.group)
        keys = keys or [f"row {sample.id}"]
        for key in keys[1:]:
            parent[root(key)] = root(keys[0])
        firsts.append(keys[0])
    # A group's name must not depend on the order of the rows, or on where the files are.
    names: dict[str, str] = {}
    for sample, key in zip(samples, firsts, strict=True):
        name = sample.group or (sample.images and sample.images[0].digest[:16]) or key
        names[root(key)] = min(name, names.get(root(key), name))
    return [replace(sample, group=names[root(key)]) for sample, key in zip(samples, firsts, strict=True)]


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
            "%d photos or groups have rows in more than one split (see row %s), which flatters the test scores. "
            "Remove the split column to have them split by group.",
            *(len(leaking), leaking[0][0].id),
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
