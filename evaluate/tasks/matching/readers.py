"""Reads Winoground's layout, and tag files. In our own layout, the instruction has a caption on each of two lines."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluate.data.rows import text_of
from evaluate.data.tables import Columns, Record, Table, data_file, read_json, read_records
from evaluate.errors import UserError


@dataclass(frozen=True, slots=True)
class Order:
    """Every other item offers its options the other way round."""

    swapped: bool

    @property
    def digest(self) -> str:
        return str(self.swapped)


def read(path: Path, columns: Columns) -> Table:
    file = data_file(path, list(path.glob("examples.jsonl")))
    records = read_records(file, ("image_0", "caption_0", "image", "instruction"), columns)
    nested = (file.parent / "images").is_dir() and not (records and "image" in records[0].fields)
    return Table(
        file, [_joined(record, number) for number, record in enumerate(records)], file.parent / ("images" * nested)
    )


def _joined(record: Record, number: int) -> Record:
    fields = dict(record.fields)
    try:
        if "image_0" in fields or "image_1" in fields:
            fields["image"] = [fields.pop(f"image_{side}", None) for side in "01"]
        for ours, theirs in (("instruction", "caption"), ("clear", "clear")):
            if f"{theirs}_0" in fields or f"{theirs}_1" in fields:
                texts = [text_of(fields.pop(f"{theirs}_{side}", None), f"{theirs}_{side}") for side in "01"]
                fields[ours] = "\n".join(" ".join(text.split()) for text in texts)
        if not record.problem and len(text_of(fields.get("instruction"), "instruction").split("\n")) != 2:
            raise ValueError("an item needs two captions. Fill in caption_0 and caption_1.")
    except ValueError as error:
        return replace(record, problem=str(error))
    return replace(record, fields=fields, setting=Order(number % 2 == 1))


def tags_in(file: Path) -> dict[str, list[str]]:
    return _tags_in(file, file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _tags_in(file: Path, _changed: int) -> dict[str, list[str]]:
    """By id. From a JSON object of ids to tags or of tags to ids, or from rows with `id` and `tag`."""
    content = read_json(file) if file.suffix == ".json" else None
    tags: dict[str, list[str]] = {}
    try:
        if isinstance(content, dict):
            pairs = [(key, one) for key, value in content.items() for one in _listed(value)]
            pairs = [(b, a) for a, b in pairs] if all(str(b).isdecimal() for _, b in pairs) else pairs
        else:
            rows = [record.fields for record in read_records(file, ("id", "tag", "tags"))]
            pairs = [(row["id"], one) for row in rows for one in _listed(row["tags" if "tags" in row else "tag"])]
        for name, tag in pairs:
            tags.setdefault(text_of(name, "id"), []).append(text_of(tag, "tag"))
    except (KeyError, ValueError) as error:
        raise UserError(f'task.tag_file: {file} cannot be read ({error}). Write {{"ID": ["tag", ...], ...}}.') from None
    return tags


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [one.strip() for one in str(value).split(",")]
