"""Loads and checks a data set, so that all that is wrong with it is known before a model loads."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from evaluate.data.chats import LOGGED_REPLY, images_in, rows_of_log
from evaluate.data.checking import with_checked_images
from evaluate.data.copies import originals
from evaluate.data.images import Picture
from evaluate.data.in_memory import records_of
from evaluate.data.paths import ImageFolder
from evaluate.data.privacy import is_private, pages_of_private, with_privacy
from evaluate.data.records import IN_MEMORY, Reading, Record, Table
from evaluate.data.rows import COLUMNS, to_samples, warn_of_near_misses
from evaluate.data.sample import Sample, assign_splits, join_groups, last_for_test
from evaluate.data.second_file import with_ambiguous
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.messages import Block, Turn
from evaluate.tasks.protocol import Task

_NO_AMBIGUITY = ("", "none", "no", "false", "0", "-", "n/a", "na", "nan", "null", "clear", "general", "unambiguous")
"""In the column `ambiguity`, these say that a row is not ambiguous."""

Photos = Literal["needed", "if there", "unused"]


class DataSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: Path | None = None
    """A file, or a folder in a known layout. By default, the task's built-in set."""
    images: Path | None = None
    instruction: str | None = Field(None, pattern=r"\S")
    """The request of every row that has none."""
    limit: int | None = Field(None, ge=1)
    split: str = "all"
    """The split to keep: all, train, validation, test, or a value of the column `subset`, such as testA."""
    ambiguous: Path | None = None
    columns: dict[str, str | None] = Field(default_factory=dict)
    """The user's name for each of our columns."""
    allow_outside: bool = False
    """Whether a row may name a file outside the image folder."""
    sheet: str | None = Field(None, coerce_numbers_to_str=True)
    """A workbook's sheet, by name or by its number from 1."""
    encoding: str | None = Field(None, coerce_numbers_to_str=True)
    replies_are_answers: bool = False
    """Whether a logged reply is the reference of a row that has no other."""
    fetch_images: bool = False
    """Whether an image that a row names by a web address is downloaded."""
    first_builtin: bool = False
    """Whether the built-in set is that of the first release. It follows from the run's folder, and is no key."""

    @field_validator("encoding")
    @classmethod
    def _is_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError("no such encoding. Write one such as utf-8, gbk, cp1251 or shift_jis") from None
        return name


@dataclass(frozen=True, slots=True)
class Dataset:
    file: Path
    images: Path
    samples: list[Sample]
    as_read: dict[str, Sample]
    """The samples by id, before groups and splits were worked out, and with the system text still in each history."""
    system: str = ""
    """The system text that all rows share. It is the user's current prompt, and no part of the samples."""
    is_numbered: bool = False
    """Whether some row has no id but its number."""


@dataclass(frozen=True, slots=True)
class _Source:
    """A file's records in our own layout."""

    table: Table
    private_photos: set[Picture]
    """These include the photos of a log's private requests that make no row."""


def load(
    task: Task, spec: DataSpec, seed: int, cache_dir: Path, photos: Photos = "needed", rows: Iterable[Any] | None = None
) -> Dataset:
    """Loads the rows of `spec.path`, or `rows` from memory, or else the task's built-in set.

    `photos="if there"` allows for a layout's image folder being absent.
    """
    is_builtin = rows is None and not spec.path
    source = _main_source(task, spec, seed, cache_dir, rows)
    table = source.table
    opens_nothing = photos == "unused"
    allow_outside = spec.allow_outside or opens_nothing or rows is not None
    folder = ImageFolder(table.images, cache_dir, allow_outside, may_fetch=spec.fetch_images or opens_nothing)

    samples = to_samples(table, folder, task)
    places = {sample.id: record.place for sample, record in zip(samples, table.records, strict=True)}
    system = _shared_system(samples)
    private_photos = set(source.private_photos)
    if spec.ambiguous:
        second = _source(task, spec.ambiguous, spec, Reading(encoding=spec.encoding, cache_dir=cache_dir))
        joined = with_ambiguous(samples, second.table, folder.at(second.table.images), task)
        samples = joined.samples
        private_photos |= second.private_photos | joined.private_photos
    private_photos |= {image for sample in samples if sample.private for image in sample.all_images}

    samples = _limited(samples, spec.limit)
    if photos == "needed" or (photos == "if there" and table.images.is_dir()):
        samples = with_checked_images(samples, table.file, places, task, folder.checked)
    private_pages = pages_of_private(private_photos, samples)
    # The built-in scenes may look alike, and yet none is a copy of another.
    may_be_copies = [] if is_builtin else [image for sample in samples for image in sample.all_images]
    original_of = originals([*may_be_copies, *private_pages])
    samples = with_privacy(samples, [*private_photos, *private_pages], original_of)
    as_read = {sample.id: sample for sample in samples}

    samples = [_without_system(sample, system) for sample in samples]
    samples = join_groups(samples, original_of)
    if task.builtin_test_groups and is_builtin and not spec.limit and not spec.first_builtin:
        samples = last_for_test(samples, task.builtin_test_groups)
    samples = _in_split(assign_splits(samples, seed), spec.split, table.file)
    is_numbered = any(record.fields.get("id") in (None, "") for record in table.records)
    return Dataset(table.file, table.images, samples, as_read, system, is_numbered)


