"""Loads and checks a data set, so that all that is wrong with it is known before a model loads."""

import logging
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from evaluate.data.images import Picture
from evaluate.data.memory import records_of
from evaluate.data.paths import ImageFolder
from evaluate.data.rows import to_sample
from evaluate.data.sample import Sample
from evaluate.data.splits import assign_splits, join_groups
from evaluate.data.tables import IN_MEMORY, Reading, Record, Table, refuse
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5

Photos = Literal["needed", "if there", "unused"]


class DataSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: Path | None = None
    """A file, or a folder in a known layout. By default, the task's built-in set."""
    images: Path | None = None
    limit: int | None = Field(None, ge=1)
    split: str = "all"
    """Or train, validation, test, or a value of the column `subset`, such as testA."""
    ambiguous: Path | None = None
    columns: dict[str, str | None] = Field(default_factory=dict)
    """The user's name for each of our columns."""
    allow_outside: bool = False
    """Whether a row may name a file outside the image folder."""


@dataclass(frozen=True, slots=True)
class Dataset:
    file: Path
    images: Path
    samples: list[Sample]
    as_read: dict[str, Sample]
    """By id, before groups and splits were worked out."""


def load(
    task: Task, spec: DataSpec, seed: int, cache_dir: Path, photos: Photos = "needed", rows: Iterable[Any] | None = None
) -> Dataset:
    """The rows of `spec.path`, or `rows` from memory, or else the task's built-in set.

    `photos="if there"` allows for a layout's image folder being absent.
    """
    if rows is None:
        table = _table(task, spec.path or task.builtin(cache_dir / "builtin", seed, spec.limit), spec)
    elif spec.path:
        raise UserError(f"Both rows and data.path={spec.path} are given. Leave one out.")
    else:
        table = _table(task, IN_MEMORY, spec, records_of(rows))
    if not table.records:
        raise UserError(f"{table.file} has no rows. Add some, or check data.path.")
    allow_outside = spec.allow_outside or photos == "unused" or rows is not None
    samples = _samples(table, ImageFolder(table.images, cache_dir, allow_outside), task)
    places = {sample.id: record.place for sample, record in zip(samples, table.records, strict=True)}
    if spec.ambiguous:
        second = _table(task, spec.ambiguous, spec)
        samples = _with_ambiguous(samples, second, ImageFolder(second.images, cache_dir, allow_outside), task)
    private = {image.name for sample in samples if sample.private for image in sample.images}
    samples = _limited(samples, spec.limit)
    if photos == "needed" or (photos == "if there" and table.images.is_dir()):
        samples = _with_checked_images(samples, table.file, places, task)
    chosen = [s for s in assign_splits(join_groups(_with_privacy(samples, private)), seed) if _is_in(s, spec.split)]
    if not chosen:
        raise UserError(f"{table.file} has no rows in data.split={spec.split}. Use all, train, validation or test.")
    return Dataset(table.file, table.images, chosen, {sample.id: sample for sample in samples})


def _is_in(sample: Sample, split: str) -> bool:
    return split in ("all", sample.split, sample.extra.get("subset")) or (split, sample.split) == ("val", "validation")


def fingerprint(samples: Sequence[Sample], task: Task) -> str:
    """A hash of the rows' content, wherever their files are."""
    labels = [(s.id, s.instruction, s.ambiguous, s.ambiguity, s.clear, s.split, s.group, s.private) for s in samples]
    settings = [s.setting and s.setting.digest for s in samples]
    targets = [None if s.target is None else task.write_target(s.target) for s in samples]
    return digest([labels, targets, settings, [[image.digest for image in s.images] for s in samples]])


def require_targets(data: Dataset, task: Task) -> None:
    """Refuses the data unless the task can score every row."""
    missing = [sample.id for sample in data.samples if not task.can_score(sample)]
    refuse(data.file, [f"row {name}: {task.target_columns[0]} is missing, and scoring needs it." for name in missing])


def scorable(data: Dataset, task: Task) -> list[Sample]:
    """The rows that the task can score. Refuses data that has none."""
    rows = [sample for sample in data.samples if task.can_score(sample)]
    if not rows:
        remedies = f"Add the column {task.target_columns[0]}, or name yours in data.columns.{task.target_columns[0]}."
        if task.answers_in_text:
            remedies += (
                " Or score by a rubric with metric=judge, or take a chat log's replies with "
                "data.replies_are_answers=true."
            )
        raise UserError(
            f"{data.file}: {task.target_columns[0]} is missing in every row, and scoring needs it. {remedies}"
        )
    return rows


