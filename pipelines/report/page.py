"""Fills in the page."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evaluate.data.sample import Sample
from evaluate.results import Outcomes, described, kinds
from evaluate.tasks.protocol import Task
from optimize.selection.evidence import lead_over
from optimize.teacher.reflection import Reflection
from pipelines.report import charts, figures, gallery, labels, notices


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
    sections: Mapping[str, str] = field(default_factory=dict)
    """The subject's prompts, by their titles."""

    @property
    def compared(self) -> dict[str, Outcomes]:
        """What a row's card shows. A change is from the first to the last."""
        names = [name for name in ("direct", "incumbent") if name in self.outcomes and name != self.subject]
        return {name: self.outcomes[name] for name in (*names, self.subject)}


def render(report: Report) -> str:
    summary = report.summary
    changes = gallery.sorted_by_change(report.rows, report.compared, report.task.metric)
    return _filled(
        "page.html",
        report=report,
        summary=summary,
        verdict=summary.get("verdict"),
        scored=any(summary["results"].values()),
        gains=_gains(report),
        coverage_chart=_coverage_chart(report),
        calls_chart=_calls_chart(report),
        second_model_chart=_second_model_chart(summary),
        rounds=[(one, _changes(one.before, one.after)) for one in report.reflections],
        counts={change: len(rows) for change, rows in changes.items()},
        cards=gallery.cards(report.task, changes, report.compared, report.photos),
    )


def summary_html(summary: dict[str, Any]) -> str:
    """The verdict and the scores, for a notebook. It has no script, and no style that reaches beyond itself."""
    return _filled("summary.html", summary=summary, verdict=summary.get("verdict"))


def _filled(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("pipelines.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"points": figures.points, "lead": figures.lead}
    return environment.get_template(template).render(figures=figures, labels=labels, notices=notices, **values)


def _gains(report: Report) -> dict[str, tuple[dict[str, Any], str]]:
    """For each kind of row, the leads and their chart. They count failures as the verdict does."""
    leads: dict[str, dict[str, Any]] = {}
    for kind, rows in kinds(report.rows).items():
        for name, (ours, theirs) in _pairs(report).items():
            if lead := lead_over(ours, theirs, rows, report.task.metric):
                leads.setdefault(kind, {})[name] = described(lead)
    ends = [0, *(end for found in leads.values() for one in found.values() for end in one["ci"] or [one["difference"]])]
    reach = max(-1, min(ends)), min(1, max(ends))
    return {kind: (found, charts.gains(found, reach)) for kind, found in leads.items()}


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
    return {f"{labels.entry(a)} over {labels.entry(b)}": (outcomes[a], outcomes[b]) for a, b in names}


def _coverage_chart(report: Report) -> str:
    abstention = report.summary.get("abstention")
    if not (abstention and abstention["curve"]):
        return ""
    entries = abstention["entries"]
    marks = {labels.entry(report.subject): entries["selected"], labels.entry("direct"): entries.get("direct")}
    answering = {name: mark for name, mark in marks.items() if mark and mark["error"] is not None}
    return charts.error_by_coverage(abstention["curve"], answering, abstention["max_error"])


def _calls_chart(report: Report) -> str:
    """What the calls buy: the candidates of a search, or else the entries of an evaluation."""
    summary = report.summary
    if "candidates" in summary:
        enough = next(one["rows"] for one in summary["candidates"] if one["name"] == summary["selected"])
        comparable = [one for one in summary["candidates"] if "target" in one and one["rows"] >= enough]
        points = [(one["calls"], one["target"], labels.entry(one["name"])) for one in comparable]
        subject = summary["selected"]
    else:
        scores = {name: next(iter(entry.values()))["score"] for name, entry in summary["results"].items() if entry}
        points = [(summary["comparison"][name]["calls"], score, labels.entry(name)) for name, score in scores.items()]
        subject = report.subject
    if len(points) < 2:
        return ""
    score = "score on ambiguous rows" if "ambiguous" in figures.kinds(summary) else "score"
    return charts.score_by_calls(points, [labels.entry("direct"), labels.entry(subject)], score)


def _second_model_chart(summary: dict[str, Any]) -> str:
    found = summary.get("disambiguator", {}).get("points", [])
    if not found:
        return ""
    points = [(one["calls"], one["score"], labels.entry(one["name"])) for one in found]
    named = [points[0][2], labels.entry(summary["selected"].removesuffix(", declining"))]
    return charts.score_by_calls(points, named, "score", "the disambiguator's calls per row")


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each under the element that shows what became of it."""
    old, new = before.split(), after.split()
    parts = []
    for change, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs = [("span", old[first:last])] if change == "equal" else [("del", old[first:last]), ("ins", new[start:end])]
        parts += [(element, " ".join(words)) for element, words in runs if words]
    return parts
