"""Settles which rows a run uses for what, and how many calls it may make."""

import logging
from dataclasses import dataclass, replace

from evaluate.data.corrections import Corrections, Turns
from evaluate.data.dataset import scorable
from evaluate.data.sample import Sample, held_out
from optimize.learning.logs import labelling_calls, turns_to_read
from optimize.learning.protocol import Plan, make_plan
from optimize.selection.verdict import slice_rows
from pipelines.cluster.session import without_private
from pipelines.optimization.inputs import Inputs
from pipelines.optimization.rows import deal_rows

log = logging.getLogger("pipelines")


@dataclass(frozen=True, slots=True)
class Schedule:
    rows: list[Sample]
    """All rows that the models may see, whether or not they can be scored."""
    by_agreement: frozenset[str]
    """The ids of the rows that are scored by agreement with the student's answer to the corrected request."""
    leaked: frozenset[str]
    """The ids of the test rows that are left out, since their photo is also learned from."""
    plan: Plan
    slices: dict[str, list[Sample]]

    @property
    def learning_rows(self) -> list[Sample]:
        return [row for row in self.rows if row.split != "test"]

    def with_labels(self, labelled: list[Sample]) -> "Schedule":
        """Puts in the rows that got the student's own answer as their reference. Those that got none are not scored."""
        by_id = {row.id: row for row in labelled}
        lost = {row.id for row in self.rows if row.id in self.by_agreement and row.id not in by_id}
        if lost:
            message = "%d rows are left out, since the student gives them no answer of its own to agree with."
            log.warning(message, len(lost))
        splits = {
            name: [by_id.get(row.id, row) for row in rows if row.id not in lost]
            for name, rows in self.plan.splits.items()
        }
        rows = [by_id.get(row.id, row) for row in self.rows]
        return replace(self, rows=rows, plan=replace(self.plan, splits=splits))


def make_schedule(inputs: Inputs, further_corrections: Corrections) -> Schedule:
    """`further_corrections` are those that it takes the teacher to find."""
    settings = inputs.settings
    task = inputs.task
    corrections = {**inputs.corrections, **further_corrections}
    dealt = deal_rows(settings, task, inputs.data, corrections, inputs.start)
    rows = without_private(dealt.rows, inputs.scorers)
    scored = [row for row in rows if task.can_score(row) or row.id in dealt.by_agreement]
    if not scored and not dealt.by_agreement:
        scorable(replace(inputs.data, samples=rows), task)  # raises, and says what the rows lack
    leaked = _leaked(scored, learning_rows=[row for row in rows if row.split != "test"])
    scored = [row for row in scored if row.id not in leaked]
    to_label = [row for row in rows if row.id in dealt.by_agreement]
    plan = make_plan(
        inputs.method,
        inputs.params,
        task,
        scored,
        budget=settings.budget.student_calls,
        rivals=list(inputs.strategies.values()),
        start=inputs.start.strategy if inputs.start else None,
        labelling_calls=labelling_calls(inputs.params, to_label),
    )
    return Schedule(rows, dealt.by_agreement, leaked, plan, slice_rows(scored, settings.gate.slices))


def _leaked(scored: list[Sample], learning_rows: list[Sample]) -> frozenset[str]:
    test = [row for row in scored if row.split == "test"]
    unseen = {row.id for row in held_out(test, learning_rows)}
    return frozenset(row.id for row in test if row.id not in unseen)


def turns_for_the_teacher(inputs: Inputs) -> list[Turns]:
    """Only a capable teacher reads a log, and only a log that has no references."""
    if not (inputs.corrections and inputs.params.reflects and inputs.task.answers_in_text):
        return []
    if any(row.target is not None for row in inputs.data.samples):
        return []
    if inputs.params.teacher(inputs.models["teacher"]).is_guided:
        return []
    return turns_to_read(inputs.data.samples, inputs.settings.budget.teacher_calls)
