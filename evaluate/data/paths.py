"""Finds the image that a row names: inside the image folder or, for a user who has allowed it, on the web."""

import base64
import os
import re
import time
import unicodedata
import urllib.parse
import urllib.request
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.cells import cell_value, is_listing, quoted, text_of
from evaluate.data.images import MAX_FILE_BYTES, Picture
from evaluate.data.pages import pictures_of, rendered_pages
from evaluate.errors import UserError
from evaluate.files import digest, write_atomically

_SILENT_SECONDS = 30
_MOST_SECONDS = 300
_HEADERS = {"User-Agent": "visual-o1"}
# The folders of the cache, for images from inside a data file, from the web, and at a smaller size.
_UNPACKED = "unpacked"
_FETCHED = "fetched"
_SCALED = "scaled"
_BARE_IMAGE = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|JVBERi|SUkqA)[A-Za-z0-9+/]{40}")
_LONGEST_PATH = 1000
_ENDINGS = {b"\xff\xd8": ".jpg", b"\x89PNG": ".png", b"GIF8": ".gif", b"RIFF": ".webp", b"%PDF": ".pdf"}


def without_secrets(url: str) -> str:
    """Shortens an address for a message, leaving out its password and its query, which often holds a signature."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"[:100]


def fetch(url: str, file: Path) -> None:
    """Writes the file, once it is known to be an image within the limits."""
    import httpx2

    data = bytearray()
    deadline = time.monotonic() + _MOST_SECONDS
    try:
        with httpx2.stream("GET", url, headers=_HEADERS, timeout=_SILENT_SECONDS, follow_redirects=True) as response:
            announced = int(response.raise_for_status().headers.get("Content-Length") or 0)
            for chunk in response.iter_bytes():
                data += chunk
                if max(announced, len(data)) > MAX_FILE_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes, or takes over {_MOST_SECONDS} s")
        pictures_of(bytes(data))
    except (ValueError, httpx2.HTTPError, httpx2.InvalidURL, UserError) as error:
        cause = re.split(r"\. | for url", str(error).replace("image the embedded image", "it"))[0][:100]
        remedy = "Correct the address, or remove its rows."
        raise UserError(f"image {without_secrets(url)} cannot be fetched ({cause}). {remedy}") from None
    write_atomically(file, bytes(data))


class ImageFolder:
    """Turns the cells that name images into pictures. Its methods raise ValueError with the cause and the remedy."""

    def __init__(self, folder: Path, cache_dir: Path, allow_outside: bool, may_fetch: bool = False) -> None:
        self.folder = folder.absolute()
        self._cache_dir = cache_dir.absolute()
        self._allow_outside = allow_outside
        self._may_fetch = may_fetch
        roots = (folder, cache_dir / _UNPACKED, cache_dir / _FETCHED)
        self._roots = tuple(os.path.join(os.path.realpath(root), "") for root in roots)
        self._found: dict[str, Picture] = {}
        self._addresses: dict[Picture, str] = {}

    def at(self, folder: Path) -> "ImageFolder":
        """Returns the like for a second file's folder. What that one has to fetch, this one's `checked` fetches."""
        other = ImageFolder(folder, self._cache_dir, self._allow_outside, self._may_fetch)
        other._addresses = self._addresses
        return other

    def label(self, picture: Picture) -> str:
        """Returns what two files call the same image: its file's name, with its hash if it was embedded without one."""
        path = Path(picture.name)
        is_nameless = path.stem == "image" and path.is_relative_to(self._cache_dir)
        return path.parent.name if is_nameless else path.name

    def pictures(self, cell: Any) -> tuple[Picture, ...]:
        """Reads a name, bytes alone or as Hugging Face's Parquet files hold them, or a list of these."""
        if is_listing(cell) or (isinstance(cell, str) and cell.strip() == "[]"):
            cell = cell_value(cell, "image")
        pictures = []
        for one in cell if isinstance(cell, list) else [cell]:
            if isinstance(one, Picture):
                pictures.append(one)
            elif isinstance(one, bytes):
                pictures.append(unpacked(self._cache_dir, one, None))
            elif isinstance(one, dict) and isinstance(one.get("bytes"), bytes):
                pictures.append(unpacked(self._cache_dir, one["bytes"], one.get("path")))
            else:
                path = one.get("path", one) if isinstance(one, dict) else one
                if name := text_of(path, "image"):
                    pictures.append(self.picture(name))
        return tuple(pictures)

    def picture(self, name: str) -> Picture:
        """Reads a path, a data: URL, bare base64, or a web address, whose file is not there until `checked`."""
        if _BARE_IMAGE.match(name):
            name = f"data:;base64,{name}"
        if name[:5].lower() == "data:":
            data = _decoded(name)
            ending = next((ending for start, ending in _ENDINGS.items() if data.startswith(start)), "")
            return unpacked(self._cache_dir, data, f"image{ending}")
        if name not in self._found:
            is_on_the_web = re.match(r"(?i)https?://", name)
            self._found[name] = self._to_be_fetched(name) if is_on_the_web else Picture(self.path(name))
        return self._found[name]

    def _to_be_fetched(self, url: str) -> Picture:
        if not self._may_fetch:
            remedy = "Set data.fetch_images=true to download it, or give a file's path."
            raise ValueError(f"image is the address {without_secrets(url)}. {remedy}")
        picture = Picture(self._cache_dir / _FETCHED / digest(url)[:24] / _file_name(url.partition("?")[0]))
        self._addresses[picture] = url
        return picture

    def checked(self, picture: Picture) -> tuple[Picture, ...]:
        """Returns the photo, or a document's pages.

        It is fetched first, unless an earlier run did. Raises UserError.
        """
        if self._may_fetch and picture in self._addresses and not os.path.exists(picture.name):
            fetch(self._addresses[picture], Path(picture.name))
        stem = Path(picture.name).stem
        pages = []
        for number, content in enumerate(rendered_pages(picture), 1):
            pages.append(replace(unpacked(self._cache_dir, content, f"{stem}-page-{number}.png"), page=number))
        return tuple(Picture.of(replace(one, copies=self._cache_dir / _SCALED)) for one in pages or [picture])

    def path(self, name: str) -> Path:
        """Finds the file with that name. One outside the folder is refused, since it may be sent to an endpoint."""
        if len(name) > _LONGEST_PATH:
            raise ValueError(f"image is {quoted(name)}, which is too long for a path. Give a path or a data: URL.")
        if name.startswith("file://"):
            name = re.sub(r"^/(?=[A-Za-z]:)", "", urllib.parse.unquote(name.removeprefix("file://")))
        name = name.replace("\\", "/")
        if re.match(r"[a-z][a-z0-9]+://", name):
            raise ValueError(f"image is the address {without_secrets(name)}. Download it, and give the file's path.")
        spellings = _spellings(name)
        if len(spellings) > 1:
            name = next((one for one in spellings if os.path.isfile(self.folder / one)), name)
        path = self.folder / (os.path.expanduser(name) if name.startswith("~/") else name)
        if not self._allow_outside and not os.path.realpath(path).startswith(self._roots):
            raise ValueError(
                f"{name} leads outside the image folder {self.folder}. Set data.images to a folder that holds it, or "
                "data.allow_outside=true."
            )
        return path


