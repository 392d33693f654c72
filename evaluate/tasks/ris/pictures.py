"""Regions as pictures: numbered on the photo, cropped, or laid over it."""

import functools
import io
import json
from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from evaluate.data.images import Picture
from evaluate.files import digest
from evaluate.tasks.drawing import TRUTH, WRONG, label
from evaluate.tasks.ris.masks import Mask, decoded

_SIDE = 1024
_MARGIN = 0.15
_COLOURS = ((230, 25, 75), (60, 180, 75), (255, 225, 25), (0, 130, 200), (245, 130, 48), (145, 30, 180))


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
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=92)
    return Picture(buffer.getvalue(), digest(buffer.getvalue()), image.size)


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
        crop = image.crop(
            (max(0, left - x), max(0, top - y), min(image.width, right + x), min(image.height, bottom + y))
        )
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
