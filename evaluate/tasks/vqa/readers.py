"""Reads VQA data in our own layout, VizWiz's, VQAv2's and Hugging Face's."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.cells import BadCell, cell_value, is_listing, quoted, text_of
from evaluate.data.class_folders import class_records
from evaluate.data.paths import images_beside
from evaluate.data.records import Columns, Record, Table, column_name, item_records, listed
from evaluate.data.rows import renamed
from evaluate.data.tables import SUFFIXES, data_file, read_records
from evaluate.errors import UserError
from evaluate.files import read_json
from evaluate.replies import json_object
from evaluate.tasks.vqa import objects
from evaluate.tasks.vqa.amounts import wanted_amount

log = logging.getLogger(__name__)
_PHRASE = r"[^\s;|]+(?: [^\s;|]+){0,2}"
MAX_FIELDS = 200
_WITH_AN_EXPONENT = re.compile(r"-?[0-9]\.[0-9]+E[-+][0-9]{2}")
_SHEET_ERRORS = ("#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A")
_OPENS_AN_OBJECT = re.compile(r"""\s*(```\w*\s*)?\{\s*("[^"]*"|'[^']*')\s*:""")
_CELL_CONSTANTS = {"null": None, "true": True, "false": False}
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]{1,2}|\.[0-9]{4,})?")
"""Not "007", which is a code, nor "60.000", which may be sixty thousand."""
_WORD = r"[^\W\d]+"
_LONGEST_TYPED_LIST = 200
_TYPED_LIST = re.compile(rf"{_PHRASE}(?: *[;\uff1b\n] *{_PHRASE})+;?|{_WORD}(?: *[,/\u3001] *{_WORD})+")


def read(path: Path, columns: Columns, field_columns: Sequence[str] = ()) -> Table:
    if path.is_dir() and not _holds_rows(path):
        records = class_records(path)
        if records:
            return Table(path, records, path)
    file = _file_in(path) if path.is_dir() else path
    if _is_vqav2(file):
        return _vqav2(file)
    records = read_records(file, ("image", "instruction", "question", "answers", "id", "file_name"), columns)
    records = [_from_image_folder(record) for record in records]
    first = records[0].fields if records else {}
    is_vizwiz = file.suffix == ".json" and "question" in first and not {"instruction", "id"} & set(first)
    records = [renamed(record, instruction="question") for record in records]
    ids = [str(record.fields.get("question_id", "")) for record in records]
    if len(set(ids) - {"", "None"}) == len(records):  # wordings of one question may share its id
        records = [renamed(record, id="question_id") for record in records]
    _warn_of_typed_lists(file, records)
    _check_field_columns(file, records, field_columns)
    if is_vizwiz:
        return _vizwiz(file, records)
    return Table(file, records, images_beside(file, first.get("image")))


def read_answers(fields: dict[str, Any]) -> tuple[str, ...] | None:
    """Reads a list, one answer, or in a CSV cell a printed list or answers with | between them."""
    value = _answers_cell(fields)
    if isinstance(value, str):
        _refuse_a_sheets_error(value, "answers")
        try:
            value = cell_value(value, "answers") if _is_list(value) else value.split("|")
        except ValueError as error:
            raise ValueError(f'{str(error).removesuffix(".")}, such as ["red", "pink"], or as red|pink.') from None
    if isinstance(value, dict) and "answer" in value:  # Hugging Face turns a list of objects inside out
        value = value["answer"]
    written = value if isinstance(value, list) else [value]
    answers = [_answer_text(one) for one in written]
    return tuple(answer for answer in answers if answer) or None


def _answer_text(written: Any) -> str:
    if isinstance(written, dict) and "answer" in written:
        written = written["answer"]
    if isinstance(written, bool):
        return "yes" if written else "no"
    return text_of(written, "each of the answers")


def read_object(fields: dict[str, Any], names: Sequence[str] | None) -> dict[str, Any] | None:
    """Returns the object in `answers`, or else the columns with these `names`. None where the row has neither.

    With `names`, only those keys of an object count. A name such as `vendor.name` leads into an object.
    """
    content = _object_in_cell(_answers_cell(fields))
    if not names:
        return _checked(content) if content else None
    chosen: dict[str, Any] = {}
    for name in names:
        path = (name,) if content and name in content else tuple(name.split("."))
        value = objects.value_at(content, path) if content else _column_value(fields, name)
        if value is not objects.ABSENT:
            objects.put(chosen, path, value)
    return _checked(chosen) if chosen else None


def _object_in_cell(cell: Any) -> dict[str, Any] | None:
    """VQA's own files wrap each answer in an object, which is none in this sense."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[{", "['{", '["{')):
        cell = cell_value(cell, "answers")
    if isinstance(cell, list) and len(cell) == 1:
        (cell,) = cell
    if isinstance(cell, str) and _OPENS_AN_OBJECT.match(cell):
        try:
            cell = json_object(cell) or cell_value(cell, "answers")
        except ValueError:
            raise ValueError(f"answers is {quoted(cell)}, which is no valid JSON object. Correct it.") from None
    if isinstance(cell, list) and any(isinstance(one, dict) and "answer" not in one for one in cell):
        raise ValueError('answers is a list of objects. Give one object, with the list under a key: {"lines": [...]}.')
    if not isinstance(cell, dict):
        return None
    only_wraps_an_answer = "answer" in cell and all(key.startswith("answer") for key in cell)
    return None if only_wraps_an_answer else cell


def _column_value(fields: dict[str, Any], name: str) -> Any:
    """An empty cell has no reference, and one with `null` must be empty. A cell may hold a list or an object."""
    cell = fields.get(column_name(name), objects.ABSENT)
    if isinstance(cell, BadCell):
        raise ValueError(cell.fault)
    if not isinstance(cell, str):
        return cell
    text = text_of(cell, name)
    if not text:
        return objects.ABSENT
    if _is_list(text) or _OPENS_AN_OBJECT.match(text):
        return cell_value(text, name)
    if text.lower() in _CELL_CONSTANTS:
        return _CELL_CONSTANTS[text.lower()]
    _refuse_a_sheets_error(text, name)
    return _number_or_text(text)


def _number_or_text(text: str) -> int | float | str:
    """A sheet may show a number as 1,200.50, 1200,50 or 1.2005E+03. With a unit, the text is the users' own form."""
    if _PLAIN_NUMBER.fullmatch(text) or _WITH_AN_EXPONENT.fullmatch(text):
        number: int | float = json.loads(text)
        return number
    amount = wanted_amount(text)
    has_a_separator = any(mark in unicodedata.normalize("NFKC", text).rstrip(".") for mark in ",.")
    return amount.as_json() if amount and has_a_separator and not amount.unit else text


def _refuse_a_sheets_error(text: str, name: str) -> None:
    """A sheet that is saved as CSV keeps its errors as text, which no model could match."""
    if text.strip() in _SHEET_ERRORS:
        raise ValueError(f"{name} is the spreadsheet error {text.strip()}. Correct the cell, or empty it.")


def _checked(content: dict[str, Any]) -> dict[str, Any]:
    """Converts an object to plain JSON, in which Parquet's dates and decimals are text, and NaN is null."""
    text = json.dumps(content, default=str, ensure_ascii=False)
    checked: dict[str, Any] = json.loads(text_of(text, "answers"), parse_constant=lambda _: None)
    if len(objects.leaves(checked)) > MAX_FIELDS:
        raise ValueError(f"answers has over {MAX_FIELDS} fields. Name those that matter in task.fields.")
    return checked


def _check_field_columns(file: Path, records: Sequence[Record], names: Sequence[str]) -> None:
    """Each of task.fields has to be a column, or a key of some row's object."""
    for name in names:
        try:
            found = [read_object(record.fields, [name]) for record in records]
        except ValueError:  # which is listed with the other bad rows
            return
        if records and not any(found) and not any(record.problem for record in records):
            has = listed([*records[0].fields], 30)
            raise UserError(f"task.fields: no row of {file} has a value for {name!r}. Its columns are: {has}.")
        if blank := sum(record.fields.get(column_name(name)) == "" for record in records):
            log.info("%s: %d empty cells of %s are not scored. Write null where it must be empty.", file, blank, name)


def _answers_cell(fields: dict[str, Any]) -> Any:
    return fields.get("answer") if fields.get("answers") in (None, "") else fields["answers"]


def _is_list(cell: str) -> bool:
    return is_listing(cell) or (cell.lstrip().startswith("[") and cell.rstrip().endswith("]"))


def _warn_of_typed_lists(file: Path, records: Sequence[Record]) -> None:
    """Warns once of cells such as "red; pink", in which someone probably meant several answers."""
    typed = {}
    for record in records:
        cell = _answers_cell(record.fields)
        is_short_text = isinstance(cell, str) and len(cell) < _LONGEST_TYPED_LIST
        if is_short_text and _TYPED_LIST.fullmatch(cell.strip()) and cell.lower() != "n/a":
            typed[record.place] = cell
    if typed:
        example = next(iter(typed.values()))
        message = "%s: %s is read as one answer (%s). Several answers are separated by |."
        log.warning(message, file, quoted(example), listed([*typed]))


def _holds_rows(folder: Path) -> bool:
    return any(file.suffix.lower() in SUFFIXES for file in folder.rglob("*"))


def _from_image_folder(record: Record) -> Record:
    """Hugging Face's metadata.csv and metadata.jsonl name a photo in `file_name`, and mostly its class in `label`."""
    if "file_name" not in record.fields or "image" in record.fields:
        return record
    if "answer" in record.fields:
        return renamed(record, image="file_name")
    return renamed(record, image="file_name", answers="label")


def _is_vqav2(file: Path) -> bool:
    if file.suffix != ".json" or not os.access(file, os.R_OK):
        return False
    content = file.read_bytes()
    return b'"questions"' in content and b'"data_subtype"' in content


def _file_in(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    vqav2 = [file for file in files if file.name.endswith("questions.json")]
    vizwiz = [file for file in files if file.suffix == ".json" and file.with_suffix("").is_dir()]
    return data_file(folder, vqav2 or vizwiz)


def _vizwiz(file: Path, records: list[Record]) -> Table:
    """The photos of val.json are in val/, beside it or beside its folder. An item's id is its photo's name."""
    names = [str(record.fields.get("image")) for record in records]
    folders = [file.with_suffix(""), file.parent.parent / file.stem, file.parent]
    images = next((folder for folder in folders if os.path.isfile(folder / names[0])), None)
    if images is None:
        beside = images_beside(file, names[0])
        is_elsewhere = beside != file.parent or re.match(r"data:|https?:|\[|None$", names[0])
        images = beside if is_elsewhere else folders[0]
    if len(set(names)) == len(names) and not names[0].startswith("data:"):
        for record, name in zip(records, names, strict=True):
            record.fields.setdefault("id", Path(name).name)
    return Table(file, records, images)


def _vqav2(file: Path) -> Table:
    labels = file.with_name(file.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    try:
        content = read_json(file)
        subset = str(content["data_subtype"]).replace("test-dev", "test")
        annotations = read_json(labels)["annotations"] if labels != file and labels.exists() else []
        by_id = {one["question_id"]: one for one in annotations}
        rows = []
        for one in content["questions"]:
            image = f"COCO_{subset}_{int(one['image_id']):012d}.jpg"
            given = by_id.get(one["question_id"], {})
            known = {name: given[name] for name in ("answers", "answer_type") if name in given}
            rows.append({"id": one["question_id"], "image": image, "instruction": one["question"], **known})
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} or {labels.name} is not as in VQAv2 ({error!r}). Use it as published.") from None
    return Table(file, item_records(rows), file.parent / subset)
