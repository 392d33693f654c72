"""What a task provides, and what it may ask of a strategy."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from PIL.Image import Image
from pydantic import BaseModel, ConfigDict

from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.sample import Sample
from evaluate.data.tables import Columns, Record, Table, data_file, read_records
from evaluate.errors import UserError
from evaluate.models.protocol import Model
from evaluate.tasks.question import Question as Question

Helpers = Mapping[str, Model]
"""The models of a run other than the student, by role."""


class Solver(Protocol):
    """A strategy at work on one row. It sees what the task shows it, and so never a label."""

    @property
    def helpers(self) -> Helpers: ...

    async def answer(self, question: Question) -> str:
        """The student's answer, or "" when it gave none that can be used."""

    async def clarify(self, question: Question) -> str:
        """The instruction in clear words, for a task that carries it out by other means."""

    async def reword(self, question: Question) -> str:
        """The first half of `answer`: the rewrite, or the instruction if the strategy reasons instead."""

    async def decide(self, question: Question) -> str:
        """The second half of `answer`: any reasoning, and no rewriting."""

    async def affirm(self, question: Question) -> float:
        """How likely the student finds the answer yes, from 0 to 1, in one call."""

    def framed(self, question: Question) -> str:
        """The question in the strategy's frame, for a model other than the student."""

    def note_unparsed(self) -> None:
        """Count this row among those with a reply that could not be read."""


class Measure(NamedTuple):
    """One row's part in a metric, which is the sum of the values over the sum of the weights."""

    value: float
    weight: float = 1.0


@dataclass(frozen=True, slots=True)
class Response:
    """What a person gets for one request."""

    text: str
    prediction: Any = None
    picture: Image | None = None


class Task(BaseModel):
    """A task gives a `metric`, and fills in what is abstract here. It is pickled on its way to a worker."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: ClassVar[str]
    noun: ClassVar[str] = "question"
    """What prompts call an instruction."""
    target_columns: ClassVar[tuple[str, ...]]
    examples: ClassVar[tuple[tuple[str, str], ...]] = ()
    """General pairs of a vague instruction and a clear one, for data that has no `clear` labels."""
    frozen_keys: ClassVar[frozenset[str]] = frozenset()
    """The settings that an experience keeps, since it is only good under them."""
    ceilings: ClassVar[frozenset[str]] = frozenset()
    """The baselines that know the target, and so are not there to be beaten."""
    legend: ClassVar[str] = ""
    """How to read the pictures of `illustrate`."""
    needs_image: ClassVar[bool] = True
    uses_photos_to_score: ClassVar[bool] = False
    answers_in_text: ClassVar[bool] = False
    """Whether `reference` is the very reply that the student should give, so that it can be trained on."""

    if TYPE_CHECKING:

        @property
        def metric(self) -> str:
            """The measure that drives selection, from 0 to 1, higher being better."""

    @property
    @abstractmethod
    def frames(self) -> tuple[str, ...]:
        """Templates with `{instruction}` that ask for an answer of the right form. The first is the usual one."""

    @property
    def max_tokens(self) -> int:
        """Room for an answer."""
        return 24

    @property
    def needs_judge(self) -> bool:
        return False

    @property
    def asks_once(self) -> bool:
        """Whether a row is one `Solver.answer`, so that answers to several wordings can be weighed."""
        return True

    def helpers(self, cache_dir: Path | None) -> dict[str, Model]:
        """Its own models by role, unloaded. A run caches and counts their calls."""
        return {}

    def fingerprint(self) -> str:
        """What the config only names, such as the text of a rubric, so that a run notices a change in it."""
        return ""

    def fitted(self, samples: Sequence[Sample]) -> Self:
        """The task with `most_calls` as tight as these rows allow."""
        return self

    def most_calls(self, per_question: int) -> int:
        """The most student calls for a row, given a strategy's most for one question."""
        return per_question

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        """Write the built-in set under `folder`, with at least `rows` rows, and return its file."""
        raise UserError(f"task={self.name} has no built-in set. Set data.path to your rows.")

    def read(self, path: Path, columns: Columns) -> Table:
        """A file or folder in any layout that the task knows."""
        file = data_file(path)
        return Table(file, read_records(file, ("image", "instruction", "id"), columns), file.parent)

    @abstractmethod
    def read_target(self, fields: dict[str, Any]) -> Any:
        """A row's target, or None. Raises ValueError with the cause and the remedy."""

    @abstractmethod
    def write_target(self, target: Any) -> dict[str, Any]: ...

    def read_setting(self, record: Record, images: ImageFolder) -> Any:
        """`Sample.setting`. Raises ValueError with the cause and the remedy."""
        return None

    def own_images(self, setting: Any) -> tuple[Picture, ...]:
        """The images of a row that names none."""
        return ()

    def read_prediction(self, value: Any) -> Any:
        """A prediction from a file. Raises ValueError with the cause and the remedy."""
        return value

    def pictures(self, sample: Sample) -> Sequence[Picture]:
        """All that a model may be shown for the row, unchecked ones included."""
        return sample.images

    def check(self, sample: Sample) -> None:
        """Raises ValueError if the row does not fit its photos, which are known to be readable."""

    def wordings(self, sample: Sample) -> list[tuple[str, str]]:
        """Each text of the row that is clarified on its own, with its `clear` label or ""."""
        return [(sample.instruction, sample.clear)]

    def tags(self, sample: Sample) -> Sequence[str]:
        """The names of the slices to report the row under."""
        return ()

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        """Reasons to doubt the scores on these rows."""
        return []

    async def solve(self, sample: Sample, solver: Solver) -> Any:
        """A prediction, as a JSON value."""
        return await solver.answer(Question(sample.instruction, sample.images, history=sample.history))

    @abstractmethod
    async def measure(self, sample: Sample, prediction: Any, helpers: Helpers) -> dict[str, Measure]: ...

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """Predictions that take no student, by name."""
        return {}

    def reference(self, sample: Sample) -> str:
        """The right result in a few words."""
        return str(sample.target)

    def in_words(self, sample: Sample, prediction: Any) -> str:
        """A prediction in a few words."""
        return str(prediction)

    def illustrate(self, sample: Sample, prediction: Any) -> Image | None:
        """A picture of what happened, where the photo alone does not show it."""
        return None

    async def respond(self, sample: Sample, solver: Solver) -> Response:
        """For a request that is only images and an instruction."""
        prediction = await self.solve(sample, solver)
        return Response(self.in_words(sample, prediction), prediction, self.illustrate(sample, prediction))

    def keep(self, prediction: Any, folder: Path) -> Any:
        """The prediction as a run writes it, with any file that it names copied into the run's folder."""
        return prediction

    def submission(self, samples: Sequence[Sample], predictions: Sequence[Any]) -> Any:
        """The official results file as a JSON value, or None. The prediction of a failed row is None."""
        return None
