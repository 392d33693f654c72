"""The built-in houses, in R2R's and Matterport's layouts. Each room has one of the scenes' things as its landmark."""

import json
import math
import random
from pathlib import Path
from typing import Any

import networkx as nx

from evaluate.data.scenes import COLOURS, SHAPES, SIZE, VAGUE_KINDS, Scene, Thing, named, vaguely_named
from evaluate.files import write_atomically

VERSION = 1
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
    folder = folder / f"vln-v{VERSION}-seed{seed}"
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

    through_doors = (
        Thing(things[r].shape, things[r].colour, 96 + 160 * r[0], 416 - 160 * r[1], 64) for r in doors[_HALL]
    )
    hall = Scene(tuple(through_doors), (255 - index % 16, 255 - index // 16 % 16, 254 - index // 256 % 16))
    scenes = {_HALL: (f"{scan}-hall.png", hall)}
    scenes |= {room: (f"{one.colour}-{one.shape}.png", Scene((one,), (255, 255, 255))) for room, one in things.items()}
    for name, made in scenes.values():
        if not (folder / "views" / name).exists():
            write_atomically(folder / "views" / name, made.png())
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
