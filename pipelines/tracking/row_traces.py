"""A few of a run's scored rows as traces, which show each step from the request to the answer."""

from collections.abc import Sequence
from typing import Any

from evaluate.data.sample import Sample
from evaluate.messages import Turn
from evaluate.results import Outcome, Step
from pipelines.report.cards import address, in_turn
from pipelines.report.record import CHANGES, Report, problem
from pipelines.tracking.protocol import Span, Trace

_LONGEST_REFERENCE = 250
"""A right answer is cut to this in a trace's tag, which is there to be read in a list."""


def traces_of(report: Report, most: int) -> list[Trace]:
    """Takes in turn rows that the report's subject fixed, broke, left unchanged and failed on, the wrong ones first."""
    outcomes = report.outcomes[report.subject]
    change_of = {row.id: change for change, rows in report.changes.items() for row in rows}
    groups = []
    for change in CHANGES:
        wrong_first = sorted(report.changes[change], key=report.is_wrong, reverse=True)
        groups.append([row for row in wrong_first if outcomes[row.id].steps])
    return [_trace(report, row, change_of[row.id]) for row in in_turn(groups)[:most]]


def _trace(report: Report, row: Sample, change: str) -> Trace:
    task = report.task
    outcome = report.outcomes[report.subject][row.id]
    score = outcome.score(task.metric)
    reference = "" if score is None else task.reference(row)
    tags = {"row": row.id}
    if len(report.compared) > 1:
        tags["against your prompt"] = CHANGES[change]
    if score is not None:
        tags["score"] = f"{100 * score:.0f}"
        tags["right answer"] = reference[:_LONGEST_REFERENCE]

    spans = _lesson_spans(report, row, outcome)
    spans += [_call_span(step, report.photos) for step in outcome.steps]
    decision = outcome.decision
    if decision and decision.confidence is not None:
        inputs = {"answer": decision.guess or decision.text, "confidence": decision.confidence}
        spans.append(Span("whether to decline", inputs, {"status": decision.status, "reply": decision.text}))
        tags["status"] = decision.status

    return Trace(
        inputs=_messages([*row.history, *row.question.turns(row.instruction)], report.photos),
        answer=problem(outcome) or task.in_words(row, outcome.prediction),
        tags=tags,
        spans=spans,
        is_right=None if score is None else not report.is_wrong(row),
        reference=reference,
    )


def _lesson_spans(report: Report, row: Sample, outcome: Outcome) -> list[Span]:
    """There is one span for all the lessons that applied, and none if none did."""
    lessons = report.experience.lessons if report.experience else ()
    applied = [lesson.text for lesson in lessons if lesson.id in outcome.lessons]
    if not applied:
        return []
    outputs: dict[str, Any] = {"applied": applied}
    if outcome.by_rule:
        outputs["reworded as"] = outcome.by_rule[0]
    return [Span("lessons", {"instruction": row.instruction}, outputs)]


def _call_span(step: Step, with_photos: bool) -> Span:
    inputs = {}
    if step.request:
        inputs = _messages(step.request.turns, with_photos) | {"max_tokens": step.request.max_tokens}
    outputs = {"text": step.text}
    if step.cut_off:
        outputs["cut off"] = "true"
    return Span(step.name, inputs, outputs, step.usage)


def _messages(turns: Sequence[Turn], with_photos: bool) -> dict[str, Any]:
    """Writes turns as OpenAI's chat completions take them, which the UI can show. The photos are small copies."""
    if not with_photos:
        turns = [turn.without_images() for turn in turns]
    return {"messages": [turn.message(lambda image: address(image.preview())) for turn in turns]}
