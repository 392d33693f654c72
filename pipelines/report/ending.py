"""What the terminal shows last: the scores, the verdict and what to do next, on one screen."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from optimize.experience import Experience
from pipelines.report import figures, labels, notices, tables
from pipelines.report.terminal import say, show_facts, show_table
from pipelines.tracking.address import DEFAULT, absolute, without_password

_STYLES = {"good": "bold blue", "bad": "bold red", "withheld": "bold yellow", "neutral": "bold"}


def show_optimization(summary: dict[str, Any], folder: Path, uri: str, link: str, alias: str) -> None:
    """`link` is the tracker's, and `alias` is what `register` said. The long parts come first, and may scroll away."""
    action = summary["verdict"]["action"]
    file = folder / ("frame.json" if action == "deploy frame" else "experience.json")
    tables.show_seeds("Each seed's last experience, on the validation rows", summary.get("seeds", {}))
    say("\nThe answer frame" if action == "deploy frame" else f"\nSelected: {summary['selected']}", "bold")
    say(Experience.load(file).text(without="lessons"))
    header, rows = figures.lesson_table(summary, frozen=True)
    if rows and action != "deploy frame":
        show_table("The lessons, each tested on other photos than it was written from", header, rows)
    for sentence in notices.lessons(summary):
        say(sentence)
    header, rows = figures.second_model_table(summary)
    if rows:
        show_table(f"What the disambiguator buys, on {summary['disambiguator']['rows']} selection rows", header, rows)
    tables.show_cost(summary["cost"])

    _show_scores("Test scores", summary)
    _show_verdict(summary["verdict"])
    steps = {}
    if action in ("deploy", "deploy frame"):
        steps["deploy"] = f"{_short(file)} (other formats: {_python()} -m pipelines.export --help)"
    steps["report"] = _short(folder / "report.html")
    if uri.startswith(("http://", "https://")):
        steps["candidates"] = f"{without_password(uri).rstrip('/')}/{link}"
    else:
        steps["mlflow ui"] = f"{_python()} -m pipelines.tracking.ui"
        if absolute(uri) != absolute(DEFAULT):
            steps["mlflow ui"] += f" --backend-store-uri {shlex.quote(without_password(absolute(uri)))}"
        steps["candidates"] = f"http://127.0.0.1:5000/{link}"
    show_facts("Next", steps | {"registry": alias})


def show_evaluation(summary: dict[str, Any], folder: Path) -> None:
    if any(summary["results"].values()):
        tables.show_details(summary)
        tables.show_cost(summary["cost"])
        _show_scores("Scores", summary)
    else:
        tables.show_cost(summary["cost"])
        say("\nNo row has a score, so there are predictions only.")
        for warning in notices.warnings(summary):
            say(warning, "yellow")
    if "verdict" in summary:
        _show_verdict(summary["verdict"])
    if regression := summary.get("regression"):
        headline, *details = notices.regression(summary)
        say(f"\n{headline}", _STYLES["bad" if regression["regressed"] else "neutral"])
        for sentence in details:
            say(sentence)
    show_facts("Next", {"report": _short(folder / "report.html"), "each answer": _short(folder / "predictions.jsonl")})


def _show_scores(title: str, summary: dict[str, Any]) -> None:
    show_table(f"{title}: {summary['metric']} out of 100, with 95% intervals", *figures.score_table(summary))
    if any(scores["ci"] is None for entry in summary["results"].values() for scores in entry.values()):
        say("Too little data for intervals: they need 10 photos or groups.")
    for remark in notices.remarks(summary):
        say(remark)
    for warning in notices.warnings(summary):
        say(warning, "yellow")


def _show_verdict(verdict: dict[str, Any]) -> None:
    say(f"\nVerdict: {verdict['advice']}", _STYLES[labels.tone(verdict)])
    for sentence in verdict["sentences"]:
        say(f"  {sentence}")


def _short(path: Path) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)


def _python() -> str:
    return shlex.quote(_short(Path(sys.executable)))
