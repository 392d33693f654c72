"""All that a run's page, files and MLflow entries are made from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evaluate.data.sample import Sample
from evaluate.mistakes import Graded, graded
from evaluate.results import Outcome, Outcomes
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.teacher.reflection import Reflection

CHANGES = {"fixed": "fixed", "broke": "broke", "same": "unchanged", "failed": "call failed"}
CUT_OFF = "cut off"
_LEAST_CHANGE = 0.05
"""A row whose score moves by less counts as unchanged."""


def problem(outcome: Outcome) -> str:
    """Says why a row has no answer, where a call failed or ran out of tokens. Otherwise it returns ""."""
    if outcome.failure:
        return f"failed, {outcome.failure.kind}: {outcome.failure.message}"
    if outcome.cut_off:
        texts = [step.text for step in outcome.steps if step.cut_off]
        return f"{CUT_OFF} after: {texts[-1]}" if texts else CUT_OFF
    return ""


@dataclass(frozen=True)
class Report:
    summary: dict[str, Any]
    task: Task
    rows: Sequence[Sample]
    outcomes: dict[str, Outcomes]
    subject: str
    """The entry that the page is about, which is the one that the verdict is about."""
    photos: bool
    framed: Outcomes | None = None
    reflections: Sequence[Reflection] = ()
    experience: Experience | None = None
    """The subject's experience, where the subject is one."""
    learned_from: Sequence[Sample] = ()
    kinds: dict[str, str] = field(default_factory=dict)
    """Each row's kind of request, by its id."""

    @property
    def sections(self) -> dict[str, str]:
        return self.experience.strategy.sections() if self.experience else {}

    @property
    def compared(self) -> dict[str, Outcomes]:
        """These are the entries that a row's card shows. A change is from the first of them to the last."""
        names = [name for name in ("direct", "incumbent") if name in self.outcomes and name != self.subject]
        return {name: self.outcomes[name] for name in (*names, self.subject)}

    @cached_property
    def answers(self) -> dict[str, list[Graded]]:
        """These are the subject's graded answers, by row id. A row with fields has one for each field."""
        found: dict[str, list[Graded]] = {}
        for answer in graded(self.task, self.rows, self.outcomes[self.subject], self.kinds):
            found.setdefault(answer.row.id, []).append(answer)
        return found

    def is_wrong(self, row: Sample) -> bool:
        return any(answer.is_wrong for answer in self.answers.get(row.id, ()))

    @cached_property
    def changes(self) -> dict[str, list[Sample]]:
        """The rows are grouped by their change, with the largest change first. Private rows are left out."""
        first = next(iter(self.compared.values()))
        last = self.outcomes[self.subject]

        def gain(row: Sample) -> float:
            return (last[row.id].score(self.task.metric) or 0) - (first[row.id].score(self.task.metric) or 0)

        def change(row: Sample) -> str:
            if first[row.id].failure or last[row.id].failure:
                return "failed"
            if abs(gain(row)) <= _LEAST_CHANGE:
                return "same"
            return "fixed" if gain(row) > 0 else "broke"

        found: dict[str, list[Sample]] = {name: [] for name in ("failed", "broke", "fixed", "same")}
        public = [row for row in self.rows if not row.private]
        for row in sorted(public, key=lambda row: abs(gain(row)), reverse=True):
            found[change(row)].append(row)
        return found
