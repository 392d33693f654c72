"""Reads VQA data in our own layout, VizWiz's, VQAv2's and Hugging Face's."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.class_folders import class_records
from evaluate.data.paths import images_beside
from evaluate.data.records import Columns, Record, Table, cell_value, is_listing, item_records, listed, quoted, text_of
from evaluate.data.rows import renamed
from evaluate.data.tables import SUFFIXES, data_file, read_records
from evaluate.errors import UserError
from evaluate.files import read_json

log = logging.getLogger(__name__)
_PHRASE = r"[^\s;|]+(?: [^\s;|]+){0,2}"
_WORD = r"[^\W\d]+"
_TYPED_LIST = re.compile(rf"{_PHRASE}(?: *[;\uff1b\n] *{_PHRASE})+;?|{_WORD}(?: *[,/\u3001] *{_WORD})+")


def read(path: Path, columns: Columns) -> Table:
    if path.is_dir() and not _holds_rows(path) and (records := class_records(path)):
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
    if is_vizwiz:
        return _vizwiz(file, records)
    return Table(file, records, images_beside(file, first.get("image")))


def read_answers(fields: dict[str, Any]) -> tuple[str, ...] | None:
    """A list, one answer, or in a CSV cell a printed list or answers with | between them."""
    value = _answers_cell(fields)
    if isinstance(value, str):
        try:
            value = cell_value(value, "answers") if _is_list(value) else value.split("|")
        except ValueError as error:
            raise ValueError(f'{str(error).removesuffix(".")}, such as ["red", "pink"], or as red|pink.') from None
    if isinstance(value, dict) and "answer" in value:  # Hugging Face turns a list of objects inside out
        value = value["answer"]
    answers = []
    for one in value if isinstance(value, list) else [value]:
        one = one["answer"] if isinstance(one, dict) and "answer" in one else one
        answers.append(("yes" if one else "no") if isinstance(one, bool) else text_of(one, "each of the answers"))
    return tuple(answer for answer in answers if answer) or None


def _answers_cell(fields: dict[str, Any]) -> Any:
    return fields.get("answer") if fields.get("answers") in (None, "") else fields["answers"]


def _is_list(cell: str) -> bool:
    return is_listing(cell) or (cell.lstrip().startswith("[") and cell.rstrip().endswith("]"))


def _warn_of_typed_lists(file: Path, records: Sequence[Record]) -> None:
    cells = [(record.place, _answers_cell(record.fields)) for record in records]
    short = [(place, cell) for place, cell in cells if isinstance(cell, str) and len(cell) < 200]
    typed = {place: cell for place, cell in short if _TYPED_LIST.fullmatch(cell.strip()) and cell.lower() != "n/a"}
    for cell in list(typed.values())[:1]:
        message = "%s: %s is read as one answer (%s). Several answers are separated by |."
        log.warning(message, file, quoted(cell), listed([*typed]))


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
            image, given = f"COCO_{subset}_{int(one['image_id']):012d}.jpg", by_id.get(one["question_id"], {})
            known = {name: given[name] for name in ("answers", "answer_type") if name in given}
            rows.append({"id": one["question_id"], "image": image, "instruction": one["question"], **known})
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} or {labels.name} is not as in VQAv2 ({error!r}). Use it as published.") from None
    return Table(file, item_records(rows), file.parent / subset)
