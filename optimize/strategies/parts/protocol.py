"""What a part provides. There are four kinds, one for each stage of `Composed.answer`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Self

from evaluate.answers import Decision
from evaluate.models.protocol import Request
from evaluate.tasks.question import Question
from optimize.strategies.prompt import Frozen, Prompt
from optimize.strategies.protocol import Dialogue

if TYPE_CHECKING:
    from evaluate.data.sample import Sample

FOLDS = 5


class Part(Frozen):
    """Its fields hold all that it knows, and are stored in the experience under the name of its class."""

    title: ClassVar[str]
    """Its heading in the report."""

    @property
    def needs(self) -> frozenset[str]:
        """The names of the `Abilities` that it needs of the student."""
        return frozenset()

    def most_calls(self, wordings: int) -> int:
        """Its own calls for a question that is answered in so many wordings."""
        return 0

    @property
    def quoted(self) -> Sequence[tuple[str, str]]:
        """The pairs of an instruction and its clear wording that it holds."""
        return ()

    def describe(self, prompt: Prompt, whole: bool) -> str:
        """For a person. Unless `whole`, long lists are cut short."""
        return "\n".join([type(self).__name__, *(f"{name}: {value}" for name, value in self)])

    def fit(self, rows: "Sequence[Sample]") -> Self:
        """The part after learning from the rows, with no call. By default it learns nothing."""
        return self

    def cross_fit(self, rows: "Sequence[Sample]") -> tuple[Self, dict[str, Self]]:
        """The part fitted on all the rows, and for each group a version that has not seen it."""
        whole, without = self.fit(rows), dict[str, Self]()
        if whole is not self:
            for learned_from, held_out in folds(rows):
                without |= dict.fromkeys((row.group for row in held_out), self.fit(learned_from))
        return whole, without


def folds(rows: "Sequence[Sample]") -> "list[tuple[list[Sample], list[Sample]]]":
    """Each fold's rows to learn from, and those that it holds out. The groups are dealt in their order."""
    from sklearn.model_selection import PredefinedSplit

    fold_of = {group: number % FOLDS for number, group in enumerate(dict.fromkeys(row.group for row in rows))}
    splits = PredefinedSplit([fold_of[row.group] for row in rows]).split()
    return [([rows[index] for index in kept], [rows[index] for index in held_out]) for kept, held_out in splits]


@dataclass(slots=True)
class Attempt:
    """One question on its way through the parts."""

    question: Question
    prompt: Prompt
    dialogue: Dialogue
    answerer: "Answerer"
    logprob: bool
    wordings: list[str] = field(default_factory=list)
    """Those whose answers the choosers get, in the same order."""
    passed_gates: bool = False
    """Whether every gate has found the instruction worth more calls."""
    notes: str = ""
    """The lessons that stand before the frame."""
    told: list[str] = field(default_factory=list)
    """The texts of those among them that apply to this instruction."""
    settled: str | None = None
    """The wording to answer, where a lesson has told what the instruction means."""
    _answers: dict[str, Decision] = field(default_factory=dict)

    def in_frame(self, frame: str) -> Prompt:
        return self.prompt.model_copy(update={"template": self.notes + frame})

    async def answer(self, wording: str) -> Decision:
        """The student's answer to a wording. Asking again costs no call."""
        if wording not in self._answers:
            self._answers[wording] = await self.answerer.answer(self, wording)
        return self._answers[wording]


class Gate(Part):
    """Decides whether to rewrite, or to spend any other further call."""

    title: ClassVar[str] = "when to rewrite"
    answers_original: ClassVar[bool] = False
    """Whether it decides by the answer to the original. `clarify` answers nothing, and passes over such a gate."""

    @abstractmethod
    async def should_rewrite(self, attempt: Attempt) -> bool: ...


class Rewriter(Part):
    """Writes the instruction in clear words."""

    title: ClassVar[str] = "rewrite"

    def most_calls(self, wordings: int) -> int:
        return 1

    @abstractmethod
    async def rewrite(self, attempt: Attempt) -> str:
        """The clear wording, or "" to leave the instruction as it is."""


class Answerer(Part):
    """Asks for the answer to one wording. As it is, it puts that wording into the frame."""

    title: ClassVar[str] = "what is answered"

    def most_calls(self, wordings: int) -> int:
        return wordings

    def request(self, attempt: Attempt, wording: str) -> Request:
        return attempt.prompt.request(attempt.question, wording, attempt.logprob)

    async def answer(self, attempt: Attempt, wording: str) -> Decision:
        return await attempt.dialogue.decide("answer", self.request(attempt, wording))

    def phrase(self, attempt: Attempt, wording: str) -> str:
        """What `clarify` hands to a segmenter, an agent or a generator."""
        return wording


class Chooser(Part):
    """Chooses among answers."""

    title: ClassVar[str] = "which answer"
    ranks: ClassVar[bool] = True
    """Whether it weighs answers against each other. One that does not looks at the first alone."""

    @abstractmethod
    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        """The answers that go on to the next chooser, the best first. There is always at least one."""
