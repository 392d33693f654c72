"""Fills in the page."""

import itertools
from typing import Any

import jinja2

from evaluate.results import described, kinds
from optimize.selection.verdict import lead_over
from pipelines.report import figures, overview
from pipelines.report.cards import Rows
from pipelines.report.overview import label
from pipelines.report.record import CHANGES, Report
from pipelines.report.rounds import from_no_round, rounds_of

_LOADER = jinja2.PackageLoader("pipelines.report", ".")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
_TEMPLATES.filters |= {"points": figures.points, "lead": figures.lead, "label": label}
_TEMPLATES.globals |= {"figures": figures, "overview": overview, "changes": CHANGES}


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
    """The verdict and the scores, for a notebook. It has no script, and no style that reaches beyond itself."""
    return _TEMPLATES.get_template("summary.html").render(summary=summary)


def _gains(report: Report) -> dict[str, dict[str, Any]]:
    """For each kind of row, each entry's lead over the user's prompt. They count failures as the verdict does.

    The subject's gain is also split into the frame's part and the rest.
    """
    outcomes = dict(report.outcomes)
    subject = "selected" if "selected" in outcomes else report.subject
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