def fingerprint(samples: Sequence[Sample], task: Task) -> str:
    """Hashes the rows' content, wherever their files are. Run folders resume by this hash, so it must not change."""
    labels = [(s.id, s.instruction, s.ambiguous, s.ambiguity, s.clear, s.split, s.group, s.private) for s in samples]
    settings = [s.setting and s.setting.digest for s in samples]
    targets = [None if s.target is None else task.write_target(s.target) for s in samples]
    photos = [[image.digest for image in s.images] for s in samples]
    content: list[Any] = [labels, targets, settings, photos]
    if any(sample.history for sample in samples):
        content.append([[_plain_key(turn) for turn in s.history] for s in samples])
    return digest(content)


def _plain_key(turn: Turn) -> Any:
    return Turn(turn.role, turn.text.strip(), turn.images).content_key()


def data_hashes(samples: Sequence[Sample], task: Task) -> dict[str, str]:
    """Returns the `fingerprint`, and a hash of what that leaves out: the user's own columns, and each turn's parts."""
    rest = [(dict(s.extra), [turn.content_key() for turn in (*s.history, *s.last_turns)]) for s in samples]
    return {"data_hash": fingerprint(samples, task), "columns_hash": digest(rest)}


def scorable(data: Dataset, task: Task) -> list[Sample]:
    """Returns the rows that the task can score. Refuses data that has none."""
    if rows := [sample for sample in data.samples if task.can_score(sample)]:
        return rows
    column = task.target_columns[0]
    remedies = f"Add the column {column}, or name yours in data.columns.{column}."
    if task.answers_in_text:
        remedies += " Or use a rubric with metric=judge, or a log's replies with data.replies_are_answers=true."
        remedies += " Comments in a column feedback would do too, and so would users' corrections in a log."
    raise UserError(f"{data.file}: {column} is missing in every row, and scoring needs it. {remedies}")


def _main_source(task: Task, spec: DataSpec, seed: int, cache_dir: Path, rows: Iterable[Any] | None) -> _Source:
    if rows is not None and spec.path:
        raise UserError(f"Both rows and data.path={spec.path} are given. Leave one out.")
    reading = Reading(spec.sheet, spec.encoding, spec.split, cache_dir)
    if rows is not None:
        path = IN_MEMORY
        reading.in_memory = records_of(rows)
    elif spec.path:
        path = spec.path
    else:
        write_builtin = task.first_builtin if spec.first_builtin else task.builtin
        path = write_builtin(cache_dir / "builtin", seed, spec.limit)
    source = _source(task, path, spec, reading)
    if not source.table.records:
        raise UserError(f"{source.table.file} has no rows. Add some, or check data.path.")
    return source


