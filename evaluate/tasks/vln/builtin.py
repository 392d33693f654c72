"""The built-in set for navigation: houses of three by three rooms, written in R2R's and Matterport's layouts."""

import json
import math
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx

from evaluate.files import write_atomically
from evaluate.tasks.drawing import COLOURS, SHAPES, SIZE, VAGUE_KINDS, Scene, Thing, named, vaguely_named

Room = tuple[int, int]
"""A room is known by its column and its row."""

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


def write(folder: Path, seed: int, rows: int | None) -> Path:
    folder = folder / f"vln-v1-seed{seed}"
    count = math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_HOUSE)
    episodes = [_house(folder, index, random.Random(f"vln {seed} {index}")) for index in range(count)]
    file = folder / f"R2R_{count}_houses.json"
    write_atomically(file, json.dumps(episodes))
    return file


def _house(folder: Path, index: int, rng: random.Random) -> dict[str, Any]:
    """Writes the rooms around a hall, each with a thing of its own colour, and returns an episode in them."""
    scan = f"house{index}"
    doors = _doors(rng)
    rooms = [room for room in doors if room != _HALL]
    colours = rng.sample(list(COLOURS), len(COLOURS))
    things = {
        room: Thing(rng.choice(SHAPES), colour, SIZE / 2, SIZE / 2, 150)
        for room, colour in zip(rooms, colours, strict=True)
    }
    write_atomically(folder / "connectivity" / f"{scan}_connectivity.json", json.dumps(_connectivity(doors)))
    _write_views(folder / "views", scan, _hall(doors, things, index), things)

    path = rng.choice([path for path in nx.shortest_path(doors, _HALL).values() if len(path) == 3])
    landmarks = [things[room] for room in path[1:]]
    kinds = rng.sample(VAGUE_KINDS, _ROWS_PER_HOUSE - 1)
    clear = _CLEAR.format(*map(named, landmarks))
    vague = [_VAGUE[kind].format(*(vaguely_named(thing, kind, rng) for thing in landmarks)) for kind in kinds]
    return {
        "distance": 2 * _METRES,
        "scan": scan,
        "path_id": index,
        "path": [_name(room) for room in path],
        "heading": 0.0,
        "instructions": [clear, *vague],
        "ambiguous": [False, *(True for _ in kinds)],
        "ambiguity": ["", *kinds],
        "clear": ["", *(clear for _ in kinds)],
    }


def _name(room: Room) -> str:
    return f"room{room[0]}{room[1]}"


def _doors(rng: random.Random) -> nx.Graph:
    """Joins the rooms so that just one way leads to each. The hall's walls are likelier to get a door."""
    grid = nx.grid_2d_graph(3, 3)
    for edge in grid.edges:
        weight = rng.random()
        grid.edges[edge]["weight"] = weight / 2 if _HALL in edge else weight
    return nx.minimum_spanning_tree(grid)


def _connectivity(doors: nx.Graph) -> list[dict[str, Any]]:
    return [
        {
            "image_id": _name(room),
            "pose": [1, 0, 0, room[0] * _METRES, 0, 1, 0, room[1] * _METRES, 0, 0, 1, 1.5, 0, 0, 0, 1],
            "included": True,
            "unobstructed": [doors.has_edge(room, other) for other in doors],
        }
        for room in doors
    ]


def _hall(doors: nx.Graph, things: dict[Room, Thing], index: int) -> Scene:
    """The hall shows the things behind its doors. Its shade of white differs by house, so that no two are one photo."""
    seen = tuple(replace(things[x, y], x=96 + 160 * x, y=416 - 160 * y, radius=64) for x, y in doors[_HALL])
    return Scene(seen, (255 - index % 16, 255 - index // 16 % 16, 254 - index // 256 % 16))


def _write_views(folder: Path, scan: str, hall: Scene, things: dict[Room, Thing]) -> None:
    hall_file = f"{scan}-hall.png"
    hall.save(folder / hall_file)
    files = {_name(_HALL): hall_file}
    for room, thing in things.items():
        file = f"{thing.colour}-{thing.shape}.png"
        Scene((thing,), (255, 255, 255)).save(folder / file)
        files[_name(room)] = file
    write_atomically(folder / f"{scan}.json", json.dumps(files))
