"""The value of one cell. All here raise ValueError with the cause and the remedy."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

_TOKEN = re.compile(
    r"""(?P<wrapper>,\s*(?:dtype|shape)=(?:\([^)]*\)|[^,)]+)|[A-Za-z_][\w.]*(?=\())
    |(?P<value>[bu]?'(?:[^'\\]|\\.)*'|[bu]?"(?:[^"\\]|\\.)*"|<NA>|[-+\w.]+)
    |\S""",
    re.VERBOSE,
)
_LISTING = re.compile(r"""\s*(\[\s*["'{]|[({]('[^']*'|"[^"]*"),|\{'[^']*'\}|array\(\[|\[np\.)""")
_CONSTANTS = dict.fromkeys(["nan", "NaN", "null", "<NA>"], "None") | {"true": "True", "false": "False"}
_CONSTANTS |= {"np.True_": "True", "np.False_": "False"}
_FLAGS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0", "", "nan"], False)


@dataclass(frozen=True, slots=True)
class BadCell:
    """A spreadsheet's cell that has no value. It makes a bad row where the column is used."""

    fault: str

    def __str__(self) -> str:
        return self.fault


def quoted(value: Any) -> str:
    """A short piece of a value, for a message."""
    text = value if isinstance(value, str) else json.dumps(value, default=repr, ensure_ascii=False)
    piece = text if len(text) <= 60 else f"{text[:57]}..."
    return repr(piece) if isinstance(value, str) else piece


def text_of(value: Any, column: str) -> str:
    if isinstance(value, BadCell):
        raise ValueError(value.fault)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{column} must be text, not {quoted(value)}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "" if value is None or value != value else str(value).strip()  # NaN is pandas' empty cell
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise ValueError(f"{column} holds half of a Unicode character. Retype it.")
    return text


def flag_of(value: Any) -> bool | None:
    """None for what is neither true nor false. An empty cell is false."""
    return value is not None and _FLAGS.get(re.sub(r"(?<=\d)\.0+$", "", str(value).strip().lower()))


def is_listing(cell: Any) -> bool:
    """Whether the cell is the text of a list, a tuple, a set or an array of strings."""
    if not isinstance(cell, str):
        return False
    return bool(_LISTING.match(cell)) and cell.rstrip().endswith(("]", ")", "}"))


def cell_value(cell: Any, column: str) -> Any:
    """A list or an object. A CSV cell holds it as JSON, or as Python, pandas, NumPy or Arrow print it."""
    if isinstance(cell, BadCell):
        raise ValueError(cell.fault)
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            return _with_lists(ast.literal_eval(_as_literal(cell)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            cause = "was cut short when it was written" if "..." in cell.split() else "is no list"
            raise ValueError(f"{column} is {quoted(cell)}, which {cause}. Write it as a JSON list.") from None


def _as_literal(cell: str) -> str:
    """With the commas that NumPy leaves out, and without its `array(...)` and `np.str_(...)`."""
    parts, after_value = [], False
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


def _with_lists(value: Any) -> Any:
    if isinstance(value, set):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [_with_lists(one) for one in value]
    if isinstance(value, dict):
        return {str(name): _with_lists(one) for name, one in value.items()}
    return value
