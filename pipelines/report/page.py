"""Fills in the page, with cards of the rows that a strategy fixed, broke and failed on."""

import base64
import difflib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from PIL.Image import Image

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes, described, kinds
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.selection.verdict import lead_over
from optimize.teacher.reflection import Reflection
from optimize.words import has_phrase
from pipelines.report import figures, overview
from pipelines.report.overview import label

MOST = {"failed": 12, "fixed": 60, "broke": 60, "same": 24}
"""Cards of each kind. They keep the page to a few megabytes."""
CHANGES = {"fixed": "fixed", "broke": "broke", "same": "unchanged", "failed": "call failed"}
_CHANGE = 0.05
_SIDE = 420
_CUT_OFF = "cut off"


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

    @property
    def filters(self) -> list[str]:
        """Those under which the page shows it."""
        is_cut_off = any(attempt.problem.startswith(_CUT_OFF) for attempt in self.attempts)
        return ["any", self.change, "vague" if self.row.ambiguous else "general", *["cut-off"] * is_cut_off]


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


def card(task: Task, change: str, row: Sample, compared: dict[str, Outcomes], photos: bool) -> Card:
    """A row that was learned from has no outcomes, and shows no answer."""
    visible, outcomes = (
        photos and all(image.digest for image in row.images),
        {k: v[row.id] for k, v in compared.items() if row.id in v},
    )
    attempts = [_attempt(task, row, name, outcome, visible) for name, outcome in outcomes.items()]
    drawn_on = attempts and attempts[0].picture and task.needs_image
    photo = address(row.images[0].preview()) if visible and row.images and not drawn_on else ""
    reference = "" if row.target is None else task.reference(row)
    return Card(change, row, photo, [Outcome(), *outcomes.values()][-1].rewrite, reference, attempts)


def cards(task: Task, kinds: dict[str, list[Sample]], compared: dict[str, Outcomes], photos: bool) -> list[Card]:
    def has_problem(row: Sample) -> bool:
        return any(problem(found[row.id]) for found in compared.values())

    shown = []
    for change, rows in kinds.items():
        if change == "same":  # few of these are shown, so those with a cut-off answer go first
            rows = sorted(rows, key=has_problem, reverse=True)
        shown += [card(task, change, row, compared, photos) for row in rows[: MOST[change]]]
    return shown


def _attempt(task: Task, row: Sample, name: str, outcome: Outcome, visible: bool) -> ShownAnswer:
    if outcome.failure:
        return ShownAnswer(label(name), "", problem(outcome), None, "")
    picture = task.illustrate(row, outcome.prediction) if visible else None
    text, score = task.in_words(row, outcome.prediction), outcome.score(task.metric)
    return ShownAnswer(label(name), text, problem(outcome), score, address(picture) if picture else "")


def address(image: Image) -> str:
    """A small copy, as a data address. A wide image, such as two side by side, gets twice the width."""
    width = 2 * _SIDE if image.width > 1.8 * image.height else _SIDE
    image.thumbnail((width, _SIDE))
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=72)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True, slots=True)
class Report:
    summary: dict[str, Any]
    task: Task
    rows: Sequence[Sample]
    outcomes: dict[str, Outcomes]
    subject: str
    """The entry that the page is about."""
    photos: bool
    framed: Outcomes | None = None
    reflections: Sequence[Reflection] = ()
    experience: Experience | None = None
    """The subject, if it is one."""
    learned_from: Sequence[Sample] = ()

    @property
    def sections(self) -> dict[str, str]:
        return self.experience.strategy.sections() if self.experience else {}

    @property
    def compared(self) -> dict[str, Outcomes]:
        """What a row's card shows. A change is from the first to the last."""
        names = [name for name in ("direct", "incumbent") if name in self.outcomes and name != self.subject]
        return {name: self.outcomes[name] for name in (*names, self.subject)}


