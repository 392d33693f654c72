"""Hugging Face stores a `ClassLabel` as a number, and keeps the names in the table's schema."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

_FLAGS = ("private", "ambiguous")
"""These columns are read as true or false, whatever their two classes are called."""


def with_class_names(rows: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """Returns the rows of an Arrow table with that schema, with each class's name in the place of its number."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    features = {column: feature for column, feature in features.items() if column.lower() not in _FLAGS}
    for row in rows:
        yield {column: _named(cell, features.get(column)) for column, cell in row.items()}


def _named(cell: Any, feature: Any) -> Any:
    """A number that names no class, such as -1, means that the row has no label."""
    match cell, feature:
        case int(), {"_type": "ClassLabel", "names": list(names)}:
            return names[cell] if 0 <= cell < len(names) else None
        case list(), {"feature": inner} | [inner]:
            return [_named(one, inner) for one in cell]
    return cell
