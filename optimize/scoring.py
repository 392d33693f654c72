"""Runs strategies on rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from evaluate.data.sample import Sample
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.models.protocol import Model
from evaluate.results import Outcome, Outcomes, measured
from evaluate.tasks.protocol import Question, Task
from optimize.strategies.protocol import Dialogue, Strategy

T = TypeVar("T")
_SHARD_ROWS = 96


class Spread(Protocol):
    """Calls each of the functions, which can be pickled, and returns their results in order."""

    def __call__(self, jobs: Sequence[Callable[[], T]]) -> list[T]: ...


def in_turn(jobs: Sequence[Callable[[], T]]) -> list[T]:
    return [job() for job in jobs]


@dataclass(frozen=True, slots=True)
class _Solver:
    strategy: Strategy
    dialogue: Dialogue

    async def answer(self, question: Question) -> str:
        return await self.strategy.answer(question, self.dialogue)

    async def clarify(self, question: Question) -> str:
        return await self.strategy.clarify(question, self.dialogue)


@dataclass(frozen=True, slots=True)
class Bench:
    """A task, the models that work on it, and where the work runs."""

    task: Task
    student: Model
    judge: Model | None = None
    spread: Spread = in_turn
    max_failed_share: float = 0.1

    async def attempt(self, strategy: Strategy, sample: Sample) -> Outcome:
        dialogue = Dialogue(self.student)
        try:
            prediction = await self.task.solve(sample, _Solver(strategy, dialogue))
        except CallFailed as error:
            return Outcome(steps=tuple(dialogue.steps), failure=error.failure)
        return await measured(self.task, sample, prediction, self.judge, tuple(dialogue.steps))

    def score(self, strategies: Sequence[Strategy], samples: Sequence[Sample]) -> list[Outcomes]:
        """Each strategy's outcomes. The work is cut by image, so that all requests about one travel together."""
        shards = self.spread([partial(self._score, strategies, rows) for rows in _shards(samples)])
        return [{name: o for shard in shards for name, o in shard[i].items()} for i in range(len(strategies))]

    def _score(self, strategies: Sequence[Strategy], samples: list[Sample]) -> list[Outcomes]:
        outcomes = iter(run(gather(self.attempt(strategy, sample) for strategy in strategies for sample in samples)))
        return [{sample.id: next(outcomes) for sample in samples} for _ in strategies]


def _shards(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    ordered = sorted(samples, key=lambda sample: sample.images[0].digest)
    for first in range(0, len(ordered), _SHARD_ROWS):
        yield ordered[first : first + _SHARD_ROWS]
