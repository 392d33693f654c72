"""Pictures: named by the hash of their bytes, decoded only when a model needs the pixels, and sent without metadata."""

import base64
import io
import math
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, cast
from weakref import WeakKeyDictionary

from PIL import Image, ImageOps

from evaluate.errors import UserError
from evaluate.files import digest, write_atomically

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 200_000_000
_PREVIEW_SIDE = 1024
"""This is the size that an endpoint gets by default, so that one copy serves both."""
_ORIENTATION = 0x0112
_STRIP_PIXELS = 2_000_000
_SCALING = [threading.Lock() for _ in range(32)]
_ADDRESSES: "WeakKeyDictionary[Picture, dict[int, str]]" = WeakKeyDictionary()
"""The data: URLs of photos that have no copies on disk are kept here, for as long as their caller holds them."""

ImageInput = Image.Image | bytes | str | os.PathLike[str] | IO[bytes]


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Picture:
    """An image file or its bytes. A file's `digest` is empty until it has been checked."""

    source: Path | bytes
    digest: str = ""
    size: tuple[int, int] = field(default=(0, 0), compare=False)
    """Width and height as stored, once it has been checked."""
    orientation: int = field(default=1, compare=False)
    """EXIF's number for the turn that makes it upright."""
    copies: Path | None = field(default=None, compare=False)
    """A folder in which scaled copies are kept, so that a large photo is decoded once for all runs."""
    url: str = field(default="", compare=False, repr=False)
    """The address under which a client of the proxy sent it. It is passed on as it is, and has no `source`."""
    page: int = field(default=1, compare=False)
    """Its place in the document that it is from."""

    def __post_init__(self) -> None:
        if isinstance(self.source, bytes) and not self.digest:
            object.__setattr__(self, "digest", digest(self.source))

    @classmethod
    def of(cls, image: "ImageInput | Picture") -> "Picture":
        """Returns a checked picture from whatever an application holds."""
        if isinstance(image, Picture):
            return image if image.digest and image.size != (0, 0) else image.checked()
        if isinstance(image, str | os.PathLike):
            return cls(Path(os.path.expanduser(image))).checked()
        return cls(bytes_of(image)).checked()

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "the embedded image"

    def read(self) -> bytes:
        """Returns the bytes that `digest` names. Other bytes would have their replies cached under the wrong hash."""
        if isinstance(self.source, bytes):
            return self.source
        try:
            if self.source.exists() and not self.source.is_file():
                raise UserError(f"image {self.name} is not a file. Correct the path.")
            if self.source.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"{self.name} is over {MAX_FILE_BYTES:,} bytes. Scale it down.")
            data = self.source.read_bytes()
        except (OSError, ValueError) as error:
            cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
            raise UserError(f"image {self.name} {cause}. Correct the path, or set data.images to its folder.") from None
        if self.digest and digest(data) != self.digest:
            raise UserError(f"image {self.name} changed after it was read. Put it back, or start a new run.")
        return data

    def checked(self) -> "Picture":
        """Returns this picture with its digest, once it is known to decode."""
        data = self.read()
        named = replace(self, digest=digest(data))
        try:
            with opened(data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                has_exif = image.format != "PNG" or "exif" in image.info  # or else Pillow would decode it to look
                size = image.size
                orientation = image.getexif().get(_ORIENTATION, 1) if has_exif else 1
                if image.format == "PNG":
                    image.verify()
                elif not (self.copies and (self.copies / named.digest).is_dir()):  # a copy shows that it decodes
                    image.draft("L", (32, 32))  # a JPEG is read to its end, at an eighth of its size
                    image.load()
        except Image.DecompressionBombError:
            raise UserError(f"image {self.name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            cause = "not an image format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UserError(f"image {self.name} is unreadable ({cause}). Replace it or remove its rows.") from None
        return replace(named, size=size, orientation=orientation)

    def embedded(self) -> "Picture":
        """Returns the same picture, usable on a machine that does not have the file."""
        return replace(self, source=self.read())

    def open(self) -> Image.Image:
        """Returns the pixels as a viewer shows them."""
        with opened(self.read()) as image:
            return upright_rgb(image, in_place=True)

    def preview(self) -> Image.Image:
        """Returns the pixels as `open` does, but a large photo comes at a size that is enough for a report."""
        if max(self.size) <= _PREVIEW_SIDE:
            return self.open()
        return Picture(self._scaled(_PREVIEW_SIDE)).open()

    def address(self, longest_side: int) -> str:
        """Returns the data: URL that an endpoint gets: upright, no larger than that, and without metadata.

        Metadata can hold the place where a photo was taken.
        """
        if self.url:
            return self.url
        with _SCALING[hash(self) % len(_SCALING)]:  # requests about one photo leave together
            known = {} if self.copies else _ADDRESSES.setdefault(self, {})
            if longest_side not in known:
                known[longest_side] = as_address(self._unscaled(longest_side) or self._scaled(longest_side))
            return known[longest_side]

    def _unscaled(self, longest_side: int) -> bytes | None:
        if max(self.size) > longest_side:
            return None
        data = self.read()
        with opened(data) as image:
            return without_metadata(image, data) if max(image.size) <= longest_side else None

    def _scaled(self, longest_side: int) -> bytes:
        if self.copies is None:
            return scaled_jpeg(self.read(), longest_side)
        file = self.copies / self.digest / f"{longest_side}.jpg"
        if not file.exists():
            write_atomically(file, scaled_jpeg(self.read(), longest_side))
        return file.read_bytes()


def bytes_of(image: Any) -> bytes:
    """Reads bytes, a Pillow image or an open binary file. A file that can seek is left at the position that it had."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if hasattr(image, "getexif"):
        return as_png(image)
    if not hasattr(image, "read"):
        raise UserError(f"An image cannot be of the type {type(image).__name__}. Pass a path, bytes or a Pillow image.")
    with ExitStack() as undo:
        if hasattr(image, "seekable") and image.seekable():
            undo.callback(image.seek, image.tell())
            image.seek(0)
        data = image.read(MAX_FILE_BYTES + 1) if isinstance(image, io.BufferedIOBase) else image.read()
    if not isinstance(data, bytes):
        raise UserError('An image file is open as text. Open it with "rb".')
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"An image file is over {MAX_FILE_BYTES:,} bytes. Scale it down.")
    return data


def as_address(image: bytes) -> str:
    kind = "png" if image.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def without_metadata(image: Any, data: bytes) -> bytes | None:
    """Strips a JPEG or PNG of metadata, and keeps its pixels. Returns None if it must be converted to look right."""
    if image.mode not in ("RGB", "L", "P", "1") or image.has_transparency_data:
        return None
    if image.format == "PNG":
        has_more = re.search(rb"eXIf|tEXt|iTXt|zTXt|caBX", data) or image.private_chunks
        if not has_more and data.endswith(b"IEND\xaeB`\x82"):
            return data
        Image.frombytes("RGB", image.size, image.convert("RGB").tobytes()).save(bare := io.BytesIO(), "PNG")
        return None if image.getexif() else bare.getvalue()
    if image.format not in ("JPEG", "MPO"):
        return None
    pixels_at = image.fp.tell()
    end = data.find(b"\xff\xd9", pixels_at)
    has_more = re.search(rb"\xff[\xe1\xe3-\xed\xef\xfe]", data[pixels_at:end])
    if image.getexif().get(_ORIENTATION, 1) != 1 or end < 0 or has_more:
        return None
    kept = []
    at = 0
    for name, content in image.applist:
        if name != "APP14":  # which says how the colours are coded
            marker = 0xFE if name == "COM" else 0xE0 + int(name.removeprefix("APP"))
            segment = bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2, "big") + content
            if (found := data.find(segment, at, pixels_at)) < 0:
                return None
            kept.append(data[at:found])
            at = found + len(segment)
    return b"".join([*kept, data[at : end + 2]])


def scaled_jpeg(data: bytes, longest_side: int) -> bytes:
    with opened(data) as stored:
        full_size = stored.size
        share = min(1, longest_side / max(full_size))
        # A JPEG is decoded at a half, a quarter or an eighth of its size, where that is still large enough.
        stored.draft(None, tuple(math.ceil(side * share) for side in full_size))
        # What is then left to do is under a halving, which the cheaper filter does as well.
        resampling = Image.Resampling.LANCZOS if stored.size == full_size else Image.Resampling.HAMMING
        image = upright_rgb(stored, in_place=True)
    image.thumbnail((longest_side, longest_side), resampling)
    return file_bytes(image.copy(), "JPEG", quality=90)  # a copy has nothing of the file but its pixels


def opened(data: bytes, as_file: type[io.BytesIO] = io.BytesIO) -> Any:
    if data[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(as_file(data))


def upright_rgb(image: Any, in_place: bool = False) -> Image.Image:
    """Returns the pixels as a viewer shows them: upright, in 8-bit RGB, on white, with no metadata.

    With `in_place`, the image itself may be returned.
    """
    image = ImageOps.exif_transpose(image, in_place=cast(Any, in_place)) or image
    if image.mode != "RGB" or image.has_transparency_data:
        image = _as_rgb(image)
    image.info = {}
    return cast(Image.Image, image)


def _as_rgb(stored: Any) -> Image.Image:
    """Converts in strips, since each step makes a copy."""
    image = Image.new("RGB", stored.size)
    rows = max(1, _STRIP_PIXELS // stored.width)
    white = _white_of(stored)
    for top in range(0, stored.height, rows):
        strip = stored.crop((0, top, stored.width, min(stored.height, top + rows)))
        if white:  # Pillow would clip these greys to white, or round them to black
            strip = strip.convert("F").point(lambda grey: grey * 256 / white).convert("L")
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        image.paste(strip.convert("RGB"), (0, top))
    return image


def _white_of(image: Any) -> float | None:
    """Returns the value of white for greys in more than 8 bits: the top of the narrowest range that holds them."""
    if image.mode.startswith("I;16"):
        return 2**16
    if image.mode not in ("I", "F"):
        return None
    brightest: float = image.getextrema()[1]
    for top in (1, 2**8, 2**16):
        if top / 2**8 < brightest <= top:
            return top
    return brightest if brightest > 0 else 1


def as_png(image: Any) -> bytes:
    """Returns the bytes that stand for a Pillow image."""
    return file_bytes(upright_rgb(image), "PNG", compress_level=1)


def file_bytes(image: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()
