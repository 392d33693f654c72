"""A row of a data set, the groups that rows form, and how those are dealt into train, validation and test."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.messages import Question, Turn

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {name: name for name in (*SPLITS, "")} | dict.fromkeys(["val", "valid", "dev"], "validation")
SPLIT_NAMES |= dict.fromkeys(["testa", "testb"], "test")
log = logging.getLogger(__name__)
_DEAL = ("train", "validation", "test", "train")
"""Groups are dealt in this order, over and over, which splits them 50/25/25."""


@dataclass(frozen=True, slots=True)
class Sample:
    id: str
    images: tuple[Picture, ...]
    instruction: str
    target: Any = None
    """What the task scores against, in the task's own type. None where the row has no label."""
    group: str = ""
    """Rows of one group, such as a photo, are never split apart, and are resampled together."""
    ambiguous: bool = False
    ambiguity: str = ""
    clear: str = ""
    """A training label: the instruction in clear words. It never reaches the student for its own row."""
    split: str = ""
    private: bool = False
    """Never sent to an endpoint, shown to a teacher or frozen into an experience."""
    setting: Any = None
    """What else the task needs to pose the row, such as a house. It has a `digest`."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    history: tuple[Turn, ...] = ()
    """The earlier turns, oldest first. If the last user turn has no image, `images` repeats the latest ones in here."""
    last_turns: tuple[Turn, ...] = ()
    """The user's last turns as they were sent, where those are more than the images followed by the instruction."""
    field: str = ""
    """For a row that learning has made of one field of another, the name of that field."""

    @property
    def question(self) -> Question:
        return Question(self.instruction, self.images, history=self.history, last_turns=self.last_turns)

    @property
    def all_images(self) -> tuple[Picture, ...]:
        """The row's own images, then the others of its earlier turns."""
        earlier = dict.fromkeys(image for turn in self.history for image in turn.images if image not in self.images)
        return (*self.images, *earlier)

    @property
    def telling_images(self) -> tuple[Picture, ...]:
        """The images by which the row is known again. Of a document only the first page counts, as many end alike."""
        return tuple(image for image in self.all_images if image.page == 1)

    def with_images(self, change: Callable[[Picture], Picture]) -> "Sample":
        """Returns the row with each image changed, in its earlier turns too."""
        history = tuple(turn.with_images(change) for turn in self.history)
        last_turns = tuple(turn.with_images(change) for turn in self.last_turns)
        return replace(self, images=tuple(map(change, self.images)), history=history, last_turns=last_turns)

    def with_pages(self, pages_of: Callable[[Picture], Sequence[Picture]]) -> "Sample":
        """Returns the row with each document's pages in its place, in its earlier turns too."""
        images = tuple(page for image in self.images for page in pages_of(image))
        history = tuple(turn.with_pages(pages_of) for turn in self.history)
        last_turns = tuple(turn.with_pages(pages_of) for turn in self.last_turns)
        return replace(self, images=images, history=history, last_turns=last_turns)


def target_rows(samples: Sequence[Sample]) -> list[Sample]:
    """Returns the rows to optimise for: the ambiguous ones, or all when none is."""
    return [sample for sample in samples if sample.ambiguous] or list(samples)


