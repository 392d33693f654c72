"""The page's cards, one for each row, and the filters that lead to them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from PIL.Image import Image

from evaluate.data.images import as_address, file_bytes
from evaluate.data.records import shortened
from evaluate.data.sample import Sample
from evaluate.mistakes import Graded
from evaluate.results import RIGHT, Outcome, Outcomes
from evaluate.words import has_phrase
from pipelines.report.overview import label
from pipelines.report.record import CHANGES, CUT_OFF, Report, problem

_SIDE = 420
_SMALL_SIDE = 200
_MOST_LARGE_PHOTOS = 160
_MOST_PHOTOS = 1000
"""On a page with more than `_MOST_LARGE_PHOTOS` cards they are small. That keeps it to a few megabytes."""
_MOST_RIGHT_CARDS = 1000
"""Every wrong row has a card, however many there are."""
_EXAMPLES = 2
"""A lesson shows so many rows that it got wrong, and so many that it got right."""
_MOST_LESSONS_WITH_PHOTOS = 30
_OUTCOMES = {
    "any": "all",
    "wrong": "wrong",
    **CHANGES,
    "cut-off": "answer cut off",
    "vague": "vague",
    "general": "general",
}


@dataclass(frozen=True, slots=True)
class ShownAnswer:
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
    attempts: list[ShownAnswer]
    wrong_fields: Sequence[Graded] = ()
    filters: Sequence[str] = ()
    """The ids of those under which the page shows it."""


@dataclass(frozen=True, slots=True)
class Filter:
    id: str
    title: str
    rows: int
    """How many rows it stands for, whether or not each has a card."""


@dataclass(frozen=True, slots=True)
class LessonRows:
    right: int
    wrong: int
    examples: list[Card]


def address(image: Image, side: int = _SIDE) -> str:
    """A small copy, as a data address. A wide image, such as two side by side, gets twice the width."""
    width = 2 * side if image.width > 1.8 * image.height else side
    image.thumbnail((width, side))
    return as_address(file_bytes(image.convert("RGB"), "JPEG", quality=72))


class Rows:
    """The section with the rows. A filter's id is made here, so that no user's text gets into the page's styles."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._photos: dict[tuple[str, int], str] = {}
        self._ids: dict[tuple[str, str], str] = {}
        self._lessons = {lesson.id: lesson.text for lesson in (report.experience.lessons if report.experience else ())}
        self._with_labels = {one["kind"] for one in report.summary.get("mistakes", ()) if "confusion" in one}
        self._change = {row.id: change for change, rows in report.changes.items() for row in rows}
        rows = [row for found in report.changes.values() for row in found]
        self._filters = {row.id: self._filters_of(row) for row in rows}
        self.count = len(rows)
        self.cards = self._cards(rows)

    def filters(self) -> dict[str, list[Filter]]:
        """By their group: the outcome, and any of the kind, the label and the lesson that has a choice to offer."""
        counts = Counter(name for names in self._filters.values() for name in names)
        groups = {"outcome": [Filter(name, title, counts[name]) for name, title in _OUTCOMES.items()]}
        for (group, title), name in sorted(self._ids.items()):
            groups.setdefault(group, []).append(Filter(name, shortened(title, 70), counts[name]))
        return {group: found for group, found in groups.items() if len(found) > 1 or group == "lesson"}

    def _filters_of(self, row: Sample) -> list[str]:
        report = self._report
        names = ["any", self._change[row.id], "vague" if row.ambiguous else "general"]
        if report.is_wrong(row):
            names.append("wrong")
        if any(problem(outcomes[row.id]).startswith(CUT_OFF) for outcomes in report.compared.values()):
            names.append("cut-off")
        for answer in report.answers.get(row.id, ()):
            if report.task.has_fields and not answer.is_wrong:  # or else every row would be under every field
                continue
            names.append(self._id("wrong field" if report.task.has_fields else "kind", answer.kind))
            if answer.kind in self._with_labels:
                names.append(self._id("label", f"{answer.kind}: {answer.wanted}"))
        applied = report.outcomes[report.subject][row.id].lessons
        return names + [self._id("lesson", self._lessons[name]) for name in applied if name in self._lessons]

    def _id(self, group: str, title: str) -> str:
        return self._ids.setdefault((group, title), f"f{len(self._ids)}")

    def _cards(self, rows: Sequence[Sample]) -> list[Card]:
        """The wrong rows come first, with each kind in turn, so that every kind has some photos."""
        report = self._report
        troubled: dict[str, list[Sample]] = {}
        right = []
        for row in rows:
            if {"wrong", "failed", "broke", "cut-off"}.intersection(self._filters[row.id]):
                troubled.setdefault(report.kinds.get(row.id, ""), []).append(row)
            else:
                right.append(row)
        shown = [row for row in chain(*zip_longest(*troubled.values())) if row] + right[:_MOST_RIGHT_CARDS]
        side = _SIDE if len(shown) <= _MOST_LARGE_PHOTOS else _SMALL_SIDE
        return [self._card(row, report.compared, side if at < _MOST_PHOTOS else 0) for at, row in enumerate(shown)]

    def _card(self, row: Sample, compared: dict[str, Outcomes], side: int) -> Card:
        """With a `side` of 0 it has no photo. A row that was learned from has no outcomes, and shows no answer."""
        report, task = self._report, self._report.task
        is_visible = side > 0 and report.photos and all(image.digest for image in row.images)
        outcomes = {name: found[row.id] for name, found in compared.items() if row.id in found}
        attempts = []
        for name, outcome in outcomes.items():
            picture = task.illustrate(row, outcome.prediction) if is_visible and not outcome.failure else None
            text = "" if outcome.failure else task.in_words(row, outcome.prediction)
            shown = address(picture, side) if picture else ""
            attempts.append(ShownAnswer(label(name), text, problem(outcome), outcome.score(task.metric), shown))
        is_drawn_on = bool(attempts and attempts[0].picture and task.needs_image)
        photo = self._photo(row, side) if is_visible and row.images and not is_drawn_on else ""
        rewrite = next(reversed(outcomes.values()), Outcome()).rewrite
        has_fields = task.has_fields and report.subject in compared
        wrong_fields = [one for one in report.answers.get(row.id, ()) if has_fields and one.is_wrong]
        change = self._change.get(row.id, "")
        return Card(
            change, row, photo, rewrite, task.reference(row), attempts, wrong_fields, self._filters.get(row.id, ())
        )

    def _photo(self, row: Sample, side: int) -> str:
        key = row.images[0].digest, side
        if key not in self._photos:
            self._photos[key] = address(row.images[0].preview(), side)
        return self._photos[key]

    def of_each_lesson(self) -> list[LessonRows]:
        """For each frozen lesson, the test rows that it applied to, or else a row that it was learned from."""
        frozen = [lesson for lesson in self._report.summary.get("lessons", []) if lesson["frozen"]]
        return [self._of_lesson(one, _SIDE if at < _MOST_LESSONS_WITH_PHOTOS else 0) for at, one in enumerate(frozen)]

    def _of_lesson(self, lesson: dict[str, Any], side: int) -> LessonRows:
        report = self._report
        compared = {name: report.outcomes[name] for name in ("direct", "selected")}
        right: list[Sample] = []
        wrong: list[Sample] = []
        for row in (row for found in report.changes.values() for row in found):
            outcome = compared["selected"][row.id]
            score = _score_for(lesson, outcome, report.task.metric)
            if lesson["id"] in outcome.lessons and score is not None:
                (right if score >= RIGHT else wrong).append(row)
        examples = wrong[:_EXAMPLES] + right[:_EXAMPLES]
        if not examples:
            quotable = (row for row in report.learned_from if not row.private)
            examples = [row for row in quotable if any(has_phrase(row.instruction, one) for one in lesson["when"])][:1]
        return LessonRows(len(right), len(wrong), [self._card(row, compared, side) for row in examples])


def _score_for(lesson: dict[str, Any], outcome: Outcome, metric: str) -> float | None:
    """A lesson about one field is judged by that field alone."""
    if outcome.field_scores and lesson.get("requests"):
        return outcome.field_scores.get(lesson["requests"][0])
    return outcome.score(metric)
