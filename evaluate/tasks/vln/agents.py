"""The two ways in which the student walks a route."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from evaluate.data.images import Picture
from evaluate.models.lockstep import gather
from evaluate.tasks.choices import chosen, listed
from evaluate.tasks.protocol import Question, Solver
from evaluate.tasks.vln.house import Episode, View

MOST_WAYS = 16
"""Of more neighbours than this, the nearest are offered. Matterport's viewpoints have at most 13."""
_TURNS = ("ahead", "to the right", "behind", "to the left")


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
    asked = (
        replace(about(leg, view), before='Does this image show the place meant by "', after='"?') for view in views
    )
    scores = await gather(map(solver.affirm, asked))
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
    after = f'"\nMoves so far: {history}.\nWhat is next?\n{listed(options)}'
    index = chosen(
        await solver.decide(Question(instruction, tuple(images), 'Route: "', after, tuple(options))), options
    )
    if index is None:
        solver.note_unparsed()
    return ways[index] if index is not None and index < len(ways) else None
