"""What a task may ask of a strategy."""

from collections.abc import Mapping
from typing import Protocol

from evaluate.models.protocol import Model
from evaluate.tasks.question import Question

Helpers = Mapping[str, Model]
"""The models of a run other than the student, by role."""


class Solver(Protocol):
    """A strategy at work on one row. It sees what the task shows it, and so never a label."""

    @property
    def helpers(self) -> Helpers: ...

    async def answer(self, question: Question) -> str:
        """The student's answer, or "" when it gave none that can be used."""

    async def clarify(self, question: Question) -> str:
        """The instruction in clear words, for a task that carries it out by other means."""

    async def reword(self, question: Question) -> str:
        """The first half of `answer`: the rewrite, or the instruction if the strategy reasons instead."""

    async def decide(self, question: Question) -> str:
        """The second half of `answer`: any reasoning, and no rewriting."""

    async def affirm(self, question: Question) -> float:
        """How likely the student finds the answer yes, from 0 to 1, in one call."""

    def framed(self, question: Question) -> str:
        """The question in the strategy's frame, for a model other than the student."""

    def note_unparsed(self) -> None:
        """Count this row among those with a reply that could not be read."""
