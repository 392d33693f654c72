"""Any task that is answered in text, scored for a user who would rather have no answer than a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from evaluate.data.sample import Sample
from evaluate.declining import UNANSWERABLE, Abstention
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Helpers, Measure, Task

UTILITY, ANSWERED, WRONG = "utility", "answered", "wrong_when_answered"


def with_abstention(task: Task, terms: Abstention | None) -> Task:
    """The task as it is, where there are no terms."""
    if terms is None:
        return task
    if not (task.answers_in_text and task.asks_once):
        raise UserError(f"abstain needs a task whose answer is a text, which task={task.name} is not. Leave it out.")
    return cast(Task, _Abstaining(task, terms))


def credit_of(task: Task) -> float:
    """What its metric gives for declining a question that has an answer."""
    return task.terms.credit if isinstance(task, _Abstaining) else 0.0


def by_own_metric(task: Task) -> Task:
    """The task with the same measures, led by the one that gives no credit for declining."""
    return cast(Task, replace(task, by_utility=False)) if isinstance(task, _Abstaining) else task


@dataclass(frozen=True)
class _Abstaining:
    """An answer scores as it always does. Declining scores the terms' credit, or 1 where it is the right answer.

    That is the metric `utility`. The task's own measures give no credit, and stay the metric where there is none.
    """

    task: Task
    terms: Abstention
    by_utility: bool = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "task":  # which pickle asks for before the fields are set
            raise AttributeError(name)
        return getattr(self.task, name)

    @property
    def metric(self) -> str:
        return UTILITY if self.by_utility and self.terms.credit else self.task.metric

    def fingerprint(self) -> str:
        if self.terms == Abstention():  # so that an older run with task.unanswerable=true resumes
            return self.task.fingerprint()
        return digest([self.task.fingerprint(), self.terms.model_dump()])

    def fitted(self, samples: Sequence[Sample]) -> Self:
        return replace(self, task=self.task.fitted(samples))

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        if self.terms.is_declining(prediction):
            measures = await self._measure_declining(sample, helpers)
            score = measures[self.task.metric].value
            utility = self.terms.credit + (1 - self.terms.credit) * score
            measures |= {ANSWERED: Measure(0.0), WRONG: Measure(0.0, weight=0.0)}
        else:
            measures = await self.task.measure(sample, prediction, helpers)
            score = utility = measures[self.task.metric].value
            measures |= {ANSWERED: Measure(1.0), WRONG: Measure(1 - score)}
        return measures | {UTILITY: Measure(utility)} if self.terms.credit else measures

    async def _measure_declining(self, sample: Sample, helpers: Helpers) -> dict[str, Measure]:
        """Every way of declining scores alike, so a reply earns nothing by its wording."""
        if sample.target is None and self.task.needs_judge:  # a judge would call a polite reply correct
            return {self.task.metric: Measure(0.0)}
        reference = self.task.reference(sample)
        stand_in = reference if reference and self.terms.is_declining(reference) else UNANSWERABLE
        return await self.task.measure(sample, self.task.as_reply(stand_in), helpers)

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """Never answering is a rival under a cost. It meets any limit on the error, and so is no rival there."""
        found = self.task.baselines(samples, helpers)
        if self.terms.max_error is not None:
            return {name: texts for name, texts in found.items() if not all(map(self.terms.is_declining, texts))}
        if self.terms.credit:
            return found | {"always declining": [self.terms.reply] * len(samples)}
        return found
