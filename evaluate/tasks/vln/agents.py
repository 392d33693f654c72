"""A house, with its viewpoints and what is seen there, and the two ways in which the student walks a route in it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import networkx as nx
from PIL import Image, ImageDraw

from evaluate.data.images import Picture
from evaluate.models.lockstep import gather
from evaluate.tasks.choices import chosen, lettered
from evaluate.tasks.drawing import TRUTH, WRONG, label
from evaluate.tasks.protocol import Question, Solver

View = Picture | str
"""An image, or words. The empty string is a missing view."""

_MAP, _BORDER = 420, 40
MOST_WAYS = 16
"""Of more neighbours than this, the nearest are offered. Matterport's viewpoints have at most 13."""
_TURNS = ("ahead", "to the right", "behind", "to the left")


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
        width, height = (round(side * scale) + 2 * _BORDER for side in (right - left, top - bottom))
        draw = ImageDraw.Draw(image := Image.new("RGB", (width, height), "white"))
        for one, other in self.graph.edges:
            draw.line([at[one], at[other]], (190, 190, 190), 2)
        draw.line([at[name] for name in route], TRUTH, 12)
        draw.line([at[name] for name in path], WRONG, 5)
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


def about(instruction: str, view: View) -> Question:
    return Question(instruction, (), view=view) if isinstance(view, str) else Question(instruction, (Picture.of(view),))


def _ways(episode: Episode, here: str) -> list[str]:
    nearest = sorted(episode.house.neighbours(here), key=lambda there: episode.house.length([here, there]))
    return sorted(nearest[:MOST_WAYS])


async def by_landmarks(instruction: str, episode: Episode, solver: Solver, max_steps: int) -> list[str]:
    """For each leg of the route in turn, goes to the new neighbour whose view fits it best, if any does.

    A place without a view is never entered.
    """
    path = [episode.start]
    for leg in legs(instruction)[:max_steps]:
        views = {way: episode.house.view(path[-1], way) for way in _ways(episode, path[-1]) if way not in path}
        ways = [way for way, view in views.items() if view]
        if (best := await best_fit(leg, [views[way] for way in ways], solver)) is not None:
            path.append(ways[best])
    return path


def legs(instruction: str) -> list[str]:
    """Its clauses, less those that only say to stop."""
    clauses = (clause.strip() for clause in re.split(r"[,.;()\n]|\bthen\b", instruction))
    return [one for one in clauses if not re.fullmatch(r"(and\b\s*)?((stop|wait)( there| here)?)?", one.lower())]


async def best_fit(leg: str, views: Sequence[View], solver: Solver) -> int | None:
    before = 'Does this image show the place meant by "'
    scores = await gather(solver.affirm(replace(about(leg, view), before=before, after='"?')) for view in views)
    return scores.index(max(scores)) if max(scores, default=0) > 0.5 else None


async def by_choice(instruction: str, episode: Episode, solver: Solver, max_steps: int) -> list[str]:
    path = [episode.start]
    while len(path) <= max_steps and (viewpoint := await _choice(instruction, episode, path, solver)):
        path.append(viewpoint)
    return path


async def _choice(instruction: str, episode: Episode, path: Sequence[str], solver: Solver) -> str | None:
    """One question with every way, and the moves so far. A reply that names no option stops the walk."""
    ways, images = _ways(episode, path[-1]), list[Picture]()

    def told(before: Sequence[str], way: str, shown: bool) -> str:
        facing = episode.house.heading(*before[-2:]) if len(before) > 1 else episode.heading
        turn = _TURNS[round((episode.house.heading(before[-1], way) - facing) / math.tau * 4) % 4]
        seen = episode.house.view(before[-1], way)
        if isinstance(seen, Picture) and shown:
            images.append(Picture.of(seen))
            seen = f"image {len(images)}"
        move = f"{episode.house.length([before[-1], way]):.0f} m {turn}"
        return f"{move}, to {seen}" if seen and isinstance(seen, str) else move

    history = "; ".join(told(path[:n], path[n], shown=n == len(path) - 1) for n in range(1, len(path))) or "none"
    options = [f"go {told(path, way, True)}{' (visited)' if way in path else ''}" for way in ways] + ["stop here"]
    after = f'"\nMoves so far: {history}.\nWhat is next?\n{lettered(options)}'
    question = Question(instruction, tuple(images), 'Route: "', after, tuple(options))
    index = chosen(await solver.decide(question), options)
    if index is None:
        solver.note_unparsed()
    return ways[index] if index is not None and index < len(ways) else None
