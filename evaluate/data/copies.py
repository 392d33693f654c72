"""Finds the photos that are resized or re-encoded copies of each other, in time that grows with their number.

A perceptual hash proposes a few earlier photos for each one. It also takes two invoices on one template for the same,
so the pixels decide.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from evaluate.data.images import Picture, opened, upright_rgb
from evaluate.files import digest

_THUMBNAIL = (32, 32)
_BANDS = 4
"""The hash is looked up in so many parts, so that a copy is found even if three of its bits differ."""
_RECENT = 16
"""For each part of a hash, so many of the latest photos that have it are looked at."""
_COMPARED = 2
"""So many of those, the most alike first, are compared pixel by pixel."""
_DETAIL = 512
"""They are compared at this many pixels on the longest side. A digit on a page still shows there."""
_MOST_MEAN_DIFFERENCE = 8
"""The thumbnails of two copies differ by no more than this on average, in levels of 255."""
_MOST_DIFFERENCE = 80
"""After a slight blur, two copies differ by no more than this at any one spot."""
_SMOOTH_NOISE = 8
"""JPEG may change any pixel by so much."""
_WORST_OVER_USUAL = 8
"""Scaling changes all edges alike, while another digit changes one spot. So the worst is set against the usual."""
_EDGE = 0.25
"""An edge is at least this share as steep as the photo's steepest."""


@dataclass(frozen=True, eq=False)
class _Look:
    picture: Picture
    thumbnail: NDArray[np.uint8]
    keys: tuple[Hashable, ...]
    """A copy has at least one of these too."""
    is_lossless: bool


def originals(pictures: Iterable[Picture]) -> dict[str, str]:
    """Maps the digest of each checked picture to the least digest among its copies, itself included."""
    from scipy.cluster.hierarchy import DisjointSet

    distinct = {picture.digest: picture for picture in pictures if picture.digest}
    if len(distinct) < 2:
        return {name: name for name in distinct}
    with ThreadPoolExecutor(4) as pool:
        looks = list(pool.map(_look_of, (distinct[name] for name in sorted(distinct))))
    same = DisjointSet(distinct)
    earlier: dict[Hashable, deque[_Look]] = defaultdict(lambda: deque(maxlen=_RECENT))
    pixels_of = functools.lru_cache(maxsize=2 * _RECENT)(_pixels)
    for look in looks:
        distances = {other: _distance(look, other) for key in look.keys for other in earlier[key]}
        near = [other for other in distances if _may_be_a_copy(look, other)]
        for other in sorted(near, key=distances.__getitem__)[:_COMPARED]:
            if not same.connected(look.picture.digest, other.picture.digest) and _are_alike(look, other, pixels_of):
                same.merge(look.picture.digest, other.picture.digest)
        for key in look.keys:
            earlier[key].append(look)
    original_of: dict[str, str] = {}
    for copies in same.subsets():
        original_of |= dict.fromkeys(copies, min(copies))
    return original_of


def _pixels(picture: Picture, side: int = _DETAIL) -> Image.Image:
    with opened(picture.read()) as stored:
        stored.draft(None, (2 * side, 2 * side))  # a JPEG is then decoded at a fraction of its size
        image = upright_rgb(stored, in_place=True)
        image.thumbnail((2 * side, 2 * side))
        return image.copy()


def _look_of(picture: Picture) -> _Look:
    import imagehash

    small = _pixels(picture, 2 * _THUMBNAIL[0]).resize(_THUMBNAIL, Image.Resampling.LANCZOS)
    bands = np.split(imagehash.phash(small).hash.flatten(), _BANDS)
    band_keys = [(number, band.tobytes()) for number, band in enumerate(bands)]
    keys = (digest(small.tobytes()), str(imagehash.average_hash(small)), *band_keys)
    with opened(picture.read()) as stored:
        return _Look(picture, np.asarray(small), keys, is_lossless=stored.format in ("PNG", "BMP"))


def _distance(one: _Look, other: _Look) -> float:
    return float(np.abs(one.thumbnail.astype(np.int16) - other.thumbnail).mean())


def _must_be_equal(one: _Look, other: _Look) -> bool:
    """Saving without loss, at the same size, changes no pixel."""
    return one.is_lossless and other.is_lossless and one.picture.size == other.picture.size


def _may_be_a_copy(one: _Look, other: _Look) -> bool:
    """The less contrast a photo has, the less may a copy differ from it."""
    if _must_be_equal(one, other):
        return np.array_equal(one.thumbnail, other.thumbnail)
    contrast = np.ptp(one.thumbnail, axis=(0, 1)).max()
    differences = np.abs(one.thumbnail.astype(np.int16) - other.thumbnail)
    most_on_average = min(_MOST_MEAN_DIFFERENCE, contrast / 16)
    most_anywhere = contrast / 4
    return bool(differences.mean() <= most_on_average and differences.max() <= most_anywhere)


def _are_alike(one: _Look, other: _Look, pixels_of: Callable[[Picture], Image.Image]) -> bool:
    """The thumbnails have shown that the colours agree, so this compares the brightness alone."""
    one_image = pixels_of(one.picture)
    other_image = pixels_of(other.picture)
    if _must_be_equal(one, other):
        return one_image.tobytes() == other_image.tobytes()
    width = min(_DETAIL, one_image.width, other_image.width)
    height = min(_DETAIL, one_image.height, other_image.height)
    first = _blurred_grey(one_image, (width, height))
    second = _blurred_grey(other_image, (width, height))
    differences = np.abs(first - second)
    steepness = np.hypot(*np.gradient(first)) if min(width, height) > 1 else differences
    usual = np.median(differences[steepness >= _EDGE * steepness.max()])
    return bool(differences.max() <= min(_MOST_DIFFERENCE, _SMOOTH_NOISE + _WORST_OVER_USUAL * usual))


def _blurred_grey(image: Image.Image, size: tuple[int, int]) -> NDArray[np.int16]:
    scaled = image.convert("L").resize(size, Image.Resampling.LANCZOS)
    return np.asarray(scaled.filter(ImageFilter.GaussianBlur(1)), np.int16)
