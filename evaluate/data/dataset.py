"""Loads and checks a data set, so that all that is wrong with it is known before a model loads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from evaluate.data.images import Picture
from evaluate.data.rows import to_sample
from evaluate.data.sample import Sample
from evaluate.data.splits import assign_splits, join_groups
from evaluate.data.tables import Table, refuse
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task

Photos = Literal["needed", "if there", "unused"]


class DataSpec(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: Path | None = None
    """A file, or a folder in a known layout. By default, the task's built-in set."""
    images: Path | None = None
    limit: int | None = Field(None, ge=1)
    split: Literal["all", "train", "validation", "test"] = "all"
    ambiguous: Path | None = None


@dataclass(frozen=True, slots=True)
class Dataset:
    file: Path
    samples: list[Sample]
    as_read: dict[str, Sample]
    """By id, before groups and splits were worked out."""


def load(task: Task, spec: DataSpec, seed: int, cache_dir: Path, photos: Photos = "needed") -> Dataset:
    """`photos="if there"` allows for a layout's image folder being absent."""
    table = _table(task, spec.path or task.builtin(cache_dir / "builtin", seed, spec.limit), spec)
    if not table.records:
        raise UserError(f"{table.file} has no rows. Add some, or check data.path.")
    samples = _samples(table, task)
    places = {sample.id: record.place for sample, record in zip(samples, table.records, strict=True)}
    if spec.ambiguous:
        samples = _with_ambiguous(samples, _table(task, spec.ambiguous, spec), task)
    samples = _limited(samples, spec.limit)
    if photos == "needed" or (photos == "if there" and table.images.is_dir()):
        samples = _with_checked_images(samples, table.file, places)
    chosen = [s for s in assign_splits(join_groups(samples), seed) if spec.split in ("all", s.split)]
    if not chosen:
        raise UserError(f"{table.file} has no rows in data.split={spec.split}. Add photos, or use data.split=all.")
    return Dataset(table.file, chosen, {sample.id: sample for sample in samples})


def fingerprint(samples: Sequence[Sample], task: Task) -> str:
    """A hash of the rows' content, wherever their files are."""
    labels = [(s.id, s.instruction, s.ambiguous, s.ambiguity, s.clear, s.split, s.group) for s in samples]
    targets = [None if s.target is None else task.write_target(s.target) for s in samples]
    return digest([labels, targets, [[image.digest for image in s.images] for s in samples]])


def require_targets(data: Dataset, task: Task) -> None:
    missing = [sample.id for sample in data.samples if sample.target is None]
    refuse(data.file, [f"row {name}: {task.target_columns[0]} is missing, and scoring needs it." for name in missing])


def _table(task: Task, path: Path, spec: DataSpec) -> Table:
    if spec.images and not spec.images.is_dir():
        raise UserError(f"data.images={spec.images} is not a folder. Check the path.")
    table = task.read(path)
    return replace(table, images=spec.images) if spec.images else table


def _samples(table: Table, task: Task) -> list[Sample]:
    samples, problems = [], []
    places: dict[str, str] = {}
    for number, record in enumerate(table.records, 1):
        try:
            sample = to_sample(record, number, table.images, task)
        except ValueError as error:
            problems.append(f"{record.place}: {error}")
            continue
        if sample.id in places:
            problems.append(f"{record.place}: id {sample.id} is also on {places[sample.id]}. Make the ids distinct.")
        places.setdefault(sample.id, record.place)
        samples.append(sample)
    refuse(table.file, problems)
    return samples


def _with_ambiguous(samples: list[Sample], second: Table, task: Task) -> list[Sample]:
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
    for new in _samples(replace(second, records=[r for r in second.records if r.place not in marking]), task):
        if old := rows.get(ids.get(content(new), "")):
            kind, clear = new.ambiguity or old.ambiguity, new.clear or old.clear
            rows[old.id] = replace(old, ambiguous=True, ambiguity=kind, clear=clear)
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


def _with_checked_images(samples: list[Sample], file: Path, places: dict[str, str]) -> list[Sample]:
    def check(picture: Picture) -> Picture | str:
        try:
            return picture.checked()
        except UserError as error:
            return str(error)

    users = {image: sample.id for sample in reversed(samples) for image in sample.images}
    with ThreadPoolExecutor(4) as pool:
        results = dict(zip(users, pool.map(check, users), strict=True))
    bad = [(users[image], result) for image, result in reversed(results.items()) if isinstance(result, str)]
    refuse(file, [f"{places.get(name, 'data.ambiguous')} (id {name}): {problem}" for name, problem in bad])
    checked = {image: result for image, result in results.items() if isinstance(result, Picture)}
    return [replace(sample, images=tuple(checked[image] for image in sample.images)) for sample in samples]
