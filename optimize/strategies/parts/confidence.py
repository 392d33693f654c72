"""Gates that leave an instruction alone when the student is sure of its answer."""

from typing import ClassVar

from pydantic import Field

from optimize.strategies.parts.protocol import Attempt, Gate
from optimize.strategies.protocol import Prompt
from optimize.words import words


class ConfidenceGate(Gate):
    answers_original: ClassVar[bool] = True

    threshold: float = Field(gt=0, le=1)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"logprob"})

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return f"Only if the answer to the original is less than {self.threshold:.0%} probable."

    async def should_rewrite(self, attempt: Attempt) -> bool:
        original = await attempt.answer(attempt.question.instruction)
        return (original.probability or 0) < self.threshold


class AgreementGate(Gate):
    """For a student without log-probabilities, which counts as sure if another frame gets the same answer."""

    answers_original: ClassVar[bool] = True

    frame: str

    def most_calls(self, wordings: int) -> int:
        return 1

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return f"Only if the original gets another answer when it is asked as:\n{self.frame}"

    async def should_rewrite(self, attempt: Attempt) -> bool:
        original = await attempt.answer(attempt.question.instruction)
        request = attempt.in_frame(self.frame).request(attempt.question)
        return not original.text or words(original.text) != words(await attempt.dialogue.text("check", request))
