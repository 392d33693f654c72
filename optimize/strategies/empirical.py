"""Visual-O1 with empirical experience: rewrite, then response synthesis."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from evaluate.messages import Question
from evaluate.models.protocol import Request
from optimize.prompts import fill, prompt
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE, REWRITE, SYNTHESIS, ExperienceRewriter, Synthesis
from optimize.strategies.protocol import DISAMBIGUATOR, Dialogue


class _Rewriting(Plain):
    experience: str = FIRST_EXPERIENCE
    rewrite: str = REWRITE
    rewrite_tokens: int = Field(32, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""

    @property
    def rewriter(self) -> ExperienceRewriter:
        return ExperienceRewriter(experience=self.experience, template=self.rewrite, max_tokens=self.rewrite_tokens)

    def rewrite_request(self, question: Question) -> Request:
        return self.rewriter.request(question, self.prompt)


class Empirical(_Rewriting):
    max_calls: ClassVar[int] = 2
    answers_once: ClassVar[bool] = True

    name: Literal["empirical"] = "empirical"
    synthesis: str | None = SYNTHESIS
    """The template for the synthesis. Without one, the rewrite takes the original's place."""

    @property
    def composed(self) -> Composed:
        parts = (self.rewriter, Synthesis(template=self.synthesis)) if self.synthesis else (self.rewriter,)
        return Composed(prompt=self.prompt, parts=parts)

    def sections(self, whole: bool = False) -> dict[str, str]:
        return self.composed.sections(whole)

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return await self.composed.clarify(question, dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await self.composed.answer(question, dialogue)


class Joint(_Rewriting):
    """Appendix G.2: one more call merges the rewrite with the original, whose purpose it keeps."""

    max_calls: ClassVar[int] = 3

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        request = self.rewrite_request(question)
        clear = await dialogue.text("rewrite", request, DISAMBIGUATOR) or question.instruction
        text = fill(prompt("joint"), clear=clear, instruction=question.instruction, noun=self.prompt.noun)
        merging = replace(request, turns=self.prompt.chat(question, question.with_view(text)))
        return await dialogue.text("joint", merging, DISAMBIGUATOR) or clear

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("answer", self.prompt.request(question, await self.clarify(question, dialogue)))


def as_composed(strategy: Plain | None) -> Composed | None:
    """Returns a strategy of parts that sends the same requests, or None where there is no such one."""
    if type(strategy) is Direct:
        return Composed(prompt=strategy.prompt, parts=())
    if type(strategy) is Empirical:
        return strategy.composed
    return strategy if type(strategy) is Composed else None


def advice_in(strategy: Plain | None) -> str:
    """Returns the teacher's experience that a strategy holds, or ""."""
    holders = strategy.parts if isinstance(strategy, Composed) else [strategy]
    return next(filter(None, (getattr(holder, "experience", "") for holder in holders)), "")
