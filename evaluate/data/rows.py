"""Our own layout: its columns, and the way from a record to a sample and back."""

import difflib
import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.cells import BadCell, cell_value, flag_of, is_nan, quoted, text_of
from evaluate.data.chats import conversation_columns, next_image
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.privacy import is_mark
from evaluate.data.records import Record, Table, listed, refuse, shortened
from evaluate.data.sample import SPLIT_NAMES, Sample
from evaluate.messages import Turn, latest_images, read_turns
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_OFTEN_MISNAMED = ("private", "ambiguous", "ambiguity", "clear", "split", "group", "history")
_SIMILARITY = 0.8
"""A name that is so similar to one of ours is probably a slip of it."""
_AN_IMAGE = re.compile(r"(?i)data:image/|\.(?:jpe?g|png|webp|heic|tiff?|pdf|bmp|gif)\b|^(?:/9j/|iVBORw0KGgo)")
_LABELS = ("ambiguity", "clear", "split", "group", "private")
COLUMNS = ("id", "image", "instruction", "history", "last_turns", "ambiguous", *_LABELS)
MAX_INSTRUCTION = 20_000


def warn_of_near_misses(file: Path, records: Sequence[Record], ours: Collection[str], targets: Collection[str]) -> None:
    """Warns of each column that looks like one of `ours` or of the task's `targets` which the file lacks."""
    present = dict.fromkeys(name for record in records for name in record.fields)
    missing = [name for name in ours if name not in present]
    if not any(name in present for name in targets):
        missing += targets
    for name in present:
        if name in ours or name in targets:
            continue
        if is_mark(name):
            log.warning("%s: the column %r looks like our column private, and is read as it.", file, name)
            continue
        meant = _meant(name, missing)
        if meant and meant != "private":  # what may be such a mark is refused
            found = f"{file}: the column {name!r} looks like our column {meant}, but is not read as it."
            log.warning("%s Rename it, or set data.columns.%s=%s.", found, meant, name)


def _meant(name: str, wanted: list[str]) -> str | None:
    """Finds the wanted column of which the name is a slip, or which is among its words, as in is_ambiguous."""
    if close := difflib.get_close_matches(name, wanted, 1, _SIMILARITY):
        return close[0]
    labels = [label for label in _OFTEN_MISNAMED if label in wanted]
    for word in re.findall(r"[a-z]+", name):
        if close := difflib.get_close_matches("ambiguous" if word == "vague" else word, labels, 1, _SIMILARITY):
            return close[0]
    return next((label for label in labels if name.endswith(label)), None)


def _flag(fields: dict[str, Any], column: str) -> bool:
    text = text_of(fields.get(column), column)
    flag = flag_of(text)
    if flag is None:
        raise ValueError(f"{column} is {quoted(text)}. Write true or false.")
    return flag


def to_samples(table: Table, images: ImageFolder, task: Task) -> list[Sample]:
    """Reads every record, or refuses the file with all of its bad rows."""
    samples = []
    problems = []
    places: dict[str, str] = {}
    for number, record in enumerate(table.records, 1):
        try:
            sample = to_sample(record, number, images, task)
        except ValueError as error:
            problems.append(f"{record.place}: {error}")
            continue
        if sample.id in places:
            name = shortened(sample.id, 60)
            problems.append(f"{record.place}: id {name} is also on {places[sample.id]}. Make the ids distinct.")
        places.setdefault(sample.id, record.place)
        samples.append(sample)
    refuse(table.file, problems)
    return samples


def to_sample(record: Record, number: int, images: ImageFolder, task: Task) -> Sample:
    """Reads one record, whose id is `number` if it has no other. Raises ValueError with the cause and the remedy."""
    if record.problem:
        raise ValueError(record.problem)
    fields = record.fields
    for column in task.target_columns:
        if isinstance(fields.get(column), BadCell):
            raise ValueError(fields[column].fault)
    history = _turns(fields, "history", images)
    pictures = images.pictures(fields.get("image")) or latest_images(history)
    last_turns = _turns(fields, "last_turns", images, pictures)
    if last_turns and not last_turns[0].words:
        raise ValueError("last_turns does not start with the user's words. Correct it, or empty the cell.")
    instruction = text_of(fields.get("instruction"), "instruction")
    if task.needs_image and not pictures:
        raise ValueError(f"image is missing or empty. {_where_the_image_is(fields)} {_columns_hint(fields)}")
    _check_instruction(instruction, fields)
    split = _split(fields)
    setting = task.read_setting(record, images)
    return Sample(
        id=text_of(fields.get("id"), "id") or str(record.number or number),
        images=pictures or task.own_images(setting),
        instruction=instruction,
        target=task.read_target(fields),
        group=text_of(fields.get("group"), "group"),
        ambiguous=_flag(fields, "ambiguous"),
        ambiguity=text_of(fields.get("ambiguity"), "ambiguity").lower(),
        clear=text_of(fields.get("clear"), "clear"),
        split=split,
        private=_flag(fields, "private"),
        setting=setting,
        history=history,
        last_turns=last_turns,
        extra=_other_columns(fields, task),
    )


