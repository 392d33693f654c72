"""Writes that leave either the old file or the whole new one, and stable hashes."""

import hashlib
import json
import os
import uuid
from itertools import count
from pathlib import Path
from typing import Any


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def set_aside(path: Path) -> Path:
    """Moves the file to the first free name such as notes.1.txt, and returns that."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n"


def json_lines(rows: Any) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def digest(value: Any) -> str:
    """SHA-256 of bytes, or of a JSON value whatever the order of its keys."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()
