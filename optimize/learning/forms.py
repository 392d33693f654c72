"""Finds the fields that the references have, and makes a row of each, so that it is learned like any request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

from evaluate.data.sample import Sample
from evaluate.kinds import repeat
from evaluate.replies import object_in
from evaluate.tasks.protocol import Helpers, Measure, Solver, Task
from evaluate.tasks.vqa import metrics, objects
from evaluate.words import words
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain, StrategySolver
from optimize.strategies.parts.fields import Field, Fields, Form, Sort
from optimize.strategies.protocol import Prompt


def forms_of(rows: Sequence[Sample]) -> tuple[Form, ...]:
    """One for each request, where the requests repeat. Otherwise, one for all."""
    requests = {row.id: " ".join(words(row.instruction)) for row in rows}
    if not repeat(rows, requests):
        return (Form(fields=_fields_in(rows)),)
    by_request: dict[str, list[Sample]] = {}
    for row in rows:
        by_request.setdefault(requests[row.id], []).append(row)
    return tuple(Form(fields=_fields_in(found), request=found[0].instruction) for found in by_request.values())


def _fields_in(rows: Sequence[Sample]) -> tuple[Field, ...]:
    """An object that is a list of lines in some row is a table in all. One that is null in some row is no field."""
    values: dict[objects.Path, list[Any]] = {}
    for row in rows:
        for path, value in objects.leaves(row.target).items():
            values.setdefault(path, []).append(value)
    tables = [path for path in values if any(map(objects.is_table, values[path]))]
    paths = [path for path in values if not any(_is_inside(path, table) for table in tables)]
    paths = [path for path in paths if not any(_is_inside(other, path) for other in paths)]
    return tuple(_field(path, [objects.value_at(row.target, path) for row in rows]) for path in paths)


def _is_inside(path: objects.Path, outer: objects.Path) -> bool:
    return len(path) > len(outer) and path[: len(outer)] == outer


def _field(path: objects.Path, values: Sequence[Any]) -> Field:
    given = [value for value in values if value is not objects.ABSENT]
    filled = [value for value in given if not objects.is_empty(value)]
    lines = [line for value in filled if objects.is_table(value) for line in value if isinstance(line, dict)]
    columns = tuple(dict.fromkeys(key for line in lines for key in line))
    sorts = Counter(map(_sort_of, filled))
    sort: Sort = "text"
    if lines or "list" in sorts:
        sort = "table" if lines else "list"
    elif len(sorts) == 1:
        (sort,) = sorts
    return Field(path=path, sort=sort, columns=columns, may_be_empty=len(filled) < len(given))


def _sort_of(value: Any) -> Sort:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "number"
    return "list" if isinstance(value, list) else "text"


def field_rows(part: Fields, rows: Sequence[Sample]) -> list[Sample]:
    """A row for each field that has a reference. Its `setting` is the field, with the row that it is from."""
    found = []
    for row in rows:
        form = part.form_for(row.instruction)
        for field in form.fields if form and row.target else ():
            if (value := objects.value_at(row.target, field.path)) is objects.ABSENT:
                continue
            question = part.question_about(field, row.question)
            asked = replace(row, instruction=question.instruction, last_turns=question.last_turns, clear="")
            found.append(
                replace(asked, id=f"{row.id}/{field.name}", target=(value,), field=field.name, setting=(field, row))
            )
    return found


def with_fields(part: Fields, strategy: Plain, own_prompt: Prompt) -> Composed:
    """A strategy that was learned on field rows, for whole rows. Requests of another kind keep the user's prompt."""
    if part.asking == "field by field":
        part = part.changed(frame=strategy.prompt.template)
    return Composed(prompt=own_prompt, parts=(*getattr(strategy, "parts", ()), part))


class OneField(Task):
    """The task of `field_rows`. In one call, all fields of a photo make the same request, which is sent once."""

    name: ClassVar[str] = "field"
    target_columns: ClassVar[tuple[str, ...]] = ("answers",)
    answers_in_text: ClassVar[bool] = True

    part: Fields
    own_prompt: Prompt
    metric: str = "accuracy"

    @property
    def frames(self) -> tuple[str, ...]:
        return (self.own_prompt.template,)

    def read_target(self, fields: dict[str, Any]) -> tuple[Any]:
        return (fields["answers"],)

    def write_target(self, target: tuple[Any]) -> dict[str, Any]:
        return {"answers": target[0]}

    def reference(self, sample: Sample) -> str:
        return objects.as_text(sample.target[0])

    async def solve(self, sample: Sample, solver: Solver) -> str:
        field, row = sample.setting
        learning = cast(StrategySolver, solver)
        strategy = with_fields(self.part, cast(Plain, learning.strategy), self.own_prompt)
        if self.part.asking == "field by field":
            return await strategy.answer_field(field, row.question, learning.dialogue)
        content = object_in(await strategy.answer(row.question, learning.dialogue))
        return "" if content is None else objects.as_text(objects.value_at(content, field.path))

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        field, _ = sample.setting
        value = None if prediction == objects.NULL else field.value_of(prediction)
        score = objects.score(value, sample.target[0], metrics.BY_NAME[self.metric]) if prediction else 0.0
        return {self.metric: Measure(score)}