def by_group(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return groups


def join_groups(samples: Sequence[Sample], originals: Mapping[str, str] | None = None) -> list[Sample]:
    """Rows that share a given group or an image become one group. `originals` gives all copies one digest."""
    from scipy.cluster.hierarchy import DisjointSet

    keys = [_shared_keys(sample, originals or {}) for sample in samples]
    joined = DisjointSet(key for own in keys for key in own)
    for first, *others in keys:
        for other in others:
            joined.merge(first, other)
    # A group's name must not depend on the order of the rows, or on where the files are. So the least is taken.
    names: dict[str, str] = {}
    for sample, own in zip(samples, keys, strict=True):
        root = joined[own[0]]
        name = _own_group_name(sample) or own[0]
        names[root] = min(name, names.get(root, name))
    return [replace(sample, group=names[joined[own[0]]]) for sample, own in zip(samples, keys, strict=True)]


def _own_group_name(sample: Sample) -> str:
    if sample.group or not sample.images:
        return sample.group
    return sample.images[0].digest[:16]


def _shared_keys(sample: Sample, originals: Mapping[str, str]) -> list[str]:
    keys = [originals.get(image.digest, image.digest) or image.name for image in sample.telling_images]
    if sample.group:
        keys.append(f"group {sample.group}")
    return keys or [f"row {sample.id}"]


def shuffled_groups(samples: Sequence[Sample], seed: int | str) -> list[list[Sample]]:
    """Returns the groups in a seeded order. Those with ambiguous rows are first, so that dealing spreads them."""
    groups = by_group(samples).values()
    return sorted(groups, key=lambda rows: (not any(row.ambiguous for row in rows), digest([seed, rows[0].group])))


def assign_splits(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Honours the given splits, and deals the other groups 50/25/25.

    Where every row has a split but validation or test has no rows, they come out of train.
    """
    given = {sample.split for sample in samples}
    if "" in given:
        samples = _with_missing_splits_dealt(samples, seed)
    elif "train" in given and given != set(SPLITS):
        samples = _with_splits_from_train(samples, given, seed)
    if leaking := [rows for rows in by_group(samples).values() if len({row.split for row in rows}) > 1]:
        log.warning(
            "%d photos or groups have rows in more than one split (see row %s). What is learned from is not tested "
            "on. Remove the split column to have them split by group.",
            len(leaking),
            leaking[0][0].id,
        )
    return list(samples)


def _with_missing_splits_dealt(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """A row without a split follows a row of its group that has one."""
    split_of = {sample.group: sample.split for sample in samples if sample.split}
    free = [rows[0].group for rows in shuffled_groups(samples, seed) if rows[0].group not in split_of]
    split_of |= _deal(free, _DEAL)
    return [sample if sample.split else replace(sample, split=split_of[sample.group]) for sample in samples]


def _with_splits_from_train(samples: Sequence[Sample], given: set[str], seed: int) -> list[Sample]:
    missing = set(SPLITS) - given
    log.warning("The data has no %s rows, so some are taken from train.", " or ".join(sorted(missing)))
    in_train = [rows[0].group for rows in shuffled_groups(samples, seed) if any(row.split == "train" for row in rows)]
    split_of = _deal(in_train, [name for name in _DEAL if name == "train" or name in missing])
    return [replace(row, split=split_of[row.group]) if row.split == "train" else row for row in samples]


def _deal(groups: Sequence[str], order: Sequence[str]) -> dict[str, str]:
    """Gives each group the next split of `order`, starting over at its end."""
    return dict(zip(groups, cycle(order), strict=False))


def with_training_rows(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Makes train rows for a file that holds only a benchmark's held-out splits. Test stays, if there are others."""
    given = {sample.split for sample in samples}
    if "train" in given:
        return list(samples)
    if given == {"validation", "test"}:
        log.warning("The data has no train rows, so half of validation is taken.")
        validation = [sample for sample in samples if sample.split == "validation"]
        split_of = _deal([rows[0].group for rows in shuffled_groups(validation, seed)], ("train", "validation"))
        return [row if row.split == "test" else replace(row, split=split_of[row.group]) for row in samples]
    log.warning("The data has no train rows, so it is split anew.")
    split_of = _deal([rows[0].group for rows in shuffled_groups(samples, seed)], _DEAL)
    return [replace(row, split=split_of[row.group]) for row in samples]


def held_out(rows: Sequence[Sample], learned_from: Sequence[Sample]) -> list[Sample]:
    """Returns the rows that share no photo or group with `learned_from`. Refuses data in which none is left."""
    seen = {row.group for row in learned_from}
    kept = [row for row in rows if row.group not in seen]
    if rows and not kept:
        raise UserError(
            "Every test row has a photo or a group that is also learned from. Correct the column split, or remove it."
        )
    return kept


def last_for_test(samples: Sequence[Sample], test_groups: int) -> list[Sample]:
    """Makes the last groups of a generated set, whose order is random, the test. A fourth of the others validate."""
    others = list(by_group(samples))[:-test_groups]
    split_of = _deal(others, ("train", "validation", "train", "train"))
    return [replace(sample, split=split_of.get(sample.group, "test")) for sample in samples]
