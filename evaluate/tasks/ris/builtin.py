"""The built-in segmentation set: phrases for the things in the synthetic scenes, whose outlines are the regions."""

import math
import random
from pathlib import Path
from typing import Any

from evaluate.data.scenes import VAGUE_KINDS, Scene, named, scene, vaguely_named
from evaluate.files import json_lines, write_atomically

VERSION = 1
DEFAULT_ROWS = 72
_ROWS_PER_SCENE = 3
_BY_SIZE = {
    "subjectivity": (["the one that hogs the view", "the main attraction"], ["the cute little one", "the puny one"]),
    "relativity": (["the near one", "the bigger one"], ["the far one", "the lesser one"]),
}


def write(folder: Path, seed: int, rows: int | None) -> Path:
    folder = folder / f"ris-v{VERSION}-seed{seed}"
    lines = []
    for index in range(math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_SCENE)):
        made, image, rng = scene(seed, index), f"{index}.png", random.Random(f"ris {seed} {index}")
        if not (folder / "images" / image).exists():
            write_atomically(folder / "images" / image, made.png())
        outlines = [[[round(n, 1) for point in thing.outline() for n in point]] for thing in made.things]
        for number in range(_ROWS_PER_SCENE):
            which, row = _phrase(made, number > 0, rng)
            masks = {"segmentation": outlines[which], "regions": sorted(outlines)}
            lines.append({"sent_id": f"{index}-{number}", "img_name": image, **row, **masks})
    file = folder / f"{len(lines)}-rows.jsonl"
    write_atomically(file, json_lines(lines))
    return file


def _phrase(made: Scene, vague: bool, rng: random.Random) -> tuple[int, dict[str, Any]]:
    which, kind = rng.randrange(len(made.things)), rng.choice([*VAGUE_KINDS, *VAGUE_KINDS, *_BY_SIZE])
    if not vague:
        return which, {"sent": f"the {named(made.things[which])}"}
    if kind in _BY_SIZE:
        which = rng.choice([0, -1])
        text = rng.choice(_BY_SIZE[kind][which])
    else:
        text = f"the {vaguely_named(made.things[which], kind, rng)}"
    return which, {"sent": text, "ambiguous": True, "ambiguity": kind, "clear": f"the {named(made.things[which])}"}
