"""Reads predictions that were made elsewhere."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.rows import text_of
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records, refuse
from evaluate.errors import UserError
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_SUBMISSIONS = (("instr_id", "trajectory"), ("question_id", "answer"), ("image", "answer"))
"""What the official files of R2R, VQAv2 and VizWiz call the id and the prediction."""


def read_predictions(file: Path, task: Task, samples: Sequence[Sample]) -> dict[str, dict[str, Any]]:
    """Predictions by id, under "predictions", or under each strategy's name where the file has several.

    A line that records a failed call is no prediction.
    """
    found: dict[str, dict[str, Any]] = {}
    problems = []
    for record in read_records(file, ("id", "prediction")):
        for theirs in _SUBMISSIONS:
            if "prediction" not in record.fields and set(theirs) <= set(record.fields):
                record.fields.update(id=record.fields[theirs[0]], prediction=record.fields[theirs[1]])
        try:
            if record.problem or not {"id", "prediction"} <= set(record.fields):
                raise ValueError(record.problem or "each row needs id and prediction.")
            name = text_of(record.fields["id"], "id")
            mine = found.setdefault(text_of(record.fields.get("strategy"), "strategy") or "predictions", {})
            if name in mine:
                raise ValueError(f"id {name} has a prediction already. Keep one.")
            if not record.fields.get("failure"):
                mine[name] = task.read_prediction(record.fields["prediction"])
        except ValueError as error:
            problems.append(f"{record.place}: {error}")
    refuse(file, problems)
    ids = {sample.id for sample in samples}
    for strategy, mine in found.items():  # VizWiz's file names a photo, whose ending a question_id lacks
        found[strategy] = {name if name in ids else name.removesuffix(".jpg"): one for name, one in mine.items()}
    given = {name for mine in found.values() for name in mine}
    if not ids & given:
        raise UserError(f"No id in {file} is in the data, whose ids look like {samples[0].id!r}. Check data.path.")
    if unknown := sorted(given - ids):
        log.warning("%d ids in %s, such as %s, are not among the rows to score.", len(unknown), file, unknown[0])
    return found if len(found) > 1 else {"predictions": next(iter(found.values()))}
