"""Reads a folder with a subfolder of photos for each class, or with such a folder for each split."""

from pathlib import Path

from evaluate.data.records import Record
from evaluate.data.sample import SPLIT_NAMES
from evaluate.errors import UserError

_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif", ".bmp", ".gif", ".tif", ".tiff", ".pdf")


def class_records(folder: Path) -> list[Record]:
    """A row for each photo, whose answer is the name of its class. None if no subfolder has a photo."""
    paths = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in _PHOTOS)
    paths = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    if not any(len(path.parts) > 1 for path in paths):
        return []
    has_splits = all(path.parts[0].lower() in SPLIT_NAMES for path in paths)
    records = []
    for path in paths:
        split, *folders = path.parent.parts if has_splits else ("", *path.parent.parts)
        if len(folders) != 1:
            raise UserError(
                f"{folder / path} is not in the folder of one class. Keep each photo as CLASS/photo.jpg, or all as "
                "SPLIT/CLASS/photo.jpg. Or set data.path to a file of rows."
            )
        name = path.as_posix()
        records.append(Record(name, {"id": name, "image": name, "answers": folders, "split": split}))
    return _classes_in_turn(records)


def _classes_in_turn(records: list[Record]) -> list[Record]:
    """So that the first rows, which data.limit takes, are of all classes and splits."""
    places: dict[tuple[str, str], int] = {}
    place_of = {}
    for record in records:
        folder = record.fields["split"], record.fields["answers"][0]
        places[folder] = place_of[record.place] = places.get(folder, 0) + 1
    return sorted(records, key=lambda record: place_of[record.place])
