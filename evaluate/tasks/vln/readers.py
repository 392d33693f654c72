"""Reads R2R's episodes, Matterport's connectivity files and the views."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from evaluate.data.cells import cell_value, text_of
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.tables import data_file, read_records
from evaluate.errors import UserError
from evaluate.files import digest, read_json, read_text
from evaluate.tasks.vln.houses import House, View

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
    houses = Houses(connectivity or _beside(file, "connectivity"))
    records = [replace(record, setting=houses) for record in records]
    return Table(path if len(files) > 1 else file, records, views or _beside(file, "views"))


def _beside(file: Path, name: str) -> Path:
    """R2R's repository has the episodes in tasks/R2R/data, and the connectivity at its root."""
    folders = [parent / name for parent in file.absolute().parents][:4]
    return next((folder for folder in folders if folder.is_dir()), folders[0])


def _instructions(record: Record) -> list[Record]:
    """Makes a row of each instruction of a path. Our labels may be lists beside `instructions`."""
    fields = {"group": record.fields.get("scan"), **record.fields, "image": None}  # which the views decide
    texts = fields.pop("instructions", None)
    if not isinstance(texts, list):
        return [replace(record, fields=fields)]
    lists = {name: fields[name] for name in _PER_INSTRUCTION if isinstance(fields.get(name), list)}
    rows = []
    for number, text in enumerate(texts):
        own = {name: cells[number] if number < len(cells) else None for name, cells in lists.items()}
        own |= {"id": f"{fields.get('path_id')}_{number}", "instruction": text}
        rows.append(replace(record, fields=fields | own))
    return rows


def viewpoints(value: Any, column: str) -> list[str]:
    """Reads a list of ids, or of R2R's triples of an id, a heading and an elevation. Raises ValueError."""
    value = cell_value(value, column)
    if not isinstance(value, list):
        raise ValueError(f"{column} is no list. Write the ids of the viewpoints, from the start on.")
    return [text_of(one[0] if isinstance(one, list) and one else one, f"each of {column}") for one in value]


class Houses:
    """Reads each house once."""

    def __init__(self, connectivity: Path) -> None:
        self._connectivity = connectivity
        self._known: dict[str, House] = {}

    def get(self, scan: str, images: ImageFolder) -> House:
        if scan not in self._known:
            file = self._connectivity / f"{scan}_connectivity.json"
            if Path(scan).name != scan or not file.is_file():
                raise ValueError(f"scan {scan!r} has no {file}. Correct it, or set task.connectivity to its folder.")
            content = read_json(file)
            views = _views(scan, images)
            described = sorted((standing, towards, _words_or_name(view)) for (standing, towards), view in views.items())
            self._known[scan] = House(_graph(file, content), views, digest([content, described]))
        return self._known[scan]


def _words_or_name(view: View) -> str:
    return view if isinstance(view, str) else Path(view.name).name


def _graph(file: Path, content: Any) -> nx.Graph:
    graph = nx.Graph()
    try:
        places = {one["image_id"]: _position(one["pose"]) for one in content if one["included"]}
        graph.add_nodes_from((name, {"position": position}) for name, position in places.items())
        for one in content:
            for other, free in zip(content, one["unobstructed"], strict=True):
                start = one["image_id"]
                end = other["image_id"]
                if free and one["included"] and other["included"] and one is not other:
                    graph.add_edge(start, end, weight=math.dist(places[start], places[end]))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} is no connectivity file ({error!r}). A viewpoint needs image_id, pose, included, unobstructed."
        ) from None
    return graph


def _position(pose: Any) -> list[float]:
    """A pose is a 4 by 4 matrix, row by row, whose last column has the position."""
    return [float(pose[index]) for index in (3, 7, 11)]


def _views(scan: str, images: ImageFolder) -> dict[tuple[str, str], View]:
    """Reads the files SCAN/VIEWPOINT.jpg or .txt, and SCAN.json, which may also have a view towards a neighbour."""
    views: dict[tuple[str, str], View] = {}
    for file in sorted((images.folder / scan).glob("*")):
        if file.suffix.lower() in (*_IMAGES, ".txt"):
            path = images.path(f"{scan}/{file.name}")
            views[file.stem, file.stem] = read_text(path).strip() if file.suffix == ".txt" else Picture(path)
    file = images.folder / f"{scan}.json"
    listed = read_json(file) if file.exists() else {}
    if not isinstance(listed, dict):
        raise UserError(f'{file} is no list of views. Write {{"VIEWPOINT": "an image\'s path, or words", ...}}.')
    for standing, seen in listed.items():
        by_direction = seen if isinstance(seen, dict) else {standing: seen}
        for towards, view in by_direction.items():
            text = text_of(view, f"the view from {standing} in {file}")
            views[standing, towards] = images.picture(text) if text.lower().endswith(_IMAGES) else text
    return views
