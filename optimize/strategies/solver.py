"""A strategy as a task sees it."""

import math
from dataclasses import dataclass

from evaluate.models.protocol import Request
from evaluate.tasks.choices import affirmed
from evaluate.tasks.protocol import Helpers, Question
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import Dialogue, Strategy


@dataclass(frozen=True, slots=True)
class StrategySolver:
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
            yes, no = (await self.dialogue.ask("weigh", Request(request.turns, continuations=("Yes", "No")))).scores
            return (1 + math.tanh((yes - no) / 2)) / 2
        said = affirmed((await self.dialogue.ask("weigh", request)).text)
        if said is None:
            self.note_unparsed()
        return float(bool(said))

    def framed(self, question: Question) -> str:
        return self.strategy.prompt.framed(question)

    def note_unparsed(self) -> None:
        self.dialogue.unparsed = True
