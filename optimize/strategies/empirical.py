"""Visual-O1 with empirical experience: rewrite (equation 8), then response synthesis (equation 9)."""

from typing import Literal

from pydantic import Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.protocol import Question
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Frozen, Prompt
from optimize.strategies.protocol import Dialogue

FIRST_EXPERIENCE = "Repeat the question."
_SYNTHESIS = prompt("synthesis")


class Empirical(Frozen):
    name: Literal["empirical"] = "empirical"
    prompt: Prompt
    experience: str = FIRST_EXPERIENCE
    rewrite: str = "{experience} {instruction}"
    rewrite_tokens: int = Field(32, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""
    synthesis: str = _SYNTHESIS

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"images"})

    @property
    def max_calls(self) -> int:
        return 2

    def sections(self) -> dict[str, str]:
        return {
            "rewrite": fill(self.rewrite, experience=self.experience),
            "synthesis": self.synthesis,
        } | self.prompt.sections()

    def rewrite_request(self, question: Question) -> Request:
        text = fill(self.rewrite, experience=self.experience, instruction=question.instruction)
        room = self.rewrite_tokens + len(question.instruction) // 4
        return Request(self.prompt.turns(Turn("user", text, question.images)), room)

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("rewrite", self.rewrite_request(question)) or question.instruction

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        both = fill(self.synthesis, clear=await self.clarify(question, dialogue), instruction=question.instruction)
        return await dialogue.text("answer", self.prompt.request(both, question.images))
