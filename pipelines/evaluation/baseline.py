"""`evaluate baseline=`: an earlier run's scores, and today's set against them."""

import logging
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Dataset, fingerprint
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records
from evaluate.errors import UserError
from evaluate.files import read_json
from evaluate.predictions import Pairing
from evaluate.results import Outcomes
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import credit_of
from optimize.experience import advised_entry
from optimize.selection.regression import check_regression
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.lookup import fetch_run_files

log = logging.getLogger("pipelines")
_Lines = dict[str, list[dict[str, Any]]]
"""The lines of a predictions.jsonl, by entry."""


class Baseline:
    def __init__(self, reference: str, store: MlflowSettings, task: Task, data: Dataset, rows: list[Sample]) -> None:
        """`rows` are those of the data that are scored today."""
        self._reference = reference
        self._metric = task.metric
        folder = fetch_run_files(reference, store, task.name)
        summary = read_json(folder / "summary.json")
        _check_comparable(reference, summary, task)
        lines = _read_lines(folder / "predictions.jsonl", entries=list(summary["results"]))
        is_same_data = _data_hash(folder) in (fingerprint(rows, task), fingerprint(data.samples, task))
        pairing = Pairing(data.samples, task, is_same_data or not data.is_numbered)
        self._scores = _scores_on_same_rows(reference, lines, pairing, wanted={row.id for row in rows})
        self._subject = _subject(summary)

    def regression(
        self, today: dict[str, Outcomes], subject: str, rows: list[Sample], slices: dict[str, Any], tolerance: float
    ) -> dict[str, Any]:
        """Builds `regression` of summary.json.

        The subject meets the entry of its name, or else what the earlier run was about. Every other experience or
        file of predictions with a namesake is checked too. The first that regressed is the one that is told.
        """
        others = [name for name in today if name in self._scores and name.startswith(("experience", "predictions"))]
        checks = []
        for name in dict.fromkeys([subject, *others]):
            earlier = name if name in self._scores else self._subject
            found = check_regression(today[name], self._scores[earlier], rows, slices, self._metric, tolerance)
            checks.append(found | {"baseline": self._reference, "entry": name, "baseline_entry": earlier})
        return next((check for check in checks if check["regressed"]), checks[0])


def _check_comparable(reference: str, summary: dict[str, Any], task: Task) -> None:
    if summary.get("task") != task.name or summary.get("metric") != task.metric:
        has = f"task={summary.get('task')} and metric={summary.get('metric')}"
        raise UserError(f"baseline={reference} has {has}. Use the same here, or choose another run.")
    if summary.get("declining_earns", 0) != credit_of(task):
        remedy = "Choose a run with the same abstain.wrong_cost or abstain.max_error."
        raise UserError(f"baseline={reference} gave declining another score, so it is not comparable. {remedy}")


def _read_lines(file: Path, entries: list[str]) -> _Lines:
    lines: _Lines = {entry: [] for entry in entries}
    for record in read_records(file, ("id",)):
        if record.problem or record.fields.get("strategy") not in lines:
            raise UserError(f"{file}, {record.place}, is damaged. Choose another baseline.")
        lines[record.fields["strategy"]].append(record.fields)
    return lines


def _data_hash(folder: Path) -> str | None:
    if not (folder / "run.json").is_file():
        return None
    return read_json(folder / "run.json").get("identity", {}).get("data_hash")


def _scores_on_same_rows(
    reference: str, lines: _Lines, pairing: Pairing, wanted: set[str]
) -> dict[str, dict[str, float]]:
    """Returns each entry's scores, by today's row ids. A row is the same if what it asks and its answers are."""
    scores: dict[str, dict[str, float]] = {entry: {} for entry in lines}
    changed = set()
    for entry, its_lines in lines.items():
        for row_id, line in zip(pairing.ids(its_lines), its_lines, strict=True):
            if not row_id or not pairing.has_same_answers(line, row_id):
                changed.add(line["id"])
            elif row_id in wanted and line["score"] is not None:
                scores[entry][row_id] = line["score"]
    if not any(scores.values()):
        raise UserError(f"baseline={reference} has scored none of these rows. Score it again, on the same data.")
    if changed:
        message = "%d of the baseline's rows, such as %s, have changed or are gone, and are not compared."
        log.warning(message, len(changed), min(changed))
    return scores


def _subject(summary: dict[str, Any]) -> str:
    """Returns the entry that the earlier run was about."""
    entries = list(summary["results"])
    if "selected" in entries:  # only optimize has that entry
        return advised_entry(summary)
    return summary.get("verdict", {}).get("subject") or entries[-1]
