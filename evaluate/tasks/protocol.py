"""What a task provides, and what it may ask of a strategy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.data.tables import Table
from evaluate.models.protocol import Model


@dataclass(frozen=True, slots=True)
class Question:
    instruction: str
    images: tuple[Picture, ...]


class Solver(Protocol):
    """A strategy at work on one row. It sees what the task shows it, and so never a label."""

    async def answer(self, question: Question) -> str:
        """The student's answer, or "" when it gave none that can be used."""

    async def clarify(self, question: Question) -> str:
        """The instruction in clear words, for a task that carries it out by other means."""


class Measure(NamedTuple):
    """One row's part in a metric, which is the sum of the values over the sum of the weights."""

    value: float
    weight: float = 1.0


class Task(Protocol):
    """A task is pickled on its way to a worker."""

    @property
    def name(self) -> str: ...

    @property
    def metric(self) -> str:
        """The measure that drives selection, from 0 to 1, higher being better."""

    @property
    def needs_judge(self) -> bool: ...

    @property
    def target_columns(self) -> tuple[str, ...]: ...

    @property
    def frames(self) -> tuple[str, ...]:
        """Templates with `{instruction}` that ask for an answer of the right form. The first is the usual one."""

    @property
    def max_tokens(self) -> int:
        """Room for an answer."""

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        """Write the built-in set under `folder`, with at least `rows` rows, and return its file."""

    def read(self, path: Path) -> Table:
        """A file or folder in any layout that the task knows."""

    def read_target(self, fields: dict[str, Any]) -> Any:
        """A row's target, or None. Raises ValueError with the cause and the remedy."""

    def write_target(self, target: Any) -> dict[str, Any]: ...

    def reference(self, sample: Sample) -> str:
        """The right result in a few words, for the teacher."""

    def read_prediction(self, value: Any) -> Any:
        """A prediction from a file. Raises ValueError with the cause and the remedy."""

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        """Reasons to doubt that the metric suits these rows."""

    async def solve(self, sample: Sample, solver: Solver) -> Any:
        """A prediction, as a JSON value."""

    async def measure(self, sample: Sample, prediction: Any, judge: Model | None) -> dict[str, Measure]: ...

    def baselines(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        """Predictions that take no model, by name."""