def _source(task: Task, path: Path, spec: DataSpec, reading: Reading) -> _Source:
    """Reads a file, makes rows of its logged requests, and fills in the cells that `spec` gives."""
    if spec.images and not spec.images.is_dir():
        raise UserError(f"data.images={spec.images} is not a folder. Check the path.")
    reading.update({ours: theirs for ours, theirs in spec.columns.items() if theirs})
    table = task.read(path, reading)
    images = spec.images or table.images
    # This folder only names photos, and opens none.
    anywhere = ImageFolder(images, reading.cache_dir or Path(), allow_outside=True, may_fetch=True)
    marks = _private_marks(table.records, anywhere, task)

    records = rows_of_log(table.file, table.records, task.needs_image)
    if table.records and not records:
        raise UserError(f"{table.file} has no request with an image and a text. Log the images too, or their paths.")
    is_main_file = path != spec.ambiguous
    if spec.replies_are_answers and is_main_file:
        _take_replies(table.file, records, task)
    _infer_ambiguous(records)
    if spec.instruction and is_main_file:
        _fill_in_instruction(records, spec.instruction)
    warn_of_near_misses(table.file, records, COLUMNS, task.target_columns)
    for record in records:
        if record.place in marks.places:
            record.fields["private"] = True
    return _Source(Table(table.file, records, images), marks.photos)


@dataclass(frozen=True, slots=True)
class _PrivateMarks:
    places: set[str]
    photos: set[Picture]


def _private_marks(records: list[Record], folder: ImageFolder, task: Task) -> _PrivateMarks:
    """Finds the private records and their photos. One whose mark is unclear is replaced by one with that problem."""
    marks = _PrivateMarks(places=set(), photos=set())
    for index, record in enumerate(records):
        try:
            if is_private(record.fields, task.target_columns):
                marks.places.add(record.place)
                marks.photos.update(folder.pictures(images_in(record.fields)))
        except ValueError as error:
            records[index] = replace(record, problem=str(error))
    return marks


def _infer_ambiguous(records: Sequence[Record]) -> None:
    """In a file without the column `ambiguous`, a row is ambiguous if it names its kind of ambiguity."""
    if any("ambiguous" in record.fields for record in records):
        return
    for record in records:
        if str(record.fields.get("ambiguity")).strip().lower() not in _NO_AMBIGUITY:
            record.fields["ambiguous"] = True


def _fill_in_instruction(records: Sequence[Record], instruction: str) -> None:
    for record in records:
        if not str(record.fields.get("instruction") or "").strip():
            record.fields["instruction"] = instruction


def _take_replies(file: Path, records: Sequence[Record], task: Task) -> None:
    """Makes each logged reply the reference of its row, unless the row has one."""
    if not task.answers_in_text:
        raise UserError(f"data.replies_are_answers needs written answers, which task={task.name} does not have.")
    if not any(LOGGED_REPLY in record.fields or record.problem for record in records):
        raise UserError(f"data.replies_are_answers: {file} has no logged reply. Leave the key out.")
    for record in records:
        has_own = any(record.fields.get(column) not in (None, "", []) for column in task.target_columns)
        if record.fields.get(LOGGED_REPLY) and not has_own:
            record.fields.update(task.write_target((record.fields.pop(LOGGED_REPLY),)))


def _limited(samples: list[Sample], limit: int | None) -> list[Sample]:
    """Takes the first rows. If those are all ambiguous or all general, it takes some of each kind, in proportion."""
    first = samples[:limit]
    has_both_kinds = len({sample.ambiguous for sample in first}) == 2
    if has_both_kinds:
        return first
    other_kind = [sample for sample in samples if sample.ambiguous != first[0].ambiguous]
    replaced = round(len(first) * len(other_kind) / len(samples))
    return first[: len(first) - replaced] + other_kind[:replaced]


def _shared_system(samples: Sequence[Sample]) -> str:
    """Returns the system text with which every row starts, or ""."""
    texts = {_system_text(sample.history) for sample in samples}
    return texts.pop() if len(texts) == 1 else ""


def _system_text(history: Sequence[Turn]) -> str:
    """Returns the first turn's text, if that is the only system turn and holds nothing but a text. Otherwise ""."""
    system_turns = [index for index, turn in enumerate(history) if turn.role == "system"]
    if system_turns != [0]:
        return ""
    first = history[0]
    return first.text.strip() if first.blocks == (Block(first.text),) else ""


def _without_system(sample: Sample, system: str) -> Sample:
    if system and _system_text(sample.history) == system:
        return replace(sample, history=sample.history[1:])
    return sample


def _in_split(samples: Sequence[Sample], split: str, file: Path) -> list[Sample]:
    wanted = {"val", "validation"} if split == "val" else {split}
    chosen = [sample for sample in samples if wanted & {"all", sample.split, str(sample.extra.get("subset"))}]
    if not chosen:
        raise UserError(f"{file} has no rows in data.split={split}. Use all, train, validation or test.")
    return chosen
