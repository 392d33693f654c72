"""Loads and checks a data set, so that all that is wrong with it is known before a model loads."""

import io
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from evaluate.data.chats import LOGGED_REPLY, images_in, rows_of_log, shared_system
from evaluate.data.copies import originals
from evaluate.data.images import Picture
from evaluate.data.pages import pictures_of
from evaluate.data.paths import ImageFolder
from evaluate.data.records import IN_MEMORY, Reading, Record, Table, records_of, refuse, shortened
from evaluate.data.rows import COLUMNS, is_private, to_sample, warn_of_near_misses
from evaluate.data.sample import Sample, assign_splits, join_groups, last_for_test
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.messages import Turn
from evaluate.tasks.protocol import Task

_NO_AMBIGUITY = ("", "none", "no", "false", "0", "-", "n/a", "na", "nan", "null", "clear", "general", "unambiguous")

Photos = Literal["needed", "if there", "unused"]
Checking = Callable[[Picture], Sequence[Picture]]
log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


class DataSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: Path | None = None
    """A file, or a folder in a known layout. By default, the task's built-in set."""
    images: Path | None = None
    instruction: str | None = Field(None, pattern=r"\S")
    """The request of every row that has none."""
    limit: int | None = Field(None, ge=1)
    split: str = "all"
    """Or train, validation, test, or a value of the column `subset`, such as testA."""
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
    """By id, before groups and splits were worked out, and with the system text still in each history."""
    system: str = ""
    """The system text that all rows share. It is the user's prompt of today, and no part of the samples."""
    is_numbered: bool = False
    """Whether some row has no id but its number."""


def load(
    task: Task, spec: DataSpec, seed: int, cache_dir: Path, photos: Photos = "needed", rows: Iterable[Any] | None = None
) -> Dataset:
    """The rows of `spec.path`, or `rows` from memory, or else the task's built-in set.

    `photos="if there"` allows for a layout's image folder being absent.
    """
    if rows is not None and spec.path:
        raise UserError(f"Both rows and data.path={spec.path} are given. Leave one out.")
    in_memory = () if rows is None else records_of(rows)
    builtin = task.first_builtin if spec.first_builtin else task.builtin
    path = IN_MEMORY if rows is not None else spec.path or builtin(cache_dir / "builtin", seed, spec.limit)
    table, private = _table(task, path, spec, Reading(spec.sheet, spec.encoding, spec.split, cache_dir, in_memory))
    if not table.records:
        raise UserError(f"{table.file} has no rows. Add some, or check data.path.")
    unused = photos == "unused"
    allow_outside = spec.allow_outside or unused or rows is not None
    folder = ImageFolder(table.images, cache_dir, allow_outside, spec.fetch_images or unused)
    samples = _samples(table, folder, task)
    places = {sample.id: record.place for sample, record in zip(samples, table.records, strict=True)}
    system = shared_system([sample.history for sample in samples])
    if spec.ambiguous:
        second, more = _table(task, spec.ambiguous, spec, Reading(encoding=spec.encoding, cache_dir=cache_dir))
        samples, also = _with_ambiguous(samples, second, folder.at(second.images), task)
        private |= more | also
    private |= {image for sample in samples if sample.private for image in sample.all_images}
    samples = _limited(samples, spec.limit)
    if photos == "needed" or (photos == "if there" and table.images.is_dir()):
        samples = with_checked_images(samples, table.file, places, task, folder.checked)
    private_pages = _pages_of_private(private, samples)
    is_generated = rows is None and not spec.path  # such scenes may look alike, and are none of them copies
    shown = [] if is_generated else [image for sample in samples for image in sample.all_images]
    original_of = originals([*shown, *private_pages])
    samples = with_privacy(samples, [*private, *private_pages], original_of)
    as_read = {sample.id: sample for sample in samples}
    samples = [
        replace(s, history=s.history[1:]) if system and shared_system([s.history]) == system else s for s in samples
    ]
    samples = join_groups(samples, original_of)
    if task.builtin_test_groups and rows is None and not (spec.path or spec.limit or spec.first_builtin):
        samples = last_for_test(samples, task.builtin_test_groups)
    wanted = {spec.split, "validation" if spec.split == "val" else spec.split}
    chosen = [s for s in assign_splits(samples, seed) if wanted & {"all", s.split, str(s.extra.get("subset"))}]
    if not chosen:
        raise UserError(f"{table.file} has no rows in data.split={spec.split}. Use all, train, validation or test.")
    is_numbered = any(record.fields.get("id") in (None, "") for record in table.records)
    return Dataset(table.file, table.images, chosen, as_read, system, is_numbered)


