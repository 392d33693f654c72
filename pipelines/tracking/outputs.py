"""Writes what optimize and evaluate both leave behind, to the folder and to MLflow."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import write_atomically, write_json
from evaluate.messages import Turn
from evaluate.predictions import content_of
from evaluate.results import prediction_rows
from pipelines.report import page
from pipelines.report.overview import label
from pipelines.report.page import Report, render
from pipelines.tracking import runs
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.store import Tracker

log = logging.getLogger("pipelines")


def publish(report: Report, folder: RunFolder, tracker: Tracker) -> None:
    """The folder comes first, so that it is whole if the store fails."""
    _write_results(report, folder)
    write_atomically(folder.path / "report.html", render(report))
    tracker.private.add(report.rows, report.outcomes.values())
    tracker.log_results(report.summary, _table(report))
    if tracker.private.ids and not tracker.run.is_local:
        reflections = [one for one in report.reflections if one.sample_id not in tracker.private.ids]
        page = render(replace(report, summary=tracker.private.hidden(report.summary), reflections=reflections))
        tracker.call(runs.write, tracker.run_id, runs.Entries(texts={"report.html": page}))
    sample = _traces(report)
    if sample and (lost := tracker.call(runs.write_traces, tracker.run.experiment_id, tracker.run_id, sample)):
        log.warning("MLflow did not take %d of the %d traces. predictions.jsonl has every step.", lost, len(sample))


def _write_results(report: Report, folder: RunFolder) -> None:
    task, rows = report.task, report.rows
    lines, contents = [], {row.id: content_of(row, task) for row in rows}
    for name, found in report.outcomes.items():
        kept = {
            key: one if one.failure else replace(one, prediction=task.keep(one.prediction, folder.path))
            for key, one in found.items()
        }
        lines += [line | {"content": contents[line["id"]]} for line in prediction_rows(name, kept, rows, task.metric)]
        if (submission := task.submission(rows, [kept[row.id].prediction for row in rows])) is not None:
            suffix = "-" + re.sub(r"\W+", "_", name) if len(report.outcomes) > 1 else ""
            write_json(folder.path / f"submission{suffix}.json", submission)
    folder.write_results(report.summary, lines)


def _table(report: Report) -> list[dict[str, Any]]:
    task = report.task
    return [
        {
            "id": row.id,
            "strategy": name,
            "score": found[row.id].score(task.metric),
            "instruction": row.instruction,
            "rewrite": found[row.id].rewrite,
            "answer": "" if found[row.id].failure else task.in_words(row, found[row.id].prediction),
            "reference": "" if row.target is None else task.reference(row),
            "ambiguous": row.ambiguous,
        }
        for row in report.rows
        if not row.private
        for name, found in report.outcomes.items()
    ]


def _traces(report: Report) -> list[runs.Trace]:
    """Of the entry that the report is about: rows that it fixed, broke, left and failed on, in turn."""
    outcomes = report.outcomes[report.subject]
    groups = page.sorted_by_change(report.rows, report.compared, report.task.metric)
    labelled = [[(change, row) for row in rows if outcomes[row.id].steps] for change, rows in groups.items()]
    in_turn = [pair for pair in chain.from_iterable(zip_longest(*labelled)) if pair]
    return [_trace(report, change, row) for change, row in in_turn[: runs.MOST_TRACES]]


def _trace(report: Report, change: str, row: Sample) -> runs.Trace:
    task, outcome = report.task, report.outcomes[report.subject][row.id]

    def sent(turns: Sequence[Turn]) -> dict[str, Any]:
        """As OpenAI's chat completions take them, which the UI knows how to show. The photos are small copies."""
        shown = turns if report.photos else [turn.without_images() for turn in turns]
        return {"messages": [turn.message(lambda image: page.address(image.preview())) for turn in shown]}

    tags = {"row": row.id} | ({"against your prompt": page.CHANGES[change]} if len(report.compared) > 1 else {})
    if (score := outcome.score(task.metric)) is not None:
        tags |= {"score": f"{100 * score:.0f}", "right answer": task.reference(row)[:250]}
    spans = []
    lessons = report.experience.lessons if report.experience else ()
    if applied := [one.text for one in lessons if one.id in outcome.lessons]:
        reworded = {"reworded as": outcome.by_rule[0]} if outcome.by_rule else {}
        spans.append(runs.Span("lessons", {"instruction": row.instruction}, {"applied": applied} | reworded))
    for step in outcome.steps:
        inputs = sent(step.request.turns) | {"max_tokens": step.request.max_tokens} if step.request else {}
        outputs: dict[str, Any] = {"text": step.text} | ({"cut off": "true"} if step.cut_off else {})
        spans.append(runs.Span(step.name, inputs, outputs, step.usage))
    if (decision := outcome.decision) and decision.confidence is not None:
        found = {"answer": decision.guess or decision.text, "confidence": decision.confidence}
        spans.append(runs.Span("whether to decline", found, {"status": decision.status, "reply": decision.text}))
        tags["status"] = decision.status
    answer = page.problem(outcome) or task.in_words(row, outcome.prediction)
    return runs.Trace(
        label(report.subject), sent((*row.history, *row.question.turns(row.instruction))), answer, tags, spans
    )
