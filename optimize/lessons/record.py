"""For summary.json: what became of each lesson, and what the test rows say of the labels."""

from collections.abc import Collection, Sequence
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.results import Outcomes, described
from evaluate.statistics import Estimate
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import label_of
from optimize.learning.forms import OneField, field_rows
from optimize.lessons.judging.trials import Draft, Finding
from optimize.selection.verdict import lead_over
from optimize.selection.wording import in_points
from optimize.strategies.composed import Composed, lessons_in, lessons_of, part_in
from optimize.strategies.direct import Plain
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.labels import Classifier, Labeller
from optimize.strategies.parts.lessons import Lesson


def lesson_summary(tried: Sequence[Draft], selected: Plain, start: Plain | None) -> list[dict[str, Any]]:
    """Every lesson that was tried, the frozen ones first, and what changed since `start`."""
    frozen = lessons_of(selected)
    old = {lesson.id: lesson for lesson in lessons_of(start)}
    drafts = {_name(draft.lesson): draft for draft in sorted(tried, key=lambda draft: draft.is_kept)}
    entries = []
    for lesson in frozen:
        draft = drafts.pop(_name(lesson), None)
        status = draft.status if draft and draft.is_kept else "helps"
        entry = _entry(lesson, status, is_frozen=True)
        if lesson.labels:
            entry["applied_by"] = _applied_by(lesson, selected)
        if start:
            entry["change"] = _change(lesson, old.get(lesson.id))
        entries.append(entry)

    for draft in sorted(drafts.values(), key=lambda draft: (not draft.is_kept, draft.status == "replaced")):
        lesson = draft.with_evidence
        status = draft.status
        if draft.is_kept and any(set(lesson.when) & set(other.when) for other in frozen):
            status = "replaced" if selected == start else "merged"
        entry = _entry(lesson, status, is_frozen=False)
        if draft.origin == "start" and all(other.id != lesson.id for other in frozen):
            entry["change"] = "dropped"
        entry["id"] = _unique_id(lesson.id, {other["id"] for other in entries})
        entries.append(entry)
    return entries


def _name(lesson: Lesson) -> tuple[str, str]:
    return lesson.id, lesson.text


def _entry(lesson: Lesson, status: Finding, is_frozen: bool) -> dict[str, Any]:
    return lesson.model_dump(mode="json") | {"frozen": is_frozen, "status": status}


def _applied_by(lesson: Lesson, selected: Plain) -> str:
    labellers = selected.parts_of(Labeller) if isinstance(selected, Composed) else []
    for labeller in labellers:
        if labeller.lesson == lesson.id:
            return "classifier" if isinstance(labeller, Classifier) else "map"
    return "list"


def _change(lesson: Lesson, earlier: Lesson | None) -> str:
    if earlier is None:
        return "added"
    return "kept" if (earlier.text, earlier.wording) == (lesson.text, lesson.wording) else "changed"


def _unique_id(name: str, taken: Collection[str]) -> str:
    unique = name
    number = 0
    while unique in taken:
        number += 1
        unique = f"{name}~{number}"
    return unique


def unlisted_references(task: Task, selected: Plain, rows: Sequence[Sample]) -> dict[str, dict[str, int]]:
    """For each list of labels, by its lesson's id: its `rows` among these, and how many want an answer `not_listed`."""
    part = lessons_in(selected)
    if fields := part_in(selected, Fields):
        task = OneField(part=fields, own_prompt=selected.prompt)
        rows = field_rows(fields, rows)
    found: dict[str, dict[str, int]] = {}
    for row in rows:
        lessons = part.matching(row.instruction) if part and task.reference(row) else []
        for lesson in (lesson for lesson in lessons if lesson.labels):
            counts = found.setdefault(lesson.id, {"rows": 0, "not_listed": 0})
            counts["rows"] += 1
            if label_of(task.reference(row)) not in map(label_of, lesson.labels):
                counts["not_listed"] += 1
    return found


def classifier_gain(outcomes: dict[str, Outcomes], rows: Sequence[Sample], metric: str) -> dict[str, Any]:
    """The gain over the frame in two parts: that of the best prompt, and what the classifier adds to that."""

    def lead(ours: str, theirs: str) -> Estimate:
        return lead_over(outcomes[ours], outcomes[theirs], target_rows(rows), metric) or Estimate(0.0, 0.0, 0)

    of_lessons = lead("prompted", "framed")
    of_classifier = lead("selected", "prompted")
    text = (
        f"The lessons as a prompt add {in_points(of_lessons)}, to the answer frame. The classifier, which is no prompt "
        f"and needs this very model, adds {in_points(of_classifier)}, to that."
    )
    return {"lessons": described(of_lessons), "classifier": described(of_classifier), "text": text}
