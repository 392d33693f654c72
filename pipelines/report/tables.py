"""A summary's longer tables, for the terminal. Scores are shown in points, from 0 to 100."""

from typing import Any

from pipelines.report import figures
from pipelines.report.terminal import say, show_table


def show_details(summary: dict[str, Any]) -> None:
    """Of an evaluation."""
    found = {
        "All measures": figures.metric_table(summary),
        "By ambiguity type": figures.slice_table(summary, "by_ambiguity"),
        "By tag": figures.slice_table(summary, "by_tag"),
        figures.COMPARISON_TITLE: figures.comparison_table(summary),
    }
    for title, (header, rows) in found.items():
        if rows:
            show_table(title, header, rows)
    show_seeds("Each seed's last experience", figures.seeds(summary))


def show_seeds(title: str, seeds: dict[str, Any]) -> None:
    if seeds:
        show_table(title, *figures.seed_table(seeds))
        say("The t-tests cover variation over seeds only, not over rows.")


def show_cost(cost: dict[str, Any]) -> None:
    say(f"\n{figures.cost_sentence(cost)}")
