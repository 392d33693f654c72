"""What every task must write, what it may write, and what it may ask of a strategy."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from PIL.Image import Image
from pydantic import BaseModel, ConfigDict

from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.sample import Sample
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.messages import Question as Question
from evaluate.models.protocol import Model

Helpers = Mapping[str, Model]
"""The models of a run other than the student, by role."""
FIELD = "field "
"""This opens the name of a measure that is about one field of a row."""
_FIRST_BUILTIN_ROWS = {"ris": 90, "matching": 36, "vln": 60}


class Solver(Protocol):
    """A strategy at work on one row. It sees what the task shows it, and so never a label."""

    @property
    def helpers(self) -> Helpers: ...

    async def answer(self, question: Question) -> str:
        """Returns the student's answer, or "" when it gave none that can be used."""

    async def clarify(self, question: Question) -> str:
        """Returns the instruction in clear words, for a task that carries it out by other means."""

    async def reword(self, question: Question) -> str:
        """Does the first half of `answer`. Returns the rewrite, or the instruction if the strategy reasons instead."""

    async def decide(self, question: Question) -> str:
        """Does the second half of `answer`: any reasoning, and no rewriting."""

    async def affirm(self, question: Question) -> float:
        """Returns how likely the student finds the answer yes, from 0 to 1, in one call."""

    def framed(self, question: Question) -> str:
        """Returns the question in the strategy's frame, for a model other than the student."""

    def note_unparsed(self) -> None:
        """Count this row among those with a reply that could not be read."""


@dataclass(frozen=True, slots=True)
class Response:
    """What a person gets for one request."""

    text: str
    prediction: Any = None
    picture: Image | None = None


@dataclass(frozen=True, slots=True)
class Style:
    """How an answer is asked for: the frames, the usual one first, and the room that it needs."""

    frames: tuple[str, ...]
    max_tokens: int


class Measure(NamedTuple):
    """One row's part in a metric, which is the sum of the values over the sum of the weights."""

    value: float
    weight: float = 1.0

    def as_wrong(self) -> "Measure":
        """Returns the same row's measure, had it got no answer."""
        return Measure(0.0, self.weight)


class LabelMeasure(Measure):
    """One row's part in macro F1, which is no such sum: the label that was wanted, and the one that was given."""

    wanted: str
    given: str

    @classmethod
    def of(cls, wanted: str, given: str) -> "LabelMeasure":
        measure = cls(float(wanted == given))
        measure.wanted = wanted
        measure.given = given
        return measure

    def as_wrong(self) -> "LabelMeasure":
        return LabelMeasure.of(self.wanted, "")


