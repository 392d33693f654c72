"""The page's cards, one for each row, and the filters that lead to them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from PIL.Image import Image

from evaluate.data.images import as_address, file_bytes
from evaluate.data.records import shortened
from evaluate.data.sample import Sample
from evaluate.mistakes import Graded
from evaluate.results import RIGHT, Outcome, Outcomes
from evaluate.words import has_phrase
from pipelines.report.names import label
from pipelines.report.record import CHANGES, CUT_OFF, Report, problem

_SIDE = 420
_SMALL_SIDE = 200
_MOST_LARGE_PHOTOS = 160
"""On a page with more cards than this, the photos are small. That keeps the page to a few megabytes."""
_MOST_PHOTOS = 1000
_JPEG_QUALITY = 72
_WIDE = 1.8
"""An image that is this many times as wide as it is high is likely two side by side."""
_LONGEST_FILTER_TITLE = 70
_MOST_RIGHT_CARDS = 1000
"""Every wrong row has a card, however many there are."""
_EXAMPLES = 2
"""A lesson shows so many rows that it got wrong, and so many that it got right."""
_MOST_LESSONS_WITH_PHOTOS = 30
_GRAVE_TROUBLES = frozenset({"wrong", "failed", "broke"})
_TROUBLES = _GRAVE_TROUBLES | {"cut-off"}
"""It may be only the user's own prompt that was cut off, so such a row comes after the wrong ones."""
"""A row under any of these filters always gets a card."""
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
    """The ids of the filters under which the page shows the card."""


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


class _Choice(NamedTuple):
    """One choice in one of the page's menus, such as one label in the menu "label"."""

    menu: str
    title: str


def address(image: Image, side: int = _SIDE) -> str:
    """Returns a small copy of an image as a data address. A wide image gets twice the width."""
    width = 2 * side if image.width > _WIDE * image.height else side
    image.thumbnail((width, side))
    return as_address(file_bytes(image.convert("RGB"), "JPEG", quality=_JPEG_QUALITY))


