"""Rows in the layout of the paper's release, RefCOCO as it is distributed, COCO's regions, and the built-in set."""

import functools
import os
import pickle
import random
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from evaluate.data.records import Columns, Record, Table
from evaluate.data.rows import renamed
from evaluate.data.scenes import VAGUE_KINDS, Scene, named, scene, vaguely_named
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.files import read_json

_IMAGE_FOLDERS = "images train2014 ../images/mscoco/images/train2014 ../images/train2014 ../train2014 ../images".split()
DEFAULT_ROWS = 72
ROWS_PER_SCENE = 3
_BY_SIZE = {
    "subjectivity": (["the one that hogs the view", "the main attraction"], ["the cute little one", "the puny one"]),
    "relativity": (["the near one", "the bigger one"], ["the far one", "the lesser one"]),
}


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
    return Table(file, records, next((one for one in folders if os.path.isfile(one / first)), file.parent / "images"))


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
    """The segmentations in a COCO file for an image, which is found by its name or by the id that ends its name."""
    by_key, name = _coco_regions(file, file.stat().st_mtime_ns), Path(image).name
    number = re.search(r"(\d+)\.\w+$", name)
    for key in (name, int(number[1]) if number else None):
        if key in by_key:
            return by_key[key]
    raise ValueError(f"task.regions: {file} has no image {name}. Use a COCO file that has every photo.")


@functools.lru_cache(maxsize=1)
def _coco_regions(file: Path, _changed: int) -> dict[Any, list[Any]]:
    content = read_json(file)
    try:
        by_id: dict[Any, list[Any]] = {image["id"]: [] for image in content["images"]}
        for one in content["annotations"]:
            by_id[one["image_id"]] += [] if one.get("iscrowd") else [one["segmentation"]]
        return by_id | {Path(image["file_name"]).name: by_id[image["id"]] for image in content["images"]}
    except (KeyError, TypeError) as error:
        raise UserError(f"task.regions: {file} is no COCO file with masks ({error!r}). Give instances.json.") from None


def builtin_rows(seed: int, index: int) -> list[dict[str, Any]]:
    made, rng, rows = scene(seed, index), random.Random(f"ris {seed} {index}"), []
    outlines = [[[round(n, 1) for point in thing.outline() for n in point]] for thing in made.things]
    for number in range(ROWS_PER_SCENE):
        which, row = _phrase(made, number > 0, rng)
        masks = {"segmentation": outlines[which], "regions": sorted(outlines)}
        rows.append({"sent_id": f"{index}-{number}", "img_name": f"{index}.png", **row, **masks})
    return rows


def _phrase(made: Scene, vague: bool, rng: random.Random) -> tuple[int, dict[str, Any]]:
    which, kind = rng.randrange(len(made.things)), rng.choice([*VAGUE_KINDS, *VAGUE_KINDS, *_BY_SIZE])
    if not vague:
        return which, {"sent": f"the {named(made.things[which])}"}
    if kind in _BY_SIZE:
        which = rng.choice([0, -1])
        text = rng.choice(_BY_SIZE[kind][which])
    else:
        text = f"the {vaguely_named(made.things[which], kind, rng)}"
    return which, {"sent": text, "ambiguous": True, "ambiguity": kind, "clear": f"the {named(made.things[which])}"}
