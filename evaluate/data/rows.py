"""Our own layout: from a record to a sample, and back."""

import json
import os
from pathlib import Path
from typing import Any

from evaluate.data.images import Picture
from evaluate.data.sample import SPLITS, Sample
from evaluate.data.tables import Record
from evaluate.tasks.protocol import Task

COLUMNS = ("id", "image", "instruction", "ambiguous", "ambiguity", "clear", "split", "group")
MAX_INSTRUCTION = 20_000

_FLAGS = dict.fromkeys(["true", "yes", "y", "1", "1.0"], True) | dict.fromkeys(
    ["false", "no", "n", "0", "0.0", ""], False
)
_SPLIT_NAMES = {name: name for name in (*SPLITS, "")} | dict.fromkeys(["val", "valid", "dev"], "validation")


def text_of(value: Any, column: str) -> str:
    """A cell as text. Raises ValueError, like all here, with the cause and the remedy."""
    if isinstance(value, list | dict):
        raise ValueError(f"{column} must be text, not {json.dumps(value)[:60]}.")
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


def to_sample(record: Record, number: int, images: Path, task: Task) -> Sample:
    if record.problem:
        raise ValueError(record.problem)
    fields = record.fields
    names = fields["image"] if isinstance(fields.get("image"), list) else [fields.get("image")]
    paths = [text_of(name, "image").replace("\\", "/") for name in names]
    instruction = text_of(fields.get("instruction"), "instruction")
    for column, present in (("image", paths and all(paths)), ("instruction", instruction)):
        if not present:
            raise ValueError(f"{column} is missing or empty. Fill it in (the row has: {', '.join(fields)}).")
    if len(instruction) > MAX_INSTRUCTION:
        raise ValueError(f"instruction has over {MAX_INSTRUCTION:,} characters. Shorten it.")
    return Sample(
        id=text_of(fields.get("id"), "id") or str(number),
        images=tuple(Picture(images / path) for path in paths),
        instruction=instruction,
        target=task.read_target(fields),
        group=text_of(fields.get("group"), "group"),
        ambiguous=_choice(fields, "ambiguous", _FLAGS, "true or false"),
        ambiguity=text_of(fields.get("ambiguity"), "ambiguity").lower(),
        clear=text_of(fields.get("clear"), "clear"),
        split=_choice(fields, "split", _SPLIT_NAMES, "train, validation or test, or leave it empty"),
        extra={name: value for name, value in fields.items() if name not in COLUMNS + task.target_columns},
    )


def to_row(sample: Sample, folder: Path | None, task: Task) -> dict[str, Any]:
    """The sample as a line of a file in `folder`, or anywhere."""
    paths = [os.path.relpath(image.name, folder) if folder else image.name for image in sample.images]
    row = {"id": sample.id, "image": paths[0] if len(paths) == 1 else paths, "instruction": sample.instruction}
    labels = {name: getattr(sample, name) for name in ("ambiguity", "clear", "split", "group") if getattr(sample, name)}
    target = {} if sample.target is None else task.write_target(sample.target)
    return {**row, **target, "ambiguous": sample.ambiguous, **labels, **sample.extra}
