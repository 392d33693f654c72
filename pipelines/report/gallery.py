"""The rows that a strategy fixed and broke, as cards."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL.Image import Image

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes
from evaluate.tasks.protocol import Task

MOST = {"fixed": 60, "broke": 60, "same": 24}
"""Cards of each kind. They keep the page to a few megabytes."""
_CHANGE = 0.05
_SIDE = 420


@dataclass(frozen=True, slots=True)
class Attempt:
    name: str
    text: str
    score: float | None
    picture: str


@dataclass(frozen=True, slots=True)
class Card:
    change: str
    row: Sample
    photo: str
    rewrite: str
    reference: str
    attempts: list[Attempt]


def sorted_by_change(rows: Sequence[Sample], compared: dict[str, Outcomes], metric: str) -> dict[str, list[Sample]]:
    """From the first of the outcomes to the last, the largest changes first. Private and failed rows are left out."""
    first, *_, last = [*compared.values()] * 2
    shown = [row for row in rows if not (row.private or first[row.id].failure or last[row.id].failure)]
    change = {row.id: (last[row.id].score(metric) or 0) - (first[row.id].score(metric) or 0) for row in shown}
    kinds: dict[str, list[Sample]] = {kind: [] for kind in MOST}
    for row in sorted(shown, key=lambda row: -abs(change[row.id])):
        kinds["fixed" if change[row.id] > _CHANGE else "broke" if change[row.id] < -_CHANGE else "same"].append(row)
    return kinds


def cards(task: Task, kinds: dict[str, list[Sample]], compared: dict[str, Outcomes], photos: bool) -> list[Card]:
    def card(change: str, row: Sample) -> Card:
        visible = photos and all(image.digest for image in row.images)
        attempts = [_attempt(task, row, name, found[row.id], visible) for name, found in compared.items()]
        alone = visible and row.images and not (attempts[0].picture and task.needs_image)
        rewrite, reference = [*compared.values()][-1][row.id].rewrite, row.target is not None and task.reference(row)
        return Card(change, row, _address(row.images[0].open()) if alone else "", rewrite, reference or "", attempts)

    return [card(change, row) for change, rows in kinds.items() for row in rows[: MOST[change]]]


def _attempt(task: Task, row: Sample, name: str, outcome: Outcome, visible: bool) -> Attempt:
    picture = task.illustrate(row, outcome.prediction) if visible else None
    text = task.in_words(row, outcome.prediction)
    return Attempt(name, text, outcome.score(task.metric), _address(picture) if picture else "")


def _address(image: Image) -> str:
    image.thumbnail((_SIDE * (1 + (image.width > 1.8 * image.height)), _SIDE))
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=72)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
