"""What a part provides. There are four kinds, one for each stage of `Composed.answer`."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, cast

from pydantic import PrivateAttr

from evaluate.data.sample import Sample
from evaluate.messages import Question
from evaluate.models.protocol import Request
from evaluate.results import Decision
from optimize.strategies.protocol import Dialogue, Frozen, Prompt

FOLDS = 5


class Part(Frozen):
    """Its fields hold all that it knows, and are stored in the experience under the name of its class."""

    title: ClassVar[str]
    """Its heading in the report."""
    _held_out: Mapping[str, Any] = PrivateAttr({})
    """During selection: for each group that it has learned from, a version that has not seen that group."""

    @property
    def needs(self) -> frozenset[str]:
        """The names of the `Abilities` that it needs of the student."""
        return frozenset()

    def most_calls(self, wordings: int) -> int:
        """Returns its own calls for a question that is answered in so many wordings."""
        return 0

    @property
    def quoted(self) -> Sequence[tuple[str, str]]:
        """The pairs of an instruction and its clear wording that it holds."""
        return ()

    def describe(self, prompt: Prompt, whole: bool) -> str:
        """Describes the part for a person. Unless `whole`, long lists are cut short."""
        return "\n".join([type(self).__name__, *(f"{name}: {value}" for name, value in self)])

    def fit(self, rows: Sequence[Sample]) -> Self:
        """Returns the part after learning from the rows, with no call. By default it learns nothing."""
        return self

    def cross_fit(self, rows: Sequence[Sample], fit: Callable[[Sequence[Sample]], Self] | None = None) -> Self:
        """Returns the part fitted on all the rows, with a version for each fold."""
        fit = fit or self.fit
        whole = fit(rows)
        versions: dict[str, Self] = {}
        if whole is not self:  # a part that learns nothing needs no versions
            for learned_from, held_out in folds(rows):
                versions |= dict.fromkeys((row.group for row in held_out), fit(learned_from))
        return whole.with_versions(versions)

    def with_versions(self, held_out: Mapping[str, Self]) -> Self:
        part = self.model_copy()
        part._held_out = held_out
        return part

    def without(self, group: str) -> Self:
        """Returns the part as it would be, had it never seen that group."""
        return cast(Self, self._held_out.get(group, self))

    def changed(self, **fields: Any) -> Self:
        """Changes the fields in every version."""
        versions = {group: part.changed(**fields) for group, part in self._held_out.items()}
        return super().changed(**fields).with_versions(versions)


def folds(rows: Sequence[Sample]) -> list[tuple[list[Sample], list[Sample]]]:
    """Returns each fold's rows to learn from, and those that it holds out. The groups are dealt in their order."""
    fold_of = {group: number % FOLDS for number, group in enumerate(dict.fromkeys(row.group for row in rows))}
    found = []
    for fold in sorted(set(fold_of.values())):
        learned_from = [row for row in rows if fold_of[row.group] != fold]
        held_out = [row for row in rows if fold_of[row.group] == fold]
        found.append((learned_from, held_out))
    return found


@dataclass(slots=True)
class Attempt:
    """One question on its way through the parts."""

    question: Question
    prompt: Prompt
    dialogue: Dialogue
    answerer: "Answerer"
    logprob: bool
    wordings: list[str] = field(default_factory=list)
    """The wordings whose answers the choosers get, in the same order."""
    passed_gates: bool = False
    """Whether every gate has found the instruction worth more calls."""
    notes: str = ""
    """The lessons that stand before the frame."""
    told: list[str] = field(default_factory=list)
    """The texts of the lessons in `notes` that apply to this instruction."""
    settled: str | None = None
    """The wording to answer, where a lesson has told what the instruction means."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The answers that this kind of request takes, by the id of the lesson that lists them."""
    _answers: dict[str, Decision] = field(default_factory=dict)

    def in_frame(self, frame: str) -> Prompt:
        return self.prompt.model_copy(update={"template": self.notes + frame})

    async def answer(self, wording: str) -> Decision:
        """Returns the student's answer to a wording. Asking again costs no call."""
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
        """Returns the clear wording, or "" to leave the instruction as it is."""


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
        """Returns what `clarify` hands to a segmenter, an agent or a generator."""
        return wording


class Chooser(Part):
    """Chooses among answers."""

    title: ClassVar[str] = "which answer"
    ranks: ClassVar[bool] = True
    """Whether it weighs answers against each other. One that does not looks at the first alone."""

    @abstractmethod
    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        """Returns the answers that go on to the next chooser, the best first. There is always at least one."""
