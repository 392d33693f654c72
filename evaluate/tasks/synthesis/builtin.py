"""The built-in synthesis set: draw a thing, which a vague prompt names by way of a reference scene."""

import math
import random
from pathlib import Path

from evaluate.data.scenes import VAGUE_KINDS, named, scene, vaguely_named
from evaluate.files import json_lines, write_atomically

VERSION = 1
DEFAULT_ROWS = 48
_ROWS_PER_SCENE = 3


def write(folder: Path, seed: int, rows: int | None) -> Path:
    folder = folder / f"synthesis-v{VERSION}-seed{seed}"
    lines = []
    for index in range(math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_SCENE)):
        made, image, rng = scene(seed, index), f"images/{index}.png", random.Random(f"synthesis {seed} {index}")
        if not (folder / image).exists():
            write_atomically(folder / image, made.png())
        for number, kind in enumerate(["", rng.choice(VAGUE_KINDS), "relativity"]):
            thing = made.things[0] if kind == "relativity" else rng.choice(made.things)
            clear = f"One {named(thing)} on a white background."
            checks = [f"Is there a {thing.shape} in the image?", f"Is the shape in the image {thing.colour}?"]
            row = {"id": f"{index}-{number}", "image": image, "instruction": clear, "checks": checks}
            if kind:
                name = "bigger one" if kind == "relativity" else vaguely_named(thing, kind, rng)
                row |= {
                    "instruction": f"just the {name}, on its own",
                    "ambiguous": "yes",
                    "ambiguity": kind,
                    "clear": clear,
                }
            lines.append(row)
    file = folder / f"{len(lines)}-rows.jsonl"
    write_atomically(file, json_lines(lines))
    return file
