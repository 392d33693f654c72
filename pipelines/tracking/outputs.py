"""Writes what optimize and evaluate leave behind, to the folder and to MLflow."""

import logging
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import json_lines, write_atomically, write_json
from evaluate.predictions import content_of
from evaluate.results import Outcome, Outcomes, prediction_rows
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate, Leaderboard
from pipelines.report import figures
from pipelines.report.names import label
from pipelines.report.page import render
from pipelines.report.record import Report
from pipelines.tracking.candidates import child_runs, finished, view_columns
from pipelines.tracking.protocol import ChildRun
from pipelines.tracking.row_traces import traces_of
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
MOST_TRACES = 9
"""A trace takes long to write, and predictions.jsonl has every row's steps anyway."""


def publish(report: Report, tracker: Tracker) -> None:
    """The folder comes first, so that it is whole if the store fails."""
    folder = tracker.folder
    _write_predictions(report, folder.path)
    folder.write_summary(report.summary)
    write_atomically(folder.path / "report.html", render(report))

    tracker.private.add(report.rows, report.outcomes.values())
    tracker.log_results(report.summary, _table(report))
    if tracker.private.ids and not tracker.run.is_local:
        _log_page_without_private_rows(report, tracker)
    _log_traces(report, tracker)


def _scored_entries(report: Report) -> dict[str, Outcomes]:
    """Returns the entries of summary.json. An evaluation's page may also show an experience's frame, which is none."""
    return {name: found for name, found in report.outcomes.items() if name in report.summary["results"]}


def _write_predictions(report: Report, folder: Path) -> None:
    """Writes predictions.jsonl, and for a task that has such a format, each entry's submission."""
    task = report.task
    contents = {row.id: content_of(row, task) for row in report.rows}
    lines = []
    for name, outcomes in _scored_entries(report).items():
        kept = {row_id: _kept(outcome, task, folder) for row_id, outcome in outcomes.items()}
        for line in prediction_rows(name, kept, report.rows, task.metric):
            lines.append(line | {"content": contents[line["id"]]})
        submission = task.submission(report.rows, [kept[row.id].prediction for row in report.rows])
        if submission is not None:
            suffix = "-" + re.sub(r"\W+", "_", name) if len(report.outcomes) > 1 else ""
            write_json(folder / f"submission{suffix}.json", submission)
    write_atomically(folder / "predictions.jsonl", json_lines(lines))


def _kept(outcome: Outcome, task: Task, folder: Path) -> Outcome:
    """A task may keep a prediction, such as a picture, as a file in the folder."""
    return outcome if outcome.failure else replace(outcome, prediction=task.keep(outcome.prediction, folder))


def _table(report: Report) -> list[dict[str, Any]]:
    entries = _scored_entries(report)
    public = [row for row in report.rows if not row.private]
    return [_table_row(report, row, name, outcomes[row.id]) for row in public for name, outcomes in entries.items()]


def _table_row(report: Report, row: Sample, entry: str, outcome: Outcome) -> dict[str, Any]:
    task = report.task
    return {
        "id": row.id,
        "strategy": entry,
        "score": outcome.score(task.metric),
        "instruction": row.instruction,
        "rewrite": outcome.rewrite,
        "answer": "" if outcome.failure else task.in_words(row, outcome.prediction),
        "reference": task.reference(row),
        "kind": report.kinds.get(row.id, ""),
        "ambiguous": row.ambiguous,
    }


def _log_page_without_private_rows(report: Report, tracker: Tracker) -> None:
    reflections = [one for one in report.reflections if one.sample_id not in tracker.private.ids]
    page = render(replace(report, summary=tracker.shown(report.summary), reflections=reflections))
    tracker.store.write(tracker.run.id, texts={"report.html": page})


def _log_traces(report: Report, tracker: Tracker) -> None:
    traces = traces_of(report, MOST_TRACES)
    if not traces:
        return
    lost = tracker.store.write_traces(tracker.run, label(report.subject), traces)
    if lost:
        log.warning("MLflow did not take %d of the %d traces. predictions.jsonl has every step.", lost, len(traces))


class CandidateRuns:
    """Keeps a child run for each candidate up to date, while the search goes on and at its end."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._has_view = False
        self._writing: Future[None] | None = None

    def update(self, leaderboard: Leaderboard) -> None:
        """This suits `Leaderboard.on_scored`. It does not wait, and a store that fails does not stop the learning."""
        is_busy_or_broken = self._writing and (not self._writing.done() or self._writing.exception())
        if is_busy_or_broken:
            return
        children = child_runs(leaderboard, None, self._tracker)
        self._writing = self._tracker.background.submit(self._write, leaderboard.rows, children, are_final=False)

    def finish(self, findings: Findings, freeze: Callable[[Candidate], Experience], summary: dict[str, Any]) -> None:
        if self._writing and (error := self._writing.exception()):
            log.warning("The candidates reach MLflow only now, at the end of the run. %s", error)
        children = child_runs(findings.leaderboard, findings.selected, self._tracker)
        scored_on = figures.selection_rows(summary)
        for candidate in findings.leaderboard.candidates:
            children[candidate.name] = finished(children[candidate.name], candidate, freeze(candidate), scored_on)
        self._write(findings.leaderboard.rows, children, are_final=True)

    def _write(self, rows: list[Sample], children: dict[str, ChildRun], are_final: bool) -> None:
        if not self._has_view:
            self._tracker.store.save_view(self._tracker.run.id, view_columns(rows))
            self._has_view = True
        self._tracker.store.write_children(self._tracker.run, children, are_final)
