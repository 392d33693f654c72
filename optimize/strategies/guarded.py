"""Rewrites an instruction only when it is vague, and trusts a rewrite only as far as its answer holds up.

A rewrite alone drifts about as often as it helps. Weighing its answer against the original's keeps most of the help.
"""

import math
from collections import Counter, defaultdict
from typing import Literal

from pydantic import Field

from evaluate.models.lockstep import gather
from evaluate.models.protocol import Reply, Request
from evaluate.tasks.protocol import Question
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue
from optimize.strategies.rewriter import Example, Rewriter
from optimize.strategies.screen import Screen
from optimize.words import words

Combine = Literal["rewrite", "majority", "confidence", "likelihood"]


class Guarded(Plain):
    name: Literal["guarded"] = "guarded"
    rewriters: tuple[Rewriter, ...] = Field(min_length=1)
    combine: Combine
    """How the answer follows from the original and the rewrites:

    rewrite     the answer to the first rewrite
    majority    the most frequent answer, the original's on a tie
    confidence  the answer with the most probability, summed over the wordings that gave it
    likelihood  the answer that is likeliest under all wordings together
    """
    screen: Screen | None = None
    """What it takes for clear is answered as it stands, in one call."""
    sure: float | None = Field(None, gt=0, le=1)
    """An answer to the original that is at least this probable stands too."""

    @property
    def examples(self) -> tuple[Example, ...]:
        return tuple(example for rewriter in self.rewriters for example in rewriter.examples)

    @property
    def needs(self) -> frozenset[str]:
        uses = {"images": True, "logprob": self._weighs, "continuations": self.combine == "likelihood"}
        return frozenset(name for name, used in uses.items() if used)

    @property
    def _weighs(self) -> bool:
        return self.combine in ("confidence", "likelihood") or self.sure is not None

    @property
    def max_calls(self) -> int:
        count = len(self.rewriters)
        if self.combine == "rewrite":
            return 2 + (self.sure is not None)
        return 1 + 2 * count + (1 + count) * (self.combine == "likelihood")

    def sections(self, whole: bool = False) -> dict[str, str]:
        when = ["its words look vague"] * bool(self.screen)
        when += [f"its own answer is less than {self.sure:.0%} probable"] if self.sure else []
        rule = f"Rewrite the instruction {'if ' + ' and '.join(when) if when else 'always'}. Choose by: {self.combine}."
        rewrites = {
            f"rewrite {number}": one.text(self.prompt.noun, whole) for number, one in enumerate(self.rewriters, 1)
        }
        return {"rule": rule, **rewrites, **self.prompt.sections()}

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        if self.screen and not self.screen.is_vague(question.instruction):
            return question.instruction
        return await self._rewrite(self.rewriters[0], question, dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        async def ask(wording: str) -> Reply:
            return await dialogue.ask("answer", self.prompt.request(question, wording, self._weighs))

        original = question.instruction
        if self.screen and not self.screen.is_vague(original):
            return _text(await ask(original))
        if self.combine == "rewrite" and self.sure is None:
            return _text(await ask(await self.clarify(question, dialogue)))
        first = await ask(original)
        if self.sure and _text(first) and _probability(first) >= self.sure:
            return first.text
        if self.combine == "rewrite":
            return _text(await ask(await self.clarify(question, dialogue)))

        wordings = [original, *await gather(self._rewrite(one, question, dialogue) for one in self.rewriters)]
        others = [wording for wording in dict.fromkeys(wordings) if wording != original]
        replies = {original: first} | dict(zip(others, await gather(map(ask, others)), strict=True))
        answers: dict[str, str] = {}
        votes: dict[str, float] = defaultdict(float)
        for reply in (replies[wording] for wording in wordings if _text(replies[wording])):
            answer = answers.setdefault(_key(reply.text), reply.text)
            votes[answer] += 1 if self.combine == "majority" else _probability(reply)
        if self.combine == "likelihood" and len(answers) > 1:
            return await self._likeliest(answers, Counter(wordings), question, dialogue)
        return max(votes, key=votes.__getitem__, default="")

    async def _rewrite(self, rewriter: Rewriter, question: Question, dialogue: Dialogue) -> str:
        request = rewriter.request(question, self.prompt)
        return await dialogue.text("rewrite", request, DISAMBIGUATOR) or question.instruction

    async def _likeliest(
        self, answers: dict[str, str], wordings: Counter[str], question: Question, dialogue: Dialogue
    ) -> str:
        options = tuple(answers.values())

        async def scores(wording: str) -> list[float]:
            request = Request(self.prompt.request(question, wording).turns, continuations=options)
            return [wordings[wording] * score for score in (await dialogue.ask("weigh", request)).scores]

        totals = [sum(column) for column in zip(*await gather(map(scores, wordings)), strict=True)]
        return options[totals.index(max(totals))]


def _text(reply: Reply) -> str:
    return "" if reply.finish == "length" else reply.text


def _probability(reply: Reply) -> float:
    assert reply.logprob is not None, "a model that gives none fails the request"
    return math.exp(reply.logprob)


def _key(answer: str) -> str:
    return " ".join(words(answer)) or answer
