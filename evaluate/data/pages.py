"""Turns a PDF, or a TIFF of several pages, into that many pictures."""

import os
import threading
from pathlib import Path

from PIL import Image, ImageSequence

from evaluate.data.images import MAX_PIXELS, ImageInput, Picture, as_png, bytes_of, opened
from evaluate.errors import UserError

MAX_PAGES = 20
"""Each page is an image in every request, and few services take more than that."""
_DOTS_PER_POINT = 150 / 72
_LONGEST_SIDE = 2000
"""A page is rendered at 150 dots an inch, unless its longest side would then have more pixels than this."""
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE_TYPE = 254
"""A TIFF tag, whose lowest bit marks a thumbnail of another page."""
_PDFIUM = threading.Lock()
"""That library may be used by only one thread at a time."""


class TooManyPages(UserError):
    """A document is past `MAX_PAGES`."""


def pictures_of(image: ImageInput | Picture) -> tuple[Picture, ...]:
    """Returns checked pictures of whatever an application holds: one for a photo, or one for each page."""
    if isinstance(image, str | os.PathLike):
        image = Picture(Path(os.path.expanduser(image)))
    elif not isinstance(image, Picture):
        image = Picture(bytes_of(image))
    pages = [Picture(page) for page in rendered_pages(image)]
    return tuple(map(Picture.of, pages or [image]))


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip().startswith(b"%PDF-")


def rendered_pages(picture: Picture) -> list[bytes]:
    """Renders each page as a PNG. There are none for a file that is one image already."""
    if picture.size != (0, 0):  # it has been checked as one
        return []
    data = picture.read()
    if is_pdf(data):
        return _pdf_pages(picture.name, data)
    return _tiff_pages(picture.name, data) if data.startswith(_TIFF_MARKS) else []


def _check_count(name: str, count: int) -> None:
    if count > MAX_PAGES:
        raise TooManyPages(f"{name} has more than {MAX_PAGES} pages. Split it, or keep only the pages that matter.")


def _pdf_pages(name: str, data: bytes) -> list[bytes]:
    import pypdfium2

    try:
        with _PDFIUM, pypdfium2.PdfDocument(data) as document:
            document.init_forms()  # or else what was typed into a form would not show
            _check_count(name, len(document))
            pages = []
            for page in document:
                scale = min(_DOTS_PER_POINT, _LONGEST_SIDE / max(page.get_size()))
                bitmap = page.render(scale=scale)
                pages.append(as_png(bitmap.to_pil()))
                bitmap.close()  # while this thread holds the lock
            return pages
    except pypdfium2.PdfiumError as error:
        raise UserError(f"{name} is an unreadable PDF ({error}). Save it again, without a password.") from None


def _tiff_pages(name: str, data: bytes) -> list[bytes]:
    try:
        with opened(data) as document:
            if not document.is_animated:  # which is Pillow's word for having more than one frame
                return []
            pages: list[bytes] = []
            for frame in ImageSequence.Iterator(document):
                if frame.getexif().get(_SUBFILE_TYPE, 0) & 1:
                    continue
                _check_count(name, len(pages) + 1)
                if frame.width * frame.height > MAX_PIXELS:
                    raise Image.DecompressionBombError(f"a page has over {MAX_PIXELS:,} pixels")
                pages.append(as_png(frame))
            return pages
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, Image.DecompressionBombError) as error:
        raise UserError(f"image {name} is unreadable ({error}). Replace it or remove its rows.") from None
