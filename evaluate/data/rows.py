"""Our own layout: from a record to a sample, and back."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.sample import SPLITS, Sample
from evaluate.data.tables import Record, cell_value
from evaluate.tasks.protocol import Task

COLUMNS = ("id", "image", "instruction", "ambiguous", "ambiguity", "clear", "split", "group", "private")
MAX_INSTRUCTION = 20_000

_FLAGS = dict.fromkeys(["true", "yes", "y", "1", "1.0"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "0.0", ""], False
)
SPLIT_NAMES = {name: name for name in (*SPLITS, "")} | dict.fromkeys(["val", "valid", "dev"], "validation")
SPLIT_NAMES |= dict.fromkeys(["testa", "testb"], "test")


def text_of(value: Any, column: str) -> str:
    """A cell as text. Raises ValueError, like all here, with the cause and the remedy."""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column} must be text, not {json.dumps(value, default=repr)[:60]}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None or value != value else str(value).strip()  # NaN is pandas' empty cell
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise ValueError(f"{column} holds half of a Unicode character. Retype it.")
    return text


def _choice(fields: dict[str, Any], column: str, choices: dict[str, Any], remedy: str) -> Any:
    text = text_of(fields.get(column), column)
    if text.lower() not in choices:
        raise ValueError(f"{column} is {text!r}. Write {remedy}.")
    return choices[text.lower()]


def _pictures(cell: Any, images: ImageFolder) -> tuple[Picture, ...]:
    """From a path, from bytes as Hugging Face's Parquet files hold them, or from a list of either."""
    if isinstance(cell, str) and cell.lstrip().startswith('["'):
        cell = cell_value(cell, "image")
    pictures = []
    for one in cell if isinstance(cell, list) else [cell]:
        data, name = (one.get("bytes"), one.get("path")) if isinstance(one, dict) else (one, one)
        if isinstance(data, bytes):
            pictures.append(images.unpacked(data, None if name is data else name))
        elif name := text_of(name, "image"):
            pictures.append(images.picture(name))
    return tuple(pictures)


def to_sample(record: Record, number: int, images: ImageFolder, task: Task) -> Sample:
    if record.problem:
        raise ValueError(record.problem)
    fields = record.fields
    pictures = _pictures(fields.get("image"), images)
    instruction = text_of(fields.get("instruction"), "instruction")
    for column, present in (("image", pictures or not task.needs_image), ("instruction", instruction)):
        if not present:
            raise ValueError(
                f"{column} is missing or empty. Fill it in, or set data.columns.{column}. "
                f"The row has: {', '.join(fields)}."
            )
    if len(instruction) > MAX_INSTRUCTION:
        raise ValueError(f"instruction has over {MAX_INSTRUCTION:,} characters. Shorten it.")
    setting = task.read_setting(record, images)
    return Sample(
        id=text_of(fields.get("id"), "id") or str(number),
        images=pictures or task.own_images(setting),
        instruction=instruction,
        target=task.read_target(fields),
        group=text_of(fields.get("group"), "group"),
        ambiguous=_choice(fields, "ambiguous", _FLAGS, "true or false"),
        ambiguity=text_of(fields.get("ambiguity"), "ambiguity").lower(),
        clear=text_of(fields.get("clear"), "clear"),
        split=_choice(fields, "split", SPLIT_NAMES, "train, validation or test, or leave it empty"),
        private=_choice(fields, "private", _FLAGS, "true or false"),
        setting=setting,
        extra={
            name: _plain(value)
            for name, value in fields.items()
            if name not in COLUMNS and name not in task.target_columns and value not in (None, "")
        },
    )


def _plain(value: Any) -> Any:
    """Parquet has dates, decimals and bytes, which JSON lacks."""
    return (
        value if isinstance(value, str | int | float) else json.loads(json.dumps(value, default=lambda v: str(v)[:100]))
    )


def to_row(sample: Sample, folder: Path | None, task: Task) -> dict[str, Any]:
    """The sample as a line of a file in `folder`, or anywhere."""
    base = os.path.join(folder.absolute(), "") if folder else ""
    paths = [image.name.removeprefix(base) for image in sample.images]
    image = {"image": paths[0] if len(paths) == 1 else paths} if paths else {}
    row = {"id": sample.id, **image, "instruction": sample.instruction}
    labels = {name: getattr(sample, name) for name in COLUMNS[4:] if getattr(sample, name)}
    target = {} if sample.target is None else task.write_target(sample.target)
    return {**row, **target, "ambiguous": sample.ambiguous, **labels, **sample.extra}


def renamed(record: Record, **theirs: str) -> Record:
    """With a published layout's column names changed to ours, where the row does not have ours."""
    ours = {name: column for column, name in theirs.items() if column not in record.fields and name in record.fields}
    return replace(record, fields={ours.get(k, k): v for k, v in record.fields.items()}) if ours else record
