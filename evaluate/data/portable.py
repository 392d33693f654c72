"""An image as it is sent to an endpoint.

The Python export carries this file's code along, so that both send the same bytes. It may import only the standard
library, and Pillow where an image has to be decoded.
"""

import base64
import io
import math
import re
import struct
import warnings
from typing import Any

_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_TURNED = re.compile(
    rb"\x12\x01\x03\x00\x01\x00{3}[\x02-\x08]|\x01\x12\x00\x03\x00{3}\x01\x00[\x02-\x08]|tiff:Orientation"
)
_PNG = b"\x89PNG\r\n\x1a\n"


def data_url(data: bytes, longest_side: int) -> str:
    """Upright, no larger than that, and without metadata, which can hold the place where a photo was taken.

    Without Pillow, a large plain JPEG or PNG keeps its size, and any other image raises `RuntimeError`.
    """
    sent, side = bare_image(data) or (b"", 0)
    if not sent or side > longest_side:
        try:
            sent = scaled_jpeg(data, longest_side)
        except ImportError as error:
            if not sent:
                raise RuntimeError(f"This image has to be decoded ({error}). Install pillow and pillow-heif.") from None
            warnings.warn("Without Pillow, a large image is sent at its full size.", stacklevel=1)
    return as_address(sent)


def as_address(image: bytes) -> str:
    kind = "png" if image.startswith(_PNG) else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def bare_image(data: bytes) -> tuple[bytes, int] | None:
    """A plain JPEG or PNG less its metadata, and its longer side. None if it needs decoding to look right."""
    if data.startswith(_PNG):
        return _bare_png(data)
    return _bare_jpeg(data) if data.startswith(b"\xff\xd8") else None


def _bare_jpeg(data: bytes) -> tuple[bytes, int] | None:
    kept, at, side = [data[:2]], 2, 0
    while (found := _JPEG_MARKER.search(data, at)) and (kind := found[0][1]) != 0xD9:
        end = found.end() + int.from_bytes(data[found.end() : found.end() + 2], "big")
        segment, kept = data[found.start() : end], [*kept, data[at : found.start()]]
        if kind in (0xC0, 0xC1, 0xC2) and segment[9:10] in (b"\x01", b"\x03"):
            side = max(struct.unpack(">HH", segment[5:9]))
        if kind == 0xE1 and _TURNED.search(segment):
            return None
        if kind < 0xE0 or kind == 0xEE:  # the last says how the colours are coded
            kept.append(segment)
        at = end
    return (b"".join([*kept, data[at : found.end()]]), side) if found and side else None


def _bare_png(data: bytes) -> tuple[bytes, int] | None:
    chunks, at = list[bytes](), len(_PNG)
    while at < len(data) and not (chunks and chunks[-1][4:8] == b"IEND"):
        chunks.append(data[at : at + 12 + int.from_bytes(data[at : at + 4], "big")])
        at += len(chunks[-1])
    if len(data) < 33 or data[24] > 8 or data[25] > 3 or any(chunk[4:8] in (b"tRNS", b"eXIf") for chunk in chunks):
        return None
    kept = [chunk for chunk in chunks if chunk[4:8] in (b"IHDR", b"PLTE", b"IDAT", b"IEND")]
    return b"".join([_PNG, *kept]), max(struct.unpack(">II", data[16:24]))


def scaled_jpeg(data: bytes, longest_side: int, quality: int = 90) -> bytes:
    from PIL import Image

    with opened(data) as stored:
        full_size = stored.size
        share = min(1, longest_side / max(full_size))
        # A JPEG is decoded at a half, a quarter or an eighth of its size, where that is still large enough.
        stored.draft(None, tuple(math.ceil(side * share) for side in full_size))
        # What is then left to do is under a halving, which the cheaper filter does as well.
        resampling = Image.Resampling.LANCZOS if stored.size == full_size else Image.Resampling.HAMMING
        image = upright_rgb(stored)
    image.thumbnail((longest_side, longest_side), resampling)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def opened(data: bytes) -> Any:
    from PIL import Image

    if data[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(io.BytesIO(data))


def upright_rgb(image: Any) -> Any:
    """The pixels as a viewer shows them: upright, in 8-bit RGB, on white, with no metadata."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to white
        image = image.convert("I").point(lambda grey: grey / 256).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def as_png(image: Any) -> bytes:
    """The bytes that stand for a Pillow image."""
    buffer = io.BytesIO()
    upright_rgb(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
