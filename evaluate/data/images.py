"""Pictures: named by the hash of their bytes, and decoded only when a model needs the pixels."""

import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from evaluate.errors import UserError
from evaluate.files import digest

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 200_000_000

ImageInput = Image.Image | bytes | str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Picture:
    """An image file or its bytes. `digest` is empty until the bytes have been checked."""

    source: Path | bytes
    digest: str = ""

    @classmethod
    def of(cls, image: "ImageInput | Picture") -> "Picture":
        """A checked picture from whatever an application holds."""
        if isinstance(image, Picture):
            return image if image.digest else image.checked()
        if isinstance(image, Image.Image):
            buffer = io.BytesIO()
            _upright_rgb(image).save(buffer, "PNG", compress_level=1)
            return cls(buffer.getvalue(), digest(buffer.getvalue()))
        return cls(image if isinstance(image, bytes) else Path(image)).checked()

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "the embedded image"

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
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
        data = self.read()
        try:
            with _open(data) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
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
        return Picture(self.source, digest(data))

    def embedded(self) -> "Picture":
        """The same picture, usable on a machine that does not have the file."""
        return Picture(self.read(), self.digest)

    def open(self) -> Image.Image:
        """The pixels as a viewer shows them: upright, in 8-bit RGB, on white, with no metadata."""
        with _open(self.read()) as image:
            return _upright_rgb(image)

    def jpeg(self, longest_side: int, quality: int = 90) -> bytes:
        image = self.open()
        image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=quality)
        return buffer.getvalue()


@functools.cache
def _register_heif() -> None:
    import pillow_heif

    pillow_heif.register_heif_opener()


def _open(data: bytes) -> Image.Image:
    if data[4:8] == b"ftyp":
        _register_heif()
    return Image.open(io.BytesIO(data))


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image
