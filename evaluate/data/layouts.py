"""Other tools' files as our rows. Each function leaves a record of another layout as it is."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from string import ascii_lowercase
from typing import Any
from urllib.parse import unquote

from evaluate.data.records import Record, cell_value, column_name
from evaluate.tasks.choices import lettered


def in_our_layout(records: Iterable[Record]) -> Iterator[Record]:
    annotated: dict[Any, Record] = {}
    images: dict[str, Any] = {}
    for record in records:
        fields = _from_label_studio(_from_vlmevalkit(record.fields, images))
        if "annotation_id" not in fields or "id" not in fields:
            yield record if fields is record.fields else replace(record, fields=fields)
            continue
        # Label Studio's flat exports have a row for each annotation.
        first = annotated.setdefault(fields["id"], replace(record, fields=fields)).fields
        for name in {"answer", "answers"} & fields.keys() if first is not fields else ():
            first[name] = [*_as_list(first.get(name)), *_as_list(fields[name])]
    yield from annotated.values()


def _from_vlmevalkit(fields: dict[str, Any], images: dict[str, Any]) -> dict[str, Any]:
    """The hint and the options join the question. An image may be the index of an earlier row that has it."""
    if not {"index", "question"} <= fields.keys() and not {"question", "a", "b"} <= fields.keys():
        return fields
    cells = {name: cell for name, cell in fields.items() if str(cell).strip().lower() not in ("", "nan")}
    cells = {name: cell for name, cell in cells.items() if cell is not None}
    letters = list(takewhile(cells.__contains__, ascii_lowercase))
    options = [" ".join(str(cells[letter]).split()) for letter in letters] if len(letters) > 1 else []
    used = ("hint", *(ascii_lowercase[:10] if options else ()))
    row = {name: cell for name, cell in fields.items() if name not in used}
    if "question" in cells and "hint" in cells:
        row["question"] = f"Hint: {cells['hint']}\n{row['question']}"
    if "question" in cells and options:
        row["question"] = f"{row['question']}\n{lettered(options)}"
    if image := cells.get("image") or cells.get("image_path"):
        row["image"] = images.get(image, image) if isinstance(image, str) else image
        if isinstance(image, str):
            images[str(cells.get("index"))] = row["image"]
    return row


def _from_label_studio(fields: dict[str, Any]) -> dict[str, Any]:
    """Each annotation that was not cancelled gives a reference. A lone result is the answer, whatever its name."""
    results: dict[str, list[str]] = {}
    if isinstance(fields.get("data"), dict) and isinstance(fields.get("annotations"), list):
        kept = [one for one in fields["annotations"] if isinstance(one, dict) and not one.get("was_cancelled")]
        for result in (one for annotation in kept for one in annotation.get("result") or ()):
            if answers := _answers_in(result.get("value")):
                results.setdefault(column_name(str(result.get("from_name"))), []).extend(answers)
        fields = {name: fields[name] for name in ("id", "meta") if name in fields} | {
            column_name(name): cell for name, cell in fields["data"].items()
        }
    else:
        results = {name: answers for name, cell in fields.items() if (answers := _answers_in(cell))}
    if len(results) == 1 and not (results.keys() | fields.keys()) & {"answer", "answers"}:
        results["answers"] = next(iter(results.values()))
    if own := re.fullmatch(r"/data/(?:local-files/\?d=|upload/\d+/)(.*)", str(fields.get("image"))):
        fields = fields | {"image": unquote(own[1])}
    return fields | results if results else fields


def _answers_in(value: Any) -> list[str]:
    """Several texts are several references, and several choices are one answer."""
    if isinstance(value, str) and re.match(r"""\{["'](text|choices)["']: ?\[""", value) and value.endswith("]}"):
        value = cell_value(value, "an annotation")
    match value:
        case {"text": list(texts)}:
            return list(map(str, texts))
        case {"choices": [str(), *_] as choices}:
            return [", ".join(map(str, choices))]
    return []


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [] if cell is None else [cell]
