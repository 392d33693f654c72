"""Fills in the page."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluate.data.sample import Sample
from evaluate.results import Outcomes, compare, described, kinds
from evaluate.tasks.protocol import Task
from optimize.teacher.reflection import Reflection
from pipelines.report import charts, figures, gallery


@dataclass(frozen=True, slots=True)
class Report:
    summary: dict[str, Any]
    task: Task
    rows: Sequence[Sample]
    outcomes: dict[str, Outcomes]
    subject: str
    """The entry that the page is about."""
    photos: bool
    prompt: str = ""
    framed: Outcomes | None = None
    reflections: Sequence[Reflection] = ()


def render(report: Report) -> str:
    summary, outcomes = report.summary, report.outcomes
    compared = {name: outcomes[name] for name in ("direct", report.subject) if name in outcomes}
    changes = gallery.sorted_by_change(report.rows, compared, report.task.metric)
    return _filled(
        "page.html",
        report=report,
        summary=summary,
        verdict=summary.get("verdict"),
        scored=any(summary["results"].values()),
        gains=_gains(report),
        calls_chart=_calls_chart(report),
        rounds=[(one, _changes(one.before, one.after)) for one in report.reflections],
        counts={change: len(rows) for change, rows in changes.items()},
        cards=gallery.cards(report.task, changes, compared, report.photos),
    )


def summary_html(summary: dict[str, Any]) -> str:
    """The verdict and the scores, for a notebook. It has no script, and no style that reaches beyond itself."""
    return _filled("summary.html", summary=summary, verdict=summary.get("verdict"))


def _filled(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("pipelines.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"points": figures.points, "lead": figures.lead}
    return environment.get_template(template).render(figures=figures, **values)


def _gains(report: Report) -> dict[str, tuple[dict[str, Any], str]]:
    """For each kind of row, the leads and their chart."""
    if not (direct := report.outcomes.get("direct")):
        return {}
    pairs = {name: (found, direct) for name, found in report.outcomes.items() if name != "direct"}
    if report.framed:
        subject = report.outcomes[report.subject]
        parts = {"answer frame": (report.framed, direct), "disambiguation": (subject, report.framed)}
        others = {name: pair for name, pair in pairs.items() if name not in ("framed", report.subject)}
        pairs = {**parts, "both together": (subject, direct), **others}
    leads = {
        kind: {n: described(lead) for n, pair in pairs.items() if (lead := compare(*pair, rows, report.task.metric))}
        for kind, rows in kinds(report.rows).items()
    }
    ends = [0, *(end for found in leads.values() for one in found.values() for end in one["ci"] or [one["difference"]])]
    reach = max(-1, min(ends)), min(1, max(ends))
    return {kind: (found, charts.gains(found, reach)) for kind, found in leads.items() if found}


def _calls_chart(report: Report) -> str:
    summary = report.summary
    if "candidates" in summary:
        points = [(c["calls_spent"] or 0, c["target"], c["name"]) for c in summary["candidates"] if "target" in c]
        named, unit = ["direct", summary["selected"]], "student calls spent"
    else:
        scores = {name: next(iter(entry.values()))["score"] for name, entry in summary["results"].items() if entry}
        points = [(summary["comparison"][name]["calls"], score, name) for name, score in scores.items()]
        named, unit = ["direct", report.subject], "calls for each row"
    return charts.score_by_calls(points, named, unit) if len(points) > 1 else ""


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each under the element that shows what became of it."""
    old, new = before.split(), after.split()
    parts = []
    for change, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs = [("span", old[first:last])] if change == "equal" else [("del", old[first:last]), ("ins", new[start:end])]
        parts += [(element, " ".join(words)) for element, words in runs if words]
    return parts
