"""One row of a data set."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evaluate.data.images import Picture
from evaluate.messages import Turn
from evaluate.tasks.question import Question

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {name: name for name in (*SPLITS, "")} | dict.fromkeys(["val", "valid", "dev"], "validation")
SPLIT_NAMES |= dict.fromkeys(["testa", "testb"], "test")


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

    @property
    def question(self) -> Question:
        return Question(self.instruction, self.images, history=self.history, last_turns=self.last_turns)

    @property
    def all_images(self) -> tuple[Picture, ...]:
        """The row's own images, then the others of its earlier turns."""
        earlier = dict.fromkeys(image for turn in self.history for image in turn.images if image not in self.images)
        return (*self.images, *earlier)

    def with_images(self, change: Callable[[Picture], Picture]) -> "Sample":
        """The row with each image changed, in its earlier turns too."""
        history, last = (tuple(turn.with_images(change) for turn in one) for one in (self.history, self.last_turns))
        return replace(self, images=tuple(map(change, self.images)), history=history, last_turns=last)


def target_rows(samples: Sequence[Sample]) -> list[Sample]:
    """The rows to optimise for: the ambiguous ones, or all when none is."""
    return [sample for sample in samples if sample.ambiguous] or list(samples)


def by_group(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    groups: dict[str, list[Sample]] = {}
    for sample in samples:
        groups.setdefault(sample.group, []).append(sample)
    return groups
