"""Runs a strategy one round of calls at a time, and foresees whether a call's reply will be the answer as it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

from evaluate.answers import Decision
from evaluate.models.protocol import ModelInfo, Reply, Request, Result
from evaluate.tasks.question import Question
from optimize.strategies.protocol import SECOND_MODEL, Dialogue, Strategy

ANSWER = "answer"
"""The step whose calls get the application's parameters."""


@dataclass(frozen=True, slots=True)
class _StepName:
    """Stands where the model would in the calls that a strategy awaits, and so tells each call's step."""

    name: str
    student: ModelInfo
    role: str = "student"

    def info(self) -> ModelInfo:
        return self.student

    def complete(self, requests: Sequence[Request]) -> NoReturn:
        raise TypeError("A strategy reaches the student through its dialogue alone.")


class _NamingDialogue(Dialogue):
    async def ask(self, step: str, request: Request, role: str = "student") -> Reply:
        one_step = Dialogue(_StepName(step, self.student.info(), role))
        one_step.steps = self.steps
        return await one_step.ask(step, request)


class _Sealed:
    """In place of a reply's text. It can be handed on, and any attempt to read it raises."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("sealed")

    __eq__ = __ne__ = __hash__ = __str__ = __repr__ = __format__ = _refuse


class Stepper:
    """Until `calls` is empty, make those calls and `advance`. Then `text` is the strategy's answer."""

    def __init__(self, strategy: Strategy, question: Question, student: ModelInfo) -> None:
        self._arguments = strategy, question, student
        self._dialogue = _NamingDialogue(_StepName("", student), {SECOND_MODEL: _StepName("", student)})
        self._job = strategy.answer(question, self._dialogue)
        self._rounds: list[list[Result]] = []
        self.calls: list[tuple[str, Request]] = []
        self.roles: list[str] = []
        """For each of the calls, that of the model which is meant."""
        self.text = ""
        self._resume(None)

    @property
    def decision(self) -> Decision | None:
        """What stands behind `text`, where the strategy records it."""
        return self._dialogue.decision

    @property
    def lessons(self) -> tuple[str, ...]:
        return tuple(self._dialogue.lessons)

    def advance(self, results: list[Result]) -> None:
        """Raises what the strategy raises, such as `CallFailed`."""
        self._rounds.append(results)
        self._resume(results)

    def next_reply_is_answer(self) -> bool:
        """Whether the one call that is due ends the strategy, with its text unread and unchanged.

        A strategy has no state, so a second run of it gets the same replies, and for this call a sealed one.
        """
        if [step for step, _ in self.calls] != [ANSWER]:
            return False
        request = self.calls[0][1]
        if request.logprob or request.stop or request.start or request.continuations:
            return False
        sealed = cast(str, _Sealed())
        trial = Stepper(*self._arguments)
        try:
            for results in self._rounds:
                trial.advance(results)
            trial.advance([Reply(sealed)])
        except Exception:  # it tried to read the text, in whatever way
            return False
        finally:
            trial.close()
        return trial.text is sealed

    def close(self) -> None:
        self._job.close()

    def _resume(self, results: list[Result] | None) -> None:
        try:
            awaited = self._job.send(results)
        except StopIteration as done:
            awaited, self.text = [], done.value
        self.calls = [(step.name, request) for step, request in awaited]
        self.roles = [step.role for step, _ in awaited]
