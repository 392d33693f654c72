"""Pictures: named by the hash of their bytes, and decoded only when a model needs the pixels.

The Python export carries this file's code along, so Pillow is imported only where an image is decoded.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Union

from evaluate.data.portable import ORIENTATION, as_address, as_png, data_url, opened, scaled_jpeg, upright_rgb
from evaluate.errors import UserError
from evaluate.files import digest, write_atomically

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 200_000_000
_PREVIEW_SIDE = 1024
"""What an endpoint gets by default, so that one copy serves both."""

ImageInput = Union["Image.Image", bytes, str, os.PathLike[str], IO[bytes]]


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

    def __post_init__(self) -> None:
        if isinstance(self.source, bytes) and not self.digest:
            object.__setattr__(self, "digest", digest(self.source))

    @classmethod
    def of(cls, image: "ImageInput | Picture") -> "Picture":
        """A checked picture from whatever an application holds."""
        if isinstance(image, Picture):
            return image if image.digest and image.size != (0, 0) else image.checked()
        if isinstance(image, str | os.PathLike):
            return cls(Path(image)).checked()
        if isinstance(image, bytes | bytearray | memoryview):
            return cls(bytes(image)).checked()
        if hasattr(image, "read"):
            return cls(file_bytes(image)).checked()
        if hasattr(image, "getexif"):
            return cls(as_png(image)).checked()
        raise UserError(f"An image cannot be of the type {type(image).__name__}. Pass a path, bytes or a Pillow image.")

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "the embedded image"

    def read(self) -> bytes:
        """The bytes that `digest` names. Other bytes would have their replies cached under the wrong hash."""
        data = self._stored()
        if isinstance(self.source, Path) and self.digest and digest(data) != self.digest:
            raise UserError(f"image {self.name} changed after it was read. Put it back, or start a new run.")
        return data

    def _stored(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            if self.source.exists() and not self.source.is_file():
                raise UserError(f"image {self.name} is not a file. Correct the path.")
            if self.source.stat().st_size > MAX_FILE_BYTES:
                raise UserError(f"{self.name} is over {MAX_FILE_BYTES:,} bytes. Scale it down.")
            return self.source.read_bytes()
        except FileNotFoundError:
            raise UserError(
                f"image {self.name} does not exist. Correct the path, or set data.images to the images' folder."
            ) from None
        except (OSError, ValueError) as error:
            raise UserError(f"image {self.name} cannot be read ({error}). Correct the path.") from None

    def checked(self) -> "Picture":
        """This picture with its digest, once it is known to decode."""
        from PIL import Image

        data = self.read()
        named = replace(self, digest=digest(data))
        try:
            with opened(data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                size = image.size
                orientation = (
                    image.getexif().get(ORIENTATION, 1) if image.format != "PNG" or "exif" in image.info else 1
                )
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
        """The same picture, usable on a machine that does not have the file."""
        return replace(self, source=self.read())

    def open(self) -> "Image.Image":
        """The pixels as a viewer shows them."""
        with opened(self.read()) as image:
            upright: Image.Image = upright_rgb(image, in_place=True)
        return upright

    def preview(self) -> "Image.Image":
        """As `open`, but a large photo comes at a size that is enough for a report."""
        if max(self.size) <= _PREVIEW_SIDE:
            return self.open()
        return Picture(self._scaled(_PREVIEW_SIDE)).open()

    def address(self, longest_side: int) -> str:
        """The data: URL that an endpoint gets."""
        if max(self.size) <= longest_side:
            return data_url(self.read(), longest_side)
        return as_address(self._scaled(longest_side))

    def _scaled(self, longest_side: int) -> bytes:
        if self.copies is None:
            return scaled_jpeg(self.read(), longest_side)
        file = self.copies / self.digest / f"{longest_side}.jpg"
        if not file.exists():
            write_atomically(file, scaled_jpeg(self.read(), longest_side))
        return file.read_bytes()


def file_bytes(file: Any) -> bytes:
    """All that an open binary file holds. One that can seek is left at the position that it had."""
    if hasattr(file, "seekable") and file.seekable():
        position = file.tell()
        file.seek(0)
        data = file.read(MAX_FILE_BYTES + 1)
        file.seek(position)
    else:
        data = file.read()
    if not isinstance(data, bytes):
        raise UserError('An image file is open as text. Open it with "rb".')
    if len(data) > MAX_FILE_BYTES:
        raise UserError(f"An image file is over {MAX_FILE_BYTES:,} bytes. Scale it down.")
    return data
