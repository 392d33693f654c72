"""Visual-O1 with empirical experience: rewrite (equation 8), then response synthesis (equation 9)."""

from typing import Literal

from pydantic import Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.protocol import Question
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Plain
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue
from optimize.words import words

FIRST_EXPERIENCE = "Repeat the question."
_SYNTHESIS = prompt("synthesis")


class _Rewriting(Plain):
    experience: str = FIRST_EXPERIENCE
    rewrite: str = "{experience} {instruction}"
    rewrite_tokens: int = Field(32, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""

    def rewrite_request(self, question: Question) -> Request:
        return self._request(fill(self.rewrite, experience=self.experience, instruction=question.instruction), question)

    def _request(self, text: str, question: Question) -> Request:
        room = self.rewrite_tokens + len(question.instruction) // 4
        return Request(self.prompt.turns(Turn("user", question.with_view(text), question.images)), room)

    async def _rewritten(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("rewrite", self.rewrite_request(question), DISAMBIGUATOR) or question.instruction


class Empirical(_Rewriting):
    name: Literal["empirical"] = "empirical"
    synthesis: str | None = _SYNTHESIS
    """Without one, the rewrite takes the original's place."""

    @property
    def max_calls(self) -> int:
        return 2

    def sections(self) -> dict[str, str]:
        synthesis = {"synthesis": fill(self.synthesis, noun=self.prompt.noun)} if self.synthesis else {}
        return {"rewrite": fill(self.rewrite, experience=self.experience), **synthesis, **self.prompt.sections()}

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        """What carries the instruction out takes one phrase, so the synthesis is the original in brackets."""
        clear = await self._rewritten(question, dialogue)
        alone = not self.synthesis or words(clear) == words(question.instruction)
        return clear if alone else f"{clear} ({question.instruction})"

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        clear = await self._rewritten(question, dialogue)
        both = fill(self.synthesis or "{clear}", clear=clear, instruction=question.instruction, noun=self.prompt.noun)
        return await dialogue.text("answer", self.prompt.request(question, both))


class Joint(_Rewriting):
    """Appendix G.2: one more call merges the rewrite with the original, whose purpose it keeps."""

    @property
    def max_calls(self) -> int:
        return 3

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        clear = await self._rewritten(question, dialogue)
        text = fill(prompt("joint"), clear=clear, instruction=question.instruction, noun=self.prompt.noun)
        return await dialogue.text("joint", self._request(text, question), DISAMBIGUATOR) or clear

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("answer", self.prompt.request(question, await self.clarify(question, dialogue)))
