"""Referring segmentation, on the paper's release, RefCOCO as it is distributed, or the built-in set."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from PIL.Image import Image
from pydantic import Field, PrivateAttr, field_validator

from evaluate.data.cells import cell_value
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.sample import Sample
from evaluate.files import digest
from evaluate.models.lockstep import call, gather, run
from evaluate.models.protocol import Model, Request, Turn
from evaluate.tasks.protocol import Helpers, Measure, Question, Solver, Task
from evaluate.tasks.ris import builtin, masks, readers
from evaluate.tasks.ris.masks import Mask, Segmentation
from evaluate.tasks.ris.models import Proposer, Segmenter, SegmenterModel

_SLACK = 2
"""A polygon may pass the photo's edge by so many pixels, and still count as drawn that way up."""
_FRAMES = {
    "crops": ("{instruction}\nAnswer yes or no.", "Question: {instruction} Short answer:", "{instruction}"),
    "marks": ("{instruction}\nReply with its number alone.", "Question: {instruction} Short answer:"),
}


@dataclass(frozen=True, slots=True)
class GivenRegions:
    regions: list[Segmentation]

    @property
    def digest(self) -> str:
        return digest(self.regions)


@dataclass(frozen=True, slots=True)
class _Canvas:
    """What a row's masks were drawn on: the photo as it is shown, or its pixels as they are stored."""

    size: masks.Size
    orientation: int = 1
    """EXIF's number for the turn that makes the masks upright."""


def _fits(drawn: masks.Size, size: masks.Size) -> bool:
    return drawn[0] <= size[0] + _SLACK and drawn[1] <= size[1] + _SLACK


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
    """This says which way up masks were drawn on a photo with an EXIF turn, where their own size does not tell."""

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
        return builtin.write(folder, seed, rows)

    def read(self, path: Path, columns: Columns) -> Table:
        return readers.read(path, columns)

    def read_target(self, fields: dict[str, Any]) -> Segmentation | None:
        value = cell_value(fields.get("segmentation"), "segmentation")
        return None if value is None else masks.read_segmentation(value, "segmentation")

    def write_target(self, target: Segmentation) -> dict[str, Any]:
        return {"segmentation": target}

    def read_setting(self, record: Record, images: ImageFolder) -> GivenRegions | None:
        listed = cell_value(record.fields.get("regions"), "regions")
        if self.regions:
            listed = readers.regions_of(self.regions, str(record.fields["image"]))
        if not isinstance(listed, list | None):
            raise ValueError("regions is no list. Write a list of masks.")
        return None if listed is None else GivenRegions([masks.read_segmentation(one, "a region") for one in listed])

    def read_prediction(self, value: Any) -> Segmentation:
        return masks.read_segmentation([] if value in (None, "") else value, "prediction")

    def check(self, sample: Sample) -> None:
        if len(sample.images) != 1:
            raise ValueError("a phrase needs one image. Keep one.")
        if not isinstance(sample.target, dict):  # polygons have no size of their own
            return
        mask = masks.extent(sample.target)
        photo = self._canvas(sample).size
        if mask != photo:
            raise ValueError(
                f"the mask is {mask[0]} by {mask[1]} pixels and its photo {photo[0]} by {photo[1]}. Use the photo that "
                "it was drawn on."
            )

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        if self.segmenter or not any(sample.setting for sample in samples):
            return []
        return ["The regions are an oracle: they come from the labels, so real proposals would score lower."]

    def _canvas(self, sample: Sample) -> _Canvas:
        """The mask decides, if it fits the photo only one way up. Otherwise `masks_on` does."""
        photo = sample.images[0]
        stored = _Canvas(photo.size, photo.orientation)
        upright = _Canvas(masks.upright_size(photo))
        drawn = masks.extent(sample.target or [])
        fitting = [canvas for canvas in (stored, upright) if _fits(drawn, canvas.size)]
        if len(fitting) == 1:
            return fitting[0]
        return stored if self.masks_on == "stored" else upright

    def _upright(self, sample: Sample, segmentation: Segmentation) -> Mask:
        canvas = self._canvas(sample)
        return masks.turned(masks.decoded(segmentation, canvas.size), canvas.orientation)

    def _as_in_file(self, sample: Sample, upright: Segmentation) -> Segmentation:
        orientation = self._canvas(sample).orientation
        if orientation == 1:
            return upright
        mask = masks.decoded(upright, masks.upright_size(sample.images[0]))
        return masks.encoded(masks.turned(mask, orientation, back=True))

    async def _regions(self, sample: Sample, helpers: Helpers) -> list[dict[str, Any]]:
        """Returns the regions to pick from, upright: the surest proposals, or the largest of the given regions."""
        if not sample.setting:
            reply = await call(helpers["proposer"], Request((Turn("user", "", sample.images),)))
            return list(json.loads(reply.text)[: self.max_regions])
        given = [masks.encoded(self._upright(sample, one)) for one in sample.setting.regions]
        largest = sorted(filter(masks.area, given), key=masks.area, reverse=True)[: self.max_regions]
        return [one for one in given if one in largest][: self.max_regions]

    async def solve(self, sample: Sample, solver: Solver) -> Segmentation:
        """Without a region, or with a mark that does not exist, the mask is empty."""
        asked = Question(sample.instruction, sample.images, history=sample.history)
        if self.segmenter:
            return self._as_in_file(sample, await _by_segmenter(asked, solver))
        regions = await self._regions(sample, solver.helpers)
        if not regions:
            return []
        pick = _by_crops if self.pick == "crops" else _by_marks
        region = await pick(asked, regions, solver)
        return [] if region is None else self._as_in_file(sample, region)

    async def measure(self, sample: Sample, prediction: Segmentation, helpers: Helpers) -> dict[str, Measure]:
        """Two empty masks agree. Without the photo, polygons are not clipped to its edge."""
        size = self._canvas(sample).size if sample.images[0].digest else masks.extent(sample.target, prediction)
        both, either = masks.overlap(sample.target, prediction, size)
        return {"giou": Measure(both / either if either else 1.0), "ciou": Measure(both, either)}

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        if not all(sample.images[0].digest and (sample.setting or "proposer" in helpers) for sample in samples):
            return {}
        all_regions = run(gather(self._regions(sample, helpers) for sample in samples))
        best = []
        largest = []
        for sample, upright in zip(samples, all_regions, strict=True):
            regions = [self._as_in_file(sample, one) for one in upright] or [[]]
            size = self._canvas(sample).size
            overlaps = [masks.overlap(sample.target, one, size) for one in regions]
            ious = [both / max(1, either) for both, either in overlaps]
            best.append(regions[ious.index(max(ious))])
            largest.append(max(regions, key=lambda one: masks.area(masks.as_rle(one, size))))
        ceiling = "oracle ceiling" if self.warnings(samples) else "ceiling"
        return {"largest region": largest, ceiling: best}

    def in_words(self, sample: Sample, prediction: Segmentation) -> str:
        if not sample.images[0].digest:
            return "a mask"
        mask = self._upright(sample, prediction)
        if not mask.any():
            return "no region"
        return f"the region at the {_place_of(mask)}, {mask.mean():.0%} of the image"

    def illustrate(self, sample: Sample, prediction: Segmentation) -> Image:
        target = None if sample.target is None else self._upright(sample, sample.target)
        return masks.overlaid(sample.images[0], self._upright(sample, prediction), target)


