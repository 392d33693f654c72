"""How a run ends: what the terminal shows last, and the result of a Python call."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimize.experience import Experience
from pipelines.report import figures, overview
from pipelines.report.deployment import short
from pipelines.report.names import KINDS, label
from pipelines.report.page import summary_html
from pipelines.report.terminal import printable, say, show_facts, show_table
from pipelines.tracking.address import DEFAULT, absolute, without_password

_MOST_LESSONS = 20
_MOST_KINDS = 10
"""The terminal lists no more lessons and kinds of request than these. The report has all."""
_DEPLOYMENT_TITLES = {"own_prompt": "Your prompt", "prompt": "The new prompt", "command": "To deploy it"}
_STYLES = {"good": "bold blue", "bad": "bold red", "withheld": "bold yellow", "neutral": "bold"}


def show_optimization(summary: dict[str, Any], folder: Path, uri: str, link: str, alias: str) -> None:
    """`link` leads to the candidates inside MLflow's UI, and `alias` is what `register` said."""
    _show_how_it_was_selected(summary)
    _show_result("Test scores", summary)
    steps = {"report": short(folder / "report.html"), **_way_to_the_candidates(uri, link), "registry": alias}
    show_facts("Next", steps)


def _show_how_it_was_selected(summary: dict[str, Any]) -> None:
    if summary.get("seeds"):
        show_table(figures.SEEDS_TITLE, *figures.seed_table(summary))
    second_model = figures.second_model_table(summary)
    if second_model.rows:
        show_table(f"What the disambiguator buys, on {summary['disambiguator']['rows']} selection rows", *second_model)
    asking = figures.asking_table(summary)
    if asking.rows:
        show_table(figures.asking_title(summary), *asking)
    if any("by_field" in scores for scores in summary["results"]["selected"].values()):
        show_table("All measures", *figures.metric_table(summary))
    say(f"\nSelected: {label(summary['selected'])}", "bold")


def _way_to_the_candidates(uri: str, link: str) -> dict[str, str]:
    """A server has its own UI. For any other store, the user first has to start one."""
    if uri.startswith(("http://", "https://")):
        return {"candidates": f"{without_password(uri).rstrip('/')}/{link}"}
    command = [short(Path(sys.executable)), "-m", "pipelines.tracking.ui"]
    if absolute(uri) != absolute(DEFAULT):
        command += ["--backend-store-uri", without_password(absolute(uri))]
    return {"mlflow ui": shlex.join(command), "candidates": f"http://127.0.0.1:5000/{link}"}


def show_evaluation(summary: dict[str, Any], folder: Path) -> None:
    for title, table in figures.details(summary).items():
        show_table(title, *table)
    _show_result("Scores", summary)
    show_facts("Next", {"report": short(folder / "report.html"), "each answer": short(folder / "predictions.jsonl")})


def _show_result(title: str, summary: dict[str, Any]) -> None:
    say(f"\n{figures.cost_sentence(summary['cost'])}")
    _show_scores(title, summary)
    _show_notices(summary)
    _show_mistakes(summary)
    _show_lessons(summary)
    say("\nVerdict", _STYLES[overview.tone(summary)])
    say(as_text(summary))


def _show_scores(title: str, summary: dict[str, Any]) -> None:
    entries = summary["results"].values()
    if any(entries):
        show_table(f"{title}: {summary['metric']} out of 100, with 95% intervals", *figures.score_table(summary))
    if any(scores["ci"] is None for entry in entries for scores in entry.values()):
        say("Too little data for intervals: they need 10 photos or groups.")


def _show_notices(summary: dict[str, Any]) -> None:
    sentences = [
        *summary.get("verdict", {}).get("sentences", ()),
        *overview.regression(summary),
        *overview.remarks(summary),
        *overview.per_thousand(summary),
        *overview.lesson_changes(summary),
    ]
    for sentence in sentences:
        say(sentence)
    for warning in overview.warnings(summary):
        say(warning, "yellow")


def _show_mistakes(summary: dict[str, Any]) -> None:
    verdict = summary.get("verdict", {})
    kinds = summary.get("mistakes", [])
    if any(entry["wrong"] for entry in kinds):
        subject = "framed" if verdict.get("action") == "deploy frame" else overview.subject(summary)
        title = f"Where it goes wrong, the worst first: {label(subject)}"
        show_table(title, *figures.mistake_table(summary, _MOST_KINDS))
    if len(kinds) > _MOST_KINDS:
        say(f"The report lists {len(kinds) - _MOST_KINDS} more.")
    for sentence in [*_diagnosis(summary), *overview.doubtful(summary)]:
        say(sentence)


def _diagnosis(summary: dict[str, Any]) -> list[str]:
    """Returns the cause of the mistakes, unless there is none or the verdict's advice has it already."""
    diagnosis = summary.get("diagnosis", "")
    return [] if diagnosis in summary.get("verdict", {}).get("advice", "") else [diagnosis]


def _show_lessons(summary: dict[str, Any]) -> None:
    header, lessons = figures.lesson_table(summary, frozen=True)
    if lessons:
        show_table("The lessons, each tested on other photos than it was written from", header, lessons[:_MOST_LESSONS])
    if len(lessons) > _MOST_LESSONS:
        say(f"The report lists {len(lessons) - _MOST_LESSONS} more.")


def as_text(summary: dict[str, Any]) -> str:
    """Returns the report's first screen as plain text."""
    lines = [f"{question} {answer}" for question, answer in overview.answers(summary).items()]
    if deployment := overview.to_deploy(summary):
        for key, title in _DEPLOYMENT_TITLES.items():
            if deployment[key]:
                lines.append(f"{title}:")
                lines += [f"    {line}" for line in deployment[key].splitlines()]
    return "\n".join(lines)


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    summary: dict[str, Any]
    """The content of summary.json. It is empty after a dry run."""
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
            scores = (f"{100 * one['score']:.1f} on {KINDS[kind]} rows" for kind, one in entry.items())
            lines.append(f"{label(name)}: {', '.join(scores)}")
        lines += [f"Lesson: {one['text']}" for one in self.summary.get("lessons", []) if one["frozen"]]
        lines += _diagnosis(self.summary)
        lines += overview.lesson_changes(self.summary)
        lines += overview.per_thousand(self.summary)
        lines += overview.warnings(self.summary)
        lines.append(f"The files are in {self.output_dir}")
        return printable("\n".join(lines))

    def _repr_html_(self) -> str | None:
        return summary_html(self.summary) if self.summary else None
