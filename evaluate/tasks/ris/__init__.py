"""Referring segmentation, on the paper's release, RefCOCO as it is distributed, or the built-in set."""

import functools
import json
import math
import os
import pickle
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

import numpy as np
from PIL.Image import Image
from pydantic import Field, PrivateAttr, field_validator

from evaluate.data.cells import cell_value
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.rows import renamed
from evaluate.data.sample import Sample
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.files import digest, read_json
from evaluate.models.lockstep import call, gather, run
from evaluate.models.protocol import Model, Request, Turn
from evaluate.tasks.drawing import VAGUE_KINDS, Scene, named, scene, vaguely_named, write_scenes
from evaluate.tasks.protocol import Helpers, Measure, Question, Solver, Task
from evaluate.tasks.ris import masks
from evaluate.tasks.ris.masks import Mask, Segmentation
from evaluate.tasks.ris.models import Proposer, Segmenter, SegmenterModel

_IMAGE_FOLDERS = "images train2014 ../images/mscoco/images/train2014 ../images/train2014 ../train2014 ../images".split()
DEFAULT_ROWS = 72
ROWS_PER_SCENE = 3
_BY_SIZE = {
    "subjectivity": (["the one that hogs the view", "the main attraction"], ["the cute little one", "the puny one"]),
    "relativity": (["the near one", "the bigger one"], ["the far one", "the lesser one"]),
}
_SLACK = 2
"""Pixels by which a polygon may pass the photo's edge, in telling which way up it was drawn."""
_FRAMES = {
    "crops": ("{instruction}\nAnswer yes or no.", "Question: {instruction} Short answer:", "{instruction}"),
    "marks": ("{instruction}\nReply with its number alone.", "Question: {instruction} Short answer:"),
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


@dataclass(frozen=True, slots=True)
class GivenRegions:
    regions: list[Segmentation]

    @property
    def digest(self) -> str:
        return digest(self.regions)


class Ris(Task):
    """Masks are kept in the coordinates of the data file, which for a turned photo may be those of its pixels."""

    name: ClassVar[str] = "ris"
    builtin_test_groups: ClassVar[int] = 12
    noun: ClassVar[str] = "phrase"
    target_columns: ClassVar[tuple[str, ...]] = ("segmentation",)
    frozen_keys: ClassVar[frozenset[str]] = frozenset({"pick", "max_regions"})
    ceilings: ClassVar[frozenset[str]] = frozenset({"ceiling", "oracle ceiling"})
    legend: ClassVar[str] = "The chosen region is bright, with an orange edge. The right one has a blue edge."
    uses_photos_to_score: ClassVar[bool] = True
    examples: ClassVar[tuple[tuple[str, str], ...]] = (
        ("the far one", "the small white boat"),
        ("stripes guy", "the man in the striped shirt"),
        ("lighter one", "the pale green bottle"),
        ("pup having a snooze", "the sleeping brown dog"),
        ("gril w hat", "the girl with the straw hat"),
        ("the yummy one", "the chocolate doughnut"),
    )

    metric: Literal["giou", "ciou"] = "giou"
    pick: Literal["crops", "marks"] = "crops"
    regions: Path | None = None
    max_regions: int = Field(12, ge=1)
    proposer: Proposer = Proposer()
    segmenter: Any = None
    masks_on: Literal["upright", "stored"] = "upright"
    """For a photo with an EXIF turn, where the mask's own size does not tell."""

    _most_given: int = PrivateAttr(0)

    @field_validator("segmenter")
    @classmethod
    def _segments(cls, segmenter: Any) -> Any:
        if segmenter not in (None, {}) and not isinstance(segmenter, Segmenter):
            raise ValueError("set its _target_ to a class with the method segment(image, phrase)")
        return None if segmenter == {} else segmenter

    @property
    def frames(self) -> tuple[str, ...]:
        return ("{instruction}",) if self.segmenter else _FRAMES[self.pick]

    @property
    def asks_once(self) -> bool:
        return self.pick == "marks" and not self.segmenter

    def helpers(self, cache_dir: Path | None) -> dict[str, Model]:
        return {"segmenter": SegmenterModel(self.segmenter)} if self.segmenter else {"proposer": self.proposer}

    def fitted(self, samples: Sequence[Sample]) -> Self:
        task = self.model_copy()
        task._most_given = max(len(one.setting.regions) if one.setting else self.max_regions for one in samples)
        return task

    def most_calls(self, per_question: int) -> int:
        if self.segmenter or self.pick != "crops":
            return per_question
        return per_question + min(self.max_regions, self._most_given or self.max_regions)

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        count = math.ceil((rows or DEFAULT_ROWS) / ROWS_PER_SCENE)
        return write_scenes(folder / f"ris-v1-seed{seed}", seed, count, partial(builtin_rows, seed))

    def read(self, path: Path, columns: Columns) -> Table:
        return read(path, columns)

    def read_target(self, fields: dict[str, Any]) -> Segmentation | None:
        value = cell_value(fields.get("segmentation"), "segmentation")
        return None if value is None else masks.read_segmentation(value, "segmentation")

    def write_target(self, target: Segmentation) -> dict[str, Any]:
        return {"segmentation": target}

    def read_setting(self, record: Record, images: ImageFolder) -> GivenRegions | None:
        listed = cell_value(record.fields.get("regions"), "regions")
        if self.regions:
            listed = regions_of(self.regions, str(record.fields["image"]))
        if not isinstance(listed, list | None):
            raise ValueError("regions is no list. Write a list of masks.")
        return None if listed is None else GivenRegions([masks.read_segmentation(one, "a region") for one in listed])

    def read_prediction(self, value: Any) -> Segmentation:
        return masks.read_segmentation([] if value in (None, "") else value, "prediction")

    def check(self, sample: Sample) -> None:
        if len(sample.images) != 1:
            raise ValueError("a phrase needs one image. Keep one.")
        if isinstance(sample.target, dict) and masks.extent(sample.target) != self._frame(sample)[0]:
            mask, photo = (" by ".join(map(str, one)) for one in (masks.extent(sample.target), self._frame(sample)[0]))
            raise ValueError(f"the mask is {mask} pixels and its photo {photo}. Use the photo that it was drawn on.")

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        if self.segmenter or not any(sample.setting for sample in samples):
            return []
        return ["The regions are an oracle: they come from the labels, so real proposals would score lower."]

    def _frame(self, sample: Sample) -> tuple[masks.Size, int]:
        """The size of the row's masks, and the orientation that makes them upright."""
        photo = sample.images[0]
        upright, drawn = masks.upright_size(photo), masks.extent(sample.target or [])
        fits = [all(a <= b + _SLACK for a, b in zip(drawn, size, strict=True)) for size in (photo.size, upright)]
        stored = fits[0] if fits[0] != fits[1] else self.masks_on == "stored"
        return (photo.size, photo.orientation) if stored else (upright, 1)

    def _upright(self, sample: Sample, segmentation: Segmentation) -> Mask:
        size, orientation = self._frame(sample)
        return masks.turned(masks.decoded(segmentation, size), orientation)

    def _as_in_file(self, sample: Sample, upright: Segmentation) -> Segmentation:
        if (orientation := self._frame(sample)[1]) == 1:
            return upright
        mask = masks.decoded(upright, masks.upright_size(sample.images[0]))
        return masks.encoded(masks.turned(mask, orientation, back=True))

    async def _regions(self, sample: Sample, helpers: Helpers) -> list[dict[str, Any]]:
        """Upright: the surest proposals, or the largest of the given regions."""
        if not sample.setting:
            reply = await call(helpers["proposer"], Request((Turn("user", "", sample.images),)))
            return list(json.loads(reply.text)[: self.max_regions])
        given = [masks.encoded(self._upright(sample, one)) for one in sample.setting.regions]
        largest = sorted(filter(masks.area, given), key=masks.area, reverse=True)[: self.max_regions]
        return [one for one in given if one in largest][: self.max_regions]

    async def solve(self, sample: Sample, solver: Solver) -> Segmentation:
        """Without a region, or with a mark that does not exist, the mask is empty."""
        (photo,), asked = sample.images, Question(sample.instruction, sample.images, history=sample.history)
        if self.segmenter:
            phrase = solver.framed(Question(await solver.clarify(asked), ()))
            reply = await call(solver.helpers["segmenter"], Request((Turn("user", phrase, sample.images),)))
            return self._as_in_file(sample, json.loads(reply.text))
        if not (regions := await self._regions(sample, solver.helpers)):
            return []
        if self.pick == "crops":
            phrase, crops = (await solver.clarify(asked)).rstrip("."), masks.crops(photo, json.dumps(regions))
            scores = await gather(solver.affirm(Question(phrase, (crop,), "Is this ", "?")) for crop in crops)
            return self._as_in_file(sample, regions[scores.index(max(scores))])
        marked = masks.marked(photo, json.dumps(regions))
        before = 'The regions of the image are marked with numbers. Which is "'
        number = _mark(await solver.answer(replace(asked, images=(marked,), before=before, after='"?')))
        if not 1 <= number <= len(regions):
            solver.note_unparsed()
            return []
        return self._as_in_file(sample, regions[number - 1])

    async def measure(self, sample: Sample, prediction: Segmentation, helpers: Helpers) -> dict[str, Measure]:
        """Two empty masks agree. Without the photo, polygons are not clipped to its edge."""
        size = self._frame(sample)[0] if sample.images[0].digest else masks.extent(sample.target, prediction)
        both, either = masks.overlap(sample.target, prediction, size)
        return {"giou": Measure(both / either if either else 1.0), "ciou": Measure(both, either)}

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        if not all(sample.images[0].digest and (sample.setting or "proposer" in helpers) for sample in samples):
            return {}
        best, largest = [], []
        for sample, upright in zip(samples, run(gather(self._regions(s, helpers) for s in samples)), strict=True):
            regions, size = [self._as_in_file(sample, one) for one in upright] or [[]], self._frame(sample)[0]
            overlaps = [masks.overlap(sample.target, one, size) for one in regions]
            best.append(regions[int(np.argmax([both / max(1, either) for both, either in overlaps]))])
            largest.append(max(regions, key=lambda one: masks.area(masks.as_rle(one, size))))
        return {"largest region": largest, "oracle ceiling" if self.warnings(samples) else "ceiling": best}

    def in_words(self, sample: Sample, prediction: Segmentation) -> str:
        if not sample.images[0].digest:
            return "a mask"
        if not (mask := self._upright(sample, prediction)).any():
            return "no region"
        y, x = (int(3 * found.mean() / side) for found, side in zip(mask.nonzero(), mask.shape, strict=True))
        where = " ".join(filter(None, (("top", "", "bottom")[y], ("left", "", "right")[x]))) or "centre"
        return f"the region at the {where}, {mask.mean():.0%} of the image"

    def illustrate(self, sample: Sample, prediction: Segmentation) -> Image:
        target = None if sample.target is None else self._upright(sample, sample.target)
        return masks.overlaid(sample.images[0], self._upright(sample, prediction), target)


def _mark(reply: str) -> int:
    """The one number that the reply gives, in brackets if it has any such, or 0."""
    numbers = set(re.findall(r"\[(\d{1,4})\]", reply) or re.findall(r"(?<![\w.-])\d{1,4}\b(?!\.\d)", reply))
    return int(numbers.pop()) if len(numbers) == 1 else 0