class Rows:
    """The section with the rows. A filter's id is made here, so that no user's text gets into the page's styles."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._photos: dict[tuple[str, int], str] = {}
        self._ids: dict[_Choice, str] = {}
        lessons = report.experience.lessons if report.experience else ()
        self._lesson_texts = {lesson.id: lesson.text for lesson in lessons}
        self._kinds_with_labels = {one["kind"] for one in report.summary.get("mistakes", ()) if "confusion" in one}
        self._change = {row.id: change for change, rows in report.changes.items() for row in rows}
        self._rows = [row for rows in report.changes.values() for row in rows]
        self._filters = {row.id: self._filters_of(row) for row in self._rows}
        self.count = len(self._rows)
        self.cards = self._cards()

    def filters(self) -> dict[str, list[Filter]]:
        """Returns the filters by their menu. A menu with one choice is left out, unless that is a lesson."""
        counts = Counter(name for names in self._filters.values() for name in names)
        menus = {"outcome": [Filter(name, title, counts[name]) for name, title in _OUTCOMES.items()]}
        for choice, name in sorted(self._ids.items()):
            title = shortened(choice.title, _LONGEST_FILTER_TITLE)
            menus.setdefault(choice.menu, []).append(Filter(name, title, counts[name]))
        return {menu: choices for menu, choices in menus.items() if len(choices) > 1 or menu == "lesson"}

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
            if answer.kind in self._kinds_with_labels:
                names.append(self._id("label", f"{answer.kind}: {answer.wanted}"))
        for lesson_id in report.outcomes[report.subject][row.id].lessons:
            if lesson_id in self._lesson_texts:
                names.append(self._id("lesson", self._lesson_texts[lesson_id]))
        return names

    def _id(self, menu: str, title: str) -> str:
        return self._ids.setdefault(_Choice(menu, title), f"f{len(self._ids)}")

    def _cards(self) -> list[Card]:
        """The wrong rows come first, with each kind in turn, so that every kind has some photos."""
        report = self._report
        troubled_by_kind: dict[str, list[Sample]] = {}
        right = []
        for row in self._rows:
            if _TROUBLES.intersection(self._filters[row.id]):
                troubled_by_kind.setdefault(report.kinds.get(row.id, ""), []).append(row)
            else:
                right.append(row)
        troubled = in_turn(troubled_by_kind.values())
        troubled.sort(key=lambda row: _GRAVE_TROUBLES.isdisjoint(self._filters[row.id]))
        shown = troubled + right[:_MOST_RIGHT_CARDS]
        side = _SIDE if len(shown) <= _MOST_LARGE_PHOTOS else _SMALL_SIDE
        return [self._card(row, report.compared, side if at < _MOST_PHOTOS else None) for at, row in enumerate(shown)]

    def _card(self, row: Sample, compared: dict[str, Outcomes], side: int | None) -> Card:
        """Without a `side`, the card has no photo. A row that was learned from has no outcomes, and shows no answer."""
        report = self._report
        if not (report.photos and all(image.digest for image in row.images)):
            side = None
        outcomes = {name: found[row.id] for name, found in compared.items() if row.id in found}
        attempts = [self._shown_answer(name, row, outcome, side) for name, outcome in outcomes.items()]
        is_drawn_on = bool(attempts and attempts[0].picture and report.task.needs_image)
        last_outcome = next(reversed(outcomes.values()), Outcome())
        wrong_fields = []
        if report.task.has_fields and report.subject in compared:
            wrong_fields = [answer for answer in report.answers.get(row.id, ()) if answer.is_wrong]
        return Card(
            change=self._change.get(row.id, ""),
            row=row,
            photo=self._photo(row, side) if side and row.images and not is_drawn_on else "",
            rewrite=last_outcome.rewrite,
            reference=report.task.reference(row),
            attempts=attempts,
            wrong_fields=wrong_fields,
            filters=self._filters.get(row.id, ()),
        )

    def _shown_answer(self, name: str, row: Sample, outcome: Outcome, side: int | None) -> ShownAnswer:
        task = self._report.task
        text = ""
        picture = ""
        if not outcome.failure:
            text = task.in_words(row, outcome.prediction)
            if side and (drawing := task.illustrate(row, outcome.prediction)):
                picture = address(drawing, side)
        return ShownAnswer(label(name), text, problem(outcome), outcome.score(task.metric), picture)

    def _photo(self, row: Sample, side: int) -> str:
        key = (row.images[0].digest, side)
        if key not in self._photos:
            self._photos[key] = address(row.images[0].preview(), side)
        return self._photos[key]

    def of_each_lesson(self) -> list[LessonRows]:
        """Returns for each frozen lesson the test rows that it applied to, or else a row that it was learned from."""
        frozen = [lesson for lesson in self._report.summary.get("lessons", []) if lesson["frozen"]]
        return [
            self._of_lesson(lesson, _SIDE if at < _MOST_LESSONS_WITH_PHOTOS else None)
            for at, lesson in enumerate(frozen)
        ]

    def _of_lesson(self, lesson: dict[str, Any], side: int | None) -> LessonRows:
        report = self._report
        compared = {name: report.outcomes[name] for name in ("direct", "selected")}
        right = []
        wrong = []
        for row in self._rows:
            outcome = compared["selected"][row.id]
            score = _score_for(lesson, outcome, report.task.metric)
            if lesson["id"] not in outcome.lessons or score is None:
                continue
            if score >= RIGHT:
                right.append(row)
            else:
                wrong.append(row)
        examples = wrong[:_EXAMPLES] + right[:_EXAMPLES]
        if not examples:
            examples = self._a_row_learned_from(lesson)
        return LessonRows(len(right), len(wrong), [self._card(row, compared, side) for row in examples])

    def _a_row_learned_from(self, lesson: dict[str, Any]) -> list[Sample]:
        """The list is empty if no such row may be shown."""
        for row in self._report.learned_from:
            if not row.private and any(has_phrase(row.instruction, phrase) for phrase in lesson["when"]):
                return [row]
        return []


def in_turn(groups: Iterable[Sequence[Sample]]) -> list[Sample]:
    """Takes the first row of each group, then the second of each, and so on."""
    return [row for row in chain.from_iterable(zip_longest(*groups)) if row is not None]


def _score_for(lesson: dict[str, Any], outcome: Outcome, metric: str) -> float | None:
    """A lesson about one field is judged by that field alone."""
    if outcome.field_scores and lesson.get("requests"):
        return outcome.field_scores.get(lesson["requests"][0])
    return outcome.score(metric)