def fingerprint(samples: Sequence[Sample], task: Task) -> str:
    """A hash of the rows' content, wherever their files are."""
    labels = [(s.id, s.instruction, s.ambiguous, s.ambiguity, s.clear, s.split, s.group, s.private) for s in samples]
    settings = [s.setting and s.setting.digest for s in samples]
    targets = [None if s.target is None else task.write_target(s.target) for s in samples]
    content: list[Any] = [labels, targets, settings, [[image.digest for image in s.images] for s in samples]]
    if any(sample.history for sample in samples):  # and only then, since run folders resume by this hash
        content.append([[Turn(t.role, t.text.strip(), t.images).content_key() for t in s.history] for s in samples])
    return digest(content)


def data_hashes(samples: Sequence[Sample], task: Task) -> dict[str, str]:
    """With what `fingerprint` leaves out: the columns that slices and a metric function read, and the turns' order."""
    rest = [(dict(s.extra), [turn.content_key() for turn in (*s.history, *s.last_turns)]) for s in samples]
    return {"data_hash": fingerprint(samples, task), "columns_hash": digest(rest)}


def scorable(data: Dataset, task: Task) -> list[Sample]:
    """The rows that the task can score. Refuses data that has none."""
    if rows := [sample for sample in data.samples if task.can_score(sample)]:
        return rows
    column = task.target_columns[0]
    remedies = f"Add the column {column}, or name yours in data.columns.{column}."
    if task.answers_in_text:
        remedies += " Or use a rubric with metric=judge, or a log's replies with data.replies_are_answers=true."
        remedies += " Comments in a column feedback would do too, and so would users' corrections in a log."
    raise UserError(f"{data.file}: {column} is missing in every row, and scoring needs it. {remedies}")


def _table(task: Task, path: Path, spec: DataSpec, reading: Reading) -> tuple[Table, set[Picture]]:
    """And the photos of the private requests of a log, some of which may make no row."""
    if spec.images and not spec.images.is_dir():
        raise UserError(f"data.images={spec.images} is not a folder. Check the path.")
    reading.update({ours: theirs for ours, theirs in spec.columns.items() if theirs})
    table = task.read(path, reading)
    anywhere = ImageFolder(spec.images or table.images, reading.cache_dir or Path(), allow_outside=True, may_fetch=True)
    private, marked = set[Picture](), set[str]()
    for number, record in enumerate(table.records):
        try:
            if is_private(record.fields, task.target_columns):
                marked.add(record.place)
                private.update(anywhere.pictures(images_in(record.fields)))
        except ValueError as error:
            table.records[number] = replace(record, problem=str(error))
    records = rows_of_log(table.file, table.records, task.needs_image)
    if table.records and not records:
        raise UserError(f"{table.file} has no request with an image and a text. Log the images too, or their paths.")
    if spec.replies_are_answers and path != spec.ambiguous:
        _take_replies(table.file, records, task)
    if not any("ambiguous" in record.fields for record in records):
        for record in records:
            if str(record.fields.get("ambiguity")).strip().lower() not in _NO_AMBIGUITY:
                record.fields["ambiguous"] = True
    if spec.instruction and path != spec.ambiguous:
        for record in (record for record in records if not str(record.fields.get("instruction") or "").strip()):
            record.fields["instruction"] = spec.instruction
    warn_of_near_misses(table.file, records, COLUMNS, task.target_columns)
    for record in (record for record in records if record.place in marked):
        record.fields["private"] = True
    return Table(table.file, records, spec.images or table.images), private


def _take_replies(file: Path, records: Sequence[Record], task: Task) -> None:
    if not task.answers_in_text:
        raise UserError(f"data.replies_are_answers needs written answers, which task={task.name} does not have.")
    if not any(LOGGED_REPLY in record.fields or record.problem for record in records):
        raise UserError(f"data.replies_are_answers: {file} has no logged reply. Leave the key out.")
    for record in records:
        has_own = any(record.fields.get(column) not in (None, "", []) for column in task.target_columns)
        if record.fields.get(LOGGED_REPLY) and not has_own:
            record.fields.update(task.write_target((record.fields.pop(LOGGED_REPLY),)))


def _samples(table: Table, images: ImageFolder, task: Task) -> list[Sample]:
    samples, problems = [], []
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


