"""What a strategy provides, and its line to the models."""

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from evaluate.errors import UserError
from evaluate.models.lockstep import call
from evaluate.models.protocol import Model, ModelInfo, Reply, Request
from evaluate.results import Step
from evaluate.tasks.protocol import Helpers, Question

if TYPE_CHECKING:
    from optimize.strategies.direct import Prompt

DISAMBIGUATOR, DECIDER = "disambiguator", "decider"
"""Roles that the student plays itself unless another model is given for them."""


class Dialogue:
    """Makes one row's calls and keeps their record."""

    def __init__(self, student: Model, helpers: Helpers | None = None, group: str = "") -> None:
        self.student, self.helpers, self.group = student, helpers or {}, group
        self.steps: list[Step] = []
        self.unparsed = False
        """Whether a reply lacked what it was asked for."""

    async def ask(self, step: str, request: Request, role: str = "student") -> Reply:
        """Raises `CallFailed`, which ends the row as a counted failure."""
        model = self.student if role == "student" else self.helpers.get(role, self.student)
        if request.logprob and model.info().always_logprob:
            request = replace(request, logprob=False)  # the same call as that of a strategy without the need
        reply = await call(model, request)
        self.steps.append(Step(step, reply.text, reply.finish == "length", reply.logprob, reply.usage))
        return reply

    async def text(self, step: str, request: Request, role: str = "student") -> str:
        """The reply's text, or "" when it was cut off: half a reply is neither an answer nor a rewrite."""
        reply = await self.ask(step, request, role)
        return "" if reply.finish == "length" else reply.text


class Strategy(Protocol):
    """A strategy holds all its prompts and settings, and no model. It is written for one row, and run in batches."""

    @property
    def prompt(self) -> "Prompt": ...

    @property
    def rewrites(self) -> bool:
        """Whether it works by rewriting the instruction, and not by reasoning about it."""

    @property
    def needs(self) -> frozenset[str]:
        """The names of the `Abilities` that it needs of the student."""

    @property
    def max_calls(self) -> int:
        """The most calls that it makes for one question."""

    async def clarify(self, question: Question, dialogue: Dialogue) -> str: ...

    async def answer(self, question: Question, dialogue: Dialogue) -> str: ...


def require_abilities(who: str, needs: frozenset[str], model: ModelInfo, role: str = "student") -> None:
    if lacking := sorted(needs - model.abilities.names()):
        raise UserError(
            f"{who} needs a {role} that supports {' and '.join(lacking)}, and {model.identity['name']} does not. "
            f"Choose another {role}."
            + " A text-only model can be the teacher, the judge or the decider."
            * ("images" in lacking)
        )
