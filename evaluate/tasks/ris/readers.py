"""Reads referring segmentation's data: the paper's release, RefCOCO as it is distributed, and COCO's regions."""

import functools
import os
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from evaluate.data.records import Columns, Record, Table
from evaluate.data.rows import renamed
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.files import read_json

_IMAGE_FOLDERS = "images train2014 ../images/mscoco/images/train2014 ../images/train2014 ../train2014 ../images".split()


def read(path: Path, columns: Columns) -> Table:
    file = data_file(path, sorted(path.glob("refs*.p")))
    if file.suffix == ".p":
        records = _refcoco(file)
    else:
        found = read_records(file, ("sent", "img_name", "image", "instruction"), columns)
        records = [_with_subset(renamed(one, id="sent_id", image="img_name", instruction="sent")) for one in found]
    first = records[0].fields.get("image") if records else ""
    if not isinstance(first, str) or re.match("data:|https?:", first):  # embedded, or on the web
        return Table(file, records, file.parent)
    folders = [file.parent, *(file.parent / name for name in _IMAGE_FOLDERS)]
    images = next((folder for folder in folders if os.path.isfile(folder / first)), file.parent / "images")
    return Table(file, records, images)


def _with_subset(record: Record) -> Record:
    """testA and testB are both test, and keep their names apart."""
    split = str(record.fields.get("split"))
    return replace(record, fields={**record.fields, "subset": split}) if split in ("testA", "testB") else record


class _PlainData(pickle.Unpickler):
    """A pickle runs code only through the names that it imports."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def _refcoco(file: Path) -> list[Record]:
    try:
        with file.open("rb") as stream:
            refs = _PlainData(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise UserError(f"{file} is refused: {error}. Download RefCOCO's file again.") from None
    labels = file.with_name("instances.json")
    instances = read_json(labels)
    try:
        names = {image["id"]: image["file_name"] for image in instances["images"]}
        masks = {one["id"]: one["segmentation"] for one in instances["annotations"]}
        records = []
        for number, ref in enumerate(refs, 1):
            row = {"image": names[ref["image_id"]], "segmentation": masks[ref["ann_id"]], "split": ref["split"]}
            for one in ref["sentences"]:
                records.append(Record(f"ref {number}", row | {"id": one["sent_id"], "instruction": one["sent"]}))
        return list(map(_with_subset, records))
    except (KeyError, TypeError) as error:
        raise UserError(f"{file} and {labels.name} do not fit together ({error!r}). Use them as published.") from None


def regions_of(file: Path, image: str) -> list[Any]:
    """Returns an image's masks in a COCO file. The image is found by its name, or by the id that ends its name."""
    by_key = _coco_regions(file, file.stat().st_mtime_ns)
    name = Path(image).name
    number = re.search(r"(\d+)\.\w+$", name)
    for key in (name, int(number[1]) if number else None):
        if key in by_key:
            return by_key[key]
    raise ValueError(f"task.regions: {file} has no image {name}. Use a COCO file that has every photo.")


@functools.lru_cache(maxsize=1)
def _coco_regions(file: Path, _changed: int) -> dict[Any, list[Any]]:
    """Returns each image's masks, under its id and under its name. `_changed` makes the cache notice a new file."""
    content = read_json(file)
    try:
        by_id: dict[Any, list[Any]] = {image["id"]: [] for image in content["images"]}
        for one in content["annotations"]:
            regions = by_id[one["image_id"]]
            if not one.get("iscrowd"):
                regions.append(one["segmentation"])
        return by_id | {Path(image["file_name"]).name: by_id[image["id"]] for image in content["images"]}
    except (KeyError, TypeError) as error:
        raise UserError(f"task.regions: {file} is no COCO file with masks ({error!r}). Give instances.json.") from None
