"""The rows that a strategy fixed, broke and failed on, as cards."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

from PIL.Image import Image

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes
from evaluate.tasks.protocol import Task
from pipelines.report import labels

MOST = {"failed": 12, "fixed": 60, "broke": 60, "same": 24}
"""Cards of each kind. They keep the page to a few megabytes."""
_CHANGE = 0.05
_SIDE = 420
_CUT_OFF = "cut off"


@dataclass(frozen=True, slots=True)
class Attempt:
    name: str
    text: str
    problem: str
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

    @property
    def is_cut_off(self) -> bool:
        return any(attempt.problem.startswith(_CUT_OFF) for attempt in self.attempts)


def problem(outcome: Outcome) -> str:
    """Why the row has no answer, where a call failed or ran out of tokens."""
    if outcome.failure:
        return f"failed, {outcome.failure.kind}: {outcome.failure.message}"
    if outcome.cut_off:
        texts = [step.text for step in outcome.steps if step.cut_off]
        return f"{_CUT_OFF} after: {texts[-1]}" if texts else _CUT_OFF
    return ""


def sorted_by_change(rows: Sequence[Sample], compared: dict[str, Outcomes], metric: str) -> dict[str, list[Sample]]:
    """From the first of the outcomes to the last, the largest changes first. Private rows are left out."""
    in_order = list(compared.values())
    first, last = in_order[0], in_order[-1]

    def change(row: Sample) -> float:
        return (last[row.id].score(metric) or 0) - (first[row.id].score(metric) or 0)

    kinds: dict[str, list[Sample]] = {kind: [] for kind in MOST}
    for row in sorted((row for row in rows if not row.private), key=lambda row: -abs(change(row))):
        if first[row.id].failure or last[row.id].failure:
            kinds["failed"].append(row)
        elif abs(change(row)) <= _CHANGE:
            kinds["same"].append(row)
        else:
            kinds["fixed" if change(row) > 0 else "broke"].append(row)
    return kinds


def cards(task: Task, kinds: dict[str, list[Sample]], compared: dict[str, Outcomes], photos: bool) -> list[Card]:
    def card(change: str, row: Sample) -> Card:
        visible = photos and all(image.digest for image in row.images)
        attempts = [_attempt(task, row, name, found[row.id], visible) for name, found in compared.items()]
        drawn_on = attempts[0].picture and task.needs_image
        photo = address(row.images[0].preview()) if visible and row.images and not drawn_on else ""
        reference = "" if row.target is None else task.reference(row)
        return Card(change, row, photo, [*compared.values()][-1][row.id].rewrite, reference, attempts)

    def has_problem(row: Sample) -> bool:
        return any(problem(found[row.id]) for found in compared.values())

    shown = []
    for change, rows in kinds.items():
        if change == "same":  # few of these are shown, so those with a cut-off answer go first
            rows = sorted(rows, key=has_problem, reverse=True)
        shown += [card(change, row) for row in rows[: MOST[change]]]
    return shown


def _attempt(task: Task, row: Sample, name: str, outcome: Outcome, visible: bool) -> Attempt:
    if outcome.failure:
        return Attempt(labels.entry(name), "", problem(outcome), None, "")
    picture = task.illustrate(row, outcome.prediction) if visible else None
    text, score = task.in_words(row, outcome.prediction), outcome.score(task.metric)
    return Attempt(labels.entry(name), text, problem(outcome), score, address(picture) if picture else "")


def address(image: Image) -> str:
    """A small copy, as a data address. A wide image, such as two side by side, gets twice the width."""
    width = 2 * _SIDE if image.width > 1.8 * image.height else _SIDE
    image.thumbnail((width, _SIDE))
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=72)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