def _with_ambiguous(
    samples: list[Sample], second: Table, images: ImageFolder, task: Task
) -> tuple[list[Sample], set[Picture]]:
    """A row of the second file marks the row with its image and instruction, or is added. An id alone marks too.

    The photos of the second file's private rows are returned as well.
    """
    private = set[Picture]()
    rows = {sample.id: sample for sample in samples}
    marks = [one for one in second.records if one.fields.get("id") is not None and not one.fields.get("instruction")]
    problems = []
    for record in marks:
        if known := rows.get(str(record.fields["id"]).strip()):
            kind = str(record.fields.get("ambiguity") or known.ambiguity).lower()
            is_marked = known.private or record.fields.get("private") is True
            rows[known.id] = replace(known, ambiguous=True, ambiguity=kind, private=is_marked)
        else:
            problems.append(f"{record.place}: no row of data.path has the id {record.fields['id']}. Correct it.")
    refuse(second.file, problems)

    def content(sample: Sample) -> tuple[str, ...]:
        earlier = [turn.text for turn in sample.history if turn.role != "system"]
        return sample.instruction, *map(images.label, sample.images), *earlier

    ids = {content(sample): sample.id for sample in samples}
    marking = {record.place for record in marks}
    for new in _samples(replace(second, records=[r for r in second.records if r.place not in marking]), images, task):
        private.update(new.all_images if new.private else ())
        if old := rows.get(ids.get(content(new), "")):
            kind, clear = new.ambiguity or old.ambiguity, new.clear or old.clear
            rows[old.id] = replace(old, ambiguous=True, ambiguity=kind, clear=clear, private=old.private or new.private)
        else:
            name = f"ambiguous-{new.id}" if new.id in rows else new.id
            rows[name] = replace(new, id=name, ambiguous=True)
    return list(rows.values()), private


def _limited(samples: list[Sample], limit: int | None) -> list[Sample]:
    """The first rows. Where those are all of one kind, the first of each kind in proportion."""
    first = samples[:limit]
    other = [sample for sample in samples if sample.ambiguous != first[0].ambiguous]
    if len({sample.ambiguous for sample in first}) == 2:
        return first
    share = round(len(first) * len(other) / len(samples))
    return first[: len(first) - share] + other[:share]


def _pages_of_private(private: set[Picture], samples: Sequence[Sample]) -> list[Picture]:
    """Checked, also where their rows lie past data.limit. There are none where no photo has been opened."""
    checked = {image.name: image for sample in samples for image in sample.all_images if image.digest}
    there = [checked.get(one.name, one) for one in private if checked and os.path.isfile(one.name)]
    return [page for one in there for page in pictures_of(one)]


def with_privacy(samples: list[Sample], private: Iterable[Picture], original_of: Mapping[str, str]) -> list[Sample]:
    """A photo that is private in one row is private in all: in any turn, under any name, and as a copy."""

    def name_of(image: Picture) -> str:
        return original_of.get(image.digest, image.name)

    hidden = set(map(name_of, private))

    def shows_one(sample: Sample) -> bool:
        return any(name_of(image) in hidden for image in sample.all_images)

    return [replace(sample, private=True) if hidden and shows_one(sample) else sample for sample in samples]


def with_checked_images(
    samples: list[Sample], file: Path, places: Mapping[str, str], task: Task, checking: Checking
) -> list[Sample]:
    """Refuses the file, with every photo that is missing or unreadable or does not fit its row."""

    def check(picture: Picture) -> Sequence[Picture] | str:
        try:
            return checking(picture)
        except UserError as error:
            return str(error)

    def place(name: str) -> str:
        return f"{places.get(name, 'data.ambiguous')} (id {name})"

    users = {image: sample.id for sample in reversed(samples) for image in sample.all_images}
    images = list(dict.fromkeys(image for sample in samples for image in sample.all_images))
    checked, problems, shown = {}, [], time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        for number, (image, result) in enumerate(zip(images, pool.map(check, images), strict=True)):
            if isinstance(result, str):
                problems.append(f"{place(users[image])}: {result}")
            else:
                checked[image] = result
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                log.info("Checked %s of %s images.", f"{number:,}", f"{len(images):,}")
                shown = time.monotonic()
    refuse(file, problems)
    samples = [sample.with_pages(checked.__getitem__) for sample in samples]
    for sample in samples:
        try:
            task.check(sample)
        except ValueError as error:
            problems.append(f"{place(sample.id)}: {error}")
    refuse(file, problems)
    return samples
