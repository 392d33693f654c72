"""Reads a folder with a subfolder of photos for each class, or with such a folder for each split."""

from collections import Counter
from pathlib import Path

from evaluate.data.records import Record
from evaluate.data.sample import SPLIT_NAMES
from evaluate.errors import UserError

_PHOTOS = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".heif", ".bmp", ".gif", ".tif", ".tiff", ".pdf")


def class_records(folder: Path) -> list[Record]:
    """Makes a row of each photo, whose answer is the name of its class. There are none if no subfolder has a photo."""
    paths = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.suffix.lower() in _PHOTOS)
    paths = [path for path in paths if not any(part.startswith((".", "__")) for part in path.parts)]
    if not any(len(path.parts) > 1 for path in paths):
        return []
    has_splits = all(path.parts[0].lower() in SPLIT_NAMES for path in paths)
    records = []
    for path in paths:
        folders = list(path.parent.parts)
        split = folders.pop(0) if has_splits else ""
        if len(folders) != 1:
            raise UserError(
                f"{folder / path} is not in the folder of one class. Keep each photo as CLASS/photo.jpg, or all as "
                "SPLIT/CLASS/photo.jpg. Or set data.path to a file of rows."
            )
        name = path.as_posix()
        records.append(Record(name, {"id": name, "image": name, "answers": folders, "split": split}))
    return _classes_in_turn(records)


def _classes_in_turn(records: list[Record]) -> list[Record]:
    """Takes a photo from each folder in turn, so that the first rows, which data.limit keeps, are of all of them."""
    seen = Counter[Path]()
    rank_in_folder = {}
    for record in records:
        folder = Path(record.place).parent
        seen[folder] += 1
        rank_in_folder[record.place] = seen[folder]
    return sorted(records, key=lambda record: rank_in_folder[record.place])
