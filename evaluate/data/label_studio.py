"""Reads Label Studio's exports: the full JSON, and the flat ones, which have a row for each annotation."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from evaluate.data.cells import cell_value, flag_of
from evaluate.data.records import column_name

_ANSWERS = ("answer", "answers")
_ABOUT_THE_ROW = ("private", "is_private", "ambiguous", "ambiguity", "clear", "split", "group", "feedback")
"""A control with one of these names fills our column of that name, and is no answer."""
_USUAL_CONTROLS = ("choice", "choices", "label", "labels", "caption", "transcription", "number")
"""A flat export does not say which columns are controls. These are the names in Label Studio's own templates."""
_SERVED_FILE = re.compile(r"/data/(?:local-files/\?d=|upload/\d+/)(.*)")
"""Label Studio names a photo by the address under which it serves the file."""
_RESULT_AS_TEXT = re.compile(r"""\[?\{\s*["'](?:text|choices|number|rating)["']: ?[-\[\d].*\}\]?""", re.DOTALL)


def is_one_annotation(fields: dict[str, Any]) -> bool:
    return "annotation_id" in fields and "id" in fields


def as_row(fields: dict[str, Any]) -> dict[str, Any]:
    """Each annotation that was not cancelled gives a reference. A lone control is the answer, whatever its name."""
    is_full_export = isinstance(fields.get("data"), dict) and isinstance(fields.get("annotations"), list)
    if is_full_export:
        row: dict[str, Any] = {name: fields[name] for name in ("id", "meta") if name in fields}
        row |= {column_name(name): cell for name, cell in fields["data"].items()}
        results = _results_of(fields["annotations"])
    else:
        row = dict(fields)
        results = _flat_results(fields)

    controls = [name for name in results if name not in _ABOUT_THE_ROW]
    has_answers = any(name in results or name in row for name in _ANSWERS)
    if len(controls) == 1 and not has_answers:
        results["answers"] = results[controls[0]]
    for name, values in results.items():
        row[name] = _about_the_row(name, values, row.get(name)) if name in _ABOUT_THE_ROW else values
    if served := _SERVED_FILE.fullmatch(str(row.get("image"))):
        row["image"] = unquote(served[1])
    return row


def _flat_results(fields: dict[str, Any]) -> dict[str, list[Any]]:
    """Returns each control's values in a row of a flat export. Any other file's row has none."""
    results = {}
    for name, cell in fields.items():
        if values := _values_in(cell):
            results[name] = values
    if not is_one_annotation(fields):
        results.pop("answers", None)  # which is then an object of the user's own
        return results
    # A single choice is written as bare text.
    bare = [name for name in (*_USUAL_CONTROLS, "private") if fields.get(name) not in (None, "")]
    return {name: [fields[name]] for name in bare} | results


def add_annotation(task: dict[str, Any], annotation: dict[str, Any]) -> None:
    """Adds its answer to the task's references, and fills the task's empty cells from it, so that no mark is lost."""
    for name, cell in annotation.items():
        if name in _ANSWERS:
            task[name] = [*_as_list(task.get(name)), *_as_list(cell)]
        elif flag_of(task.get(name)) is False and flag_of(cell) is not False:
            task[name] = cell


def _results_of(annotations: list[Any]) -> dict[str, list[Any]]:
    """Returns each control's values. A private mark counts even on an annotation that was cancelled."""
    results: dict[str, list[Any]] = {}
    for annotation in _objects_in(annotations):
        for result in _objects_in(annotation.get("result") or ()):
            name = column_name(str(result.get("from_name")))
            if annotation.get("was_cancelled") and not name.endswith("private"):
                continue
            if values := _values_in(result.get("value")):
                results.setdefault(name, []).extend(values)
    return results


def _objects_in(items: Iterable[Any]) -> list[dict[str, Any]]:
    return [item for item in items if isinstance(item, dict)]


def _values_in(value: Any) -> list[Any]:
    """Several texts are several references. Several ticked choices are one answer, which is a set."""
    if isinstance(value, str) and _RESULT_AS_TEXT.fullmatch(value):
        value = cell_value(value, "an annotation")
    match value:
        case {"text": list(texts)}:
            return list(map(str, texts))
        case {"choices": [str(choice)]}:
            return [choice]
        case {"choices": [str(), *_] as choices}:
            return ["{" + ", ".join(sorted(map(str, choices))) + "}"]
        case {"number": number, **rest} | [{"number": number, **rest}] if not rest:
            return [number]
        case {"rating": number, **rest} | [{"rating": number, **rest}] if not rest:
            return [number]
    return []


def _about_the_row(name: str, values: list[Any], in_the_data: Any) -> Any:
    """A flag is set by any annotation, also by a box that is named like it. Other columns take the first value."""
    if name not in ("private", "is_private", "ambiguous"):
        return values[0]
    spelled = {name.removeprefix("is_"): True, "public": False, f"not {name}": False}
    marks = [spelled.get(str(value).lower(), value) for value in values]
    if not _values_in(in_the_data):
        marks.append(spelled.get(str(in_the_data).lower(), in_the_data))
    return next((mark for mark in marks if flag_of(mark) is not False), False)


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    return [] if cell is None else [cell]
