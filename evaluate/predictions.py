"""Reads predictions that were made elsewhere, and finds today's row for each, since added rows may shift its id."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluate.data.cells import text_of
from evaluate.data.records import refuse
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_SUBMISSIONS = (("instr_id", "trajectory"), ("question_id", "answer"), ("image", "answer"))
"""What the official files of R2R, VQAv2 and VizWiz call the id and the prediction."""


def content_of(row: Sample, task: Task) -> dict[str, str]:
    """Hashes, for a line. The system text is left out, since it is part of the prompt that is being tested."""
    turns = [turn.text for turn in (*row.history, *row.last_turns) if turn.is_spoken]
    files = [Path(image.name) for image in row.all_images]
    parts = {
        "asked": [row.instruction, turns, row.setting and row.setting.digest],
        "names": [file.parent.name if file.stem == "image" else file.name for file in files],
        "answers": None if row.target is None else task.write_target(row.target),
    }
    if all(image.digest for image in row.all_images):  # scoring a file of predictions opens no photo
        parts["photos"] = [image.digest for image in row.all_images]
    return {name: digest(part)[:12] for name, part in parts.items()}


class Pairing:
    def __init__(self, rows: Sequence[Sample], task: Task, ids_hold: bool) -> None:
        """`ids_hold` says that an id still names the row that it named then."""
        self._ids_hold = ids_hold
        self._contents = {row.id: content_of(row, task) for row in rows}
        self._instructions = {row.id: row.instruction for row in rows}
        counts = Counter(self._instructions.values())
        self._only_one_that_asks = {text: name for name, text in self._instructions.items() if counts[text] == 1}
        self._alike: dict[tuple[str, str], list[str]] = {}
        for name, content in self._contents.items():
            for photos in {content["names"], content.get("photos", content["names"])}:
                self._alike.setdefault((content["asked"], photos), []).append(name)
        self._has_photos = all("photos" in content for content in self._contents.values())

    def ids(self, lines: Sequence[Mapping[str, Any]]) -> list[str | None]:
        """For each line of one entry, the id of its row today, or None. Equal rows pair by id, and then in order."""
        candidates = [self._candidates(line) for line in lines]
        found = [line["id"] if line["id"] in names else None for line, names in zip(lines, candidates, strict=True)]
        taken = set(found)
        for index, names in enumerate(candidates):
            found[index] = found[index] or next((name for name in names if name not in taken), None)
            taken.add(found[index])
        return found

    def has_same_answers(self, line: Mapping[str, Any], name: str) -> bool:
        return not line.get("content") or line["content"].get("answers") == self._contents[name]["answers"]

    def _candidates(self, line: Mapping[str, Any]) -> Sequence[str]:
        name, content = line["id"], line.get("content")
        if isinstance(content, dict) and {"asked", "names"} <= content.keys():
            photos = content["photos" if self._has_photos and "photos" in content else "names"]
            same_names = self._alike.get((content["asked"], content["names"]), ())
            is_resaved = self._ids_hold and name in same_names  # its photo has new bytes under the old name
            return self._alike.get((content["asked"], photos)) or [name] * is_resaved
        instruction = line.get("instruction")
        if not instruction or self._ids_hold:
            return [name] * (name in self._instructions and instruction in (None, "", self._instructions[name]))
        return [self._only_one_that_asks[instruction]] if instruction in self._only_one_that_asks else []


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
    has_shifted = is_numbered and any(one["content"] or one["instruction"] != instructions[one["id"]] for one in older)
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
