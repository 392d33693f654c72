"""Masks in COCO's forms, polygons or run lengths (RLE), and as pictures: numbered, cropped, or laid over the photo."""

import functools
import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco
from scipy import ndimage

from evaluate.data.cells import cell_value
from evaluate.data.images import MAX_PIXELS, Picture, file_bytes
from evaluate.tasks.drawing import TRUTH, WRONG, label

Segmentation = list[list[float]] | dict[str, Any]
"""A list of polygons, all of which count, or compressed RLE. The empty list is the empty mask."""
Mask = NDArray[np.bool_]
Size = tuple[int, int]
"""Width and height."""

_FARTHEST = 50_000
"""A coordinate beyond this lies on no photo, and is refused."""
_MARGIN = 0.15
"""A crop shows this share of its region's size around it."""
_DIMMED = 0.45
"""What is outside a prediction keeps this share of its brightness."""
_SIDE = 1024
_COLOURS = ((230, 25, 75), (60, 180, 75), (255, 225, 25), (0, 130, 200), (245, 130, 48), (145, 30, 180))


@dataclass(frozen=True, slots=True)
class _Turn:
    """The steps that make a stored photo upright, in this order."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


_TURNS = {
    2: _Turn(mirror=True),
    3: _Turn(mirror=True, flip=True),
    4: _Turn(flip=True),
    5: _Turn(transpose=True),
    6: _Turn(transpose=True, mirror=True),
    7: _Turn(transpose=True, mirror=True, flip=True),
    8: _Turn(transpose=True, flip=True),
}
"""This has the turn for each of EXIF's orientations but 1, which is upright."""


def read_segmentation(value: Any, column: str) -> Segmentation:
    """Checks a mask, since pycocotools trusts its input. Polygons without an area are dropped. Raises ValueError."""
    value = cell_value(value, column)
    if isinstance(value, dict):
        return _read_rle(value, column)
    is_one_polygon = isinstance(value, list) and value and not isinstance(value[0], list)
    polygons = [value] if is_one_polygon else value
    if not isinstance(polygons, list) or not all(map(_is_polygon, polygons)):
        raise ValueError(f"{column} is no mask. Write COCO polygons, [[x1, y1, x2, y2, ...], ...], or RLE.")
    return [one for one in polygons if len(one) >= 6]  # which is three corners


def _is_polygon(value: Any) -> bool:
    if not isinstance(value, list) or len(value) % 2 != 0:
        return False
    return all(type(number) in (int, float) and abs(number) < _FARTHEST for number in value)


def _read_rle(value: dict[str, Any], column: str) -> dict[str, Any]:
    size: Any = value.get("size")
    counts = value.get("counts")
    lengths = _run_lengths(counts) if isinstance(counts, str) else counts
    if not _is_rle(size, lengths):
        raise ValueError(f"{column} is no RLE: its counts must add up to its size, [height, width]. Encode it again.")
    return _as_json(coco.frPyObjects({"size": size, "counts": lengths}, *size))


def _is_rle(size: Any, lengths: Any) -> bool:
    if not _are_counts(size) or not _are_counts(lengths) or len(size) != 2:
        return False
    height, width = size
    return bool(0 < sum(lengths) == height * width <= MAX_PIXELS)


def _are_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(number) is int and number >= 0 for number in value)


def _run_lengths(counts: str) -> list[int]:
    """Decodes COCO's compressed counts, in which a character holds five bits of a number, the lowest first."""
    lengths: list[int] = []
    number = 0
    shift = 0
    for character in counts:
        code = ord(character) - ord("0")
        number |= (code & 0b11111) << shift
        shift += 5
        goes_on = code & 0b100000
        if goes_on:
            continue
        is_negative = code & 0b10000
        if is_negative:
            number -= 1 << shift
        if len(lengths) > 2:  # from the fourth on, a number is the change from the last but one
            number += lengths[-2]
        lengths.append(number)
        number = 0
        shift = 0
    return lengths


def _as_json(rle: Any) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def extent(*segmentations: Segmentation) -> Size:
    """Returns the size of the first RLE, or else the smallest that holds the polygons."""
    if rle := next((one for one in segmentations if isinstance(one, dict)), None):
        return rle["size"][1], rle["size"][0]
    polygons = [polygon for one in segmentations if isinstance(one, list) for polygon in one]
    rightmost = max((max(polygon[0::2]) for polygon in polygons), default=1)
    lowest = max((max(polygon[1::2]) for polygon in polygons), default=1)
    return max(1, math.ceil(rightmost)), max(1, math.ceil(lowest))


def as_rle(segmentation: Segmentation, size: Size) -> dict[str, Any]:
    """Converts a mask to RLE of this size. RLE of another size is scaled."""
    width, height = size
    if isinstance(segmentation, dict):
        if extent(segmentation) == size:
            return segmentation
        mask = decoded(segmentation, extent(segmentation))
        rows = np.arange(height) * mask.shape[0] // height
        columns = np.arange(width) * mask.shape[1] // width
        return encoded(mask[rows][:, columns])
    if not segmentation:
        return encoded(np.zeros((height, width), bool))
    return _as_json(coco.merge(coco.frPyObjects(segmentation, height, width)))


