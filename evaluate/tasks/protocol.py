"""What every task must write. What it may write is in `optional`."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from evaluate.data.sample import Sample
from evaluate.tasks.optional import Helpers, Response, Solver, Style, TaskDefaults
from evaluate.tasks.question import Question

__all__ = ["Helpers", "Measure", "Question", "Response", "Solver", "Style", "Task"]


class Measure(NamedTuple):
    """One row's part in a metric, which is the sum of the values over the sum of the weights."""

    value: float
    weight: float = 1.0


class Task(BaseModel, TaskDefaults):
    """A task sets `name`, `target_columns` and `metric`, and writes the four abstract methods here.

    All else has a default that suits one question about a photo. A task is frozen, and is pickled on its way to a
    worker. Its fields are its keys in the config.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: ClassVar[str]
    target_columns: ClassVar[tuple[str, ...]]
    """The columns that `read_target` reads, the usual one first."""

    if TYPE_CHECKING:

        @property
        def metric(self) -> str:
            """The measure that drives selection, from 0 to 1, higher being better."""

    @property
    @abstractmethod
    def frames(self) -> tuple[str, ...]:
        """Templates with `{instruction}` that ask for an answer of the right form. The first is the usual one."""

    @abstractmethod
    def read_target(self, fields: dict[str, Any]) -> Any:
        """A row's target, or None if it has no label. Raises ValueError with the cause and the remedy."""

    @abstractmethod
    def write_target(self, target: Any) -> dict[str, Any]:
        """The columns, as JSON values, from which `read_target` gives this target again."""

    @abstractmethod
    async def measure(self, sample: Sample, prediction: Any, helpers: Helpers) -> dict[str, Measure]:
        """The row's measures by name, `metric` among them. Called only for rows that `can_score`."""
