"""Joins the file that `data.ambiguous` names, which marks some rows as ambiguous or adds ambiguous rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Record, Table, refuse
from evaluate.data.rows import to_samples
from evaluate.data.sample import Sample
from evaluate.tasks.protocol import Task


@dataclass(frozen=True, slots=True)
class Joined:
    samples: list[Sample]
    private_photos: set[Picture]
    """These are the photos of the second file's private rows, under the names that it gives them."""


def with_ambiguous(samples: Sequence[Sample], second: Table, images: ImageFolder, task: Task) -> Joined:
    """A row of the second file marks the row with its image and instruction, or is added. An id alone marks too."""
    by_id = {sample.id: sample for sample in samples}
    marks = [record for record in second.records if _is_only_an_id(record)]
    _mark_by_id(by_id, marks, second.file)

    places_of_marks = {record.place for record in marks}
    whole_rows = [record for record in second.records if record.place not in places_of_marks]
    id_by_content = {_content(sample, images): sample.id for sample in samples}
    private_photos: set[Picture] = set()
    for new in to_samples(replace(second, records=whole_rows), images, task):
        if new.private:
            private_photos.update(new.all_images)
        same_id = id_by_content.get(_content(new, images))
        if same_id:
            by_id[same_id] = _marked_like(by_id[same_id], new)
        else:
            name = f"ambiguous-{new.id}" if new.id in by_id else new.id
            by_id[name] = replace(new, id=name, ambiguous=True)
    return Joined(list(by_id.values()), private_photos)


def _is_only_an_id(record: Record) -> bool:
    return record.fields.get("id") is not None and not record.fields.get("instruction")


def _mark_by_id(by_id: dict[str, Sample], marks: Sequence[Record], file: Path) -> None:
    """Changes `by_id` in place. Refuses the file if it has an id that the data lacks."""
    problems = []
    for record in marks:
        known = by_id.get(str(record.fields["id"]).strip())
        if not known:
            problems.append(f"{record.place}: no row of data.path has the id {record.fields['id']}. Correct it.")
            continue
        ambiguity = str(record.fields.get("ambiguity") or known.ambiguity).lower()
        private = known.private or record.fields.get("private") is True
        by_id[known.id] = replace(known, ambiguous=True, ambiguity=ambiguity, private=private)
    refuse(file, problems)


def _content(sample: Sample, images: ImageFolder) -> tuple[str, ...]:
    """Returns the key by which a row of one file is known again in the other."""
    earlier = [turn.text for turn in sample.history if turn.role != "system"]
    return sample.instruction, *map(images.label, sample.images), *earlier


def _marked_like(old: Sample, new: Sample) -> Sample:
    return replace(
        old,
        ambiguous=True,
        ambiguity=new.ambiguity or old.ambiguity,
        clear=new.clear or old.clear,
        private=old.private or new.private,
    )
