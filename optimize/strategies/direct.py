"""The base of all strategies that can be frozen, and the plain prompt, which every other strategy ends in."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from evaluate.models.protocol import Request
from evaluate.tasks.choices import affirmed
from evaluate.tasks.protocol import Helpers, Question
from optimize.strategies.protocol import Dialogue, Frozen, Prompt, Strategy

__all__ = ["Direct", "Frozen", "Plain", "Prompt"]


class Plain(Frozen):
    """A `Strategy` whose fields hold all that it knows, so that it can be frozen into an experience.

    A subclass gives `max_calls` and `answer`. By default it needs no more of a model than chat with images.
    """

    rewrites: ClassVar[bool] = True

    prompt: Prompt

    if TYPE_CHECKING:

        @property
        def max_calls(self) -> int: ...

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"images"})

    @property
    def answers_once(self) -> bool:
        """Whether the reply to its one call of the step "answer" is its answer, unread, so that it can be streamed."""
        return type(self).answer is Plain.answer

    def sections(self, whole: bool = False) -> dict[str, str]:
        """Says what it does, by title, for a person to read. Unless `whole`, long lists are cut short."""
        lines = [f"{name}: {value}" for name, value in self.model_dump(exclude={"prompt", "name"}).items()]
        if not lines:
            return self.prompt.sections()
        return {type(self).__name__: "\n".join(lines)} | self.prompt.sections()

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return question.instruction

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("answer", self.prompt.request(question))


class Direct(Plain):
    max_calls: ClassVar[int] = 1
    name: Literal["direct"] = "direct"


@dataclass(frozen=True, slots=True)
class StrategySolver:
    """A strategy with one row's dialogue, in the form in which a task uses it."""

    strategy: Strategy
    dialogue: Dialogue

    @property
    def helpers(self) -> Helpers:
        return self.dialogue.helpers

    async def answer(self, question: Question) -> str:
        return await self.strategy.answer(question, self.dialogue)

    async def clarify(self, question: Question) -> str:
        return await self.strategy.clarify(question, self.dialogue)

    async def reword(self, question: Question) -> str:
        return await self.clarify(question) if self.strategy.rewrites else question.instruction

    async def decide(self, question: Question) -> str:
        strategy = Direct(prompt=self.strategy.prompt) if self.strategy.rewrites else self.strategy
        return await strategy.answer(question, self.dialogue)

    async def affirm(self, question: Question) -> float:
        request = self.strategy.prompt.request(question)
        if self.dialogue.student.info().abilities.continuations:
            reply = await self.dialogue.ask("weigh", Request(request.turns, continuations=("Yes", "No")))
            yes, no = reply.scores
            return (1 + math.tanh((yes - no) / 2)) / 2  # the logistic function, in a form that cannot overflow
        reply = await self.dialogue.ask("weigh", request)
        said = affirmed(reply.text)
        if said is None:
            self.note_unparsed()
        return 1.0 if said else 0.0

    def framed(self, question: Question) -> str:
        return self.strategy.prompt.framed(question)

    def note_unparsed(self) -> None:
        self.dialogue.unparsed = True
