"""Reads R2R's episodes, Matterport's connectivity files, and the views."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.rows import text_of
from evaluate.data.tables import Columns, Record, Table, cell_value, data_file, read_json, read_records, read_text
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.vln.house import House, View

_IMAGES = (".png", ".jpg", ".jpeg", ".webp")
_R2R_SPLITS = {"R2R_train.json": "train", "R2R_val_unseen.json": "test"}
_PER_INSTRUCTION = ("ambiguous", "ambiguity", "clear")


def read(path: Path, columns: Columns, connectivity: Path | None, views: Path | None) -> Table:
    """A folder with R2R's train and val unseen files gives the first to learn on, and the second as test."""
    files = {path / name: split for name, split in _R2R_SPLITS.items()}
    if not all(file.is_file() for file in files):
        files = {data_file(path, sorted(path.glob("R2R*.json"))): ""}
    records = []
    for file, split in files.items():
        for record in read_records(file, ("scan", "path"), columns):
            if split:
                record = replace(record, place=f"{file.name}, {record.place}", fields={"split": split} | record.fields)
            records += _instructions(record)
    connectivity, views = connectivity or _beside(file, "connectivity"), views or _beside(file, "views")
    houses = Houses(connectivity)
    return Table(path if len(files) > 1 else file, [replace(record, setting=houses) for record in records], views)


def _beside(file: Path, name: str) -> Path:
    """R2R's repository has the episodes in tasks/R2R/data, and the connectivity at its root."""
    folders = [parent / name for parent in file.absolute().parents][:4]
    return next((folder for folder in folders if folder.is_dir()), folders[0])


def _instructions(record: Record) -> list[Record]:
    """A row for each instruction of a path. Our labels may be lists beside `instructions`."""
    fields = {"group": record.fields.get("scan"), **record.fields, "image": None}  # which the views decide
    if not isinstance(texts := fields.pop("instructions", None), list):
        return [replace(record, fields=fields)]
    rows = []
    for number, text in enumerate(texts):
        own = {
            k: [*v, None][min(number, len(v))]
            for k, v in fields.items()
            if k in _PER_INSTRUCTION and isinstance(v, list)
        }
        rows.append(
            replace(record, fields=fields | own | {"id": f"{fields.get('path_id')}_{number}", "instruction": text})
        )
    return rows


def viewpoints(value: Any, column: str) -> list[str]:
    """From a list of ids, or of R2R's triples of an id, a heading and an elevation. Raises ValueError."""
    if not isinstance(value := cell_value(value, column), list):
        raise ValueError(f"{column} is no list. Write the ids of the viewpoints, from the start on.")
    return [text_of(one[0] if isinstance(one, list) and one else one, f"each of {column}") for one in value]


class Houses:
    """Reads each house once."""

    def __init__(self, connectivity: Path) -> None:
        self._connectivity, self._known = connectivity, dict[str, House]()

    def get(self, scan: str, images: ImageFolder) -> House:
        if scan not in self._known:
            file = self._connectivity / f"{scan}_connectivity.json"
            if Path(scan).name != scan or not file.is_file():
                raise ValueError(f"scan {scan!r} has no {file}. Correct it, or set task.connectivity to its folder.")
            content, views = read_json(file), _views(scan, images)
            described = sorted((*key, v if isinstance(v, str) else Path(v.name).name) for key, v in views.items())
            self._known[scan] = House(_graph(file, content), views, digest([content, described]))
        return self._known[scan]


def _graph(file: Path, content: Any) -> nx.Graph:
    graph = nx.Graph()
    try:
        places = {one["image_id"]: [float(one["pose"][i]) for i in (3, 7, 11)] for one in content if one["included"]}
        graph.add_nodes_from((name, {"position": position}) for name, position in places.items())
        for one in content:
            for other, free in zip(content, one["unobstructed"], strict=True):
                ends = one["image_id"], other["image_id"]
                if free and one["included"] and other["included"] and one is not other:
                    graph.add_edge(*ends, weight=math.dist(*(places[end] for end in ends)))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} is no connectivity file ({error!r}). A viewpoint needs image_id, pose, included, unobstructed."
        ) from None
    return graph


def _views(scan: str, images: ImageFolder) -> dict[tuple[str, str], View]:
    """From the files SCAN/VIEWPOINT.jpg or .txt, and from SCAN.json, which may also have a view towards a neighbour."""
    views: dict[tuple[str, str], View] = {}
    for file in sorted((images.folder / scan).glob("*")):
        if file.suffix.lower() in (*_IMAGES, ".txt"):
            path = images.path(f"{scan}/{file.name}")
            views[file.stem, file.stem] = read_text(path).strip() if file.suffix == ".txt" else Picture(path)
    file = images.folder / f"{scan}.json"
    if not isinstance(listed := read_json(file) if file.exists() else {}, dict):
        raise UserError(f'{file} is no list of views. Write {{"VIEWPOINT": "an image\'s path, or words", ...}}.')
    for standing, seen in listed.items():
        for towards, view in seen.items() if isinstance(seen, dict) else [(standing, seen)]:
            text = text_of(view, f"the view from {standing} in {file}")
            views[standing, towards] = images.picture(text) if text.lower().endswith(_IMAGES) else text
    return views
