"""`evaluate baseline=`: an earlier run's scores, and today's set against them."""

import logging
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
from pipelines.tracking.registry import fetch_run_files

log = logging.getLogger("pipelines")


class Baseline:
    def __init__(self, reference: str, store: MlflowSettings, task: Task, data: Dataset, rows: list[Sample]) -> None:
        """`rows` are those of the data that are scored. One is the same if what it asks and its answers are."""
        self._reference, self._metric, folder = reference, task.metric, fetch_run_files(reference, store, task.name)
        summary = read_json(folder / "summary.json")
        if (summary.get("task"), summary.get("metric")) != (task.name, task.metric):
            has = f"task={summary.get('task')} and metric={summary.get('metric')}"
            raise UserError(f"baseline={reference} has {has}. Use the same here, or choose another run.")
        if summary.get("declining_earns", 0) != credit_of(task):
            remedy = "Choose a run with the same abstain.wrong_cost or abstain.max_error."
            raise UserError(f"baseline={reference} gave declining another score, so it is not comparable. {remedy}")
        lines: dict[str, list[dict[str, Any]]] = {name: [] for name in summary["results"]}
        for record in read_records(folder / "predictions.jsonl", ("id",)):
            if record.problem or record.fields.get("strategy") not in lines:
                raise UserError(f"{folder / 'predictions.jsonl'}, {record.place}, is damaged. Choose another baseline.")
            lines[record.fields["strategy"]].append(record.fields)
        identity = read_json(folder / "run.json").get("identity", {}) if (folder / "run.json").is_file() else {}
        is_same_data = identity.get("data_hash") in (fingerprint(rows, task), fingerprint(data.samples, task))
        pairing, wanted = Pairing(data.samples, task, is_same_data or not data.is_numbered), {row.id for row in rows}
        self._scores, changed = {name: dict[str, float]() for name in lines}, set()
        for entry, found in lines.items():
            for name, line in zip(pairing.ids(found), found, strict=True):
                if not name or not pairing.has_same_answers(line, name):
                    changed.add(line["id"])
                elif name in wanted and line["score"] is not None:
                    self._scores[entry][name] = line["score"]
        if not any(self._scores.values()):
            raise UserError(f"baseline={reference} has scored none of these rows. Score it again, on the same data.")
        if changed:
            message = "%d of the baseline's rows, such as %s, have changed or are gone, and are not compared."
            log.warning(message, len(changed), min(changed))
        self._subject = summary.get("verdict", {}).get("subject") or list(lines)[-1]
        self._subject = advised_entry(summary) if "selected" in lines else self._subject

    def regression(
        self, today: dict[str, Outcomes], subject: str, rows: list[Sample], slices: dict[str, Any], tolerance: float
    ) -> dict[str, Any]:
        """For summary.json. The subject meets the entry of its name, or else what the earlier run was about.

        Every other experience or file of predictions with a namesake is checked too. The first that regressed is told.
        """
        others = [name for name in today if name in self._scores and name.startswith(("experience", "predictions"))]
        checks = []
        for name in dict.fromkeys([subject, *others]):
            earlier = name if name in self._scores else self._subject
            found = check_regression(today[name], self._scores[earlier], rows, slices, self._metric, tolerance)
            checks.append(found | {"baseline": self._reference, "entry": name, "baseline_entry": earlier})
        return next((check for check in checks if check["regressed"]), checks[0])
