"""Choosers: they weigh the answers to several wordings, or in several frames, against each other.

A rewrite alone drifts about as often as it helps. Weighing its answer against the original's keeps most of the help.

A vague instruction often gets an answer of the wrong kind: a noun for a yes-or-no question, or a thing for its colour.
"""

import math
from collections import Counter
from itertools import pairwise
from typing import ClassVar, Literal

from pydantic import Field

from evaluate.models.lockstep import gather
from evaluate.models.protocol import Request
from evaluate.results import Decision
from evaluate.tasks.vqa.metrics import COLOURS
from evaluate.words import words
from optimize.strategies.parts.protocol import Attempt, Chooser
from optimize.strategies.protocol import Prompt

_NUMBERS = frozenset("zero one two three four five six seven eight nine ten".split())
_LEAST_CHANCE = 0.02
"""The classifier is wrong about one time in ten, so it rules no kind out."""


def alike(answers: list[Decision]) -> list[list[Decision]]:
    """Groups the answers that have a text by their words, in the order in which they first came."""
    groups: dict[str, list[Decision]] = {}
    for answer in answers:
        if answer.text:
            groups.setdefault(" ".join(words(answer.text)) or answer.text, []).append(answer)
    return list(groups.values())


class Vote(Chooser):
    """Takes the answer with the most votes, or the most probability. The earlier answer wins a tie."""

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

    needs: ClassVar[frozenset[str]] = frozenset({"logprob", "continuations"})

    def most_calls(self, wordings: int) -> int:
        return wordings

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return "The answer that is likeliest under all wordings together."

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        distinct = [group[0] for group in alike(answers)]
        if len(distinct) < 2:
            return distinct or answers
        options = tuple(answer.text for answer in distinct)
        counts = Counter(attempt.wordings)

        async def logprobs(wording: str) -> list[float]:
            request = Request(attempt.answerer.request(attempt, wording).turns, continuations=options)
            reply = await attempt.dialogue.ask("weigh", request)
            return [counts[wording] * score for score in reply.scores]

        by_wording = await gather(map(logprobs, counts))
        by_answer = zip(*by_wording, strict=True)
        totals = {answer: sum(scores) for answer, scores in zip(distinct, by_answer, strict=True)}
        return sorted(distinct, key=totals.__getitem__, reverse=True)


def kind_of(answer: str) -> str:
    said = words(answer)
    if said in (["yes"], ["no"]):
        return "yes or no"
    if len(said) == 1 and (said[0].isdigit() or said[0] in _NUMBERS):
        return "number"
    return "colour" if said and set(said) - {"and"} <= COLOURS else "other"


class Selector(Chooser):
    """An answer's worth is its probability, added up over the pool, times the root of the chance of its kind.

    Like a rewriter, it works behind the gates. The search does not propose it, but stored experiences hold it.
    """

    frames: tuple[str, ...] = ()
    """More answer frames, in which the original is asked too."""
    kind_frames: dict[str, str] = Field(default_factory=dict)
    """For each kind of answer, a frame that asks for it. That of the likeliest kind is used."""
    by_probability: bool = True
    """Without log-probabilities, each answer in the pool counts alike."""
    weights: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each kind of answer, the weights of a linear classifier over the instruction's words."""

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"logprob"}) if self.by_probability else frozenset()

    def most_calls(self, wordings: int) -> int:
        for_the_kind = 1 if self.kind_frames else 0
        return len(self.frames) + for_the_kind

    def describe(self, prompt: Prompt, whole: bool) -> str:
        by = "probability" if self.by_probability else "votes"
        lines = [f"The answer with the most {by}, weighed by a classifier for the kind of answer that is asked for."]
        if self.frames or self.kind_frames:
            lines.append("The original is also asked as:")
        lines += [f"  {frame!r}" for frame in self.frames]
        return "\n".join([*lines, *(f"  {frame!r}, for {kind}" for kind, frame in self.kind_frames.items())])

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        if not attempt.passed_gates:
            return answers
        chances = self.chances(attempt.question.instruction)
        likeliest = max(chances, key=chances.__getitem__, default="")
        frames = list(self.frames)
        if kind_frame := self.kind_frames.get(likeliest):
            frames.append(kind_frame)
        requests = (attempt.in_frame(frame).request(attempt.question, logprob=attempt.logprob) for frame in frames)
        pool = answers + await gather(attempt.dialogue.decide("answer", request) for request in requests)

        def worth(group: list[Decision]) -> float:
            support = sum(answer.probability or 0 for answer in group) if self.by_probability else len(group)
            return support * math.sqrt(_LEAST_CHANCE + chances.get(kind_of(group[0].text), 0))

        return [group[0] for group in sorted(alike(pool), key=worth, reverse=True)] or answers

    def chances(self, instruction: str) -> dict[str, float]:
        """Returns the chance of each kind of answer."""
        features = _features(instruction)
        logits = {kind: sum(weights.get(name, 0.0) for name in features) for kind, weights in self.weights.items()}
        odds = {kind: math.exp(logit - max(logits.values())) for kind, logit in logits.items()}
        return {kind: one / sum(odds.values()) for kind, one in odds.items()}


def _features(instruction: str) -> dict[str, float]:
    said = words(instruction)
    return dict.fromkeys(["#bias", *said, *map(" ".join, pairwise(["^", *said, "$"]))], 1.0)
