"""Writes what optimize and evaluate both leave behind, to the folder and to MLflow."""

import re
from dataclasses import replace

from evaluate.files import write_atomically, write_json
from evaluate.results import prediction_rows
from pipelines.report.page import Report, render
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.store import Tracker


def publish(report: Report, folder: RunFolder, tracker: Tracker) -> None:
    task, rows = report.task, report.rows
    kept = {
        name: {
            key: o if o.failure else replace(o, prediction=task.keep(o.prediction, folder.path))
            for key, o in found.items()
        }
        for name, found in report.outcomes.items()
    }
    folder.write_results(report.summary, [r for n, o in kept.items() for r in prediction_rows(n, o, rows, task.metric)])
    for name, found in kept.items():
        if (submission := task.submission(rows, [found[row.id].prediction for row in rows])) is not None:
            suffix = "-" + re.sub(r"\W+", "_", name) if len(kept) > 1 else ""
            write_json(folder.path / f"submission{suffix}.json", submission)
    write_atomically(folder.path / "report.html", render(report))
    table = [
        {
            "id": row.id,
            "strategy": name,
            "score": outcome.score(task.metric),
            "instruction": row.instruction,
            "rewrite": outcome.rewrite,
            "answer": "" if outcome.failure else task.in_words(row, outcome.prediction),
            "reference": "" if row.target is None else task.reference(row),
            "ambiguous": row.ambiguous,
        }
        for row in rows
        if not row.private
        for name, outcome in ((name, found[row.id]) for name, found in report.outcomes.items())
    ]
    tracker.log_results(report.summary, table)