class Task(BaseModel):
    """A task sets `name`, `target_columns` and `metric`, and writes the four abstract methods here.

    All else has a default that suits one question about a photo. A task is frozen, and is pickled on its way to a
    worker. Its fields are its keys in the config. Nothing before `solve` calls a model.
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
        """Returns a row's target, or None if it has no label. Raises ValueError with the cause and the remedy."""

    @abstractmethod
    def write_target(self, target: Any) -> dict[str, Any]:
        """Returns the columns, as JSON values, from which `read_target` gives this target again."""

    @abstractmethod
    async def measure(self, sample: Sample, prediction: Any, helpers: Helpers) -> dict[str, Measure]:
        """Returns the row's measures by name, `metric` among them. Called only for rows that `can_score`."""

    needs_image: ClassVar[bool] = True

    @property
    def builtin_test_groups(self) -> int:
        """How many groups of the whole built-in set are for the test, as a verdict needs more than learning does."""
        return 0

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        """Write the built-in set under `folder`, with at least `rows` rows, and return its file."""
        raise UserError(f"task={self.name} has no built-in set. Set data.path to your rows.")

    def first_builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        """Writes the set as the first release did, since that release's run folders resume on it."""
        return self.builtin(folder, seed, rows or _FIRST_BUILTIN_ROWS.get(self.name))

    def read(self, path: Path, columns: Columns) -> Table:
        """Reads a file or folder in any layout that the task knows.

        Give `columns` to `read_records` as it came: it also carries the sheet, the encoding and any rows in memory.
        """
        file = data_file(path)
        return Table(file, read_records(file, ("image", "instruction", "id"), columns), file.parent)

    def read_setting(self, record: Record, images: ImageFolder) -> Any:
        """Reads what becomes `Sample.setting`. Raises ValueError with the cause and the remedy."""
        return None

    def own_images(self, setting: Any) -> tuple[Picture, ...]:
        """Returns the images of a row that names none."""
        return ()

    def read_prediction(self, value: Any) -> Any:
        """Reads a prediction from a file. Raises ValueError with the cause and the remedy."""
        return value

    def check(self, sample: Sample) -> None:
        """Raises ValueError if the row does not fit its photos, which are known to be readable."""

    frozen_keys: ClassVar[frozenset[str]] = frozenset()
    """The settings that an experience keeps, since it is only good under them."""
    uses_photos_to_score: ClassVar[bool] = False
    more_groups: ClassVar[str] = "Add rows with other photos."
    """The way out when test has too few groups for a verdict."""

    @property
    def needs_judge(self) -> bool:
        """Whether `measure` calls the helper "judge"."""
        return False

    @property
    def needs_targets(self) -> bool:
        """Whether `measure` needs a row's target."""
        return True

    def can_score(self, sample: Sample) -> bool:
        """Whether the row gets a score. Other rows are answered and counted, and left out of every metric."""
        return sample.target is not None or not self.needs_targets

    def helpers(self, cache_dir: Path | None) -> dict[str, Model]:
        """Returns its own models by role, unloaded. A run caches and counts their calls."""
        return {}

    def fingerprint(self) -> str:
        """Returns what the config only names, such as the text of a rubric, so that a run notices a change in it."""
        return ""

    def fitted(self, samples: Sequence[Sample]) -> "Task":
        """Returns the task as it runs on these rows, with `most_calls` as tight as they allow."""
        return self

    def most_calls(self, per_question: int) -> int:
        """Returns the most student calls for a row, given a strategy's most for one question."""
        return per_question

    def pictures(self, sample: Sample) -> Sequence[Picture]:
        """Returns all that a model may be shown for the row, unchecked ones included."""
        return sample.all_images

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        """Returns reasons to doubt the scores on these rows."""
        return []

    noun: ClassVar[str] = "question"
    """What prompts call an instruction."""
    examples: ClassVar[tuple[tuple[str, str], ...]] = ()
    """General pairs of a vague instruction and a clear one, for data that has no `clear` labels."""
    follow_up_examples: ClassVar[tuple[tuple[str, str, str, str], ...]] = ()
    """General examples of follow-ups: what the user asked before, the reply, a vague follow-up and a clear one."""
    answers_in_text: ClassVar[bool] = False
    """Whether `reference` is the very reply that the student should give, so that it can be trained on."""
    has_fields: ClassVar[bool] = False
    """Whether a target is a JSON object, each of whose fields is a kind of request."""

    @property
    def max_tokens(self) -> int:
        """The most tokens that an answer may take."""
        return 24

    @property
    def asks_once(self) -> bool:
        """Whether a row is one `Solver.answer`, so that answers to several wordings can be weighed."""
        return True

    def style(self, samples: Sequence[Sample], has_system: bool) -> Style:
        """Returns `frames` and `max_tokens`, or others where those would override the style of the user's own answers.

        `has_system` says whether the user's prompt has a system text.
        """
        return Style(self.frames, self.max_tokens)

    def wordings(self, sample: Sample) -> list[tuple[str, str]]:
        """Returns each text of the row that is clarified on its own, with its `clear` label or ""."""
        return [(sample.instruction, sample.clear)]

    async def solve(self, sample: Sample, solver: Solver) -> Any:
        """Returns a prediction, as a JSON value. The solver must be shown no label."""
        return await solver.answer(sample.question)

    def can_read(self, prediction: Any) -> bool:
        """Whether a prediction has the form that was asked for. One that has not is counted as a parse failure."""
        return True

    ceilings: ClassVar[frozenset[str]] = frozenset()
    """The baselines that know the target, and so are not there to be beaten."""
    legend: ClassVar[str] = ""
    """How to read the pictures of `illustrate`."""

    def tags(self, sample: Sample) -> Sequence[str]:
        """Returns the names of the slices to report the row under."""
        return ()

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """Returns predictions that take no student, by name: one for each row, in order."""
        return {}

    def reference(self, sample: Sample) -> str:
        """Returns the right result in a few words, or "" for a row without a target."""
        return "" if sample.target is None else self.in_words(sample, sample.target)

    def in_words(self, sample: Sample, prediction: Any) -> str:
        """Returns a prediction in a few words."""
        return str(prediction)

    def answer_in(self, reply: str) -> str:
        """Returns the part of a reply in text that is compared with the references."""
        return reply

    def as_reply(self, answer: str) -> str:
        """Returns a reply from which `answer_in` gives this answer."""
        return answer

    def illustrate(self, sample: Sample, prediction: Any) -> Image | None:
        """Returns a picture of what happened, where the photo alone does not show it."""
        return None

    async def respond(self, sample: Sample, solver: Solver) -> Response:
        """Answers a request that is only images and an instruction."""
        prediction = await self.solve(sample, solver)
        return Response(self.in_words(sample, prediction), prediction, self.illustrate(sample, prediction))

    def keep(self, prediction: Any, folder: Path) -> Any:
        """Returns the prediction as a run writes it, with any file that it names copied into the run's folder."""
        return prediction

    def submission(self, samples: Sequence[Sample], predictions: Sequence[Any]) -> Any:
        """Returns the official results file as a JSON value, or None. The prediction of a failed row is None."""
        return None
