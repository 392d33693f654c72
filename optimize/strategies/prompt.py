"""How the student is asked for an answer."""

from pydantic import BaseModel, ConfigDict, Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.question import Question
from optimize.prompts import fill


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Prompt(Frozen):
    """How the student is asked for an answer. Decoding is always greedy."""

    system: str = ""
    template: str
    """The answer frame, with `{instruction}`."""
    max_tokens: int = Field(24, ge=1)
    noun: str = "question"
    """What the other prompts call an instruction."""

    def turns(self, *turns: Turn) -> tuple[Turn, ...]:
        """After the system text. A conversation that has one of its own keeps that instead."""
        if not self.system or any(turn.role == "system" for turn in turns):
            return turns
        return Turn("system", self.system), *turns

    def chat(self, question: Question, text: str) -> tuple[Turn, ...]:
        """The conversation so far, and then this text with the question's images."""
        return self.turns(*question.history, *question.turns(text))

    def framed(self, question: Question, wording: str | None = None) -> str:
        return fill(self.template, instruction=question.posed(wording))

    def request(self, question: Question, wording: str | None = None, logprob: bool = False) -> Request:
        return Request(self.chat(question, self.framed(question, wording)), self.max_tokens, logprob=logprob)

    def sections(self) -> dict[str, str]:
        if self.system:
            return {"system": self.system, "answer": self.template}
        return {"answer": self.template}
