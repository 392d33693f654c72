"""Reads predictions that were made elsewhere, and finds today's row for each, since added rows may shift its id."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.data.cells import text_of
from evaluate.data.records import Record, refuse
from evaluate.data.sample import Sample
from evaluate.data.tables import read_records
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_HASH_LENGTH = 12


@dataclass(frozen=True, slots=True)
class _Submission:
    """What an official results file calls the id and the prediction."""

    id: str
    prediction: str


_SUBMISSIONS = (
    _Submission("instr_id", "trajectory"),  # R2R
    _Submission("question_id", "answer"),  # VQAv2
    _Submission("image", "answer"),  # VizWiz
)

Line = Mapping[str, Any]
"""A line of predictions.jsonl. It has an `id`, and from a run of ours also its row's `instruction` and `content`."""


def content_of(row: Sample, task: Task) -> dict[str, str]:
    """Hashes a row, for its line. The system text is left out, since it is part of the prompt that is being tested."""
    turns = [turn.text for turn in (*row.history, *row.last_turns) if turn.is_spoken]
    files = [Path(image.name) for image in row.all_images]
    parts = {
        "asked": [row.instruction, turns, row.setting and row.setting.digest],
        "names": [file.parent.name if file.stem == "image" else file.name for file in files],
        "answers": None if row.target is None else task.write_target(row.target),
    }
    if all(image.digest for image in row.all_images):  # scoring a file of predictions opens no photo
        parts["photos"] = [image.digest for image in row.all_images]
    return {name: digest(part)[:_HASH_LENGTH] for name, part in parts.items()}


class Pairing:
    """Finds today's row for each line of an earlier run."""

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

    def ids(self, lines: Sequence[Line]) -> list[str | None]:
        """Returns, for each line of one entry, its row's id today, or None. Equal rows pair by id, then in order."""
        candidates = [self._candidates(line) for line in lines]
        found = [line["id"] if line["id"] in names else None for line, names in zip(lines, candidates, strict=True)]
        taken = set(found)
        for index, names in enumerate(candidates):
            if not found[index]:
                found[index] = next((name for name in names if name not in taken), None)
                taken.add(found[index])
        return found

    def has_same_answers(self, line: Line, name: str) -> bool:
        return not line.get("content") or line["content"].get("answers") == self._contents[name]["answers"]

    def _candidates(self, line: Line) -> Sequence[str]:
        content = line.get("content")
        if isinstance(content, dict) and {"asked", "names"} <= content.keys():
            return self._candidates_by_content(line["id"], content)
        return self._candidates_by_instruction(line["id"], line.get("instruction"))

    def _candidates_by_content(self, name: str, content: Mapping[str, str]) -> Sequence[str]:
        photos = content["photos"] if self._has_photos and "photos" in content else content["names"]
        if same_photos := self._alike.get((content["asked"], photos)):
            return same_photos
        same_names = self._alike.get((content["asked"], content["names"]), ())
        is_resaved = self._ids_hold and name in same_names  # its photo has new bytes under the old name
        return [name] if is_resaved else []

    def _candidates_by_instruction(self, name: str, instruction: str | None) -> Sequence[str]:
        """A line from another program or an older run has no hashes, and perhaps no instruction either."""
        if instruction and not self._ids_hold:
            return [self._only_one_that_asks[instruction]] if instruction in self._only_one_that_asks else []
        if name in self._instructions and instruction in (None, "", self._instructions[name]):
            return [name]
        return []


def read_predictions(
    file: Path, task: Task, samples: Sequence[Sample], is_numbered: bool = False
) -> dict[str, dict[str, Any]]:
    """Reads predictions by id, under "predictions", or under each strategy's name where the file has several.

    A line that records a failed call is no prediction. One from a run of ours is paired by its row's content.
    """
    by_strategy = _lines_by_strategy(file, task, {sample.id for sample in samples})
    all_lines = [line for lines in by_strategy.values() for line in lines]
    has_shifted = is_numbered and _may_have_shifted(all_lines, samples)
    pairing = Pairing(samples, task, ids_hold=not has_shifted)

    found: dict[str, dict[str, Any]] = {}
    unknown: set[str] = set()
    for strategy, lines in by_strategy.items():
        found[strategy] = {}
        for name, line in zip(pairing.ids(lines), lines, strict=True):
            if name:
                found[strategy][name] = line["prediction"]
            else:
                unknown.add(line["id"])
    if not any(found.values()):
        raise UserError(f"No id in {file} is in the data, whose ids look like {samples[0].id!r}. Check data.path.")
    if unknown:
        log.warning("%d ids in %s, such as %s, are not among the rows to score.", len(unknown), file, min(unknown))
    if len(found) > 1:
        return found
    (only,) = found.values()
    return {"predictions": only}


def _lines_by_strategy(file: Path, task: Task, ids: set[str]) -> dict[str, list[Line]]:
    """Reads every line, or refuses the file with all of its bad ones. `ids` are those of today's rows."""
    by_strategy: dict[str, dict[str, Line]] = {}
    problems = []
    for record in read_records(file, ("id", "prediction")):
        try:
            fields = _under_our_names(record)
            name = text_of(fields["id"], "id")
            if name not in ids:
                name = name.removesuffix(".jpg")  # VizWiz's file names a photo
            strategy = text_of(fields.get("strategy"), "strategy") or "predictions"
            lines = by_strategy.setdefault(strategy, {})
            if name in lines:
                raise ValueError(f"id {name} has a prediction already. Keep one.")
            if not fields.get("failure"):
                lines[name] = {
                    "id": name,
                    "prediction": task.read_prediction(fields["prediction"]),
                    "content": fields.get("content"),
                    "instruction": text_of(fields.get("instruction"), "instruction"),
                }
        except ValueError as error:
            problems.append(f"{record.place}: {error}")
    refuse(file, problems)
    return {strategy: list(lines.values()) for strategy, lines in by_strategy.items()}


def _under_our_names(record: Record) -> dict[str, Any]:
    """Returns the record's fields, with an `id` and a `prediction` among them. Raises ValueError if it has none."""
    if record.problem:
        raise ValueError(record.problem)
    fields = record.fields
    if "prediction" not in fields:
        for theirs in _SUBMISSIONS:
            if theirs.id in fields and theirs.prediction in fields:
                return fields | {"id": fields[theirs.id], "prediction": fields[theirs.prediction]}
    if "id" not in fields or "prediction" not in fields:
        raise ValueError("each row needs id and prediction.")
    return fields


def _may_have_shifted(lines: Sequence[Line], samples: Sequence[Sample]) -> bool:
    """A row's number is not trusted where a line has hashes to go by, or asks something else than that row does."""
    instructions = {sample.id: sample.instruction for sample in samples}
    comparable = [line for line in lines if line["instruction"] and line["id"] in instructions]
    return any(line["content"] or line["instruction"] != instructions[line["id"]] for line in comparable)