def _place_of(mask: Mask) -> str:
    """Names the ninth of the image in which the mask has its centre, such as "top left"."""
    height, width = mask.shape
    ys, xs = mask.nonzero()
    vertical = ("top", "", "bottom")[int(3 * ys.mean() / height)]
    horizontal = ("left", "", "right")[int(3 * xs.mean() / width)]
    return f"{vertical} {horizontal}".strip() or "centre"


async def _by_segmenter(asked: Question, solver: Solver) -> Any:
    clear = await solver.clarify(asked)
    phrase = solver.framed(Question(clear, ()))
    reply = await call(solver.helpers["segmenter"], Request((Turn("user", phrase, asked.images),)))
    return json.loads(reply.text)


async def _by_crops(asked: Question, regions: list[dict[str, Any]], solver: Solver) -> dict[str, Any] | None:
    """Shows each region by itself, and picks the one that the student finds likeliest to be what is meant."""
    (photo,) = asked.images
    phrase = (await solver.clarify(asked)).rstrip(".")
    crops = masks.crops(photo, json.dumps(regions))
    scores = await gather(solver.affirm(Question(phrase, (crop,), "Is this ", "?")) for crop in crops)
    return regions[scores.index(max(scores))]


async def _by_marks(asked: Question, regions: list[dict[str, Any]], solver: Solver) -> dict[str, Any] | None:
    """Shows the photo with its regions numbered, and picks the one whose number the student gives."""
    (photo,) = asked.images
    marked = masks.marked(photo, json.dumps(regions))
    before = 'The regions of the image are marked with numbers. Which is "'
    reply = await solver.answer(replace(asked, images=(marked,), before=before, after='"?'))
    number = _mark(reply)
    if not 1 <= number <= len(regions):
        solver.note_unparsed()
        return None
    return regions[number - 1]


def _mark(reply: str) -> int:
    """Returns the one number that the reply gives, in brackets if it has any such, or 0."""
    numbers = set(re.findall(r"\[(\d{1,4})\]", reply) or re.findall(r"(?<![\w.-])\d{1,4}\b(?!\.\d)", reply))
    return int(numbers.pop()) if len(numbers) == 1 else 0
