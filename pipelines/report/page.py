"""Fills in the page."""

from typing import Any, NamedTuple

import jinja2

from evaluate.results import Outcomes, described, kinds
from optimize.selection.verdict import lead_over
from pipelines.report import figures, overview
from pipelines.report.cards import Rows
from pipelines.report.names import label
from pipelines.report.record import CHANGES, Report
from pipelines.report.rounds import from_no_round, rounds_of

_LOADER = jinja2.PackageLoader("pipelines.report", ".")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
_TEMPLATES.filters |= {"points": figures.points, "lead": figures.lead, "label": label}
_TEMPLATES.globals |= {"figures": figures, "overview": overview, "changes": CHANGES}


class _Point(NamedTuple):
    """A point in the chart of scores against calls. It is a tuple, since the chart's template unpacks it."""

    calls: float
    score: float
    name: str


class _Pair(NamedTuple):
    """The names of two entries, where the page shows the lead of the first over the second."""

    ours: str
    theirs: str


def render(report: Report) -> str:
    rows = Rows(report)
    lessons = report.summary.get("lessons", [])
    return _TEMPLATES.get_template("page.html").render(
        report=report,
        summary=report.summary,
        gains=_gains(report),
        calls_points=_calls_points(report),
        rows=rows,
        filters=rows.filters(),
        lesson_rows=rows.of_each_lesson(),
        rounds=rounds_of(report.reflections, lessons),
        from_no_round=from_no_round(report.reflections, lessons),
    )


def summary_html(summary: dict[str, Any]) -> str:
    """Renders the verdict and the scores for a notebook, with no script and no style that reaches beyond them."""
    return _TEMPLATES.get_template("summary.html").render(summary=summary)


def _gains(report: Report) -> dict[str, dict[str, Any]]:
    """Returns the leads that the page charts, for each kind of row. They count failures as the verdict does."""
    if "direct" not in report.outcomes:
        return {}
    outcomes = dict(report.outcomes)
    # Even where the page is about the frame, the leads are those of the whole experience.
    subject = "selected" if "selected" in outcomes else report.summary.get("subject", report.subject)
    framed = outcomes.pop("framed", report.framed)
    if framed and framed not in (outcomes["direct"], outcomes[subject]):  # else it has no part of its own
        outcomes["framed"] = framed
    pairs = _pairs(outcomes, subject)
    leads: dict[str, dict[str, Any]] = {}
    for kind, rows in kinds(report.rows).items():
        for ours, theirs in pairs:
            if lead := lead_over(outcomes[ours], outcomes[theirs], rows, report.task.metric):
                leads.setdefault(kind, {})[f"{label(ours)} over {label(theirs)}"] = described(lead)
    return leads


def _pairs(outcomes: dict[str, Outcomes], subject: str) -> list[_Pair]:
    """Each entry meets the user's prompt. The subject also meets those that show where its gain is from."""
    pairs = [_Pair(name, "direct") for name in outcomes if name not in ("direct", "incumbent")]
    return pairs + [_Pair(subject, rival) for rival in ("framed", "prompted", "incumbent") if rival in outcomes]


def _calls_points(report: Report) -> list[_Point]:
    """Shows what the calls buy, for the candidates of a search or else for the entries of an evaluation."""
    summary = report.summary
    if "candidates" in summary:
        winner = next(one for one in summary["candidates"] if one["name"] == summary["selected"])
        comparable = [one for one in summary["candidates"] if "target" in one and one["rows"] >= winner["rows"]]
        return [_Point(one["calls"], 100 * one["target"], label(one["name"])) for one in comparable]
    found = []
    for name, entry in summary["results"].items():
        if entry:
            first_kind = next(iter(entry.values()))
            found.append(_Point(summary["comparison"][name]["calls"], 100 * first_kind["score"], label(name)))
    return found
