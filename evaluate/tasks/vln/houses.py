"""A house, with its viewpoints and what is seen from each, and an episode in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
from PIL import Image, ImageDraw

from evaluate.data.images import Picture
from evaluate.tasks.drawing import TRUTH, WRONG, label

View = Picture | str
"""A view is an image, or words. The empty string is a missing view."""

_MAP_SIDE = 420
_BORDER = 40
_LABEL_OFFSET = 20


@dataclass(frozen=True, slots=True)
class Walk:
    path: list[str]
    """The viewpoints up to the first move to a non-neighbour."""
    is_legal: bool
    """Whether there was no such move."""


@dataclass(frozen=True, eq=False)
class House:
    graph: nx.Graph
    """Nodes have a `position`, and edges their length in metres as `weight`."""
    views: dict[tuple[str, str], View]
    """The key is where one stands and the viewpoint that one looks at. For a viewpoint's own view they are equal."""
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
        """Returns the direction in radians, clockwise from the y axis, as R2R has it."""
        x, y, _ = self.graph.nodes[start]["position"]
        to_x, to_y, _ = self.graph.nodes[end]["position"]
        return float(math.atan2(to_x - x, to_y - y) % math.tau)

    def walked(self, start: str, path: Sequence[str]) -> Walk:
        """Follows a path, which has to begin at `start`. Turning on the spot is no move."""
        legal = [start]
        for number, viewpoint in enumerate(path):
            if viewpoint != legal[-1]:
                if number == 0 or viewpoint not in self.graph[legal[-1]]:
                    return Walk(legal, is_legal=False)
                legal.append(viewpoint)
        return Walk(legal, is_legal=True)

    def map(self, path: Sequence[str], route: Sequence[str]) -> Image.Image:
        """Draws the house from above, with the route in blue, and the path that was walked in orange."""
        places = {name: position[:2] for name, position in self.graph.nodes(data="position")}
        xs, ys = zip(*places.values(), strict=True)
        left = min(xs)
        top = max(ys)
        width = max(xs) - left
        height = top - min(ys)
        scale = (_MAP_SIDE - 2 * _BORDER) / (max(width, height) or 1)
        at = {name: (_BORDER + (x - left) * scale, _BORDER + (top - y) * scale) for name, (x, y) in places.items()}

        image = Image.new("RGB", (round(width * scale) + 2 * _BORDER, round(height * scale) + 2 * _BORDER), "white")
        draw = ImageDraw.Draw(image)
        for one, other in self.graph.edges:
            draw.line([at[one], at[other]], (190, 190, 190), 2)
        draw.line([at[name] for name in route], TRUTH, 12)
        draw.line([at[name] for name in path], WRONG, 5)
        for place in at.values():
            draw.circle(place, 4, (90, 90, 90))

        def mark(viewpoint: str, text: str, colour: tuple[int, int, int], down: int) -> None:
            x, y = at[viewpoint]
            label(image, (x, y + down), text, colour)

        mark(path[0], "start", (0, 0, 0), down=-_LABEL_OFFSET)
        mark(path[-1], "stop", WRONG, down=_LABEL_OFFSET)
        if route:
            mark(route[-1], "goal", TRUTH, down=-_LABEL_OFFSET)
        return image


@dataclass(frozen=True, slots=True)
class Episode:
    house: House
    start: str
    heading: float

    @property
    def digest(self) -> str:
        return f"{self.house.digest} {self.start} {self.heading}"
