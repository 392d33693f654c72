"""`evaluate baseline=`: an earlier run's scores, and today's set against them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluate.data.dataset import Dataset, fingerprint
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records
from evaluate.errors import UserError
from evaluate.files import read_json
from evaluate.predictions import Pairing
from evaluate.results import Outcome, Outcomes
from evaluate.tasks.protocol import Measure, Task
from evaluate.tasks.rescoring import credit_of
from optimize.advice import advised_entry
from optimize.selection.regression import check_regression
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.registry import data_hash_of, fetch_run_files

log = logging.getLogger("pipelines")


@dataclass(frozen=True, slots=True)
class Baseline:
    reference: str
    outcomes: dict[str, Outcomes]
    """By entry, on the rows that are still the same."""
    subject: str
    """The entry that the run was about."""

    @classmethod
    def read(
        cls, reference: str, store: MlflowSettings, task: Task, data: Dataset, rows: Sequence[Sample]
    ) -> "Baseline":
        """`rows` are those of the data that are scored. One is the same if what it asks and its answers are."""
        folder = fetch_run_files(reference, store, task.name)
        summary = read_json(folder / "summary.json")
        if (summary.get("task"), summary.get("metric")) != (task.name, task.metric):
            raise UserError(
                f"baseline={reference} has task={summary.get('task')} and metric={summary.get('metric')}. "
                "Use the same here, or choose another run."
            )
        if summary.get("declining_earns", 0) != credit_of(task):
            raise UserError(
                f"baseline={reference} gave declining another score, so its utility is not comparable. "
                "Choose a run with the same abstain.wrong_cost or abstain.max_error."
            )
        lines: dict[str, list[dict[str, Any]]] = {name: [] for name in summary["results"]}
        for record in read_records(folder / "predictions.jsonl", ("id",)):
            if record.problem or record.fields.get("strategy") not in lines:
                raise UserError(f"{folder / 'predictions.jsonl'}, {record.place}, is damaged. Choose another baseline.")
            lines[record.fields["strategy"]].append(record.fields)
        is_same_data = data_hash_of(folder) in (fingerprint(rows, task), fingerprint(data.samples, task))
        pairing, wanted = Pairing(data.samples, task, is_same_data or not data.is_numbered), {row.id for row in rows}
        outcomes: dict[str, Outcomes] = {name: {} for name in lines}
        changed = set()
        for entry, found in lines.items():
            for name, line in zip(pairing.ids(found), found, strict=True):
                if not name or not pairing.has_same_answers(line, name):
                    changed.add(line["id"])
                elif name in wanted:
                    outcomes[entry][name] = _with_score(line["score"], task.metric)
        if not any(outcome.measures for found in outcomes.values() for outcome in found.values()):
            raise UserError(
                f"baseline={reference} has scored none of these rows. Use the same data, or score the baseline again."
            )
        if changed:
            log.warning(
                "%d of the baseline's rows, such as %s, have changed or are gone, and are not compared.",
                *(len(changed), min(changed)),
            )
        return cls(reference, outcomes, _subject(summary))

    def regression(
        self,
        today: dict[str, Outcomes],
        subject: str,
        rows: Sequence[Sample],
        slices: dict[str, list[Sample]],
        metric: str,
        tolerance: float,
    ) -> dict[str, Any]:
        """For summary.json. The subject meets the entry of its name, or else what the earlier run was about.

        Every other experience or file of predictions with a namesake is checked too. The first that regressed is told.
        """
        pairs = {subject: subject if subject in self.outcomes else self.subject}
        pairs |= {
            name: name for name in today if name in self.outcomes and name.startswith(("experience", "predictions"))
        }
        checks = []
        for name, earlier in pairs.items():
            ours = {
                row: one if one.failure else _with_score(one.score(metric), metric) for row, one in today[name].items()
            }
            found = check_regression(ours, self.outcomes[earlier], rows, slices, metric, tolerance)
            checks.append(found.as_json() | {"baseline": self.reference, "entry": name, "baseline_entry": earlier})
        return next((check for check in checks if check["regressed"]), checks[0])


def _with_score(score: float | None, metric: str) -> Outcome:
    """predictions.jsonl keeps a row's score and not its weight, so here every row weighs the same."""
    return Outcome() if score is None else Outcome(measures={metric: Measure(score)})


def _subject(summary: dict[str, Any]) -> str:
    verdict, names = summary.get("verdict", {}), list(summary["results"])
    if "selected" in names:
        return advised_entry(summary)
    return str(verdict.get("subject") or names[-1])
