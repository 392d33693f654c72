"""An image as it is sent to an endpoint.

The Python export carries this file's code along, so that both send the same bytes. It may import only the standard
library, and Pillow where an image has to be decoded.
"""

import base64
import io
import math
import re
import warnings
from typing import Any

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_ENDS = {_PNG: b"IEND\xaeB`\x82", _JPEG: b"\xff\xd9"}
_METADATA = {_PNG: re.compile(rb"eXIf|tEXt|iTXt|zTXt|caBX"), _JPEG: re.compile(rb"\xff[\xe1\xe3-\xed\xef\xfe]")}
"""A file without these bytes has no metadata."""
ORIENTATION = 0x0112
_STRIP_PIXELS = 2_000_000


def data_url(data: bytes, longest_side: int) -> str:
    """Upright, no larger than that, and without metadata, which can hold the place where a photo was taken.

    Without Pillow, a JPEG or PNG that has no metadata is sent as it is, and any other image raises `RuntimeError`.
    """
    try:
        with opened(data) as image:
            sent = _unscaled(image, data) if max(image.size) <= longest_side else None
        return as_address(sent or scaled_jpeg(data, longest_side))
    except ImportError as error:
        if not _is_bare(data):
            raise RuntimeError(f"This image has to be decoded ({error}). Install pillow and pillow-heif.") from None
        warnings.warn("Without Pillow, an image is sent at its full size.", stacklevel=1)
        return as_address(data)


def as_address(image: bytes) -> str:
    kind = "png" if image.startswith(_PNG) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def _is_bare(data: bytes) -> bool:
    start = _PNG if data.startswith(_PNG) else _JPEG
    return data.startswith(start) and data.endswith(_ENDS[start]) and not _METADATA[start].search(data)


def _unscaled(image: Any, data: bytes) -> bytes | None:
    """A JPEG or PNG with its own pixels and no metadata. None if it has to be converted to look right."""
    if image.mode not in ("RGB", "L", "P", "1") or image.has_transparency_data:
        return None
    if image.format == "PNG":
        if _is_bare(data) and not image.private_chunks:
            return data
        return None if image.getexif() else as_png(image)
    if image.format not in ("JPEG", "MPO"):
        return None
    pixels_at = image.fp.tell()
    end = data.find(_ENDS[_JPEG], pixels_at)
    if image.getexif().get(ORIENTATION, 1) != 1 or end < 0 or _METADATA[_JPEG].search(data, pixels_at, end):
        return None
    kept, at = [], 0
    for name, content in image.applist:
        if name != "APP14":  # which says how the colours are coded
            marker = 0xFE if name == "COM" else 0xE0 + int(name.removeprefix("APP"))
            segment = bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2, "big") + content
            if (found := data.find(segment, at, pixels_at)) < 0:
                return None
            kept.append(data[at:found])
            at = found + len(segment)
    return b"".join([*kept, data[at : end + 2]])


def scaled_jpeg(data: bytes, longest_side: int, quality: int = 90) -> bytes:
    from PIL import Image

    with opened(data) as stored:
        full_size = stored.size
        share = min(1, longest_side / max(full_size))
        # A JPEG is decoded at a half, a quarter or an eighth of its size, where that is still large enough.
        stored.draft(None, tuple(math.ceil(side * share) for side in full_size))
        # What is then left to do is under a halving, which the cheaper filter does as well.
        resampling = Image.Resampling.LANCZOS if stored.size == full_size else Image.Resampling.HAMMING
        image = upright_rgb(stored, in_place=True)
    image.thumbnail((longest_side, longest_side), resampling)
    buffer = io.BytesIO()
    image.copy().save(buffer, "JPEG", quality=quality)  # a copy has nothing of the file but its pixels
    return buffer.getvalue()


def opened(data: bytes, as_file: type[io.BytesIO] = io.BytesIO) -> Any:
    from PIL import Image

    if data[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(as_file(data))


def upright_rgb(image: Any, in_place: bool = False) -> Any:
    """The pixels as a viewer shows them: upright, in 8-bit RGB, on white, with no metadata.

    They are converted in strips, since each step makes a copy. With `in_place`, the image itself may be returned.
    """
    from PIL import Image, ImageOps

    if in_place:
        ImageOps.exif_transpose(image, in_place=True)
    else:
        image = ImageOps.exif_transpose(image)
    if image.mode != "RGB" or image.has_transparency_data:
        stored, image = image, Image.new("RGB", image.size)
        rows = max(1, _STRIP_PIXELS // stored.width)
        for top in range(0, stored.height, rows):
            strip = stored.crop((0, top, stored.width, min(stored.height, top + rows)))
            if strip.mode.startswith("I"):  # Pillow would clip 16-bit greys to white
                strip = strip.convert("I").point(lambda grey: grey / 256).convert("L")
            if strip.has_transparency_data:
                strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
            image.paste(strip.convert("RGB"), (0, top))
    image.info = {}
    return image


def as_png(image: Any) -> bytes:
    """The bytes that stand for a Pillow image."""
    buffer = io.BytesIO()
    upright_rgb(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
