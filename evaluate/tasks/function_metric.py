"""Any task, scored by a plain function."""

import functools
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, Self, cast

import numpy as np

from evaluate.data.rows import to_row
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Helpers, Measure, Task


class Row(Mapping[str, Any]):
    """A row in our own layout. Each column is a key and an attribute, and an empty cell is None."""

    def __init__(self, cells: dict[str, Any]) -> None:
        self._cells = cells

    def __getitem__(self, column: str) -> Any:
        return self._cells[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)

    def __getattr__(self, column: str) -> Any:
        cells = self.__dict__.get("_cells", {})
        if column not in cells:
            raise AttributeError(f"the row has no column {column}")
        return cells[column]

    def __repr__(self) -> str:
        return f"Row({self._cells!r})"


MetricFunction = Callable[[Any, Any], Any]
"""From a `Row` and a prediction to a score from 0 to 1. It may be a coroutine function."""


def with_metric(task: Task, function: MetricFunction) -> Task:
    """The task with the function as its metric, under the function's name. Rows need no target."""
    try:
        inspect.signature(function).bind("row", "prediction")
    except TypeError as error:
        raise UserError(f"metric must be a name, or a function of a row and a prediction: {error}.") from None
    return cast(Task, _ScoredByFunction(task, function))


@dataclass(frozen=True)
class _ScoredByFunction:
    """Leaves all but the scoring to the task, whose own measures are reported too where they cost no call."""

    task: Task
    function: MetricFunction
    extra_columns: tuple[str, ...] = ()

    needs_targets = False
    needs_judge = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "task":  # which pickle asks for before the fields are set
            raise AttributeError(name)
        return getattr(self.task, name)

    @property
    def metric(self) -> str:
        name = getattr(self.function, "__name__", "")
        return name if name.isidentifier() else "custom"

    def can_score(self, sample: Sample) -> bool:
        return True

    def fingerprint(self) -> str:
        return digest([self.task.fingerprint(), _described(self.function, set())])

    def fitted(self, samples: Sequence[Sample]) -> Self:
        columns = dict.fromkeys(column for sample in samples for column in sample.extra)
        return replace(self, task=self.task.fitted(samples), extra_columns=tuple(columns))

    def read_target(self, fields: dict[str, Any]) -> Any:
        if all(fields.get(column) in (None, "") for column in self.task.target_columns):
            return None
        return self.task.read_target(fields)

    def reference(self, sample: Sample) -> str:
        return "" if sample.target is None else self.task.reference(sample)

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        """Less those that advise another of the task's own metrics."""
        labelled = [sample for sample in samples if sample.target is not None]
        return [text for text in self.task.warnings(labelled) if "metric=" not in text] if labelled else []

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        return {} if any(sample.target is None for sample in samples) else self.task.baselines(samples, helpers)

    async def measure(self, sample: Sample, prediction: Any, helpers: Helpers) -> dict[str, Measure]:
        measures = {}
        if sample.target is not None and not self.task.needs_judge:
            measures = await self.task.measure(sample, prediction, helpers)
        return measures | {self.metric: Measure(await self._score(sample, self.task.answer_in(prediction)))}

    async def _score(self, sample: Sample, prediction: Any) -> float:
        row, where = self._row(sample), f"for row {sample.id} and the prediction {prediction!r:.60}"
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
        if cells.get("answers") and cells.get("answer") is None:
            cells["answer"] = cells["answers"][0]
        return Row(cells)


def _described(value: Any, seen: set[int]) -> Any:
    """A function's code, with the constants and the functions of its own module that it uses, as a JSON value.

    It is the same in every process, wherever the function stands in its file. Of what can change while the function
    runs, such as a list, it holds only the type.
    """
    if isinstance(value, str | bytes | numbers.Number | None):
        return repr(value)
    if isinstance(value, tuple):
        return [_described(one, seen) for one in value]
    if isinstance(value, frozenset):
        return sorted(str(_described(one, seen)) for one in value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _described(value.co_consts, seen)]
    if isinstance(value, functools.partial):
        return _described((value.func, value.args, tuple(sorted(value.keywords.items()))), seen)
    if id(value) in seen or isinstance(value, type) or not callable(value):
        return type(value).__name__
    seen = seen | {id(value)}
    if inspect.ismethod(value):
        state = getattr(value.__self__, "__dict__", {})
        constants = tuple((name, one) for name, one in sorted(state.items()) if isinstance(one, str | float | tuple))
        return _described((value.__func__, constants), seen)
    if not inspect.isfunction(value):
        inner = getattr(value, "__wrapped__", value.__call__)
        if inspect.isfunction(inner) or inspect.ismethod(inner):
            return _described(inner, seen)
        return getattr(value, "__name__", type(value).__name__)
    named = [value.__globals__.get(name) for name in _names_in(value.__code__)]
    own = [one for one in named if not callable(one) or getattr(one, "__module__", None) == value.__module__]
    enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
    defaults = (value.__defaults__, tuple(sorted((value.__kwdefaults__ or {}).items())))
    return _described((value.__code__, defaults, *enclosed, *own), seen)


def _names_in(code: CodeType) -> list[str]:
    inner = [name for one in code.co_consts if isinstance(one, CodeType) for name in _names_in(one)]
    return [*code.co_names, *inner]
