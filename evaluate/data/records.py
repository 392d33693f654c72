"""Rows and cells as a file or a program holds them, before a task reads them, and how their faults are listed.

What reads a cell raises ValueError with the cause and the remedy.
"""

import ast
import functools
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from evaluate.data.class_labels import with_class_names
from evaluate.data.images import as_png, bytes_of
from evaluate.errors import UserError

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
IN_MEMORY = Path("<rows>")
"""Stands where a file would, for rows that a program passed."""
MAX_ROW = 5_000_000
"""Characters in a row of a text file."""
TOO_LONG = f"the row has over {MAX_ROW:,} characters. Keep images in files of their own."
_EMBEDDED = re.compile(r"(base64,|/9j/|iVBORw0KGgo|R0lGOD|UklGR|JVBERi|SUkqA)[\w+/=%\\-]+")
_KINDS_SHOWN = 50
_LISTED_APART = 3
_PARTICULARS = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|\S*[\d/\\]\S*|The row has: .*""")
"""What differs between rows with the same fault: values, numbers and paths."""

Columns = Mapping[str, str]
"""The user's name for each of our columns."""
_KINDS = "a list of dicts, a pandas DataFrame or a Hugging Face Dataset"


@dataclass(frozen=True, slots=True)
class BadCell:
    """A spreadsheet's cell that shows an error. It makes a bad row where the column is used."""

    stored: str
    fault: str

    def __str__(self) -> str:
        return self.stored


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
            return plain_value(ast.literal_eval(_as_literal(cell)))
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


def plain_value(value: Any, image_bytes: Callable[[Any], bytes] = bytes_of) -> Any:
    """What a program holds, as a file would give it: lists, dicts, paths as text, and images as their bytes."""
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


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Such as "line 7"."""
    fields: dict[str, Any]
    problem: str = ""
    """Why the row could not be parsed, so that it can be listed with the other bad rows."""
    setting: Any = None
    """What the task's reader found for the row in other files."""
    number: int = 0
    """Its place among the requests of a log, of which some may be left out."""


@dataclass(frozen=True, slots=True)
class Table:
    """Records in our own layout, and the folder that their image paths start from."""

    file: Path
    records: list[Record]
    images: Path


@dataclass(eq=False)
class Reading(dict[str, str]):
    """The `Columns` that `load` gives a task's reader, with what else `read_records` must know of the source."""

    sheet: str | None = None
    encoding: str | None = None
    split: str = "all"
    """Shards of other splits need not be read."""
    cache_dir: Path | None = None
    """Where a Parquet file's images go as it is read, so that it need not fit in memory."""
    in_memory: Sequence[Record] = ()


def is_too_long(line: str) -> bool:
    """Images do not count, since they have a limit of their own."""
    return len(line) > MAX_ROW and len(_EMBEDDED.sub("", line)) > MAX_ROW


def to_record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'not an object. Write each row as {"image": ..., "instruction": ...}.')
    fields = {column_name(name): cell for name, cell in value.items()}
    if len(fields) < len(value):
        names = [column_name(name) for name in value]
        twice = next(name for name in names if names.count(name) > 1)
        if len({repr(cell) for name, cell in value.items() if column_name(name) == twice}) > 1:
            return Record(place, {}, f"the column {twice} appears twice, in two spellings. Rename or remove one.")
    return Record(place, fields)


def item_records(items: Iterable[Any]) -> list[Record]:
    return [to_record(f"item {number}", item) for number, item in enumerate(items, 1)]


@functools.lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    return unicodedata.normalize("NFKC", re.sub("[\ufeff\u200b-\u200f]", "", name)).strip().lower()


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shortened(name, 60) for name in names[:most]) + more


def shortened(text: str, most: int) -> str:
    """With its middle left out, if it is longer than that."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


def refuse(file: Path, problems: list[str]) -> None:
    """List all faults at once, each given as "place: fault". One that many rows share is said once."""
    if not problems:
        return
    kinds: dict[str, list[tuple[str, str]]] = {}
    for problem in problems:
        place, _, fault = problem.partition(": ")
        fault = shortened(re.sub(r"\S{300,}", lambda word: shortened(word[0], 100), fault), 1000)
        kinds.setdefault(_PARTICULARS.sub("", fault), []).append((shortened(place, 100), fault))
    lines = []
    for rows in list(kinds.values())[:_KINDS_SHOWN]:
        if len(rows) <= _LISTED_APART and len({fault for _, fault in rows}) == len(rows):
            lines += [f"{place}: {fault}" for place, fault in rows]
        else:
            lines += [": ".join(rows[0]), f"  Likewise: {listed([place for place, _ in rows[1:]], 20)}."]
    if len(kinds) > _KINDS_SHOWN:
        lines.append(f"... and {len(kinds) - _KINDS_SHOWN} more kinds")
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    raise UserError("\n  ".join([f"{file} has {count}:", *lines]))


def records_of(rows: Iterable[Any]) -> list[Record]:
    """A record for each row, with images as paths or bytes. The rows and their cells are left as they are."""
    records, images = [], dict[int, tuple[Any, bytes]]()

    def read_once(image: Any) -> bytes:
        if id(image) not in images:
            images[id(image)] = image, bytes_of(image)  # held, so that no other object takes its id
        return images[id(image)][1]

    for index, row in enumerate(_each_row(rows)):
        place = f"row {index + 1} (index {index})"
        try:
            records.append(to_record(place, plain_value(row, read_once)))
        except (OSError, ValueError, UserError) as error:
            records.append(Record(place, {}, f"an image cannot be read ({error}). Pass it open, or pass its path."))
    return records


def _blank_where_missing(column: Any) -> list[Any]:
    """A DataFrame's missing cell is a sheet's empty one, and no null."""
    return ["" if is_missing else cell for cell, is_missing in zip(column.array, column.isna(), strict=True)]


def _each_row(rows: Any) -> Iterator[Any]:
    if isinstance(rows, Mapping):
        keys = ", ".join(map(str, rows))[:200]
        raise UserError(f"rows is a {type(rows).__name__} with the keys {keys}. Pass {_KINDS}, such as one split.")
    if isinstance(rows, str | bytes) or not hasattr(rows, "__iter__"):
        raise UserError(f"rows is of the type {type(rows).__name__}. Pass {_KINDS}.")
    if hasattr(rows, "itertuples"):
        if named := [name for name in rows.index.names if name is not None and name not in rows.columns]:
            rows = rows.reset_index(named)  # an index with a name is a column, as in the frame's file
        if twice := list(rows.columns[rows.columns.duplicated()]):
            raise UserError(f"rows has the column {twice[0]} twice. Rename or remove one.")
        columns = [_blank_where_missing(rows[name]) for name in rows.columns]
        return (dict(zip(rows.columns, cells, strict=True)) for cells in zip(*columns, strict=True))
    if hasattr(rows, "with_format") and getattr(rows, "format", {}).get("type") != "custom":
        batches = rows.with_format("arrow").iter(256)  # which leaves each image as the bytes of its file
        return with_class_names((row for batch in batches for row in batch.to_pylist()), rows.features.arrow_schema)
    return iter(rows)
