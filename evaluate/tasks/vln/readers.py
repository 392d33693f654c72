"""R2R's episodes, Matterport's connectivity files and the views. The built-in houses have the same layouts."""

import json
import math
import random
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
from evaluate.files import digest, read_json, read_text, write_atomically
from evaluate.tasks.drawing import COLOURS, SHAPES, SIZE, VAGUE_KINDS, Scene, Thing, named, vaguely_named
from evaluate.tasks.vln.agents import House, View

_IMAGES = (".png", ".jpg", ".jpeg", ".webp")
_R2R_SPLITS = {"R2R_train.json": "train", "R2R_val_unseen.json": "test"}
_PER_INSTRUCTION = ("ambiguous", "ambiguity", "clear")
DEFAULT_ROWS = 72
_ROWS_PER_HOUSE = 3
_METRES = 4.5
_HALL = (1, 1)
_CLEAR = "Go to the {}, then to the {}, and stop there."
_VAGUE = {
    "colloquialism": "swing by the {}, then park it at the {}",
    "ellipsis": "{}, {}, done",
    "other": "go 2 {} thn {} n stop",
}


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
        lists = {name: fields[name] for name in _PER_INSTRUCTION if isinstance(fields.get(name), list)}
        own = {name: cells[number] if number < len(cells) else None for name, cells in lists.items()}
        own |= {"id": f"{fields.get('path_id')}_{number}", "instruction": text}
        rows.append(replace(record, fields=fields | own))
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


def write_builtin(folder: Path, seed: int, rows: int | None) -> Path:
    folder = folder / f"vln-v1-seed{seed}"
    count = math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_HOUSE)
    episodes = [_house(folder, index, random.Random(f"vln {seed} {index}")) for index in range(count)]
    file = folder / f"R2R_{count}_houses.json"
    write_atomically(file, json.dumps(episodes))
    return file


def _house(folder: Path, index: int, rng: random.Random) -> dict[str, Any]:
    """Writes three by three rooms around a hall, and returns an episode in them."""
    grid = nx.grid_2d_graph(3, 3)
    nx.set_edge_attributes(grid, {edge: rng.random() / (1 + (_HALL in edge)) for edge in grid.edges}, "weight")
    doors, scan = nx.minimum_spanning_tree(grid), f"house{index}"
    names = {room: f"room{room[0]}{room[1]}" for room in grid}
    colours = zip((room for room in grid if room != _HALL), rng.sample(list(COLOURS), len(COLOURS)), strict=True)
    things = {room: Thing(rng.choice(SHAPES), colour, SIZE / 2, SIZE / 2, 150) for room, colour in colours}
    viewpoints = [
        {
            "image_id": names[room],
            "pose": [1, 0, 0, room[0] * _METRES, 0, 1, 0, room[1] * _METRES, 0, 0, 1, 1.5, 0, 0, 0, 1],
            "included": True,
            "unobstructed": [doors.has_edge(room, other) for other in grid],
        }
        for room in grid
    ]
    write_atomically(folder / "connectivity" / f"{scan}_connectivity.json", json.dumps(viewpoints))

    seen = tuple(replace(things[x, y], x=96 + 160 * x, y=416 - 160 * y, radius=64) for x, y in doors[_HALL])
    hall = Scene(seen, (255 - index % 16, 255 - index // 16 % 16, 254 - index // 256 % 16))
    scenes = {_HALL: (f"{scan}-hall.png", hall)}
    scenes |= {room: (f"{one.colour}-{one.shape}.png", Scene((one,), (255, 255, 255))) for room, one in things.items()}
    for name, made in scenes.values():
        made.save(folder / "views" / name)
    write_atomically(folder / "views" / f"{scan}.json", json.dumps({names[r]: name for r, (name, _) in scenes.items()}))

    path = rng.choice([path for path in nx.shortest_path(doors, _HALL).values() if len(path) == 3])
    kinds, clear = rng.sample(VAGUE_KINDS, _ROWS_PER_HOUSE - 1), _CLEAR.format(*(named(things[r]) for r in path[1:]))
    vague = [_VAGUE[kind].format(*(vaguely_named(things[room], kind, rng) for room in path[1:])) for kind in kinds]
    return {
        "distance": 2 * _METRES,
        "scan": scan,
        "path_id": index,
        "path": [names[room] for room in path],
        "heading": 0.0,
        "instructions": [clear, *vague],
        "ambiguous": [False, *(True for _ in kinds)],
        "ambiguity": ["", *kinds],
        "clear": ["", *(clear for _ in kinds)],
    }
