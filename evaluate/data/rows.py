"""Our own layout: its columns, a row's private mark, and the way from a record to a sample and back."""

import difflib
import functools
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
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

_MARK = re.compile(r"(meta(data)?_)?(is_?)?private")
_SYNONYMS = ("private", "privacy", "confidential", "sensitive", "pii")
_OPPOSITES = ("not", "non", "no", "public")
_NO_MARKS = ("tools", "functions", "response_format", "response", "instruction", "question", "logged_reply", "text")
"""They hold a schema, or what a user or a model wrote."""
log = logging.getLogger(__name__)
_OFTEN_MISNAMED = ("private", "ambiguous", "ambiguity", "clear", "split", "group", "history")
_SIMILARITY = 0.8
_AN_IMAGE = re.compile(r"(?i)data:image/|\.(?:jpe?g|png|webp|heic|tiff?|pdf|bmp|gif)\b|^(?:/9j/|iVBORw0KGgo)")
_LABELS = ("ambiguity", "clear", "split", "group", "private")
COLUMNS = ("id", "image", "instruction", "history", "last_turns", "ambiguous", *_LABELS)
MAX_INSTRUCTION = 20_000


def is_private(fields: Mapping[str, Any], skipped: Collection[str] = ()) -> bool:
    """Whether any mark at any depth is true. Raises ValueError for a mark that is unclear.

    `skipped` are columns that hold no mark.
    """
    found = False
    for path, value in _cells({name: cell for name, cell in fields.items() if name not in skipped}, ""):
        if is_mark(path):
            if flag_of(text_of(value, path)) is None:
                raise ValueError(f"{path} is {quoted(value)}. Write true or false.")
            found |= bool(flag_of(value))
        elif _may_be_a_mark(_words(path.rpartition(".")[2]), value):
            raise ValueError(
                f"{path} is {quoted(value)}, which looks like a private mark, so nothing is sent. If true means "
                f"private, set data.columns.private={path}. If not, rename it: data.columns.notes={path}."
            )
    return found


def is_mark(path: str) -> bool:
    """Whether it is `private`, in any spelling, such as metadata.isPrivate."""
    return bool(_MARK.fullmatch("_".join(_words(path.rpartition(".")[2]))))


def _cells(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each value that is no object, under its dotted path. In a CSV, a cell holds an object as text."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):  # such as an object as Python prints it
            pairs = re.findall(r"""['"]([\w. -]{1,60})['"]: *['"]?([\w.]*)""", value)
            yield from ((f"{path}.{name}", cell) for name, cell in pairs)
            return
    if isinstance(value, dict):
        for name, cell in value.items():
            if name not in _NO_MARKS and (name != "content" or isinstance(cell, list)):
                yield from _cells(cell, f"{path}.{name}" if path else str(name))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for one in value:
            yield from _cells(one, path)
    elif value is not None:
        yield path, value


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """With a slip in one of the words for a mark put right."""
    found = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:100]).lower())
    return tuple(word if word in ("private", "isprivate") else _corrected(word) for word in found)


def _corrected(word: str) -> str:
    return "privacy" if word.endswith("private") or difflib.get_close_matches(word, _SYNONYMS, 1, 0.85) else word


def _may_be_a_mark(words: tuple[str, ...], value: Any) -> bool:
    """A name such as `confidential` with any value but false, or one such as `private_photo` with a flag."""
    if words[-1:] in (("visibility",), ("access",), ("tags",)):
        return any(word in _SYNONYMS for word in re.findall(r"[a-z]+", str(value).lower()))
    named = [word for word in words if word not in ("is", "has", "contains")]
    if named == ["public"] or (set(named) & set(_SYNONYMS) and set(named) & set(_OPPOSITES)):
        return value != "" and flag_of(value) is False
    if not set(named) & set(_SYNONYMS):
        return False
    return flag_of(value) is not False if len(named) == 1 else flag_of(value) is True


def warn_of_near_misses(file: Path, records: Sequence[Record], ours: Collection[str], targets: Collection[str]) -> None:
    present = dict.fromkeys(name for record in records for name in record.fields)
    wanted = [name for name in (*ours, *(() if present.keys() & targets else targets)) if name not in present]
    for name in (name for name in present if name not in (*ours, *targets)):
        if is_mark(name):
            log.warning("%s: the column %r looks like our column private, and is read as it.", file, name)
        elif (meant := _meant(name, wanted)) and meant != "private":  # what may be such a mark is refused
            found = f"{file}: the column {name!r} looks like our column {meant}, but is not read as it."
            log.warning("%s Rename it, or set data.columns.%s=%s.", found, meant, name)


def _meant(name: str, wanted: list[str]) -> str | None:
    """By a slip in the whole name, or a label's name among its words, as in is_ambiguous."""
    if close := difflib.get_close_matches(name, wanted, 1, _SIMILARITY):
        return close[0]
    labels = [label for label in _OFTEN_MISNAMED if label in wanted]
    for word in re.findall(r"[a-z]+", name):
        if close := difflib.get_close_matches("ambiguous" if word == "vague" else word, labels, 1, _SIMILARITY):
            return close[0]
    return next((label for label in labels if name.endswith(label)), None)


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
    if task.needs_image and not pictures:
        raise ValueError(f"image is missing or empty. {_where_the_image_is(fields)} {_has(fields)}")
    if not instruction:
        remedy = "Fill it in, or set data.columns.instruction. Or give all rows one, with data.instruction."
        raise ValueError(f"instruction is missing or empty. {remedy} {_has(fields)}")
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


def _has(fields: Mapping[str, Any]) -> str:
    return f"The row has: {listed([*fields], 30)}."


def _where_the_image_is(fields: Mapping[str, Any]) -> str:
    """The remedy for a row without one."""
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
