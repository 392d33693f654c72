"""The plain prompt, which every other strategy ends in."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.protocol import Question
from optimize.prompts import fill
from optimize.strategies.protocol import Dialogue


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
        return (Turn("system", self.system), *turns) if self.system else turns

    def framed(self, question: Question, wording: str | None = None) -> str:
        return fill(self.template, instruction=question.posed(wording))

    def request(self, question: Question, wording: str | None = None, logprob: bool = False) -> Request:
        turn = Turn("user", self.framed(question, wording), question.images)
        return Request(self.turns(turn), self.max_tokens, logprob=logprob)

    def sections(self) -> dict[str, str]:
        return ({"system": self.system} if self.system else {}) | {"answer": self.template}


class Plain(Frozen):
    """A strategy that needs no more of a model than chat with images."""

    rewrites: ClassVar[bool] = True

    prompt: Prompt

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"images"})


class Direct(Plain):
    name: Literal["direct"] = "direct"

    @property
    def max_calls(self) -> int:
        return 1

    def sections(self) -> dict[str, str]:
        """The prompts, for a person to read."""
        return self.prompt.sections()

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return question.instruction

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("answer", self.prompt.request(question))