def _spellings(name: str) -> list[str]:
    """Lists the names under which the file may be stored, the given one first."""
    spellings = [name]
    if not name.isascii():  # macOS stores accents apart from their letters
        spellings += [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    if re.match(r"[A-Za-z]:/", name) and os.name != "nt":  # from another machine, so only its end can be here
        spellings += [name.split("/", count)[-1] for count in range(1, name.count("/") + 1)]
    if not os.path.splitext(name)[1]:  # as in Winoground
        spellings += [name + ending for ending in (".png", ".jpg", ".jpeg", ".webp")]
    return spellings


def unpacked(cache_dir: Path, data: bytes, name: Any) -> Picture:
    """Returns an image from inside a data file, as a file of the cache, so that rows need not carry their bytes."""
    file = cache_dir.absolute() / _UNPACKED / digest(data)[:24] / _file_name(str(name or ""))
    if not file.exists():
        write_atomically(file, data)
    return Picture(file)


def images_beside(file: Path, first: Any) -> Path:
    """Returns the folder that a file's image paths start from: its own, or images/ beside its folder data/."""
    beside = file.parent / ".." / "images"
    if file.absolute().parent.name != "data" or not isinstance(first, str) or os.path.isfile(file.parent / first):
        return file.parent
    return beside if os.path.isfile(beside / first) else file.parent


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(name).name)[-100:].strip(".") or "image"


def _decoded(url: str) -> bytes:
    head, _, body = url.partition(",")
    if len(body) * 3 // 4 > MAX_FILE_BYTES:
        raise ValueError(f"an image's data: URL is over {MAX_FILE_BYTES:,} bytes. Scale it down.")
    if not head.lower().endswith(";base64"):
        return urllib.parse.unquote_to_bytes(body)
    try:
        bare = "".join(urllib.parse.unquote(body).split()).rstrip("=")
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars="-_", validate=True)
    except ValueError:
        raise ValueError(f"an image's data: URL, {quoted(url)}, is not valid base64. Log it whole.") from None
