"""Masks in COCO's forms: polygons, or run lengths (RLE)."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco

from evaluate.data.images import MAX_PIXELS, Picture
from evaluate.data.tables import cell_value

Segmentation = list[list[float]] | dict[str, Any]
"""A list of polygons, all of which count, or compressed RLE. The empty list is the empty mask."""
Mask = NDArray[np.bool_]
Size = tuple[int, int]
"""Width and height."""

_FARTHEST = 50_000
_TURNS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
"""For each EXIF orientation, whether to transpose, to flip sideways and to flip upside down, in that order."""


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
