"""Weighs the answers to several wordings against each other.

A rewrite alone drifts about as often as it helps. Weighing its answer against the original's keeps most of the help.
"""

from collections import Counter
from typing import Literal

from evaluate.models.lockstep import gather
from evaluate.models.protocol import Request
from evaluate.results import Decision
from optimize.strategies.parts.protocol import Attempt, Chooser
from optimize.strategies.protocol import Prompt
from optimize.words import words


def alike(answers: list[Decision]) -> list[list[Decision]]:
    """The answers that have a text, grouped by their words, in the order in which they first came."""
    groups: dict[str, list[Decision]] = {}
    for answer in answers:
        if answer.text:
            groups.setdefault(" ".join(words(answer.text)) or answer.text, []).append(answer)
    return list(groups.values())


class Vote(Chooser):
    """The earlier answer wins a tie."""

    by: Literal["majority", "confidence"]

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"logprob"}) if self.by == "confidence" else frozenset()

    def describe(self, prompt: Prompt, whole: bool) -> str:
        if self.by == "majority":
            return "The answer that most wordings give."
        return "The answer with the most probability, added up over the wordings that give it."

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        def votes(group: list[Decision]) -> float:
            return len(group) if self.by == "majority" else sum(answer.probability or 0 for answer in group)

        return [group[0] for group in sorted(alike(answers), key=votes, reverse=True)] or answers


class Likelihood(Chooser):
    """Scores every answer under every wording, which takes a local model."""

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"logprob", "continuations"})

    def most_calls(self, wordings: int) -> int:
        return wordings

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return "The answer that is likeliest under all wordings together."

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        distinct = [group[0] for group in alike(answers)]
        if len(distinct) < 2:
            return distinct or answers
        options, counts = tuple(answer.text for answer in distinct), Counter(attempt.wordings)

        async def logprobs(wording: str) -> list[float]:
            request = Request(attempt.answerer.request(attempt, wording).turns, continuations=options)
            return [counts[wording] * score for score in (await attempt.dialogue.ask("weigh", request)).scores]

        by_wording = await gather(map(logprobs, counts))
        totals = dict(zip(distinct, map(sum, zip(*by_wording, strict=True)), strict=True))
        return sorted(distinct, key=totals.__getitem__, reverse=True)
