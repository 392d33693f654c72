"""A summary's figures, as tables for the terminal. Scores are shown in points, from 0 to 100."""

from typing import Any

from pipelines.report.figures import (
    candidate_table,
    comparison_table,
    cost_sentence,
    metric_table,
    points,
    score_table,
    slice_table,
)
from pipelines.report.terminal import say, show_table


def show_results(title: str, summary: dict[str, Any]) -> None:
    show_table(f"{title}: {summary['metric']}, with 95% intervals", *score_table(summary))
    if any(scores["ci"] is None for entry in summary["results"].values() for scores in entry.values()):
        say("Too little data for intervals: they need 10 photos or groups.")
    others = {
        "All measures": metric_table(summary),
        "By ambiguity type": slice_table(summary, "by_ambiguity"),
        "By tag": slice_table(summary, "by_tag"),
    }
    for name, table in others.items():
        if table[1]:
            show_table(name, *table)
    for name, entry in summary["results"].items():
        if failed := summary["failed"][name]:
            say(
                f"{name}: {failed} rows failed or have no prediction, and are left out. See predictions.jsonl.",
                "yellow",
            )
        if cut_off := sum(scores["cut_off"] for scores in entry.values()):
            say(f"{name}: {cut_off} of the answers ran past prompt.max_tokens, and score 0.", "yellow")


def show_evaluation(summary: dict[str, Any]) -> None:
    if not any(summary["results"].values()):
        failed = max(summary["failed"].values())
        say("\nNo row has a score, so there are predictions only." + f" {failed} rows failed." * bool(failed))
        return show_cost(summary["cost"])
    show_results("Results", summary)
    if "direct" in summary["results"] and len(summary["results"]) > 1:
        show_table("Against direct, paired; p is corrected by Holm's method", *comparison_table(summary))
    seeds = {f"{name}: {kind}": one for name, arm in summary.get("seeds", {}).items() for kind, one in arm.items()}
    show_seeds("Each seed's last experience", seeds)
    if "verdict" in summary:
        show_verdict(summary["verdict"])
    show_cost(summary["cost"])


def show_verdict(verdict: dict[str, Any]) -> None:
    say(f"\nVerdict on {verdict['subject']}" if "subject" in verdict else "\nVerdict", "bold")
    say("\n".join([*verdict["sentences"], verdict["advice"]]))


def show_candidates(summary: dict[str, Any]) -> None:
    show_table("Candidates, before test (* is selected)", *candidate_table(summary))
    counts = summary["reflections"]
    say(
        f"{counts['accepted']} of {counts['rounds']} reflections passed the checks, "
        f"and {counts['summarised']} were summarised."
    )


def show_seeds(title: str, table: dict[str, Any]) -> None:
    rows = [
        [
            kind,
            *(points(one[name]) for name in ("mean", "max", "min")),
            "" if one["variance"] is None else f"{1e4 * one['variance']:.2f}",
            *("" if (p := one.get(f"p_against_{name}")) is None else f"{p:.3f}" for name in ("direct", "framed")),
        ]
        for kind, one in table.items()
    ]
    if rows:
        header = ["", "mean", "max", "min", "variance", "p, to direct", "p, to framed"]
        show_table(title, header, rows)
        say("The t-tests cover variation over seeds only, not over rows.")


def show_cost(cost: dict[str, Any]) -> None:
    say(f"\n{cost_sentence(cost)}")
