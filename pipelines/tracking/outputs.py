"""Writes what optimize and evaluate both leave behind, to the folder and to MLflow."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import json_lines, write_atomically, write_json
from evaluate.messages import Turn
from evaluate.predictions import content_of
from evaluate.results import prediction_rows
from pipelines.report import page
from pipelines.report.overview import label
from pipelines.report.page import Report, render
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
MOST_TRACES = 9


def publish(report: Report, tracker: Tracker) -> None:
    """The folder comes first, so that it is whole if the store fails."""
    _write_results(report, tracker.folder)
    write_atomically(tracker.folder.path / "report.html", render(report))
    tracker.private.add(report.rows, report.outcomes.values())
    tracker.log_results(report.summary, _table(report))
    if tracker.private.ids and not tracker.run.is_local:
        reflections = [one for one in report.reflections if one.sample_id not in tracker.private.ids]
        shared = render(replace(report, summary=tracker.shown(report.summary), reflections=reflections))
        tracker.store.write(tracker.run.id, texts={"report.html": shared})
    # Of the entry that the report is about: rows that it fixed, broke, left and failed on, in turn.
    outcomes, groups = report.outcomes[report.subject], report.changes.items()
    labelled = [[(change, row) for row in rows if outcomes[row.id].steps] for change, rows in groups]
    traces = [_trace(report, *pair) for pair in islice(filter(None, chain(*zip_longest(*labelled))), MOST_TRACES)]
    if traces and (lost := tracker.store.write_traces(tracker.run, label(report.subject), traces)):
        log.warning("MLflow did not take %d of the %d traces. predictions.jsonl has every step.", lost, len(traces))


def _write_results(report: Report, folder: RunFolder) -> None:
    task, rows = report.task, report.rows
    lines, contents = [], {row.id: content_of(row, task) for row in rows}
    for name, found in report.outcomes.items():
        made = {key: one for key, one in found.items() if not one.failure}
        kept = found | {k: replace(one, prediction=task.keep(one.prediction, folder.path)) for k, one in made.items()}
        lines += [line | {"content": contents[line["id"]]} for line in prediction_rows(name, kept, rows, task.metric)]
        if (submission := task.submission(rows, [kept[row.id].prediction for row in rows])) is not None:
            suffix = "-" + re.sub(r"\W+", "_", name) if len(report.outcomes) > 1 else ""
            write_json(folder.path / f"submission{suffix}.json", submission)
    write_atomically(folder.path / "predictions.jsonl", json_lines(lines))
    folder.write_summary(report.summary)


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
            "reference": task.reference(row),
            "ambiguous": row.ambiguous,
        }
        for row in report.rows
        if not row.private
        for name, found in report.outcomes.items()
    ]


def _trace(report: Report, change: str, row: Sample) -> dict[str, Any]:
    task, outcome = report.task, report.outcomes[report.subject][row.id]

    def sent(turns: Sequence[Turn]) -> dict[str, Any]:
        """As OpenAI's chat completions take them, which the UI knows how to show. The photos are small copies."""
        shown = turns if report.photos else [turn.without_images() for turn in turns]
        return {"messages": [turn.message(lambda image: page.address(image.preview())) for turn in shown]}

    tags = {"row": row.id} | ({"against your prompt": page.CHANGES[change]} if len(report.compared) > 1 else {})
    if (score := outcome.score(task.metric)) is not None:
        tags |= {"score": f"{100 * score:.0f}", "right answer": task.reference(row)[:250]}
    spans: list[Any] = []
    lessons = report.experience.lessons if report.experience else ()
    if applied := [one.text for one in lessons if one.id in outcome.lessons]:
        reworded = {"reworded as": outcome.by_rule[0]} if outcome.by_rule else {}
        spans.append(("lessons", {"instruction": row.instruction}, {"applied": applied} | reworded, None))
    for step in outcome.steps:
        inputs = sent(step.request.turns) | {"max_tokens": step.request.max_tokens} if step.request else {}
        outputs: dict[str, Any] = {"text": step.text} | ({"cut off": "true"} if step.cut_off else {})
        spans.append((step.name, inputs, outputs, step.usage))
    if (decision := outcome.decision) and decision.confidence is not None:
        found = {"answer": decision.guess or decision.text, "confidence": decision.confidence}
        spans.append(("whether to decline", found, {"status": decision.status, "reply": decision.text}, None))
        tags["status"] = decision.status
    answer = page.problem(outcome) or task.in_words(row, outcome.prediction)
    asked = sent((*row.history, *row.question.turns(row.instruction)))
    return {"inputs": asked, "answer": answer, "tags": tags, "spans": spans}
