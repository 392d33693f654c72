"""Reads predictions that were made elsewhere."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.rows import text_of
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records, refuse
from evaluate.errors import UserError
from evaluate.pairing import Pairing
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_SUBMISSIONS = (("instr_id", "trajectory"), ("question_id", "answer"), ("image", "answer"))
"""What the official files of R2R, VQAv2 and VizWiz call the id and the prediction."""


def read_predictions(
    file: Path, task: Task, samples: Sequence[Sample], is_numbered: bool = False
) -> dict[str, dict[str, Any]]:
    """Predictions by id, under "predictions", or under each strategy's name where the file has several.

    A line that records a failed call is no prediction. One from a run of ours is paired by its row's content.
    """
    lines: dict[str, dict[str, dict[str, Any]]] = {}
    ids, problems = {sample.id for sample in samples}, []
    for record in read_records(file, ("id", "prediction")):
        for theirs in _SUBMISSIONS:
            if "prediction" not in record.fields and set(theirs) <= set(record.fields):
                record.fields.update(id=record.fields[theirs[0]], prediction=record.fields[theirs[1]])
        try:
            if record.problem or not {"id", "prediction"} <= set(record.fields):
                raise ValueError(record.problem or "each row needs id and prediction.")
            name = text_of(record.fields["id"], "id")
            name = name if name in ids else name.removesuffix(".jpg")  # VizWiz's file names a photo
            mine = lines.setdefault(text_of(record.fields.get("strategy"), "strategy") or "predictions", {})
            if name in mine:
                raise ValueError(f"id {name} has a prediction already. Keep one.")
            if not record.fields.get("failure"):
                mine[name] = {"id": name, "prediction": task.read_prediction(record.fields["prediction"])}
                mine[name]["content"] = record.fields.get("content")
                mine[name]["instruction"] = text_of(record.fields.get("instruction"), "instruction")
        except ValueError as error:
            problems.append(f"{record.place}: {error}")
    refuse(file, problems)
    older = [line for mine in lines.values() for line in mine.values() if line["instruction"] and line["id"] in ids]
    instructions = {sample.id: sample.instruction for sample in samples}
    has_shifted = is_numbered and any(
        line["content"] or line["instruction"] != instructions[line["id"]] for line in older
    )
    pairing, unknown = Pairing(samples, task, ids_hold=not has_shifted), set[str]()
    found: dict[str, dict[str, Any]] = {}
    for strategy, mine in lines.items():
        pairs = list(zip(pairing.ids(list(mine.values())), mine.values(), strict=True))
        found[strategy] = {name: line["prediction"] for name, line in pairs if name}
        unknown |= {line["id"] for name, line in pairs if not name}
    if not any(found.values()):
        raise UserError(f"No id in {file} is in the data, whose ids look like {samples[0].id!r}. Check data.path.")
    if unknown:
        log.warning("%d ids in %s, such as %s, are not among the rows to score.", len(unknown), file, min(unknown))
    return found if len(found) > 1 else {"predictions": next(iter(found.values()))}
