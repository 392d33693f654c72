"""What the tasks draw: the built-in sets' scenes of coloured shapes, and labels on pictures of their results."""

import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from evaluate.data.images import file_bytes
from evaluate.files import json_lines, write_atomically

SIZE = 512
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 20),
    "purple": (135, 45, 180),
    "orange": (250, 135, 10),
    "black": (20, 20, 20),
    "pink": (250, 140, 190),
}
_RADII = {"circle": [0.9] * 64, "square": [1.1] * 4, "triangle": [1.1] * 3, "star": [1.1, 0.45] * 5}
"""For each shape, this lists how far each corner lies from its centre."""
SHAPES = tuple(_RADII)
# This green, orange and blue can be told apart with any colour vision.
RIGHT = (0, 158, 115)
WRONG = (213, 94, 0)
TRUTH = (0, 114, 255)
_PLATE_MARGIN = 4


@dataclass(frozen=True, slots=True)
class Thing:
    shape: str
    colour: str
    x: float
    y: float
    radius: float

    def outline(self) -> list[tuple[float, float]]:
        radii = [self.radius * factor for factor in _RADII[self.shape]]
        first = math.pi / 4 if self.shape == "square" else -math.pi / 2
        angles = [first + 2 * math.pi * corner / len(radii) for corner in range(len(radii))]
        return [(self.x + r * math.cos(a), self.y + r * math.sin(a)) for r, a in zip(radii, angles, strict=True)]


@dataclass(frozen=True, slots=True)
class Scene:
    things: tuple[Thing, ...]
    """The largest is first. No two share a shape or a colour or overlap, and the largest and smallest stand out."""
    background: tuple[int, int, int]

    def png(self) -> bytes:
        image = Image.new("P", (SIZE, SIZE), self.background)
        draw = ImageDraw.Draw(image)
        for thing in self.things:
            draw.polygon(thing.outline(), fill=COLOURS[thing.colour])
        return file_bytes(image, "PNG", compress_level=3)

    def save(self, file: Path) -> None:
        if not file.exists():
            write_atomically(file, self.png())


def scene(seed: int, index: int) -> Scene:
    """Makes the scene with this index, which is the same however many others are made."""
    rng = random.Random(f"scene {seed} {index}")
    count = rng.choice([2, 3, 3, 4])
    radii = [rng.uniform(100, 110), *(rng.uniform(54, 60) for _ in range(count - 2)), rng.uniform(28, 32)]
    quarters = rng.sample([(128, 128), (384, 128), (128, 384), (384, 384)], count)
    shapes = rng.sample(SHAPES, count)
    colours = rng.sample(list(COLOURS), count)
    things = []
    for shape, colour, (x, y), radius in zip(shapes, colours, quarters, radii, strict=True):
        room = 124 - 1.1 * radius  # so that it stays inside its quarter
        things.append(Thing(shape, colour, x + rng.uniform(-room, room), y + rng.uniform(-room, room), radius))
    background = (rng.randint(240, 255), rng.randint(240, 255), rng.randint(240, 255))
    return Scene(tuple(things), background)


def write_scenes(folder: Path, seed: int, count: int, rows_of: Callable[[int], list[Any]], name: str = "") -> Path:
    """Writes a built-in set: each scene as images/INDEX.png, and their rows. A smaller set starts a larger one."""
    lines: list[Any] = []
    for index in range(count):
        scene(seed, index).save(folder / "images" / f"{index}.png")
        lines += rows_of(index)
    file = folder / f"{len(lines)}-rows{name}.jsonl"
    write_atomically(file, json_lines(lines))
    return file


NICKNAMES = {
    "circle": ["round guy", "ball thingy", "blob"],
    "square": ["boxy one", "block thingy", "box"],
    "triangle": ["wedge", "pyramid thingy", "cone-looking guy"],
    "star": ["spiky guy", "twinkly one", "starry thing"],
}
_LIKENESSES = {
    "red": ["tomato", "cherry"],
    "green": ["grass", "frog"],
    "blue": ["sky", "ocean"],
    "yellow": ["lemon", "banana"],
    "purple": ["grape", "plum"],
    "orange": ["carrot", "pumpkin"],
    "black": ["coal", "night"],
    "pink": ["flamingo", "bubblegum"],
}


def named(thing: Thing) -> str:
    return f"{thing.colour} {thing.shape}"


def vaguely_named(thing: Thing, kind: str, rng: random.Random) -> str:
    """Names a thing in one of the `VAGUE_KINDS`. Every such name keeps the colour, which is the thing's alone."""
    # Both are drawn for every kind, so that later draws do not depend on it.
    likeness = rng.choice(_LIKENESSES[thing.colour])
    nickname = rng.choice(NICKNAMES[thing.shape])
    if kind == "other":
        return re.sub(r"(?<=\w)[aeiou](?=\w)", "", named(thing))
    return f"{likeness} {nickname}" if kind == "colloquialism" else f"{likeness}-ish one"


VAGUE_KINDS = ("colloquialism", "ellipsis", "other")


def label(image: Image.Image, centre: tuple[float, float], text: str, ground: tuple[int, int, int] = (0, 0, 0)) -> None:
    """Draws white text on a plate, which is moved inside the image if need be."""
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(max(20, max(image.size) // 28))
    left, top, right, bottom = draw.textbbox((0, 0), text, font, anchor="mm")
    margin = _PLATE_MARGIN
    x = min(max(centre[0], margin - left), image.width - right - margin)
    y = min(max(centre[1], margin - top), image.height - bottom - margin)
    draw.rectangle((x + left - margin, y + top - margin, x + right + margin, y + bottom + margin), ground)
    draw.text((x, y), text, "white", font, anchor="mm")
