"""Reads the value of one cell, as a file or a program holds it.

What reads a cell raises ValueError with the cause and the remedy.
"""

import ast
import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from evaluate.data.images import as_png, bytes_of

_TOKEN = re.compile(
    r"""(?P<wrapper>,\s*(?:dtype|shape)=(?:\([^)]*\)|[^,)]+)|[A-Za-z_][\w.]*(?=\())
    |(?P<value>[bu]?'(?:[^'\\]|\\.)*'|[bu]?"(?:[^"\\]|\\.)*"|<NA>|[-+\w.]+)
    |\S""",
    re.VERBOSE,
)
"""This splits a list as NumPy or pandas print it. A wrapper is a part such as `array` or `dtype=object`."""
_LISTING = re.compile(r"""\s*(\[\s*["'{]|[({]('[^']*'|"[^"]*"),|\{'[^']*'\}|array\(\[|\[np\.)""")


"""A printed list, tuple, set or array of strings begins like this."""
_CONSTANTS = {
    "nan": "None",
    "NaN": "None",
    "null": "None",
    "<NA>": "None",
    "true": "True",
    "false": "False",
    "np.True_": "True",
    "np.False_": "False",
}
_FLAGS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0", "", "nan"], False)
_LONGEST_QUOTE = 60


@dataclass(frozen=True, slots=True)
class BadCell:
    """A spreadsheet's cell that shows an error. It makes a bad row where the column is used."""

    stored: str
    fault: str

    def __str__(self) -> str:
        return self.stored


def quoted(value: Any) -> str:
    """Returns a short piece of a value, for a message."""
    if isinstance(value, str):
        return repr(_opening_of(value))
    return _opening_of(json.dumps(value, default=repr, ensure_ascii=False))


def _opening_of(text: str) -> str:
    if len(text) <= _LONGEST_QUOTE:
        return text
    return text[: _LONGEST_QUOTE - len("...")] + "..."


def is_nan(value: Any) -> bool:
    """pandas has NaN in an empty cell. It is the one value that differs from itself."""
    return bool(value != value)


def text_of(value: Any, column: str) -> str:
    """Returns the cell as stripped text. A whole number has no decimals, and an empty cell gives ""."""
    if isinstance(value, BadCell):
        raise ValueError(value.fault)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column} must be text, not {quoted(value)}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or is_nan(value):
        return ""
    text = str(value).strip()
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise ValueError(f"{column} holds half of a Unicode character. Retype it.")
    return text


def flag_of(value: Any) -> bool | None:
    """Returns None for what is neither true nor false. An empty cell is false."""
    if value is None:
        return False
    word = str(value).strip().lower()
    return _FLAGS.get(re.sub(r"(?<=\d)\.0+$", "", word))  # a spreadsheet writes 1 as 1.0


def is_listing(cell: Any) -> bool:
    """Whether the cell is the text of a list, a tuple, a set or an array of strings."""
    if not isinstance(cell, str):
        return False
    return bool(_LISTING.match(cell)) and cell.rstrip().endswith(("]", ")", "}"))


def cell_value(cell: Any, column: str) -> Any:
    """Returns the list or object in a cell. A CSV holds it as JSON, or as Python, pandas, NumPy or Arrow print it."""
    if isinstance(cell, BadCell):
        raise ValueError(cell.fault)
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return _printed_value(cell, column)


def _printed_value(cell: str, column: str) -> Any:
    try:
        return plain_value(ast.literal_eval(_as_literal(cell)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        cause = "was cut short when it was written" if "..." in cell.split() else "is no list"
        raise ValueError(f"{column} is {quoted(cell)}, which {cause}. Write it as a JSON list.") from None


def _as_literal(cell: str) -> str:
    """Adds the commas that NumPy leaves out, and removes its `array(...)` and `np.str_(...)`."""
    parts = []
    after_value = False
    for token in _TOKEN.finditer(cell):
        text = token[0]
        if text == "...":
            raise ValueError("an array that was printed in part")
        if token["wrapper"]:
            continue
        if after_value and (token["value"] or text in "[({"):
            parts.append(",")
        parts.append(_CONSTANTS.get(text, text))
        after_value = bool(token["value"]) or text in "])}"
    return "".join(parts)


def plain_value(value: Any, image_bytes: Callable[[Any], bytes] = bytes_of) -> Any:
    """Converts what a program holds into what a file would give: lists, dicts, paths as text, and images as bytes."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3:
        return as_png(Image.fromarray(value))
    if isinstance(value, np.floating):
        value = float(str(value))  # 0.1 in 32 bits stays 0.1
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain_value(one, image_bytes) for name, one in value.items()}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [plain_value(one, image_bytes) for one in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Image.Image | bytearray | memoryview) or hasattr(value, "read"):
        return image_bytes(value)
    is_missing = type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and np.isnan(value))
    return None if is_missing else value
