"""Our own layout: from a record to a sample, and back."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.chats import conversation_columns, next_image
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import BadCell, Record, cell_value, flag_of, listed, quoted, text_of
from evaluate.data.sample import SPLIT_NAMES, Sample
from evaluate.messages import Turn, latest_images, read_turns
from evaluate.tasks.protocol import Task

_LABELS = ("ambiguity", "clear", "split", "group", "private")
COLUMNS = ("id", "image", "instruction", "history", "last_turns", "ambiguous", *_LABELS)
MAX_INSTRUCTION = 20_000


def _flag(fields: dict[str, Any], column: str) -> bool:
    if (flag := flag_of(text := text_of(fields.get(column), column))) is None:
        raise ValueError(f"{column} is {quoted(text)}. Write true or false.")
    return flag


def to_sample(record: Record, number: int, images: ImageFolder, task: Task) -> Sample:
    """Raises ValueError with the cause and the remedy."""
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
    for column, present in (("image", pictures or not task.needs_image), ("instruction", instruction)):
        if not present:
            raise ValueError(
                f"{column} is missing or empty. Fill it in, or set data.columns.{column}. "
                f"The row has: {listed([*fields], 30)}."
            )
    if len(instruction) > MAX_INSTRUCTION:
        raise ValueError(f"instruction has over {MAX_INSTRUCTION:,} characters. Shorten it.")
    if (split := text_of(fields.get("split"), "split")).lower() not in SPLIT_NAMES:
        raise ValueError(f"split is {quoted(split)}. Write train, validation or test, or leave it empty.")
    others = {name: cell for name, cell in fields.items() if name not in (*COLUMNS, *task.target_columns)}
    others = {name: cell for name, cell in others.items() if cell not in (None, "")}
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
        split=SPLIT_NAMES[split.lower()],
        private=_flag(fields, "private"),
        setting=setting,
        history=history,
        last_turns=last_turns,
        extra=json.loads(json.dumps(others, default=lambda cell: str(cell)[:100])),  # as of Parquet's dates and bytes
    )


def _turns(fields: dict[str, Any], column: str, images: ImageFolder, own: tuple[Picture, ...] = ()) -> tuple[Turn, ...]:
    """An image part that names none stands for the next of `own`."""
    cell, unplaced = fields.get(column), iter(own)
    try:
        messages = cell_value(cell, column) if cell == cell else None  # NaN is pandas' empty cell
    except ValueError as error:
        raise ValueError(f"{error} If it is no conversation, rename it: data.columns.notes={column}.") from None
    turns = read_turns(
        messages or [], lambda name: next_image(iter(images.pictures(name)) if name else unplaced), column
    )
    return tuple(turn for turn in turns if turn.text or turn.images or turn.extra or turn.role == "user")


def to_row(sample: Sample, folder: Path | None, task: Task) -> dict[str, Any]:
    """The sample as a line of a file in `folder`, or anywhere."""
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
    """With a published layout's column names changed to ours, where the row does not have ours."""
    ours = {name: column for column, name in theirs.items() if column not in record.fields and name in record.fields}
    return replace(record, fields={ours.get(k, k): v for k, v in record.fields.items()}) if ours else record