def decoded(segmentation: Segmentation, size: Size) -> Mask:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools', about NumPy 2
        return np.asarray(coco.decode(as_rle(segmentation, size)), dtype=bool)


def encoded(mask: Mask) -> dict[str, Any]:
    return _as_json(coco.encode(np.asfortranarray(mask, dtype=np.uint8)))


def area(rle: dict[str, Any]) -> int:
    return int(coco.area(rle))


def overlap(first: Segmentation, second: Segmentation, size: Size) -> tuple[int, int]:
    """Counts the pixels in both masks, and those in either."""
    pair = [as_rle(first, size), as_rle(second, size)]
    return area(coco.merge(pair, intersect=True)), area(coco.merge(pair, intersect=False))


def upright_size(picture: Picture) -> Size:
    return picture.size[::-1] if picture.orientation in (5, 6, 7, 8) else picture.size


def turned(mask: Mask, orientation: int, back: bool = False) -> Mask:
    """Turns a mask from the pixels as they are stored to the photo as it is shown, or back."""
    turn = _TURNS.get(orientation, _Turn())
    if turn.transpose and not back:
        mask = mask.T
    if turn.mirror:
        mask = mask[:, ::-1]
    if turn.flip:
        mask = mask[::-1]
    if turn.transpose and back:
        mask = mask.T
    return mask


def _scaled(photo: Picture, masks: Sequence[Mask]) -> tuple[Image.Image, list[Mask]]:
    image = photo.open()
    image.thumbnail((_SIDE, _SIDE))
    return image, [np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)) for mask in masks]


def _regions(photo: Picture, regions: str) -> tuple[Image.Image, list[Mask]]:
    return _scaled(photo, [decoded(one, one["size"][::-1]) for one in json.loads(regions)])


def _edge(mask: Mask, width: int) -> Mask:
    """Returns a band outside the mask, so that a small mask stays visible."""
    grown: Mask = ndimage.binary_dilation(mask, iterations=width)
    return grown & ~mask


def _picture(image: Image.Image) -> Picture:
    return Picture(file_bytes(image, "JPEG", quality=92), size=image.size)


@functools.lru_cache(maxsize=128)
def marked(photo: Picture, regions: str) -> Picture:
    """Set-of-Mark: each region outlined, with its number where it is deepest. `regions` is a JSON list of RLE."""
    image, masks = _regions(photo, regions)
    pixels = np.array(image)
    for number, mask in enumerate(masks):
        pixels[_edge(mask, 2)] = _COLOURS[number % len(_COLOURS)]
    image = Image.fromarray(pixels)
    for number, mask in enumerate(masks, 1):
        label(image, _deepest_point(_uncovered(mask, masks)), str(number))
    return _picture(image)


def _uncovered(mask: Mask, masks: Sequence[Mask]) -> Mask:
    """Returns the part of the mask that no smaller one covers, or all of it if none is left."""
    own = mask
    for other in masks:
        if other.sum() < mask.sum():
            own = own & ~other
    return own if own.any() else mask


def _deepest_point(mask: Mask) -> tuple[int, int]:
    """Returns the x and y that lie farthest from the mask's edge. The padding makes the photo's border an edge too."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return int(x) - 1, int(y) - 1


@functools.lru_cache(maxsize=128)
def crops(photo: Picture, regions: str) -> list[Picture]:
    """Returns each region's box with a margin, on a grey square, since a model would stretch it."""
    image, masks = _regions(photo, regions)
    made = []
    for mask in masks:
        left, top, right, bottom = Image.fromarray(mask).getbbox() or (0, 0, 1, 1)
        x = round(_MARGIN * (right - left))
        y = round(_MARGIN * (bottom - top))
        box = max(0, left - x), max(0, top - y), min(image.width, right + x), min(image.height, bottom + y)
        crop = image.crop(box)
        square = Image.new("RGB", (max(crop.size), max(crop.size)), (200, 200, 200))
        square.paste(crop, ((square.width - crop.width) // 2, (square.height - crop.height) // 2))
        made.append(_picture(square))
    return made


def overlaid(photo: Picture, prediction: Mask, target: Mask | None) -> Image.Image:
    """The prediction stays bright with an orange edge, and the target has a blue one."""
    image, scaled = _scaled(photo, [prediction] if target is None else [prediction, target])
    predicted = scaled[0]
    pixels = np.array(image)
    pixels[~predicted] = pixels[~predicted] * _DIMMED
    width = max(2, max(image.size) // 150)
    if target is not None:  # its edge is wider, so that it still shows where the two agree
        pixels[_edge(scaled[1], 2 * width)] = TRUTH
    pixels[_edge(predicted, width)] = WRONG
    return Image.fromarray(pixels)
