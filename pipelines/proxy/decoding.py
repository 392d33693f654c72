"""Bounds the work and the memory that requests' images take. A small file can hold a huge one."""

import asyncio
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from PIL import Image

from evaluate.data.images import MAX_PIXELS
from evaluate.data.portable import opened

T = TypeVar("T")
_PHOTO_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
"""Pillow knows many more, and for some it starts another program."""
_HEADER_PARTS, _JPEG_SCANS = 1000, 100
"""Pillow joins some parts of a header in quadratic time, and each scan is a pass over all the pixels."""
_USUAL_PIXELS = 16_000_000
_USUAL, _LARGE = ThreadPoolExecutor(4), ThreadPoolExecutor(1)


class _Header(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._parts, self._framing = 0, 2 if data.startswith(b"\xff\xd8") else 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._parts += len(data) > self._framing  # a JPEG's markers and lengths are not joined
        if self._parts > _HEADER_PARTS:
            raise ValueError("too many parts")
        return data


def pixels_of(data: bytes) -> int:
    """From the header alone. Raises ValueError for what is no photo, or would take too long to decode."""
    try:
        with opened(data, _Header) as image:
            kind, pixels = image.format, image.width * image.height
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError):
        kind, pixels = None, 0
    has_too_many_scans = (
        kind in ("JPEG", "MPO") and image.info.get("progressive") and data.count(b"\xff\xda") > _JPEG_SCANS
    )
    if kind not in _PHOTO_FORMATS or pixels > MAX_PIXELS or has_too_many_scans:
        raise ValueError(
            f"an image is unreadable, or has over {MAX_PIXELS:,} pixels, {_HEADER_PARTS:,} parts in its header or "
            f"{_JPEG_SCANS} scans. Send a JPEG, PNG or WebP as a camera or an editor saves it."
        )
    return int(pixels)


async def decoding(pixels: int, work: Callable[..., T], *arguments: Any) -> T:
    """Runs work that decodes images of up to so many pixels, one after another. Cancelling withdraws it, if it waits.

    So at most one large image is in memory, and it holds up no usual one.
    """
    pool = _LARGE if pixels > _USUAL_PIXELS else _USUAL
    return await asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
