"""How a run ends: what the terminal shows last, and the result of a Python call."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimize.experience import Experience
from pipelines.report import figures, overview
from pipelines.report.overview import short
from pipelines.report.page import summary_html
from pipelines.report.terminal import printable, say, show_facts, show_table
from pipelines.tracking.worker import DEFAULT, absolute, without_password

_MOST_LESSONS = 20
_MOST_KINDS = 10
_STYLES = {"good": "bold blue", "bad": "bold red", "withheld": "bold yellow", "neutral": "bold"}


def show_optimization(summary: dict[str, Any], folder: Path, uri: str, link: str, alias: str) -> None:
    """`link` is the tracker's, and `alias` is what `register` said."""
    if summary.get("seeds"):
        show_table(figures.SEEDS_TITLE, *figures.seed_table(summary))
    if (table := figures.second_model_table(summary))[1]:
        show_table(f"What the disambiguator buys, on {summary['disambiguator']['rows']} selection rows", *table)
    if (table := figures.asking_table(summary))[1]:
        show_table(figures.asking_title(summary), *table)
    if any("by_field" in scores for scores in summary["results"]["selected"].values()):
        show_table("All measures", *figures.metric_table(summary))
    say(f"\nSelected: {overview.label(summary['selected'])}", "bold")
    _show_result("Test scores", summary)
    steps = {"report": short(folder / "report.html")}
    if uri.startswith(("http://", "https://")):
        steps["candidates"] = f"{without_password(uri).rstrip('/')}/{link}"
    else:
        address = shlex.quote(without_password(absolute(uri)))
        store = "" if absolute(uri) == absolute(DEFAULT) else f" --backend-store-uri {address}"
        steps["mlflow ui"] = f"{shlex.quote(short(Path(sys.executable)))} -m pipelines.tracking.ui{store}"
        steps["candidates"] = f"http://127.0.0.1:5000/{link}"
    show_facts("Next", steps | {"registry": alias})


def show_evaluation(summary: dict[str, Any], folder: Path) -> None:
    for title, table in figures.details(summary).items():
        show_table(title, *table)
    _show_result("Scores", summary)
    show_facts("Next", {"report": short(folder / "report.html"), "each answer": short(folder / "predictions.jsonl")})


def _show_result(title: str, summary: dict[str, Any]) -> None:
    say(f"\n{figures.cost_sentence(summary['cost'])}")
    if any(summary["results"].values()):
        show_table(f"{title}: {summary['metric']} out of 100, with 95% intervals", *figures.score_table(summary))
    if any(scores["ci"] is None for entry in summary["results"].values() for scores in entry.values()):
        say("Too little data for intervals: they need 10 photos or groups.")
    said = [*summary.get("verdict", {}).get("sentences", ()), *overview.regression(summary)]
    said += [*overview.remarks(summary), *overview.per_thousand(summary), *overview.lesson_changes(summary)]
    for sentence in said:
        say(sentence)
    for warning in overview.warnings(summary):
        say(warning, "yellow")
    _show_mistakes(summary)
    header, lessons = figures.lesson_table(summary, frozen=True)
    if lessons:
        show_table("The lessons, each tested on other photos than it was written from", header, lessons[:_MOST_LESSONS])
    if len(lessons) > _MOST_LESSONS:
        say(f"The report lists {len(lessons) - _MOST_LESSONS} more.")
    say("\nVerdict", _STYLES[overview.tone(summary)])
    say(as_text(summary))


def _show_mistakes(summary: dict[str, Any]) -> None:
    kinds = summary.get("mistakes", [])
    if any(entry["wrong"] for entry in kinds):
        is_the_frame = summary.get("verdict", {}).get("action") == "deploy frame"
        subject = overview.label("framed" if is_the_frame else overview.subject(summary))
        title = f"Where it goes wrong, the worst first: {subject}"
        show_table(title, *figures.mistake_table(summary, _MOST_KINDS))
    if len(kinds) > _MOST_KINDS:
        say(f"The report lists {len(kinds) - _MOST_KINDS} more.")
    if summary.get("diagnosis") and summary["diagnosis"] not in summary.get("verdict", {}).get("advice", ""):
        say(summary["diagnosis"])
    for sentence in overview.doubtful(summary):
        say(sentence)


def as_text(summary: dict[str, Any]) -> str:
    """The report's first screen."""
    lines = [f"{question} {answer}" for question, answer in overview.answers(summary).items()]
    if found := overview.to_deploy(summary):
        for title, key in (("Your prompt", "own_prompt"), ("The new prompt", "prompt"), ("To deploy it", "command")):
            lines += [f"{title}:", *(f"    {line}" for line in found[key].splitlines())] if found[key] else []
    return "\n".join(lines)


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    summary: dict[str, Any]
    """As in summary.json. It is empty after a dry run."""
    output_dir: Path
    experience: Experience | None = None
    """What the verdict of `optimize` advises: the learned experience, the frame, or what the user had."""
    frame: Experience | None = None
    """The best answer frame alone."""
    selected: Experience | None = None
    """The candidate that selection chose, whatever the verdict."""

    def __repr__(self) -> str:
        if not self.summary:
            return "A dry run."
        lines = [as_text(self.summary), "", *overview.regression(self.summary)[1:]]
        for name, entry in self.summary.get("results", {}).items():
            scores = (f"{100 * one['score']:.1f} on {overview.KINDS[kind]} rows" for kind, one in entry.items())
            lines.append(f"{overview.label(name)}: {', '.join(scores)}")
        lines += [f"Lesson: {one['text']}" for one in self.summary.get("lessons", []) if one["frozen"]]
        for notices in (overview.lesson_changes, overview.per_thousand, overview.warnings):
            lines += notices(self.summary)
        return printable("\n".join([*lines, f"The files are in {self.output_dir}"]))

    def _repr_html_(self) -> str | None:
        return summary_html(self.summary) if self.summary else None