def render(report: Report) -> str:
    summary = report.summary
    changes = sorted_by_change(report.rows, report.compared, report.task.metric)
    return _filled(
        "page.html",
        report=report,
        summary=summary,
        gains=_gains(report),
        calls_points=_calls_points(report),
        lesson_cards=_lesson_cards(report, changes),
        rounds=[(one, _changes(one.before, one.after)) for one in report.reflections],
        counts={change: len(rows) for change, rows in changes.items()},
        cards=cards(report.task, changes, report.compared, report.photos),
    )


def summary_html(summary: dict[str, Any]) -> str:
    """The verdict and the scores, for a notebook. It has no script, and no style that reaches beyond itself."""
    return _filled("summary.html", summary=summary)


def _filled(template: str, **values: Any) -> str:
    return str(
        _templates().get_template(template).render(figures=figures, overview=overview, changes=CHANGES, **values)
    )


@cache
def _templates() -> Any:
    import jinja2

    loader = jinja2.PackageLoader("pipelines.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"points": figures.points, "lead": figures.lead, "label": label}
    return environment


def _gains(report: Report) -> dict[str, dict[str, Any]]:
    """For each kind of row, the leads. They count failures as the verdict does."""
    leads: dict[str, dict[str, Any]] = {}
    for kind, rows in kinds(report.rows).items():
        for name, (ours, theirs) in _pairs(report).items():
            if lead := lead_over(ours, theirs, rows, report.task.metric):
                leads.setdefault(kind, {})[name] = described(lead)
    return leads


def _pairs(report: Report) -> dict[str, tuple[Outcomes, Outcomes]]:
    """Each entry over the user's prompt. The subject's gain is also split into the frame's part and the rest."""
    outcomes, subject = dict(report.outcomes), report.subject
    if "direct" not in outcomes:
        return {}
    framed = outcomes.pop("framed", report.framed)
    names = [(name, "direct") for name in outcomes if name not in ("direct", "incumbent")]
    if framed and framed not in (outcomes["direct"], outcomes[subject]):
        outcomes["framed"] = framed
        names += [("framed", "direct"), (subject, "framed")]
    if "incumbent" in outcomes:
        names.append((subject, "incumbent"))
    return {f"{label(a)} over {label(b)}": (outcomes[a], outcomes[b]) for a, b in names}


def _calls_points(report: Report) -> list[tuple[float, float, str]]:
    """What the calls buy: the candidates of a search, or else the entries of an evaluation."""
    summary = report.summary
    if "candidates" in summary:
        enough = next(one["rows"] for one in summary["candidates"] if one["name"] == summary["selected"])
        comparable = [one for one in summary["candidates"] if "target" in one and one["rows"] >= enough]
        return [(one["calls"], 100 * one["target"], label(one["name"])) for one in comparable]
    scores = {name: next(iter(entry.values()))["score"] for name, entry in summary["results"].items() if entry}
    return [(summary["comparison"][name]["calls"], 100 * score, label(name)) for name, score in scores.items()]


def _lesson_cards(report: Report, changes: dict[str, list[Sample]]) -> list[Card | None]:
    """For each frozen lesson, a test row that it fixed, or failing that any row that it is about."""
    rows = [(change, row) for change in ("fixed", "same", "broke") for row in changes[change]]
    outcomes, cards = report.outcomes[report.subject], []
    for lesson in (one for one in report.summary.get("lessons", []) if one["frozen"]):
        found = [(change, row) for change, row in rows if lesson["id"] in outcomes[row.id].lessons]
        found += [
            ("", row)
            for row in report.learned_from
            if not row.private and any(has_phrase(row.instruction, one) for one in lesson["when"])
        ]
        cards.append(card(report.task, *found[0], report.compared, report.photos) if found else None)
    return cards


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each under the element that shows what became of it."""
    old, new = before.split(), after.split()
    parts = []
    for change, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs = [("span", old[first:last])] if change == "equal" else [("del", old[first:last]), ("ins", new[start:end])]
        parts += [(element, " ".join(words)) for element, words in runs if words]
    return parts
