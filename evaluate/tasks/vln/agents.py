"""The two ways in which the student walks a route: by its landmarks, or by a choice at each step."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from evaluate.data.images import Picture
from evaluate.models.lockstep import gather
from evaluate.tasks.choices import chosen, lettered
from evaluate.tasks.protocol import Question, Solver
from evaluate.tasks.vln.houses import Episode, View

MOST_WAYS = 16
"""Of more neighbours than this, the nearest are offered. Matterport's viewpoints have at most 13."""
_FITS = 0.5
"""A view fits a leg of the route if the student finds yes likelier than no."""
_TURNS = ("ahead", "to the right", "behind", "to the left")


def about(instruction: str, view: View) -> Question:
    if isinstance(view, str):
        return Question(instruction, (), view=view)
    return Question(instruction, (Picture.of(view),))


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
        best = await best_fit(leg, [views[way] for way in ways], solver)
        if best is not None:
            path.append(ways[best])
    return path


def legs(instruction: str) -> list[str]:
    """Splits a route into its clauses, less those that only say to stop."""
    clauses = (clause.strip() for clause in re.split(r"[,.;()\n]|\bthen\b", instruction))
    return [one for one in clauses if not re.fullmatch(r"(and\b\s*)?((stop|wait)( there| here)?)?", one.lower())]


async def best_fit(leg: str, views: Sequence[View], solver: Solver) -> int | None:
    """Returns the index of the view that fits the leg best, or None if none fits."""
    before = 'Does this image show the place meant by "'
    scores = await gather(solver.affirm(replace(about(leg, view), before=before, after='"?')) for view in views)
    return scores.index(max(scores)) if max(scores, default=0) > _FITS else None


async def by_choice(instruction: str, episode: Episode, solver: Solver, max_steps: int) -> list[str]:
    path = [episode.start]
    for _ in range(max_steps):
        viewpoint = await _choice(instruction, episode, path, solver)
        if not viewpoint:
            break
        path.append(viewpoint)
    return path


async def _choice(instruction: str, episode: Episode, path: Sequence[str], solver: Solver) -> str | None:
    """Asks one question, with every way and the moves so far. A reply that names no option stops the walk."""
    images: list[Picture] = []

    def described(before: Sequence[str], way: str, shows_image: bool) -> str:
        move = _move_in_words(episode, before, way)
        view = episode.house.view(before[-1], way)
        if isinstance(view, str):
            return f"{move}, to {view}" if view else move
        if not shows_image:
            return move
        images.append(Picture.of(view))
        return f"{move}, to image {len(images)}"

    # Of the moves so far, only the last has its image shown.
    moves = [described(path[:n], path[n], shows_image=n == len(path) - 1) for n in range(1, len(path))]
    ways = _ways(episode, path[-1])
    options = []
    for way in ways:
        option = f"go {described(path, way, shows_image=True)}"
        options.append(f"{option} (visited)" if way in path else option)
    options.append("stop here")

    history = "; ".join(moves) or "none"
    after = f'"\nMoves so far: {history}.\nWhat is next?\n{lettered(options)}'
    question = Question(instruction, tuple(images), 'Route: "', after, tuple(options))
    index = chosen(await solver.decide(question), options)
    if index is None:
        solver.note_unparsed()
        return None
    return ways[index] if index < len(ways) else None


def _move_in_words(episode: Episode, before: Sequence[str], way: str) -> str:
    """Describes the move from the end of `before` to `way`, as in "4 m to the left"."""
    house = episode.house
    here = before[-1]
    facing = house.heading(before[-2], here) if len(before) > 1 else episode.heading
    quarter_turns = round((house.heading(here, way) - facing) / math.tau * 4)
    return f"{house.length([here, way]):.0f} m {_TURNS[quarter_turns % 4]}"
