"""What a strategy provides, how it asks for an answer, and its line to the models."""

import math
import re
from dataclasses import replace
from typing import Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field

from evaluate.errors import UserError
from evaluate.models.lockstep import call
from evaluate.models.protocol import Model, ModelInfo, Reply, Request, Turn
from evaluate.results import Decision, Step
from evaluate.tasks.protocol import Helpers, Question
from optimize.prompts import fill

DISAMBIGUATOR = "disambiguator"
DECIDER = "decider"
"""The student plays these two roles itself, unless another model is given for them."""
SECOND_MODEL = "second model"
"""The role of an experience's own disambiguator, which only the parts that were learned with it call."""
_IN_ANSWER_TAGS = re.compile(r"(?s)<answer>((?:(?!<answer>).)*)</answer>")
"""Some models wrap every answer in this way."""


class Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


class Prompt(Frozen):
    """How the student is asked for an answer. Decoding is always greedy."""

    system: str = ""
    template: str
    """The answer frame, with `{instruction}`."""
    max_tokens: int = Field(24, ge=1)
    noun: str = "question"
    """What the other prompts call an instruction."""

    def turns(self, *turns: Turn) -> tuple[Turn, ...]:
        """Puts the system text before the turns. A conversation that has one of its own keeps that instead."""
        if not self.system or any(turn.role == "system" for turn in turns):
            return turns
        return Turn("system", self.system), *turns

    def chat(self, question: Question, text: str) -> tuple[Turn, ...]:
        """Returns the conversation so far, and then this text with the question's images."""
        return self.turns(*question.history, *question.turns(text))

    def framed(self, question: Question, wording: str | None = None) -> str:
        return fill(self.template, instruction=question.posed(wording))

    def request(self, question: Question, wording: str | None = None, logprob: bool = False) -> Request:
        return Request(self.chat(question, self.framed(question, wording)), self.max_tokens, logprob=logprob)

    def sections(self) -> dict[str, str]:
        return {"system": self.system, "answer": self.template} if self.system else {"answer": self.template}


class Dialogue:
    """Makes one row's calls and keeps their record. A failed call raises `CallFailed`, which ends the row."""

    def __init__(self, student: Model, helpers: Helpers | None = None, field: str = "") -> None:
        """A dialogue about one `field` has that name in the name of each step."""
        self.student = student
        self.helpers = helpers or {}
        self._field = field
        self.steps: list[Step] = []
        self.unparsed = False
        """Whether a reply lacked what it was asked for."""
        self.lessons: list[str] = []
        """The ids of the lessons that applied."""
        self.by_rule: list[str] = []
        """The rewrites that took no call, and so are no step."""
        self.decision: Decision | None = None
        """What stands behind the text that `Strategy.answer` returned, where the strategy records it."""

    async def ask(self, step: str, request: Request, role: str = "student") -> Reply:
        if self._field:
            step = f"{step}: {self._field}"
        if role not in self.helpers:
            role = "student"
        model = self.student if role == "student" else self.helpers[role]
        # Where every reply has one, it is the same call as that of a strategy without the need.
        logprob = request.logprob and not model.info().always_logprob
        reply = await call(model, replace(request, logprob=logprob, step=step))
        self.steps.append(Step(step, reply.text, reply.finish == "length", reply.logprob, reply.usage, role, request))
        return reply

    async def decide(self, step: str, request: Request, role: str = "student") -> Decision:
        return self.decided(await self.ask(step, request, role))

    @staticmethod
    def decided(reply: Reply) -> Decision:
        """Half a reply is neither an answer nor a rewrite, so one that was cut off has no text."""
        if reply.finish == "length":
            return Decision("", "cut off")
        if not reply.text:
            return Decision("", "empty")
        wrapped = _IN_ANSWER_TAGS.fullmatch(reply.text)
        probability = None if reply.logprob is None else math.exp(reply.logprob)
        by_field = {name: math.exp(logprob) for name, logprob in reply.field_logprobs.items()}
        return Decision(wrapped[1].strip() if wrapped else reply.text, probability=probability, by_field=by_field)

    async def text(self, step: str, request: Request, role: str = "student") -> str:
        """Returns the reply's text, or "" when it was cut off."""
        return (await self.decide(step, request, role)).text


class Strategy(Protocol):
    """A way from an instruction to an answer. It holds all its prompts and settings, no model, and no state.

    It is written for one row and run in batches, so it awaits nothing but the dialogue and `lockstep.gather`.
    """

    @property
    def prompt(self) -> Prompt:
        """The frame in which it asks for the answer."""

    @property
    def rewrites(self) -> bool:
        """Whether it works by rewriting the instruction, and not by reasoning about it."""

    @property
    def needs(self) -> frozenset[str]:
        """The names of the `Abilities` that it needs of the student."""

    @property
    def max_calls(self) -> int:
        """The most calls that it makes for one question. Budgets rely on this."""

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        """Returns the instruction in clear words, or as it stands. It is never empty, and never the answer."""

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        """Returns the answer alone, without any reasoning, or "" when the student gave none that can be used."""


def require_abilities(who: str, needs: frozenset[str], model: ModelInfo, role: str = "student") -> None:
    if lacking := " and ".join(sorted(needs - model.abilities.names())):
        remedy = f"Choose another {role}."
        if "images" in lacking:
            remedy += " A text-only model can be the teacher, the judge, the decider or a learned disambiguator."
        raise UserError(f"{who} needs a {role} that supports {lacking}, and {model.name} does not. {remedy}")
