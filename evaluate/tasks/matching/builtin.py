"""The built-in matching set, in Winoground's layout: two things, whose colours are swapped or replaced."""

import math
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.scenes import COLOURS, VAGUE_KINDS, Scene, named, scene, vaguely_named
from evaluate.files import json_lines, write_atomically

VERSION = 1
DEFAULT_ROWS = 60
_ROWS_PER_PAIR = 3


def write(folder: Path, seed: int, rows: int | None) -> Path:
    folder = folder / f"matching-v{VERSION}-seed{seed}"
    lines = []
    for index in range(math.ceil((rows or DEFAULT_ROWS) / _ROWS_PER_PAIR)):
        rng, tag = random.Random(f"matching {seed} {index}"), ("swapped colours", "replaced colour")[index % 2]
        pair = _pair(scene(seed, index), tag, rng)
        for side, made in enumerate(pair):
            if not (file := folder / "images" / f"{index}_{side}.png").exists():
                write_atomically(file, made.png())
        for number, kind in enumerate(["", *rng.sample(VAGUE_KINDS, _ROWS_PER_PAIR - 1)]):
            row: dict[str, Any] = {"id": f"{index}-{number}", "tag": tag, "ambiguous": bool(kind), "ambiguity": kind}
            for side, made in enumerate(pair):
                clear = " and ".join(f"the {named(thing)}" for thing in made.things)
                row |= {f"image_{side}": f"{index}_{side}", f"caption_{side}": clear}
                if kind:
                    vague = " and ".join(f"the {vaguely_named(thing, kind, rng)}" for thing in made.things)
                    row |= {f"caption_{side}": vague, f"clear_{side}": clear}
            lines.append(row)
    file = folder / f"{len(lines)}-rows.jsonl"
    write_atomically(file, json_lines(lines))
    return file


def _pair(made: Scene, tag: str, rng: random.Random) -> tuple[Scene, Scene]:
    first, second = made.things[:2]
    other = rng.choice([colour for colour in COLOURS if colour not in (first.colour, second.colour)])
    colours = (second.colour, first.colour) if tag == "swapped colours" else (other, second.colour)
    changed = replace(first, colour=colours[0]), replace(second, colour=colours[1])
    return replace(made, things=(first, second)), replace(made, things=changed)
