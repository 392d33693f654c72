"""Any task under another metric: the utility of declining, or a plain function."""

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from evaluate.data.rows import to_row
from evaluate.data.sample import Sample
from evaluate.declining import UNANSWERABLE, Abstention
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Helpers, Measure, Task

UTILITY = "utility"
ANSWERED = "answered"
WRONG = "wrong_when_answered"


def with_abstention(task: Task, terms: Abstention | None) -> Task:
    """Returns the task with declining scored on these terms. Without terms it stays as it is."""
    if terms is None:
        return task
    if not (task.answers_in_text and task.asks_once):
        raise UserError(f"abstain needs a task whose answer is a text, which task={task.name} is not. Leave it out.")
    return cast(Task, _Abstaining(task, terms))


def credit_of(task: Task) -> float:
    """Returns what the task's metric gives for declining a question that has an answer."""
    return task.terms.credit if isinstance(task, _Abstaining) else 0.0


def by_own_metric(task: Task) -> Task:
    """Returns the task with the same measures, led by the one that gives no credit for declining."""
    return cast(Task, replace(task, by_utility=False)) if isinstance(task, _Abstaining) else task


@dataclass(frozen=True)
class Rescored:
    """Wraps a task, and leaves to it all that a subclass does not define."""

    task: Task

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "task":  # which pickle asks for before the fields are set
            raise AttributeError(name)
        return getattr(self.task, name)


@dataclass(frozen=True)
class _Abstaining(Rescored):
    """An answer scores as it always does. Declining scores the terms' credit, or 1 where it is the right answer.

    That is the metric `utility`. The task's own measures give no credit, and stay the metric where there is none.
    """

    terms: Abstention
    by_utility: bool = True

    @property
    def metric(self) -> str:
        return UTILITY if self.by_utility and self.terms.credit else self.task.metric

    def fingerprint(self) -> str:
        if self.terms == Abstention():  # so that an older run with task.unanswerable=true resumes
            return self.task.fingerprint()
        return digest([self.task.fingerprint(), self.terms.model_dump()])

    def fitted(self, samples: Sequence[Sample]) -> Self:
        task = self.task.fitted(samples)
        if task.has_fields:
            raise UserError(
                "abstain needs one answer a row, and these are objects. Use null for an empty field instead."
            )
        return replace(self, task=task)

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        if self.terms.is_declining(prediction):
            measures = await self._measure_declining(sample, helpers)
            score = measures[self.task.metric].value
            utility = self.terms.credit + (1 - self.terms.credit) * score
            measures |= {ANSWERED: Measure(0.0), WRONG: Measure(0.0, weight=0.0)}
        else:
            measures = await self.task.measure(sample, prediction, helpers)
            utility = measures[self.task.metric].value
            measures |= {ANSWERED: Measure(1.0), WRONG: Measure(1 - utility)}
        if self.terms.credit:
            measures[UTILITY] = Measure(utility)
        return measures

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


class Row(dict[str, Any]):
    """A row in our own layout. Each column is a key and an attribute, and an empty cell is None."""

    def __getattr__(self, column: str) -> Any:
        if column not in self:
            raise AttributeError(f"the row has no column {column}")
        return self[column]


MetricFunction = Callable[[Any, Any], Any]
"""From a `Row` and a prediction to a score from 0 to 1. It may be a coroutine function."""


def with_metric(task: Task, function: MetricFunction) -> Task:
    """Returns the task with the function as its metric, under the function's name. Rows need no target."""
    try:
        inspect.signature(function).bind("row", "prediction")
    except TypeError as error:
        raise UserError(f"metric must be a name, or a function of a row and a prediction: {error}.") from None
    return cast(Task, _ScoredByFunction(task, function))


@dataclass(frozen=True)
class _ScoredByFunction(Rescored):
    """Leaves all but the scoring to the task, whose own measures are reported too where they cost no call."""

    function: MetricFunction
    extra_columns: tuple[str, ...] = ()

    needs_targets = False
    needs_judge = False

    @property
    def metric(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "custom"

    def can_score(self, sample: Sample) -> bool:
        return True

    def fingerprint(self) -> str:
        return digest([self.task.fingerprint(), _described(self.function)])

    def fitted(self, samples: Sequence[Sample]) -> Self:
        columns = dict.fromkeys(column for sample in samples for column in sample.extra)
        return replace(self, task=self.task.fitted(samples), extra_columns=tuple(columns))

    def read_target(self, fields: dict[str, Any]) -> Any:
        has_columns_of_its_own = getattr(self.task, "fields", None)
        if not has_columns_of_its_own and all(fields.get(column) in (None, "") for column in self.task.target_columns):
            return None
        return self.task.read_target(fields)

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        """Passes on the task's warnings, less those that advise another of its own metrics."""
        return [text for text in self.task.warnings(samples) if "metric=" not in text]

    async def measure(self, sample: Sample, prediction: Any, helpers: Helpers) -> dict[str, Measure]:
        measures = {}
        if sample.target is not None and not self.task.needs_judge:
            measures = await self.task.measure(sample, prediction, helpers)
        score = await self._score(sample, self.task.answer_in(prediction))
        return measures | {self.metric: Measure(score)}

    async def _score(self, sample: Sample, prediction: Any) -> float:
        row = self._row(sample)
        where = f"for row {sample.id} and the prediction {prediction!r:.60}"
        try:
            score = self.function(row, prediction)
            if inspect.isawaitable(score):
                score = await score
        except Exception as error:
            raise UserError(
                f"The metric {self.metric} raised {type(error).__name__}: {error!s:.200} {where}. "
                f"Correct the function. The row has: {', '.join(row)}."
            ) from error
        if not isinstance(score, numbers.Real | np.bool_) or not 0 <= float(score) <= 1:
            raise UserError(f"The metric {self.metric} gave {score!r:.60} {where}. Return a number from 0 to 1.")
        return float(score)

    def _row(self, sample: Sample) -> Row:
        cells: dict[str, Any] = dict.fromkeys(["image", *self.task.target_columns, *self.extra_columns])
        cells |= {name: getattr(sample, name) for name in ("ambiguity", "clear", "split", "group", "private")}
        cells |= {"question": sample.instruction, "question_id": sample.id, "history": []}
        cells |= to_row(sample, None, self.task)
        if isinstance(cells.get("answers"), list) and cells["answers"] and cells.get("answer") is None:
            cells["answer"] = cells["answers"][0]
        return Row(cells)


def _described(function: Any, depth: int = 3) -> Any:
    """Describes a function for a hash, so that a run folder notices a change in it.

    That takes its source, the constants that it names, and the functions of its module that it names, `depth` deep.
    """
    if isinstance(function, functools.partial):
        return [_described(function.func), _constants(function.keywords | dict(enumerate(function.args)))]
    plain = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)
    try:
        source = inspect.getsource(plain)
        named = dict(inspect.getclosurevars(plain).nonlocals)
    except (OSError, TypeError):  # it was typed into an interpreter, or is compiled
        return getattr(function, "__qualname__", type(function).__name__)
    module = plain.__globals__
    named |= {name: module[name] for name in re.findall(r"\w+", source) if name in module}
    instance = getattr(plain, "__self__", None)
    description = [source.strip(), _constants(named | getattr(instance, "__dict__", {}))]
    if depth > 0:
        called = [one for one in named.values() if getattr(one, "__globals__", None) is module]
        description += [_described(one, depth - 1) for one in called]
    return description


def _constants(values: Mapping[Any, Any]) -> list[str]:
    return sorted(f"{name}={one!r}" for name, one in values.items() if isinstance(one, str | numbers.Number | None))
