"""Gates: they leave an instruction alone if its words look clear, or if the student is sure of its answer."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

from pydantic import Field

from evaluate.models.protocol import Turn
from evaluate.words import is_question, opens_a_question, words
from optimize.strategies.parts.few_shot import is_follow_up
from optimize.strategies.parts.protocol import Attempt, Gate
from optimize.strategies.protocol import Prompt


class ConfidenceGate(Gate):
    answers_original: ClassVar[bool] = True
    needs: ClassVar[frozenset[str]] = frozenset({"logprob"})

    threshold: float = Field(gt=0, le=1)

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return f"Only if the answer to the original is less than {self.threshold:.0%} probable."

    async def should_rewrite(self, attempt: Attempt) -> bool:
        original = await attempt.answer(attempt.question.instruction)
        return (original.probability or 0) < self.threshold


class AgreementGate(Gate):
    """A student without log-probabilities counts as sure if another frame gets the same answer."""

    answers_original: ClassVar[bool] = True

    frame: str

    def most_calls(self, wordings: int) -> int:
        return 1

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return f"Only if the original gets another answer when it is asked as:\n{self.frame}"

    async def should_rewrite(self, attempt: Attempt) -> bool:
        original = await attempt.answer(attempt.question.instruction)
        request = attempt.in_frame(self.frame).request(attempt.question)
        if not original.text:
            return True
        again = await attempt.dialogue.text("check", request)
        return words(original.text) != words(again)


class VaguenessGate(Gate):
    """A linear classifier of the words. The search does not propose it, but stored experiences hold it."""

    threshold: float = 0
    weights: dict[str, float] = Field(default_factory=dict)
    by_character: bool = False
    """Whether the text has no spaces between its words."""

    def describe(self, prompt: Prompt, whole: bool) -> str:
        if "#follow-up" in self.weights:
            return "Only if a classifier takes it for vague, by its words and by whether it follows earlier turns."
        return "Only if a classifier takes its words for vague."

    async def should_rewrite(self, attempt: Attempt) -> bool:
        return self.vagueness(attempt.question.instruction, attempt.question.history) > self.threshold

    def vagueness(self, instruction: str, history: Sequence[Turn] = ()) -> float:
        features = vagueness_features(instruction, is_follow_up(history), self.by_character)
        return sum(value * self.weights.get(name, 0.0) for name, value in features.items())


def vagueness_features(instruction: str, follows: bool, by_character: bool) -> dict[str, float]:
    """Stored weights were fitted to these values. Case and the final mark are left out: people type them or not."""
    if by_character:
        tokens = words(instruction)
        asks = is_question(instruction.rstrip("?\uff1f "))
    else:
        tokens = re.findall(r"\w+|[,']", instruction.lower())
        asks = opens_a_question(instruction)
    pairs = [" ".join(pair) for pair in pairwise(["^", *tokens, "$"])]
    found = dict.fromkeys([*tokens, *pairs], 1.0)
    if follows:
        found["#follow-up"] = 3.0
    return found | {"#bias": 3.0, "#question": 2.0 if asks else 0.0, "#short": 0.4 * max(0, 7 - len(tokens))}
