"""Estimates the chance that an answer is right, and gives the user's reply in its place where that is too low."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from evaluate.declining import Abstention
from evaluate.models.lockstep import CallFailed, gather
from evaluate.models.protocol import Failure
from evaluate.replies import answer_in, likeliest_field, stated_confidence
from evaluate.results import Decision, Step
from evaluate.words import opens_a_question, words
from optimize.strategies.parts.protocol import Attempt, Chooser
from optimize.strategies.protocol import Prompt

_SECOND_OPINION = "second opinion"
_LEAST_PROBABILITY = 1e-4
_WORD = 0.3
"""A feature's value sets how freely its weight is fitted. A single word is seen in few rows, so it is held back."""

Features = dict[str, float]


def chance(weights: Mapping[str, float], features: Features) -> float:
    """By a logistic model. One without weights gives 0."""
    if not weights:
        return 0.0
    logit = sum(value * weights.get(name, 0.0) for name, value in features.items())
    return (1 + math.tanh(logit / 2)) / 2


class Decliner(Chooser):
    """The last of the parts. It also declines where the student does so in its own words, or gives no answer."""

    title: ClassVar[str] = "when to decline"
    ranks: ClassVar[bool] = False

    terms: Abstention = Abstention()
    threshold: float = Field(0, ge=0, le=1)
    """The least confidence at which it answers."""
    within_limit: bool = False
    """Whether the threshold was shown to meet the terms' limit on the error."""
    by_probability: bool = True
    frames: tuple[str, ...] = ()
    """Other answer frames, in which the question is asked again to see whether the answer holds."""
    right: dict[str, float] = Field(default_factory=dict)
    """The weights for the chance that an answer is right, which is the confidence."""
    unanswerable: dict[str, float] = Field(default_factory=dict)
    """The weights for the chance that declining is the right answer, given that the student's is wrong."""

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"logprob"}) if self.by_probability else frozenset()

    def most_calls(self, wordings: int) -> int:
        return len(self.frames)

    def describe(self, prompt: Prompt, whole: bool) -> str:
        cases = ["the student says that it cannot answer"]
        if self.threshold:
            cases.append(f"the answer is less than {self.threshold:.0%} likely to be right")
        if self.unanswerable:
            cases.append("the question is so likely to have no answer that declining is worth more")
        lines = [f'The reply is "{self.terms.reply}" if {", or if ".join(cases)}.']
        if self.terms.max_error is not None and not self.within_limit:
            lines.append(f"No threshold was shown to keep the error under {100 * self.terms.max_error:g}%.")
        if self.frames:
            lines.append("To see whether its answer holds, the student is also asked:")
        return "\n".join([*lines, *(f"  {frame}" for frame in self.frames)])

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        answer = answers[0]
        if not self._said(answer.text) or any(map(self.terms.is_declining, (answer.text, self._said(answer.text)))):
            return [self._declined(answer, 0.0)]
        if self.by_probability and answer.probability is None:
            message = "the reply has no log-probabilities, by which the experience decides whether to answer"
            raise CallFailed(Failure("unsupported", message))
        again = (attempt.in_frame(frame).request(attempt.question, attempt.settled) for frame in self.frames)
        await gather(attempt.dialogue.ask(_SECOND_OPINION, request) for request in again)
        features = self.features(attempt.question.instruction, answer, attempt.dialogue.steps)
        if self.should_decline(features):
            return [self._declined(answer, self.confidence(features))]
        return [replace(answer, confidence=self.confidence(features))]

    def confidence(self, features: Features) -> float:
        return round(chance(self.right, features), 4)

    def should_decline(self, features: Features) -> bool:
        """The bar rises with the chance that declining is itself the right answer."""
        confidence = self.confidence(features)
        no_answer = (1 - confidence) * chance(self.unanswerable, features)
        return confidence < self.threshold + (1 - self.threshold) * no_answer

    def features(self, instruction: str, answer: Decision, steps: Sequence[Step]) -> Features:
        """`steps` are the calls that led to the answer. Learning calls this on the record of them."""
        said = words(self._said(answer.text))
        found = {"#bias": 3.0, "#length": math.log1p(len(said))}
        if self.by_probability:
            own = answer.by_field.get((self._field(answer.text) or "").rpartition(".")[2], answer.probability)
            probability = min(max(own or 0, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
            found["#log-odds"] = math.log(probability / (1 - probability))
        found |= _stated(stated_confidence(answer.text)) if self.terms.answer_field else {}
        others = [step.text for step in steps if step.name in ("answer", _SECOND_OPINION) and not step.cut_off]
        if answer.text in others:
            others.remove(answer.text)
        if others:
            found["#asked again"] = 1.0
            found["#agreement"] = 3 * sum(_overlap(said, words(self._said(other))) for other in others) / len(others)
        marks = {
            "#rewritten": any(step.name == "rewrite" for step in steps),  # so that it is judged among its like
            "#yes": said == ["yes"],
            "#no": said == ["no"],
            "#number": any(word.isdigit() for word in said),
            "#question": opens_a_question(instruction),
        }
        return found | dict.fromkeys(filter(marks.get, marks), 1.0) | dict.fromkeys(words(instruction), _WORD)

    def _declined(self, answer: Decision, confidence: float) -> Decision:
        reply = self.terms.in_place_of(answer.text, self._field(answer.text))
        return Decision(reply, "declined", confidence=confidence, guess=answer.text)

    def _field(self, reply: str) -> str | None:
        """An application may ask for JSON, though the experience was learned on plain answers."""
        return self.terms.answer_field or likeliest_field(reply)

    def _said(self, reply: str) -> str:
        return answer_in(reply, self._field(reply))


def _stated(confidence: str) -> Features:
    """What a JSON reply says of itself: a share, a percentage, or a word such as "low"."""
    if not re.fullmatch(r"\d+(\.\d+)?%?", confidence):
        return {f"#stated {word}": 3.0 for word in words(confidence)[:1]}
    number = float(confidence.rstrip("%"))
    share = number / (1 if number <= 1 else 10 if number <= 10 and "%" not in confidence else 100)
    return {"#stated": 10 * (min(share, 1) - 0.5)}


def _overlap(first: list[str], second: list[str]) -> float:
    """The share of the shorter answer's words that the longer one has, since some frames get longer answers."""
    return len(set(first) & set(second)) / max(1, min(len(set(first)), len(set(second))))