def _table(task: Task, path: Path, spec: DataSpec, in_memory: Sequence[Record] = ()) -> Table:
    if spec.images and not spec.images.is_dir():
        raise UserError(f"data.images={spec.images} is not a folder. Check the path.")
    table = task.read(path, Reading({ours: theirs for ours, theirs in spec.columns.items() if theirs}, in_memory))
    return replace(table, images=spec.images) if spec.images else table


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
            problems.append(f"{record.place}: id {sample.id} is also on {places[sample.id]}. Make the ids distinct.")
        places.setdefault(sample.id, record.place)
        samples.append(sample)
    refuse(table.file, problems)
    return samples


def _with_ambiguous(samples: list[Sample], second: Table, images: ImageFolder, task: Task) -> list[Sample]:
    """A row of the second file marks the row with its image and instruction, or is added. An id alone marks too."""
    rows = {sample.id: sample for sample in samples}
    marks = [record for record in second.records if "id" in record.fields and "instruction" not in record.fields]
    problems = []
    for record in marks:
        if known := rows.get(str(record.fields["id"]).strip()):
            kind = str(record.fields.get("ambiguity") or known.ambiguity).lower()
            rows[known.id] = replace(known, ambiguous=True, ambiguity=kind)
        else:
            problems.append(f"{record.place}: no row of data.path has the id {record.fields['id']}. Correct it.")
    refuse(second.file, problems)

    def content(sample: Sample) -> tuple[str, ...]:
        return sample.instruction, *(Path(image.name).name for image in sample.images)

    ids = {content(sample): sample.id for sample in samples}
    marking = {record.place for record in marks}
    for new in _samples(replace(second, records=[r for r in second.records if r.place not in marking]), images, task):
        if old := rows.get(ids.get(content(new), "")):
            kind, clear = new.ambiguity or old.ambiguity, new.clear or old.clear
            rows[old.id] = replace(old, ambiguous=True, ambiguity=kind, clear=clear, private=old.private or new.private)
        else:
            name = f"ambiguous-{new.id}" if new.id in rows else new.id
            rows[name] = replace(new, id=name, ambiguous=True)
    return list(rows.values())


def _limited(samples: list[Sample], limit: int | None) -> list[Sample]:
    """The first rows. Where those are all of one kind, the first of each kind in proportion."""
    first = samples[:limit]
    other = [sample for sample in samples if sample.ambiguous != first[0].ambiguous]
    if len({sample.ambiguous for sample in first}) == 2:
        return first
    share = round(len(first) * len(other) / len(samples))
    return first[: len(first) - share] + other[:share]


def _with_privacy(samples: list[Sample], names: set[str]) -> list[Sample]:
    """A photo that is private in one row is private in all, under any name."""
    hidden = names | {i.digest for s in samples for i in s.images if i.digest and i.name in names}
    if not hidden:
        return samples
    return [replace(s, private=True) if any({i.name, i.digest} & hidden for i in s.images) else s for s in samples]


def _with_checked_images(samples: list[Sample], file: Path, places: dict[str, str], task: Task) -> list[Sample]:
    def check(picture: Picture) -> Picture | str:
        try:
            return Picture.of(picture)
        except UserError as error:
            return str(error)

    def place(name: str) -> str:
        return f"{places.get(name, 'data.ambiguous')} (id {name})"

    users: dict[Picture, str] = {}
    for sample in samples:
        for image in sample.images:
            users.setdefault(image, sample.id)
    checked, problems, shown = {}, [], time.monotonic()
    pool = ThreadPoolExecutor(4)
    try:
        for number, (image, result) in enumerate(zip(users, pool.map(check, users), strict=True)):
            if isinstance(result, str):
                problems.append(f"{place(users[image])}: {result}")
            else:
                checked[image] = result
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                log.info("Checked %s of %s images.", f"{number:,}", f"{len(users):,}")
                shown = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
    refuse(file, problems)
    samples = [replace(sample, images=tuple(checked[image] for image in sample.images)) for sample in samples]
    for sample in samples:
        try:
            task.check(sample)
        except ValueError as error:
            problems.append(f"{place(sample.id)}: {error}")
    refuse(file, problems)
    return samples
