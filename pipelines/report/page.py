"""Fills in the page, with cards of the rows that a strategy fixed, broke and failed on."""

import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
from PIL.Image import Image

from evaluate.data.images import as_address, file_bytes
from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes, described, kinds
from evaluate.tasks.protocol import Task
from evaluate.words import has_phrase
from optimize.experience import Experience
from optimize.selection.verdict import lead_over
from optimize.teacher.reflection import Reflection
from pipelines.report import figures, overview
from pipelines.report.overview import label

MOST = {"failed": 12, "fixed": 60, "broke": 60, "same": 24}
"""Cards of each kind. They keep the page to a few megabytes."""
CHANGES = {"fixed": "fixed", "broke": "broke", "same": "unchanged", "failed": "call failed"}
_CHANGE = 0.05
_SIDE = 420
_CUT_OFF = "cut off"
_LOADER = jinja2.PackageLoader("pipelines.report", ".")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
_TEMPLATES.filters |= {"points": figures.points, "lead": figures.lead, "label": label}
_TEMPLATES.globals |= {"figures": figures, "overview": overview, "changes": CHANGES}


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


def address(image: Image) -> str:
    """A small copy, as a data address. A wide image, such as two side by side, gets twice the width."""
    width = 2 * _SIDE if image.width > 1.8 * image.height else _SIDE
    image.thumbnail((width, _SIDE))
    return as_address(file_bytes(image.convert("RGB"), "JPEG", quality=72))


@dataclass(frozen=True)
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

    @cached_property
    def changes(self) -> dict[str, list[Sample]]:
        """The rows by their change, the largest first. Private rows are left out."""
        first, last = next(iter(self.compared.values())), self.outcomes[self.subject]

        def change(row: Sample) -> float:
            return (last[row.id].score(self.task.metric) or 0) - (first[row.id].score(self.task.metric) or 0)

        found: dict[str, list[Sample]] = {kind: [] for kind in MOST}
        for row in sorted((row for row in self.rows if not row.private), key=lambda row: -abs(change(row))):
            kind = "same" if abs(change(row)) <= _CHANGE else "fixed" if change(row) > 0 else "broke"
            found["failed" if first[row.id].failure or last[row.id].failure else kind].append(row)
        # Few of those that stay the same are shown, so the ones with a cut-off answer go first.
        found["same"].sort(key=lambda row: not any(problem(one[row.id]) for one in self.compared.values()))
        return found

    def card(self, change: str, row: Sample) -> Card:
        """A row that was learned from has no outcomes, and shows no answer."""
        task, visible = self.task, self.photos and all(image.digest for image in row.images)
        outcomes, answers = {name: found[row.id] for name, found in self.compared.items() if row.id in found}, []
        for name, outcome in outcomes.items():
            picture = task.illustrate(row, outcome.prediction) if visible and not outcome.failure else None
            text = "" if outcome.failure else task.in_words(row, outcome.prediction)
            shown = address(picture) if picture else ""
            answers.append(ShownAnswer(label(name), text, problem(outcome), outcome.score(task.metric), shown))
        drawn_on = answers and answers[0].picture and task.needs_image
        photo = address(row.images[0].preview()) if visible and row.images and not drawn_on else ""
        return Card(change, row, photo, outcomes.get(self.subject, Outcome()).rewrite, task.reference(row), answers)


def render(report: Report) -> str:
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        summary=report.summary,
        gains=_gains(report),
        calls_points=_calls_points(report),
        lesson_cards=_lesson_cards(report),
        rounds=[(one, _changes(one.before, one.after)) for one in report.reflections],
        counts={change: len(rows) for change, rows in report.changes.items()},
        cards=[report.card(change, row) for change, rows in report.changes.items() for row in rows[: MOST[change]]],
    )


def summary_html(summary: dict[str, Any]) -> str:
    """The verdict and the scores, for a notebook. It has no script, and no style that reaches beyond itself."""
    return _TEMPLATES.get_template("summary.html").render(summary=summary)


def _gains(report: Report) -> dict[str, dict[str, Any]]:
    """For each kind of row, each entry's lead over the user's prompt. They count failures as the verdict does.

    The subject's gain is also split into the frame's part and the rest.
    """
    outcomes, subject = dict(report.outcomes), report.subject
    if "direct" not in outcomes:
        return {}
    framed = outcomes.pop("framed", report.framed)
    pairs = [(name, "direct") for name in outcomes if name not in ("direct", "incumbent")]
    if framed and framed not in (outcomes["direct"], outcomes[subject]):
        outcomes["framed"] = framed
        pairs += [("framed", "direct"), (subject, "framed")]
    pairs += [(subject, "prompted")] if "prompted" in outcomes else []
    pairs += [(subject, "incumbent")] if "incumbent" in outcomes else []
    leads: dict[str, dict[str, Any]] = {}
    for (kind, rows), (ours, theirs) in itertools.product(kinds(report.rows).items(), pairs):
        if lead := lead_over(outcomes[ours], outcomes[theirs], rows, report.task.metric):
            leads.setdefault(kind, {})[f"{label(ours)} over {label(theirs)}"] = described(lead)
    return leads


def _calls_points(report: Report) -> list[tuple[float, float, str]]:
    """What the calls buy: the candidates of a search, or else the entries of an evaluation."""
    summary = report.summary
    if "candidates" in summary:
        enough = next(one["rows"] for one in summary["candidates"] if one["name"] == summary["selected"])
        comparable = [one for one in summary["candidates"] if "target" in one and one["rows"] >= enough]
        return [(one["calls"], 100 * one["target"], label(one["name"])) for one in comparable]
    scores = {name: next(iter(entry.values()))["score"] for name, entry in summary["results"].items() if entry}
    return [(summary["comparison"][name]["calls"], 100 * score, label(name)) for name, score in scores.items()]


def _lesson_cards(report: Report) -> list[Card | None]:
    """For each frozen lesson, a test row that it fixed, or failing that any row that it is about."""
    rows = [(change, row) for change in ("fixed", "same", "broke") for row in report.changes[change]]
    outcomes, others, cards = report.outcomes[report.subject], [r for r in report.learned_from if not r.private], []
    for lesson in (one for one in report.summary.get("lessons", []) if one["frozen"]):
        found = [(change, row) for change, row in rows if lesson["id"] in outcomes[row.id].lessons]
        found += [("", row) for row in others if any(has_phrase(row.instruction, one) for one in lesson["when"])]
        cards.append(report.card(*found[0]) if found else None)
    return cards


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each under the element that shows what became of it."""
    old, new = before.split(), after.split()
    parts = []
    for change, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs = [("span", old[first:last])] if change == "equal" else [("del", old[first:last]), ("ins", new[start:end])]
        parts += [(element, " ".join(words)) for element, words in runs if words]
    return parts
