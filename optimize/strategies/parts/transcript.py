"""Asks a follow-up once more, with the earlier turns written out in the same message.

A small student reads a transcript otherwise than chat turns. It is right about as often, on other questions.
"""

from typing import ClassVar

from evaluate.answers import Decision
from evaluate.models.protocol import Request, Turn
from optimize.prompts import fill
from optimize.strategies.parts.few_shot import is_follow_up
from optimize.strategies.parts.protocol import Attempt, Chooser
from optimize.strategies.prompt import Prompt

_LABELS = {"user": "Q", "assistant": "A"}


class Transcript(Chooser):
    """Adds that answer to the others, for the next chooser. Like a rewriter, it works behind the gates."""

    title: ClassVar[str] = "one more answer"
    ranks: ClassVar[bool] = False

    frame: str

    def most_calls(self, wordings: int) -> int:
        return 1

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return f"A follow-up is also asked after its earlier turns as lines of Q and A, in the frame:\n{self.frame}"

    async def choose(self, attempt: Attempt, answers: list[Decision]) -> list[Decision]:
        question, prompt = attempt.question, attempt.prompt
        if not (attempt.passed_gates and is_follow_up(question.history)):
            return answers
        system = [turn for turn in question.history if turn.role == "system"]
        earlier = [turn for turn in question.history if turn.role != "system"]
        lines = [f"{_LABELS[turn.role]}: {turn.text}" for turn in earlier]
        text = "\n".join([*lines, fill(self.frame, instruction=question.posed())])
        images = tuple(image for turn in (*earlier, question.turn("")) for image in turn.images)
        turns = prompt.turns(*system, Turn("user", text, images))
        request = Request(turns, prompt.max_tokens, logprob=attempt.logprob)
        return [*answers, await attempt.dialogue.decide("answer", request)]
