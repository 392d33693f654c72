"""Pictures: named by the hash of their bytes, and decoded only when a model needs the pixels.

The Python export carries this file's code along, so Pillow is imported only where an image is decoded.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Union

from evaluate.data.portable import as_png, opened, upright_rgb
from evaluate.errors import UserError
from evaluate.files import digest

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 200_000_000
_ORIENTATION = 0x0112

ImageInput = Union["Image.Image", bytes, str, os.PathLike[str], IO[bytes]]


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file or its bytes. A file's `digest` is empty until it has been checked."""

    source: Path | bytes
    digest: str = ""
    size: tuple[int, int] = field(default=(0, 0), compare=False)
    """Width and height as stored, once it has been checked."""
    orientation: int = field(default=1, compare=False)
    """EXIF's number for the turn that makes it upright."""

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
        try:
            with opened(data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                size = image.size
                orientation = (
                    image.getexif().get(_ORIENTATION, 1) if image.format != "PNG" or "exif" in image.info else 1
                )
                if image.format == "PNG":
                    image.verify()
                else:
                    image.draft("L", (32, 32))  # a JPEG is read to its end, at an eighth of its size
                    image.load()
        except Image.DecompressionBombError:
            raise UserError(f"image {self.name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            cause = "not an image format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UserError(f"image {self.name} is unreadable ({cause}). Replace it or remove its rows.") from None
        return Picture(self.source, digest(data), size, orientation)

    def embedded(self) -> "Picture":
        """The same picture, usable on a machine that does not have the file."""
        return replace(self, source=self.read())

    def open(self) -> "Image.Image":
        """The pixels as a viewer shows them."""
        with opened(self.read()) as image:
            upright: Image.Image = upright_rgb(image)
        return upright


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
