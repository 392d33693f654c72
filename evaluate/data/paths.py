"""Finds the file that a row names, and keeps it inside the image folder."""

import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from evaluate.data.images import Picture
from evaluate.files import digest, write_atomically


class ImageFolder:
    def __init__(self, folder: Path, cache_dir: Path, allow_outside: bool) -> None:
        self.folder, self._cache_dir, self._allow_outside = folder.absolute(), cache_dir, allow_outside
        self._root = os.path.join(os.path.realpath(folder), "")
        self._found: dict[str, Picture] = {}

    def picture(self, name: str) -> Picture:
        if name not in self._found:
            self._found[name] = Picture(self.path(name))
        return self._found[name]

    def path(self, name: str) -> Path:
        """Raises ValueError if it leads outside, since the file may be sent to an endpoint."""
        name = name.replace("\\", "/")
        if re.match(r"[a-z]+://", name):
            raise ValueError(f"image is the address {name[:80]}. Download it, and give the file's path.")
        spellings = [name]
        if not name.isascii():  # macOS stores accents apart from their letters
            spellings += [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
        if re.match(r"[A-Za-z]:/", name) and os.name != "nt":  # from another machine, so only its end can be here
            spellings += [name.split("/", count)[-1] for count in range(1, name.count("/") + 1)]
        if not os.path.splitext(name)[1]:  # as in Winoground
            spellings += [name + ending for ending in (".png", ".jpg", ".jpeg", ".webp")]
        if len(spellings) > 1:
            name = next((one for one in spellings if os.path.isfile(self.folder / one)), name)
        path = self.folder / name
        if not self._allow_outside and not os.path.realpath(path).startswith(self._root):
            raise ValueError(
                f"{name} leads outside the image folder {self.folder}. Set data.images to a folder that holds it, or "
                "data.allow_outside=true."
            )
        return path

    def unpacked(self, data: bytes, name: Any) -> Picture:
        """An image from inside a data file, as a file of the cache, so that rows need not carry their bytes."""
        base = re.sub(r"[^\w.-]", "_", Path(str(name or "")).name)[-100:].strip(".") or "image"
        file = self._cache_dir.absolute() / "unpacked" / digest(data)[:24] / base
        if not file.exists():
            write_atomically(file, data)
        return Picture(file)
