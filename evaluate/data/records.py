"""Rows as a file or a program holds them, before a task reads them, and the message that lists their faults."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.errors import UserError

IN_MEMORY = Path("<rows>")
"""This stands where a file would, for rows that a program passed."""
MAX_ROW = 5_000_000
"""A row of a text file may have so many characters."""
TOO_LONG = f"the row has over {MAX_ROW:,} characters. Keep images in files of their own."
_EMBEDDED = re.compile(r"(base64,|/9j/|iVBORw0KGgo|R0lGOD|UklGR|JVBERi|SUkqA)[\w+/=%\\-]+")
"""This matches an image or a PDF in base64."""
_KINDS_SHOWN = 50
"""A message lists so many kinds of fault, and counts the rest."""
_LISTED_APART = 3
"""Up to so many rows with one kind of fault get a line each."""
_LONG_WORD = re.compile(r"\S{300,}")
"""Such a word is mostly an embedded image, which would bury the message."""
_PARTICULARS = re.compile(r"""(?<!\w)'.*?'(?!\w)|".*?"|\S*[\d/\\]\S*|The row has: .*""")
"""This matches what differs between rows with the same fault: values, numbers and paths."""

Columns = Mapping[str, str]
"""The user's name for each of our columns."""


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """The place is what a message calls the row, such as "line 7"."""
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
    """Embedded images do not count towards a line's length, since they have a limit of their own."""
    return len(line) > MAX_ROW and len(_EMBEDDED.sub("", line)) > MAX_ROW


def to_record(place: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'not an object. Write each row as {"image": ..., "instruction": ...}.')
    fields = {column_name(name): cell for name, cell in value.items()}
    if len(fields) < len(value):
        names = [column_name(name) for name in value]
        twice = next(name for name in names if names.count(name) > 1)
        different_cells = {repr(cell) for name, cell in value.items() if column_name(name) == twice}
        if len(different_cells) > 1:
            return Record(place, {}, f"the column {twice} appears twice, in two spellings. Rename or remove one.")
    return Record(place, fields)


def item_records(items: Iterable[Any]) -> list[Record]:
    return [to_record(f"item {number}", item) for number, item in enumerate(items, 1)]


@functools.lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """Returns the form in which names are compared: in lower case, without invisible marks or spaces around it."""
    plain = unicodedata.normalize("NFKC", re.sub("[\ufeff\u200b-\u200f]", "", name)).strip().lower()
    return "logged_reply" if plain in ("logged reply", "logged-reply") else plain  # our only name of two words


def listed(names: Sequence[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(shortened(name, 60) for name in names[:most]) + more


def shortened(text: str, most: int) -> str:
    """Leaves out the middle of a text that has more than `most` characters."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


@dataclass(frozen=True, slots=True)
class _Problem:
    place: str
    fault: str

    @classmethod
    def parse(cls, text: str) -> "_Problem":
        place, _, fault = text.partition(": ")
        fault = _LONG_WORD.sub(lambda word: shortened(word[0], 100), fault)
        return cls(shortened(place, 100), shortened(fault, 1000))

    def __str__(self) -> str:
        return f"{self.place}: {self.fault}"


def refuse(file: Path, problems: list[str]) -> None:
    """Raises one UserError for all problems, each given as "place: fault". One that many rows share is said once."""
    if not problems:
        return
    kinds: dict[str, list[_Problem]] = {}
    for problem in map(_Problem.parse, problems):
        kinds.setdefault(_PARTICULARS.sub("", problem.fault), []).append(problem)
    lines = []
    for alike in list(kinds.values())[:_KINDS_SHOWN]:
        lines += _lines_for(alike)
    if len(kinds) > _KINDS_SHOWN:
        lines.append(f"... and {len(kinds) - _KINDS_SHOWN} more kinds")
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    raise UserError("\n  ".join([f"{file} has {count}:", *lines]))


def _lines_for(alike: Sequence[_Problem]) -> list[str]:
    all_differ = len({problem.fault for problem in alike}) == len(alike)
    if len(alike) <= _LISTED_APART and all_differ:
        return [str(problem) for problem in alike]
    first, *others = alike
    return [str(first), f"  Likewise: {listed([problem.place for problem in others], 20)}."]
