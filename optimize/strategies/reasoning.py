"""What the strategies that think before they answer have in common, and chain of thought, the simplest of them."""

import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from pydantic import Field

from evaluate.messages import Question
from evaluate.models.protocol import Request, Turn
from evaluate.words import words
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue

_ANY_TAG = r"</?[A-Za-z][\w ]*>"
_MARKED = re.compile(r"\b(?:final answer|answer)\**\s*(?:is\b\s*:?|:)[\s*]*([^\n]*)(\n)?", re.IGNORECASE)
_BARE_WORDS = 4
"""A reply of at most so many words is taken for the answer itself."""
_REWRITE_TOKENS = 32
"""The room for a rewrite, beyond the length of the instruction."""


def tagged(reply: str, tag: str, cut_off: bool = False) -> str | None:
    """Returns the last part in that tag which says anything. One that a cut-off reply left open does not count."""
    name = tag.replace("_", "[ _]")
    opened = re.findall(rf"<\s*{name}\s*>(.*?)(?=({_ANY_TAG})|\Z)", reply, re.IGNORECASE | re.DOTALL)
    parts = [text for text, end in opened if end or not cut_off]
    if not opened:  # a model may write only the closing tag
        parts = re.findall(rf"(?:^|>)([^<>\n]*)\s*</\s*{name}\s*>", reply, re.IGNORECASE | re.MULTILINE)
    return next((part.strip() for part in reversed(parts) if words(part)), None)


def final_answer(reply: str, cut_off: bool = False) -> str | None:
    """Returns what stands in answer tags, or after "Answer:", or is all that the reply says."""
    if found := tagged(reply, "answer", cut_off):
        return found
    for text, ended in reversed(_MARKED.findall(reply)):
        answer = re.split(_ANY_TAG, text)[0].strip(' *"')
        if words(answer) and (ended or not cut_off):
            return answer
    bare = not cut_off and 0 < len(words(reply)) <= _BARE_WORDS and not re.search(rf"{_ANY_TAG}|:\s*$", reply)
    return reply.strip() if bare else None


def reward(reply: str) -> float | None:
    """Reads a rating from 0 to 1: in its tags, after its name, or as the whole reply."""
    number = r"(\d*\.?\d+)"
    named = rf"(?:[Rr]eward\W+|\A\s*(?=[\d.\s]+\Z)){number}"
    found = re.search(number, tagged(reply, "reward") or "") or re.search(named, reply)
    return float(found[1]) if found and float(found[1]) <= 1 else None


def last_sentence(reply: str) -> str:
    untagged = re.sub(_ANY_TAG, " ", re.sub(r"<(reward|count)>[^<]*", "", reply))
    sentences = [one for one in re.split(r"(?<=\w\w[.!?])\s+|\n", untagged) if words(one)]
    return sentences[-1].strip() if sentences else ""


def inert(text: str) -> str:
    """Changes a user's text so that a model's echo of it cannot pass for one of the reply's own tags."""
    return re.sub(r"<(?=\s*/?\s*(answer|reward|clear))", "<\u200b", text, flags=re.IGNORECASE)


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

    @property
    def max_calls(self) -> int:
        return 2

    @abstractmethod
    async def think(self, question: Question, dialogue: Dialogue) -> Thought: ...

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        return await self._restate(thought, question, dialogue)

    async def _restate(self, thought: Thought, question: Question, dialogue: Dialogue) -> str:
        turn = Turn("user", fill(prompt("restate"), noun=self.prompt.noun, instruction=question.instruction))
        turns = self.prompt.turns(*thought.history, *thought.turns, turn)
        request = Request(turns, _REWRITE_TOKENS + len(question.instruction) // 4)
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
        posed = inert(question.posed())
        framed = inert(self.prompt.framed(question))
        *before, turn = question.turns(fill(template, posed=posed, framed=framed, noun=self.prompt.noun, **more))
        return await self._go_on(Thought(history=(*question.history, *before)), turn, step, dialogue, role)

    async def _conclude(self, thought: Thought, question: Question, dialogue: Dialogue, role: str = "student") -> str:
        """Takes one more turn, which asks for the answer in the frame."""
        turns = self.prompt.turns(*thought.history, *thought.turns, Turn("user", self.prompt.framed(question)))
        text = await dialogue.text("answer", Request(turns, self.prompt.max_tokens), role)
        return final_answer(text) or text


class ChainOfThought(Reasoning):
    """Where the reasoning does not mark its answer, a second call takes the answer from it."""

    wording: str

    async def think(self, question: Question, dialogue: Dialogue) -> Thought:
        return await self._open("{posed}\n{wording}", question, "reasoning", dialogue, wording=self.wording)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        thought = await self.think(question, dialogue)
        found = None if DISAMBIGUATOR in dialogue.helpers else final_answer(thought.text, thought.cut_off)
        return found or await self._conclude(thought, question, dialogue)
