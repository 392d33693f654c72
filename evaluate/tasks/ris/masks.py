"""Masks in COCO's forms, polygons or run lengths (RLE), and as pictures: numbered, cropped, or laid over the photo."""

import functools
import json
import math
import warnings
from collections.abc import Sequence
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
_TURNS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
"""For each EXIF orientation, whether to transpose, to flip sideways and to flip upside down, in that order."""
_SIDE = 1024
_MARGIN = 0.15
_COLOURS = ((230, 25, 75), (60, 180, 75), (255, 225, 25), (0, 130, 200), (245, 130, 48), (145, 30, 180))


def read_segmentation(value: Any, column: str) -> Segmentation:
    """Checked, since pycocotools trusts its input. Polygons without an area are dropped. Raises ValueError."""
    value = cell_value(value, column)
    if isinstance(value, dict):
        return _read_rle(value, column)
    polygons = [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value
    if not isinstance(polygons, list) or not all(
        isinstance(one, list) and len(one) % 2 == 0 and all(type(n) in (int, float) and abs(n) < _FARTHEST for n in one)
        for one in polygons
    ):
        raise ValueError(f"{column} is no mask. Write COCO polygons, [[x1, y1, x2, y2, ...], ...], or RLE.")
    return [one for one in polygons if len(one) >= 6]


def _read_rle(value: dict[str, Any], column: str) -> dict[str, Any]:
    size, counts = value.get("size"), value.get("counts")
    lengths = _run_lengths(counts) if isinstance(counts, str) else counts
    whole = all(isinstance(part, list) and all(type(n) is int and n >= 0 for n in part) for part in (size, lengths))
    if not (whole and size and lengths and len(size) == 2 and 0 < sum(lengths) == size[0] * size[1] <= MAX_PIXELS):
        raise ValueError(f"{column} is no RLE: its counts must add up to its size, [height, width]. Encode it again.")
    return _as_json(coco.frPyObjects({"size": size, "counts": lengths}, *size))


def _run_lengths(counts: str) -> list[int]:
    """Five bits a character. From the fourth on, a number is the change from the last but one."""
    lengths: list[int] = []
    number = shift = 0
    for code in (ord(character) - 48 for character in counts):
        number, shift = number | (code & 31) << shift, shift + 5
        if not code & 32:
            number -= (1 << shift) * bool(code & 16)
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = shift = 0
    return lengths


def _as_json(rle: Any) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}


def extent(*segmentations: Segmentation) -> Size:
    """The size of the first RLE, or else the smallest that holds the polygons."""
    if rle := next((one for one in segmentations if isinstance(one, dict)), None):
        return rle["size"][1], rle["size"][0]
    polygons = [polygon for one in segmentations if isinstance(one, list) for polygon in one]
    width, height = (math.ceil(max([1, *(max(one[axis::2]) for one in polygons)])) for axis in (0, 1))
    return width, height


def as_rle(segmentation: Segmentation, size: Size) -> dict[str, Any]:
    """RLE of another size is scaled."""
    if isinstance(segmentation, dict):
        if extent(segmentation) == size:
            return segmentation
        mask = decoded(segmentation, extent(segmentation))
        rows, columns = (np.arange(new) * old // new for new, old in zip(size[::-1], mask.shape, strict=True))
        return encoded(mask[rows][:, columns])
    if not segmentation:
        return encoded(np.zeros(size[::-1], bool))
    return _as_json(coco.merge(coco.frPyObjects(segmentation, size[1], size[0])))


def decoded(segmentation: Segmentation, size: Size) -> Mask:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools', about NumPy 2
        return np.asarray(coco.decode(as_rle(segmentation, size)), dtype=bool)


def encoded(mask: Mask) -> dict[str, Any]:
    return _as_json(coco.encode(np.asfortranarray(mask, dtype=np.uint8)))


def area(rle: dict[str, Any]) -> int:
    return int(coco.area(rle))


def overlap(first: Segmentation, second: Segmentation, size: Size) -> tuple[int, int]:
    """The pixels in both, and those in either."""
    pair = [as_rle(first, size), as_rle(second, size)]
    return area(coco.merge(pair, intersect=True)), area(coco.merge(pair, intersect=False))


def upright_size(picture: Picture) -> Size:
    return picture.size[::-1] if picture.orientation in (5, 6, 7, 8) else picture.size


def turned(mask: Mask, orientation: int, back: bool = False) -> Mask:
    """From the pixels as they are stored to the photo as it is shown, or back."""
    transpose, sideways, upside_down = _TURNS.get(orientation, (0, 0, 0))
    mask = mask.T if transpose and not back else mask
    mask = mask[:: -1 if upside_down else 1, :: -1 if sideways else 1]
    return mask.T if transpose and back else mask


def _scaled(photo: Picture, masks: Sequence[Mask]) -> tuple[Image.Image, list[Mask]]:
    image = photo.open()
    image.thumbnail((_SIDE, _SIDE))
    return image, [np.asarray(Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)) for mask in masks]


def _regions(photo: Picture, regions: str) -> tuple[Image.Image, list[Mask]]:
    return _scaled(photo, [decoded(one, one["size"][::-1]) for one in json.loads(regions)])


def _edge(mask: Mask, width: int) -> Mask:
    """Around the mask, so that a small one stays visible."""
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
        own = mask & ~np.any([np.zeros_like(mask), *(one for one in masks if one.sum() < mask.sum())], axis=0)
        depth = ndimage.distance_transform_edt(np.pad(own if own.any() else mask, 1))
        y, x = np.unravel_index(depth.argmax(), depth.shape)
        label(image, (int(x) - 1, int(y) - 1), str(number))
    return _picture(image)


@functools.lru_cache(maxsize=128)
def crops(photo: Picture, regions: str) -> list[Picture]:
    """Each region's box with a margin, on a grey square, since a model would stretch it."""
    image, masks = _regions(photo, regions)
    made = []
    for mask in masks:
        left, top, right, bottom = Image.fromarray(mask).getbbox() or (0, 0, 1, 1)
        x, y = round(_MARGIN * (right - left)), round(_MARGIN * (bottom - top))
        box = max(0, left - x), max(0, top - y), min(image.width, right + x), min(image.height, bottom + y)
        crop = image.crop(box)
        square = Image.new("RGB", (max(crop.size), max(crop.size)), (200, 200, 200))
        square.paste(crop, ((square.width - crop.width) // 2, (square.height - crop.height) // 2))
        made.append(_picture(square))
    return made


def overlaid(photo: Picture, prediction: Mask, target: Mask | None) -> Image.Image:
    """The prediction stays bright with an orange edge, and the target has a blue one."""
    image, masks = _scaled(photo, [prediction, *([] if target is None else [target])])
    pixels, width = np.array(image), max(2, max(image.size) // 150)
    pixels[~masks[0]] = pixels[~masks[0]] * 0.45
    for mask, colour, times in reversed(list(zip(masks, (WRONG, TRUTH), (1, 2), strict=False))):
        pixels[_edge(mask, times * width)] = colour
    return Image.fromarray(pixels)
