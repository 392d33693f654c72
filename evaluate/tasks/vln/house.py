"""A house: its viewpoints, the ways between them, and what is seen there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
from PIL import Image, ImageDraw

from evaluate.data.images import Picture
from evaluate.tasks.drawing import TRUTH, WRONG, label

View = Picture | str
"""An image, or words. The empty string is a missing view."""

_MAP, _BORDER = 420, 40


@dataclass(frozen=True, eq=False)
class House:
    graph: nx.Graph
    """Nodes have a `position`, and edges their length in metres as `weight`."""
    views: dict[tuple[str, str], View]
    """By where one stands and the viewpoint that one looks at, which is the same for a viewpoint's own view."""
    digest: str

    def view(self, standing: str, towards: str) -> View:
        return self.views.get((standing, towards)) or self.views.get((towards, towards), "")

    def neighbours(self, viewpoint: str) -> list[str]:
        return sorted(self.graph[viewpoint])

    def distance(self, start: str, end: str) -> float:
        return float(nx.shortest_path_length(self.graph, start, end, weight="weight"))

    def shortest(self, start: str, end: str) -> list[str]:
        return list(nx.shortest_path(self.graph, start, end, weight="weight"))

    def length(self, path: Sequence[str]) -> float:
        return float(sum(self.graph.edges[step]["weight"] for step in pairwise(path)))

    def heading(self, start: str, end: str) -> float:
        """In radians, clockwise from the y axis, as R2R has it."""
        (x, y, _), (to_x, to_y, _) = (self.graph.nodes[one]["position"] for one in (start, end))
        return float(math.atan2(to_x - x, to_y - y) % math.tau)

    def walked(self, start: str, path: Sequence[str]) -> tuple[list[str], bool]:
        """The path up to its first move to a non-neighbour, and whether it has none. Turning on the spot is no move."""
        legal = [start]
        for number, viewpoint in enumerate(path):
            if viewpoint != legal[-1]:
                if number == 0 or viewpoint not in self.graph[legal[-1]]:
                    return legal, False
                legal.append(viewpoint)
        return legal, True

    def map(self, path: Sequence[str], route: Sequence[str]) -> Image.Image:
        """From above: the route in blue, and the path that was walked in orange."""
        places = {name: position[:2] for name, position in self.graph.nodes(data="position")}
        (left, right), (bottom, top) = ((min(axis), max(axis)) for axis in zip(*places.values(), strict=True))
        scale = (_MAP - 2 * _BORDER) / (max(right - left, top - bottom) or 1)
        at = {name: (_BORDER + (x - left) * scale, _BORDER + (top - y) * scale) for name, (x, y) in places.items()}
        image = Image.new(
            "RGB", (round((right - left) * scale) + 2 * _BORDER, round((top - bottom) * scale) + 2 * _BORDER), "white"
        )
        draw = ImageDraw.Draw(image)
        for steps, colour, width in (
            (self.graph.edges, (190, 190, 190), 2),
            (pairwise(route), TRUTH, 12),
            (pairwise(path), WRONG, 5),
        ):
            for one, other in steps:
                draw.line([at[one], at[other]], colour, width)
        for place in at.values():
            draw.circle(place, 4, (90, 90, 90))
        marks = [("start", path[0], -20, (0, 0, 0)), ("stop", path[-1], 20, WRONG)]
        for text, viewpoint, down, colour in marks + [("goal", goal, -20, TRUTH) for goal in route[-1:]]:
            label(image, (at[viewpoint][0], at[viewpoint][1] + down), text, colour)
        return image


@dataclass(frozen=True, slots=True)
class Episode:
    house: House
    start: str
    heading: float

    @property
    def digest(self) -> str:
        return f"{self.house.digest} {self.start} {self.heading}"
