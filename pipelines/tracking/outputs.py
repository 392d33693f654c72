"""Writes what optimize and evaluate both leave behind, to the folder and to MLflow."""

import logging
import re
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import write_atomically, write_json
from evaluate.pairing import content_of
from evaluate.results import prediction_rows
from pipelines.report import gallery, labels
from pipelines.report.page import Report, render
from pipelines.tracking import runs, traces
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
    if sample and (lost := tracker.call(traces.write, tracker.run.experiment_id, tracker.run_id, sample)):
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


def _traces(report: Report) -> list[traces.Trace]:
    """Of the entry that the report is about: rows that it fixed, broke, left and failed on, in turn."""
    outcomes = report.outcomes[report.subject]
    groups = gallery.sorted_by_change(report.rows, report.compared, report.task.metric)
    labelled = [[(change, row) for row in rows if outcomes[row.id].steps] for change, rows in groups.items()]
    in_turn = [pair for pair in chain.from_iterable(zip_longest(*labelled)) if pair]
    return [_trace(report, change, row) for change, row in in_turn[: traces.MOST]]


def _trace(report: Report, change: str, row: Sample) -> traces.Trace:
    task, outcome = report.task, report.outcomes[report.subject][row.id]
    content: list[dict[str, Any]] = [{"type": "text", "text": row.instruction}]
    if report.photos:
        photos = [gallery.address(image.preview()) for image in row.images if image.digest]
        content += [{"type": "image_url", "image_url": {"url": photo}} for photo in photos]
    messages: list[dict[str, Any]] = [{"role": turn.role, "content": turn.text} for turn in row.history]
    messages.append({"role": "user", "content": content})
    tags = {"row": row.id}
    if len(report.compared) > 1:
        tags["against your prompt"] = labels.CHANGES[change]
    if (score := outcome.score(task.metric)) is not None:
        tags |= {"score": f"{100 * score:.0f}", "right answer": task.reference(row)[:250]}
    calls = []
    for step in outcome.steps:
        outputs: dict[str, Any] = {"text": step.text}
        if step.cut_off:
            outputs["cut off"] = True
        usage = step.usage
        calls.append(traces.Call(step.name, outputs, usage.prompt_tokens, usage.completion_tokens, usage.seconds))
    answer = gallery.problem(outcome) or task.in_words(row, outcome.prediction)
    return traces.Trace(labels.entry(report.subject), messages, answer, tags, calls)
