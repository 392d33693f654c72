"""How far a judge can be trusted, going by the rows that have a reference."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import CapReached
from evaluate.results import Outcomes, score_predictions, scored
from evaluate.tasks.abstaining import ANSWERED
from evaluate.tasks.protocol import Helpers, Measure, Task

_MOST_ROWS = 200
_MATCH = 0.5


def judge_agreement(task: Task, samples: Sequence[Sample], outcomes: Outcomes, helpers: Helpers) -> dict[str, Any]:
    """For summary.json. By the labels, an answer is right if it matches a reference or shares half its words.

    Where some rows are judged by the rubric alone, these are judged again without their references, as those were.
    """
    rows = [row for row in scored(samples, outcomes) if {"judge", "token_f1"} <= outcomes[row.id].measures.keys()]
    rows = [row for row in rows if outcomes[row.id].measures.get(ANSWERED) != Measure(0.0)]  # no answer was judged
    rows, judged = rows[:_MOST_ROWS], outcomes
    if rows and any(sample.target is None for sample in samples):
        predictions = [outcomes[row.id].prediction for row in rows]
        try:
            judged = score_predictions(task, [replace(row, target=None) for row in rows], predictions, helpers)
        except CapReached as error:
            logging.getLogger(__name__).warning("The judge is not checked against your labels: %s", error)
            return {}
    if not (rows := scored(rows, judged)):
        return {}
    from sklearn.metrics import accuracy_score, cohen_kappa_score

    by_judge = [judged[row.id].measures["judge"].value >= _MATCH for row in rows]
    by_label = [
        max(outcomes[row.id].measures[name].value for name in ("accuracy", "token_f1")) >= _MATCH for row in rows
    ]
    kappa = float(cohen_kappa_score(by_judge, by_label)) if len({*by_judge, *by_label}) > 1 else None
    return {
        "judge_agreement": {"rows": len(rows), "agreement": float(accuracy_score(by_label, by_judge)), "kappa": kappa}
    }
