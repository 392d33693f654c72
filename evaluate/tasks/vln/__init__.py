"""Vision-and-language navigation."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import networkx as nx
from PIL.Image import Image
from pydantic import Field, PrivateAttr

from evaluate.data.cells import text_of
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Columns, Record, Table
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.tasks.protocol import Helpers, Measure, Question, Response, Solver, Task
from evaluate.tasks.vln import agents, builtin, readers
from evaluate.tasks.vln.houses import Episode, House

SUCCESS_METRES = 3.0
_RANDOM_MOVES = (4, 6)
"""The random baseline makes as many moves as R2R's paths have. A fixed number would miss half of a grid's rooms."""
_FRAMES = {
    "landmarks": ("{instruction}\nAnswer yes or no.", "Question: {instruction} Short answer:"),
    "choice": ("{instruction}\nAnswer with the letter.", "Question: {instruction}\nAnswer with the letter alone."),
}


class Vln(Task):
    name: ClassVar[str] = "vln"
    builtin_test_groups: ClassVar[int] = 12
    noun: ClassVar[str] = "route"
    target_columns: ClassVar[tuple[str, ...]] = ("path",)
    frozen_keys: ClassVar[frozenset[str]] = frozenset({"agent", "max_steps"})
    ceilings: ClassVar[frozenset[str]] = frozenset({"shortest path"})
    legend: ClassVar[str] = "The route is blue, and the path that was walked is orange."
    needs_image: ClassVar[bool] = False
    asks_once: ClassVar[bool] = False
    more_groups: ClassVar[str] = (
        "A house is a group. Set data.path to the folder with R2R_train.json and R2R_val_unseen.json, to learn on "
        "the first and test on all 11 houses of the second. Or set data.columns.group=path_id to split by route, "
        "which tests in houses that were learned in."
    )
    examples: ClassVar[tuple[tuple[str, str], ...]] = (
        ("past the telly, then wherever the food is", "Go past the television, then to the kitchen, and stop there."),
        ("stairs, top, wait", "Go to the stairs, then to the top of them, and stop there."),
        ("mosey on over to the comfy thing", "Go to the sofa, and stop there."),
        ("thru dr thn bd", "Go through the door, then to the bed, and stop there."),
    )

    metric: Literal["success", "spl"] = "success"
    agent: Literal["landmarks", "choice"] = "landmarks"
    max_steps: int = Field(10, ge=1)
    connectivity: Path | None = None
    views: Path | None = None

    _most_ways: int = PrivateAttr(agents.MOST_WAYS)

    @property
    def frames(self) -> tuple[str, ...]:
        return _FRAMES[self.agent]

    def fitted(self, samples: Sequence[Sample]) -> Self:
        houses = {sample.setting.house for sample in samples}
        most_neighbours = max(count for house in houses for _, count in house.graph.degree)
        task = self.model_copy()
        task._most_ways = min(agents.MOST_WAYS, most_neighbours)
        return task

    def most_calls(self, per_question: int) -> int:
        return per_question + self.max_steps * (per_question if self.agent == "choice" else self._most_ways)

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        return builtin.write(folder, seed, rows)

    def read(self, path: Path, columns: Columns) -> Table:
        return readers.read(path, columns, self.connectivity, self.views)

    def read_target(self, fields: dict[str, Any]) -> list[str] | None:
        """R2R's test file gives the start alone."""
        path = readers.viewpoints(fields.get("path"), "path")
        return path if len(path) > 1 else None

    def write_target(self, target: list[str]) -> dict[str, Any]:
        return {"path": target}

    def read_setting(self, record: Record, images: ImageFolder) -> Episode:
        house = record.setting.get(text_of(record.fields.get("scan"), "scan"), images)
        path = readers.viewpoints(record.fields.get("path"), "path")
        if not path or not set(path) <= set(house.graph) or not nx.has_path(house.graph, path[0], path[-1]):
            raise ValueError("path must lead through included viewpoints of its scan. Check the connectivity file.")
        return Episode(house, path[0], float(text_of(record.fields.get("heading"), "heading") or 0))

    def own_images(self, setting: Episode) -> tuple[Picture, ...]:
        view = setting.house.view(setting.start, setting.start)
        return (view,) if isinstance(view, Picture) else ()

    def read_prediction(self, value: Any) -> list[str]:
        return readers.viewpoints(value, "prediction")

    def pictures(self, sample: Sample) -> list[Picture]:
        return [view for view in sample.setting.house.views.values() if isinstance(view, Picture)]

    def check(self, sample: Sample) -> None:
        """The house keeps its views' hashes, so that a view that changes during the run is noticed."""
        views = sample.setting.house.views
        try:
            for way, view in views.items():
                if isinstance(view, Picture) and not view.digest:
                    views[way] = view.checked()
        except UserError as error:
            raise ValueError(str(error)) from None

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        views = []
        for house in {sample.setting.house for sample in samples}:
            for one, other in house.graph.edges:
                views += [house.view(one, other), house.view(other, one)]
        missing = views.count("")
        if not missing:
            return []
        return [f"{missing} of {len(views)} ways have no view, so an agent cannot see where they lead. See task.views."]

    async def solve(self, sample: Sample, solver: Solver) -> list[str]:
        episode: Episode = sample.setting
        asked = agents.about(sample.instruction, episode.house.view(episode.start, episode.start))
        instruction = await solver.clarify(replace(asked, history=sample.history))
        walk = agents.by_choice if self.agent == "choice" else agents.by_landmarks
        return await walk(instruction, episode, solver, self.max_steps)

    async def measure(self, sample: Sample, prediction: list[str], helpers: Helpers) -> dict[str, Measure]:
        """A move to a non-neighbour ends the episode before it, as a failure."""
        episode: Episode = sample.setting
        house = episode.house
        goal = sample.target[-1]
        walk = house.walked(episode.start, prediction)
        error = house.distance(walk.path[-1], goal)
        shortest = house.distance(episode.start, goal)
        length = house.length(walk.path)
        success = float(walk.is_legal and error < SUCCESS_METRES)
        efficiency = round(shortest / length, 12) if length > shortest else 1
        return {
            "success": Measure(success),
            "spl": Measure(success * efficiency),
            "navigation_error": Measure(error),
            "path_length": Measure(length),
            "illegal_moves": Measure(float(not walk.is_legal)),
        }

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        def wander(sample: Sample) -> list[str]:
            rng = random.Random(sample.id)
            path = [sample.setting.start]
            for _ in range(rng.randint(*_RANDOM_MOVES)):
                path.append(rng.choice(sample.setting.house.neighbours(path[-1]) or path[-1:]))
            return path

        return {
            "stop at once": [[sample.setting.start] for sample in samples],
            "random": [wander(sample) for sample in samples],
            "shortest path": [s.setting.house.shortest(s.setting.start, s.target[-1]) for s in samples],
        }

    def in_words(self, sample: Sample, prediction: list[str]) -> str:
        house = sample.setting.house
        path = house.walked(sample.setting.start, prediction).path
        away = f", {house.distance(path[-1], sample.target[-1]):.1f} m from the goal" if sample.target else ""
        moves = "1 move" if len(path) == 2 else f"{len(path) - 1} moves"
        return f"stops after {moves}{away}"

    def illustrate(self, sample: Sample, prediction: list[str]) -> Image:
        house: House = sample.setting.house
        walk = house.walked(sample.setting.start, prediction)
        return house.map(walk.path, sample.target or [])

    async def respond(self, sample: Sample, solver: Solver) -> Response:
        """The first image is the view at the start. Any others are ways to go, and the student picks one or stops."""
        instruction = await solver.clarify(Question(sample.instruction, sample.images[:1], history=sample.history))
        if len(sample.images) < 2:
            return Response(instruction, instruction)
        legs = agents.legs(instruction) or [instruction]
        way = await agents.best_fit(legs[0], sample.images[1:], solver)
        advice = "Stop." if way is None else f"Go towards image {way + 2}."  # image 1 is the start
        return Response(f"{instruction}\n{advice}", way)

    def submission(self, samples: Sequence[Sample], predictions: Sequence[Any]) -> list[dict[str, Any]]:
        rows = []
        for sample, prediction in zip(samples, predictions, strict=True):
            episode: Episode = sample.setting
            path = episode.house.walked(episode.start, prediction or []).path
            headings = [episode.heading, *(episode.house.heading(*move) for move in pairwise(path))]
            trajectory = [[viewpoint, heading, 0.0] for viewpoint, heading in zip(path, headings, strict=True)]
            rows.append({"instr_id": sample.id, "trajectory": trajectory})
        return rows
