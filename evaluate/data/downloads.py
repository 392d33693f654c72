"""Fetches an image from the web, for a user who has allowed it."""

import http.client
import string
import time
import urllib.parse
import urllib.request
from pathlib import Path

from evaluate.data.images import MAX_FILE_BYTES, Picture
from evaluate.errors import UserError
from evaluate.files import write_atomically

_SILENT_SECONDS = 30
_MOST_SECONDS = 300


def without_secrets(url: str) -> str:
    """For a message. A query often holds a signature."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"[:100]


def fetch(url: str, file: Path) -> None:
    """Writes the file, once it is known to be an image within the limits."""
    try:
        data = _download(url)
        Picture(data).checked()
    except (OSError, ValueError, http.client.HTTPException, UserError) as error:
        cause = str(error).replace("image the embedded image", "it").partition(". ")[0][:100]
        raise UserError(
            f"image {without_secrets(url)} cannot be fetched ({cause}). Correct the address, or remove its rows."
        ) from None
    write_atomically(file, data)


def _download(url: str) -> bytes:
    data, deadline = bytearray(), time.monotonic() + _MOST_SECONDS
    request = urllib.request.Request(
        urllib.parse.quote(url, safe=string.punctuation), headers={"User-Agent": "visual-o1"}
    )
    with urllib.request.urlopen(request, timeout=_SILENT_SECONDS) as response:
        announced = int(response.headers.get("Content-Length") or 0)
        while max(announced, len(data)) <= MAX_FILE_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"it takes over {_MOST_SECONDS} s")
            if not (chunk := response.read1(1 << 20)):
                return bytes(data)
            data += chunk
    raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