def _check_instruction(instruction: str, fields: Mapping[str, Any]) -> None:
    if not instruction:
        remedy = "Fill it in, or set data.columns.instruction. Or give all rows one, with data.instruction."
        raise ValueError(f"instruction is missing or empty. {remedy} {_columns_hint(fields)}")
    if len(instruction) > MAX_INSTRUCTION:
        raise ValueError(f"instruction has over {MAX_INSTRUCTION:,} characters. Shorten it.")


def _split(fields: Mapping[str, Any]) -> str:
    written = text_of(fields.get("split"), "split")
    if written.lower() not in SPLIT_NAMES:
        raise ValueError(f"split is {quoted(written)}. Write train, validation or test, or leave it empty.")
    return SPLIT_NAMES[written.lower()]


def _other_columns(fields: Mapping[str, Any], task: Task) -> Any:
    """Returns the filled cells of the user's own columns as plain JSON. Parquet's dates and bytes become text."""
    ours = (*COLUMNS, *task.target_columns)
    others = {name: cell for name, cell in fields.items() if name not in ours and cell not in (None, "")}
    return json.loads(json.dumps(others, default=lambda cell: str(cell)[:100]))


def _columns_hint(fields: Mapping[str, Any]) -> str:
    return f"The row has: {listed([*fields], 30)}."


def _where_the_image_is(fields: Mapping[str, Any]) -> str:
    """Returns the remedy for a row without an image."""
    if "image" in fields:
        return "Fill it in."
    for name, cell in fields.items():
        holds_an_image = isinstance(cell, bytes) or _AN_IMAGE.search(str(cell))
        if holds_an_image and re.search(r"""["']role["']""", str(cell)):
            return f"There is one inside the conversation in {name}. Put that list of turns into a column messages."
        if holds_an_image:
            return f"If it is in {name}, set data.columns.image={name}."
    return "No column seems to hold one, so add the photos or their paths. If one does, name it in data.columns.image."


def _turns(fields: dict[str, Any], column: str, images: ImageFolder, own: tuple[Picture, ...] = ()) -> tuple[Turn, ...]:
    """Reads the conversation in a column. An image part that names no image stands for the next of `own`."""
    cell = fields.get(column)
    try:
        messages = None if is_nan(cell) else cell_value(cell, column)
    except ValueError as error:
        raise ValueError(f"{error} If it is no conversation, rename it: data.columns.notes={column}.") from None
    unplaced = iter(own)

    def picture_of(name: Any) -> Any:
        return next_image(iter(images.pictures(name)) if name else unplaced)

    turns = read_turns(messages or [], picture_of, column)
    return tuple(turn for turn in turns if turn.text or turn.images or turn.extra or turn.role == "user")


def to_row(sample: Sample, folder: Path | None, task: Task) -> dict[str, Any]:
    """Writes the sample as a line of a file in `folder`. Without a folder, its image paths stay whole."""
    base = os.path.join(folder.absolute(), "") if folder else ""

    def path_of(image: Picture) -> str:
        return image.name.removeprefix(base)

    row: dict[str, Any] = {"id": sample.id}
    if paths := [path_of(image) for image in sample.images]:
        row["image"] = paths[0] if len(paths) == 1 else paths
    row["instruction"] = sample.instruction
    row |= conversation_columns(sample.question, path_of)
    if sample.target is not None:
        row |= task.write_target(sample.target)
    labels = {name: getattr(sample, name) for name in _LABELS if getattr(sample, name)}
    return {**row, "ambiguous": sample.ambiguous, **labels, **sample.extra}


def renamed(record: Record, **theirs: str) -> Record:
    """Changes a published layout's column names to ours, where the row does not have ours.

    For example, `renamed(record, instruction="question")` makes the column `question` the instruction.
    """
    fields = record.fields
    ours = {name: column for column, name in theirs.items() if column not in fields and name in fields}
    if not ours:
        return record
    return replace(record, fields={ours.get(name, name): cell for name, cell in fields.items()})
