"""Reads VQA data in our own layout, VizWiz's and VQAv2's."""

import ast
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.rows import renamed, text_of
from evaluate.data.tables import (
    SUFFIXES,
    Columns,
    Record,
    Table,
    data_file,
    item_records,
    read_json,
    read_records,
    read_text,
)
from evaluate.errors import UserError


def read(path: Path, columns: Columns) -> Table:
    file = _file_in(path) if path.is_dir() else path
    if file.suffix == ".json" and (text := read_text(file).lstrip()).startswith("{") and '"questions"' in text:
        return _vqav2(file)
    records = read_records(file, ("image", "instruction", "question", "answers", "id"), columns)
    first = records[0].fields if records else {}
    if file.suffix == ".json" and "question" in first and not {"instruction", "id"} & set(first):
        return _vizwiz(file, records)
    return Table(file, [renamed(record, instruction="question") for record in records], file.parent)


def read_answers(fields: dict[str, Any]) -> tuple[str, ...] | None:
    """A list, one answer, or in a CSV cell a JSON list or answers with | between them."""
    value = fields.get("answers", fields.get("answer"))
    if isinstance(value, str):
        value = _list_in(value.strip()) if value.strip()[:1] + value.strip()[-1:] == "[]" else value.split("|")
    answers = []
    for one in value if isinstance(value, list) else [value]:
        one = one["answer"] if isinstance(one, dict) and "answer" in one else one
        answers.append(("yes" if one else "no") if isinstance(one, bool) else text_of(one, "each of the answers"))
    return tuple(answer for answer in answers if answer) or None


def _list_in(cell: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell)  # as pandas writes a list
        except (ValueError, SyntaxError, TypeError, RecursionError):
            raise ValueError(f'answers is {cell[:60]!r}. Write a list as ["red", "pink"] or red|pink.') from None


def _file_in(folder: Path) -> Path:
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in SUFFIXES)
    vqav2 = [file for file in files if file.name.endswith("questions.json")]
    vizwiz = [file for file in files if file.suffix == ".json" and file.with_suffix("").is_dir()]
    return data_file(folder, vqav2 or vizwiz)


def _vizwiz(file: Path, records: list[Record]) -> Table:
    """The photos of val.json are in val/, beside it or beside its folder. An item's id is its photo's name."""
    names = [str(record.fields.get("image")) for record in records]
    folders = [file.with_suffix(""), file.parent.parent / file.stem, file.parent]
    images = next((folder for folder in folders if (folder / names[0]).is_file()), folders[0])
    if len(set(names)) == len(names):
        records = [
            replace(r, fields={"id": Path(name).name, **r.fields}) for r, name in zip(records, names, strict=True)
        ]
    return Table(file, [renamed(record, instruction="question") for record in records], images)


def _vqav2(file: Path) -> Table:
    labels = file.with_name(file.name.replace("OpenEnded_", "").replace("questions", "annotations"))
    try:
        content = read_json(file)
        subset = str(content["data_subtype"]).replace("test-dev", "test")
        annotations = read_json(labels)["annotations"] if labels != file and labels.exists() else []
        by_id = {one["question_id"]: one for one in annotations}
        rows = [
            {
                "id": one["question_id"],
                "image": f"COCO_{subset}_{int(one['image_id']):012d}.jpg",
                "instruction": one["question"],
                **{k: v for k, v in by_id.get(one["question_id"], {}).items() if k in ("answers", "answer_type")},
            }
            for one in content["questions"]
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} or {labels.name} is not in VQAv2's layout ({type(error).__name__}: {error}). "
            "Use the files as they are published, or our own layout."
        ) from None
    return Table(file, item_records(rows), file.parent / subset)
