"""The built-in set for referring segmentation: clear and vague phrases for the things in the synthetic scenes."""

import math
import random
from functools import partial
from pathlib import Path
from typing import Any

from evaluate.tasks.drawing import VAGUE_KINDS, Scene, Thing, named, scene, vaguely_named, write_scenes

DEFAULT_ROWS = 72
ROWS_PER_SCENE = 3
_BY_SIZE = {
    "subjectivity": {
        "largest": ["the one that hogs the view", "the main attraction"],
        "smallest": ["the cute little one", "the puny one"],
    },
    "relativity": {"largest": ["the near one", "the bigger one"], "smallest": ["the far one", "the lesser one"]},
}


def write(folder: Path, seed: int, rows: int | None) -> Path:
    count = math.ceil((rows or DEFAULT_ROWS) / ROWS_PER_SCENE)
    return write_scenes(folder / f"ris-v1-seed{seed}", seed, count, partial(_rows, seed))


def _rows(seed: int, index: int) -> list[dict[str, Any]]:
    """A scene's first row is clear, and the others are vague."""
    made = scene(seed, index)
    rng = random.Random(f"ris {seed} {index}")
    regions = sorted(_mask(thing) for thing in made.things)
    rows = []
    for number in range(ROWS_PER_SCENE):
        phrase = _phrase(made, rng, is_vague=number > 0)
        rows.append({"sent_id": f"{index}-{number}", "img_name": f"{index}.png", **phrase, "regions": regions})
    return rows


def _phrase(made: Scene, rng: random.Random, is_vague: bool) -> dict[str, Any]:
    """Returns the columns of a phrase for one of the things, with that thing's mask."""
    thing = rng.choice(made.things)
    kind = rng.choice([*VAGUE_KINDS, *VAGUE_KINDS, *_BY_SIZE])
    if not is_vague:
        return {"sent": f"the {named(thing)}", "segmentation": _mask(thing)}
    if kind in _BY_SIZE:
        size = rng.choice(["largest", "smallest"])
        thing = made.things[0] if size == "largest" else made.things[-1]
        text = rng.choice(_BY_SIZE[kind][size])
    else:
        text = f"the {vaguely_named(thing, kind, rng)}"
    clear = f"the {named(thing)}"
    return {"sent": text, "ambiguous": True, "ambiguity": kind, "clear": clear, "segmentation": _mask(thing)}


def _mask(thing: Thing) -> list[list[float]]:
    polygon = [round(coordinate, 1) for point in thing.outline() for coordinate in point]
    return [polygon]
