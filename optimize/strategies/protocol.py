"""What a strategy provides, and its line to the student."""

from dataclasses import replace
from typing import Protocol

from evaluate.errors import UserError
from evaluate.models.lockstep import call
from evaluate.models.protocol import Model, ModelInfo, Reply, Request
from evaluate.results import Step
from evaluate.tasks.protocol import Question


class Dialogue:
    """Makes one row's calls and keeps their record."""

    def __init__(self, student: Model) -> None:
        self._student = student
        self.steps: list[Step] = []

    async def ask(self, step: str, request: Request) -> Reply:
        """Raises `CallFailed`, which ends the row as a counted failure."""
        if request.logprob and self._student.info().always_logprob:
            request = replace(request, logprob=False)  # the same call as that of a strategy without the need
        reply = await call(self._student, request)
        self.steps.append(Step(step, reply.text, reply.finish == "length", reply.logprob, reply.usage))
        return reply

    async def text(self, step: str, request: Request) -> str:
        """The reply's text, or "" when it was cut off: half a reply is neither an answer nor a rewrite."""
        reply = await self.ask(step, request)
        return "" if reply.finish == "length" else reply.text


class Strategy(Protocol):
    """A strategy holds all its prompts and settings, and no model. It is written for one row, and run in batches."""

    @property
    def needs(self) -> frozenset[str]:
        """The names of the `Abilities` that it needs of the student."""

    @property
    def max_calls(self) -> int:
        """The most calls that it makes for one question."""

    async def clarify(self, question: Question, dialogue: Dialogue) -> str: ...

    async def answer(self, question: Question, dialogue: Dialogue) -> str: ...


def require_abilities(who: str, strategy: Strategy, student: ModelInfo) -> None:
    if lacking := sorted(strategy.needs - student.abilities.names()):
        raise UserError(
            f"{who} needs a student that supports {' and '.join(lacking)}, and {student.identity['name']} does not. "
            "Choose another student, or learn an experience with this one."
        )
