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
"""Probabilities are kept this far from 0 and 1, where the log-odds would be infinite."""

Features = dict[str, float]
"""A feature's value sets how freely its weight is fitted. Stored weights were fitted to these values."""
BIAS: Features = {"#bias": 3.0}
_STRONG = 3.0
_WORD = 0.3


def chance(weights: Mapping[str, float], features: Features) -> float:
    """Applies a logistic model. One without weights gives 0."""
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
    """The weights for the chance that declining is the right answer, given that the student's is wrong.

    Only experiences of earlier releases have any.
    """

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
        said = self._said(answer.text)
        if not said or self.terms.is_declining(answer.text) or self.terms.is_declining(said):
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

    def signal(self, answer: Decision, steps: Sequence[Step]) -> Features:
        """Returns the features that learning fits. `steps` are the calls that led to the answer."""
        if self.by_probability:
            return BIAS | self._log_odds(answer)
        return BIAS | self._stated(answer) | self._agreement(answer, steps)

    def features(self, instruction: str, answer: Decision, steps: Sequence[Step]) -> Features:
        """Returns all the features that a stored experience may have weights for, which are more than the signal."""
        said = words(self._said(answer.text))
        found = BIAS | {"#length": math.log1p(len(said))}
        if self.by_probability:
            found |= self._log_odds(answer)
        found |= self._stated(answer)
        found |= self._agreement(answer, steps)
        marks = {
            "#rewritten": any(step.name == "rewrite" for step in steps),
            "#yes": said == ["yes"],
            "#no": said == ["no"],
            "#number": any(word.isdigit() for word in said),
            "#question": opens_a_question(instruction),
        }
        found |= {name: 1.0 for name, applies in marks.items() if applies}
        return found | dict.fromkeys(words(instruction), _WORD)

    def _log_odds(self, answer: Decision) -> Features:
        """In a JSON reply, only the tokens of the answer's own field count."""
        key = (self._field(answer.text) or "").rpartition(".")[2]
        probability = answer.by_field.get(key, answer.probability) or 0
        probability = min(max(probability, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
        return {"#log-odds": math.log(probability / (1 - probability))}

    def _stated(self, answer: Decision) -> Features:
        """Reads what a JSON reply says of itself: a number, or a word such as "low"."""
        if not self.terms.answer_field:
            return {}
        confidence = stated_confidence(answer.text)
        if re.fullmatch(r"\d+(\.\d+)?%?", confidence):
            return {"#stated": 10 * (_as_share(confidence) - 0.5)}
        return {f"#stated {word}": _STRONG for word in words(confidence)[:1]}

    def _agreement(self, answer: Decision, steps: Sequence[Step]) -> Features:
        """Measures how far the student's other answers to the question agree with this one."""
        others = [step.text for step in steps if step.name in ("answer", _SECOND_OPINION) and not step.cut_off]
        if answer.text in others:
            others.remove(answer.text)
        if not others:
            return {}
        said = words(self._said(answer.text))
        overlaps = [_overlap(said, words(self._said(other))) for other in others]
        return {"#asked again": 1.0, "#agreement": _STRONG * sum(overlaps) / len(others)}

    def _declined(self, answer: Decision, confidence: float) -> Decision:
        reply = self.terms.in_place_of(answer.text, self._field(answer.text))
        return Decision(reply, "declined", confidence=confidence, guess=answer.text)

    def _field(self, reply: str) -> str | None:
        """An application may ask for JSON, though the experience was learned on plain answers."""
        return self.terms.answer_field or likeliest_field(reply)

    def _said(self, reply: str) -> str:
        return answer_in(reply, self._field(reply))


def _as_share(confidence: str) -> float:
    """Reads a share, a mark out of ten or a percentage."""
    number = float(confidence.rstrip("%"))
    if number <= 1:
        return number
    if number <= 10 and "%" not in confidence:
        return number / 10
    return min(number / 100, 1)


def _overlap(first: list[str], second: list[str]) -> float:
    """Returns the share of the shorter answer's words that the longer one has. Some frames get longer answers."""
    return len(set(first) & set(second)) / max(1, min(len(set(first)), len(set(second))))
