"""What the strategies that think before they answer have in common, and chain of thought, the simplest of them."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.question import Question
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue
from optimize.strategies.replies import final_answer, inert

_REWRITE_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Thought:
    """A conversation that ends in a model's reply."""

    turns: tuple[Turn, ...] = ()
    cut_off: bool = False
    history: tuple[Turn, ...] = ()
    """The user's own earlier turns, which go before it."""

    @property
    def text(self) -> str:
        return self.turns[-1].text


class Reasoning(Plain):
    rewrites: ClassVar[bool] = False

    max_tokens: int = Field(256, ge=1)
    """Room for one reply of reasoning or description."""

    @abstractmethod
    async def think(self, question: Question, dialogue: Dialogue) -> Thought: ...

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        return await self._restate(thought, question, dialogue)

    async def _restate(self, thought: Thought, question: Question, dialogue: Dialogue) -> str:
        turn = Turn("user", fill(prompt("restate"), noun=self.prompt.noun, instruction=question.instruction))
        request = Request(
            self.prompt.turns(*thought.history, *thought.turns, turn), _REWRITE_TOKENS + len(question.instruction) // 4
        )
        return await dialogue.text("rewrite", request, DISAMBIGUATOR) or question.instruction

    async def _go_on(
        self, thought: Thought, turn: Turn, step: str, dialogue: Dialogue, role: str = DISAMBIGUATOR
    ) -> Thought:
        turns = (*thought.turns, turn)
        reply = await dialogue.ask(step, Request(self.prompt.turns(*thought.history, *turns), self.max_tokens), role)
        return Thought((*turns, Turn("assistant", reply.text or "...")), reply.finish == "length", thought.history)

    async def _open(
        self, template: str, question: Question, step: str, dialogue: Dialogue, role: str = DISAMBIGUATOR, **more: str
    ) -> Thought:
        posed, framed = inert(question.posed()), inert(self.prompt.framed(question))
        *before, turn = question.turns(fill(template, posed=posed, framed=framed, noun=self.prompt.noun, **more))
        return await self._go_on(Thought(history=(*question.history, *before)), turn, step, dialogue, role)

    async def _conclude(self, thought: Thought, question: Question, dialogue: Dialogue, role: str = "student") -> str:
        """One more turn, which asks for the answer in the frame."""
        turns = self.prompt.turns(*thought.history, *thought.turns, Turn("user", self.prompt.framed(question)))
        text = await dialogue.text("answer", Request(turns, self.prompt.max_tokens), role)
        return final_answer(text) or text


class ChainOfThought(Reasoning):
    """Where the reasoning does not mark its answer, a second call takes the answer from it."""

    wording: str

    @property
    def max_calls(self) -> int:
        return 2

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        return await self._open("{posed}\n{wording}", question, "reasoning", dialogue, wording=self.wording)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        found = None if DISAMBIGUATOR in dialogue.helpers else final_answer(thought.text, thought.cut_off)
        return found or await self._conclude(thought, question, dialogue)
