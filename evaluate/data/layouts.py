"""Turns the rows of VLMEvalKit, Label Studio and Donut into ours."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from evaluate.data import label_studio
from evaluate.data.cells import cell_value
from evaluate.data.records import Record
from evaluate.tasks.choices import lettered

_OPTION_COLUMNS = ascii_lowercase[:10]
"""VLMEvalKit has a column for each option, from A on."""


def in_our_layout(records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records in our layout. Label Studio's annotations of one task are joined, and come last."""
    annotated: dict[Any, Record] = {}
    images: dict[str, Any] = {}
    for record in records:
        try:
            fields = _from_vlmevalkit(record.fields, images)
            rows = _from_donut(label_studio.as_row(fields))
        except ValueError as error:
            yield replace(record, problem=str(error))
            continue
        for fields in rows:
            if not label_studio.is_one_annotation(fields):
                yield replace(record, fields=fields)
            elif fields["id"] in annotated:
                label_studio.add_annotation(annotated[fields["id"]].fields, fields)
            else:
                annotated[fields["id"]] = replace(record, fields=fields)
    yield from annotated.values()


def _from_donut(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Reads Donut's `ground_truth`: an object to extract, or questions with their answers, each of which is a row."""
    truth = fields.get("ground_truth")
    if not re.search(r"""["']gt_parses?["']""", str(truth)) or fields.get("answers"):
        return [fields]
    row = {name: cell for name, cell in fields.items() if name != "ground_truth"}
    match cell_value(truth, "ground_truth"):
        case {"gt_parse": dict(parse)}:
            return [row | {"answers": parse}]
        case {"gt_parses": [{"question": _, "answer": _}, *_] as parses} if all(isinstance(p, dict) for p in parses):
            return _row_for_each_question(row, parses)
        case {"gt_parses": [dict(parse)]}:
            return [row | {"answers": parse}]
        case _:
            raise ValueError("ground_truth is not as Donut has it. Give gt_parse an object, or gt_parses questions.")


def _row_for_each_question(row: dict[str, Any], parses: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    answers: dict[str, list[Any]] = {}
    for parse in parses:
        answers.setdefault(str(parse.get("question") or ""), []).append(parse.get("answer"))
    rows = [row | {"question": question, "answers": found} for question, found in answers.items()]
    if len(rows) > 1 and row.get("id") is not None:
        return [one | {"id": f"{row['id']}-{number}"} for number, one in enumerate(rows, 1)]
    return rows


def _from_vlmevalkit(fields: dict[str, Any], images: dict[str, Any]) -> dict[str, Any]:
    """Joins the hint and the options to the question.

    An image may be the index of an earlier row that has it, so `images` collects them by index.
    """
    is_vlmevalkit = "question" in fields and ("index" in fields or ("a" in fields and "b" in fields))
    if not is_vlmevalkit:
        return fields
    cells = {name: cell for name, cell in fields.items() if _is_filled(cell)}
    options = _options(cells)
    joined = ["hint", *_OPTION_COLUMNS] if options else ["hint"]
    row = {name: cell for name, cell in fields.items() if name not in joined}
    if "question" in cells and "hint" in cells:
        row["question"] = f"Hint: {cells['hint']}\n{row['question']}"
    if "question" in cells and options:
        row["question"] = f"{row['question']}\n{lettered(options)}"
    image = cells.get("image") or cells.get("image_path")
    if isinstance(image, str):
        row["image"] = images.get(image, image)
        images[str(cells.get("index"))] = row["image"]
    elif image:
        row["image"] = image
    return row


def _is_filled(cell: Any) -> bool:
    return cell is not None and str(cell).strip().lower() not in ("", "nan")


def _options(cells: dict[str, Any]) -> list[str]:
    """Returns the cells of the columns a, b and so on, if there are at least two."""
    letters = list(takewhile(lambda letter: letter in cells, ascii_lowercase))
    if len(letters) < 2:
        return []
    return [" ".join(str(cells[letter]).split()) for letter in letters]
