"""Checks and decodes the photos in a client's request, within limits on the time and memory that they may take."""

import asyncio
import binascii
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from PIL import Image

from evaluate.data.images import MAX_PIXELS, Picture, opened
from evaluate.data.pages import MAX_PAGES, TooManyPages, is_pdf, pictures_of
from evaluate.errors import UserError
from evaluate.files import digest

T = TypeVar("T")
_PHOTO_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
"""Pillow knows many more, and for some it starts another program."""
_MOST_IMAGES = 500
_PIXELS_IN_ALL = 4 * MAX_PIXELS
"""This bounds the memory that one request's images take together."""
_HEADER_PARTS = 1000
"""Pillow joins some parts of a header in quadratic time."""
_JPEG_SCANS = 100
"""Each scan of a progressive JPEG is a pass over all the pixels."""
_START_OF_JPEG = b"\xff\xd8"
_START_OF_SCAN = b"\xff\xda"
_DECODERS = ThreadPoolExecutor(1)
"""A small file can hold a huge image, so only one is decoded at a time."""


async def decoding(work: Callable[..., T], *arguments: Any) -> T:
    """Runs work that decodes images. Cancelling withdraws it, if it waits."""
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, work, *arguments)


def as_sent(url: Any) -> Picture:
    """Makes a picture that is only the address that it was sent under. Nothing is decoded or fetched."""
    if not isinstance(url, str):
        raise ValueError("an image part names no image. Give its image_url.")
    return Picture(b"", digest(url.encode()), url=url)


def check_together(pages: Sequence[Picture]) -> None:
    """Raises ValueError if these are too many, or too large, for one request."""
    pixels = sum(math.prod(page.size) for page in pages)
    if len(pages) > _MOST_IMAGES or pixels > _PIXELS_IN_ALL:
        limits = f"over {_MOST_IMAGES} images, or over {_PIXELS_IN_ALL:,} pixels together"
        raise ValueError(f"there are {limits}. Send fewer, or scale them down.")


class _Header(io.BytesIO):
    """An image file that raises once Pillow has read too many parts of it."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._parts = 0
        # A JPEG's markers and lengths, of up to two bytes, are not joined, so they are no parts.
        self._framing_bytes = 2 if data.startswith(_START_OF_JPEG) else 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if len(data) > self._framing_bytes:
            self._parts += 1
        if self._parts > _HEADER_PARTS:
            raise ValueError("too many parts")
        return data


def _is_a_photo(data: bytes) -> bool:
    with opened(data, _Header) as image:
        scans = data.count(_START_OF_SCAN) if image.info.get("progressive") else 1
        return image.format in _PHOTO_FORMATS and scans <= _JPEG_SCANS


def checked_pages(url: str) -> tuple[Picture, ...]:
    """Returns the photo in a data: URL, or the pages of its document. Raises ValueError for anything else."""
    if url[:5].lower() != "data:":
        raise ValueError("an image is named by an address or a path, which the proxy never opens. Send a data: URL.")
    try:
        data = binascii.a2b_base64(url.partition(";base64,")[2])
        if is_pdf(data) or _is_a_photo(data):
            return pictures_of(data)
    except TooManyPages as error:
        raise ValueError(f"a document has more than {MAX_PAGES} pages. Send only those that matter.") from error
    except (OSError, SyntaxError, ValueError, EOFError, UserError, Image.DecompressionBombError):
        pass  # which the message below covers
    raise ValueError(
        f"an image is unreadable, or has over {MAX_PIXELS:,} pixels, {_HEADER_PARTS:,} parts in its header or "
        f"{_JPEG_SCANS} scans. Send a JPEG, PNG, WebP or PDF as a camera or an editor saves it."
    )
