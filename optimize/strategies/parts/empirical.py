"""Visual-O1's two steps: rewrite under the experience (equation 8), and response synthesis (equation 9)."""

from pydantic import Field

from evaluate.messages import Question
from evaluate.models.protocol import Request
from evaluate.words import words
from optimize.prompts import fill, prompt
from optimize.strategies.parts.protocol import Answerer, Attempt, Rewriter
from optimize.strategies.protocol import DISAMBIGUATOR, Prompt

FIRST_EXPERIENCE = "Repeat the question."
REWRITE = "{experience} {instruction}"
SYNTHESIS = prompt("synthesis")


class ExperienceRewriter(Rewriter):
    experience: str = FIRST_EXPERIENCE
    template: str = REWRITE
    max_tokens: int = Field(32, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return fill(self.template, experience=self.experience)

    def request(self, question: Question, base: Prompt) -> Request:
        text = fill(self.template, experience=self.experience, instruction=question.instruction)
        return Request(base.chat(question, question.with_view(text)), self.max_tokens + len(question.instruction) // 4)

    async def rewrite(self, attempt: Attempt) -> str:
        return await attempt.dialogue.text("rewrite", self.request(attempt.question, attempt.prompt), DISAMBIGUATOR)


class Synthesis(Answerer):
    """The student answers the rewrite and the user's own words together."""

    template: str = SYNTHESIS
    always: bool = True
    """Whether the template is used even where nothing was rewritten, as the paper has it."""

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return fill(self.template, noun=prompt.noun)

    def request(self, attempt: Attempt, wording: str) -> Request:
        original = attempt.question.instruction
        if self.always or wording != original:
            wording = fill(self.template, clear=wording, instruction=original, noun=attempt.prompt.noun)
        return super().request(attempt, wording)

    def phrase(self, attempt: Attempt, wording: str) -> str:
        """What carries the instruction out takes one phrase, so the original goes in brackets."""
        original = attempt.question.instruction
        return wording if words(wording) == words(original) else f"{wording} ({original})"
