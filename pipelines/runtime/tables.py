"""A summary's figures, as tables for the terminal. Scores are shown in points, from 0 to 100."""

from typing import Any

from pipelines.runtime.terminal import say, show_table

_REFUSALS = {"answers_unanswerable": "answers unanswerable rows", "refuses_answerable": "refuses answerable rows"}


def points(score: float | None) -> str:
    return "" if score is None else f"{100 * score:.1f}"


def _with_interval(scores: dict[str, Any] | None) -> str:
    if not scores:
        return ""
    return points(scores["score"]) + (
        f" ({points(scores['ci'][0])} to {points(scores['ci'][1])})" if scores["ci"] else ""
    )


def show_results(title: str, summary: dict[str, Any]) -> None:
    entries = summary["results"] | {f"best {name}": entry for name, entry in summary["baselines"].items()}
    first = next(iter(entries.values()))
    header = ["", *(f"{kind}, {scores['n']} rows" for kind, scores in first.items()), "calls a row"]
    rows = [
        [
            name,
            *(_with_interval(entry.get(kind)) for kind in first),
            " / ".join(f"{s['calls_per_row']:.1f}" for s in entry.values()),
        ]
        for name, entry in entries.items()
    ]
    show_table(f"{title}: {summary['metric']}, with 95% intervals", header, rows)
    if any(scores["ci"] is None for scores in first.values()):
        say("Too little data for intervals: they need 10 photos or groups.")
    _show_ambiguities(summary["results"])
    _show_refusals(entries)
    for name, entry in summary["results"].items():
        if failed := summary["failed"][name]:
            say(
                f"{name}: {failed} rows failed or have no prediction, and are left out. See predictions.jsonl.",
                "yellow",
            )
        if cut_off := sum(scores["cut_off"] for scores in entry.values()):
            say(f"{name}: {cut_off} of the answers ran past prompt.max_tokens, and score 0.", "yellow")


def _show_ambiguities(results: dict[str, Any]) -> None:
    typed = {name: entry.get("ambiguous", {}).get("by_ambiguity", {}) for name, entry in results.items()}
    if types := next(iter(typed.values())):
        rows = [
            [kind, str(scores["n"]), *(points(one.get(kind, {}).get("score")) for one in typed.values())]
            for kind, scores in types.items()
        ]
        show_table("By ambiguity type", ["", "rows", *typed], rows)


def _show_refusals(entries: dict[str, Any]) -> None:
    rows = [
        [name, kind, *(points(scores["metrics"].get(metric)) for metric in _REFUSALS)]
        for name, entry in entries.items()
        for kind, scores in entry.items()
        if "answers_unanswerable" in scores["metrics"]
    ]
    if rows:
        show_table("Guesses and refusals, in percent", ["", "rows", *_REFUSALS.values()], rows)


def show_candidates(summary: dict[str, Any]) -> None:
    rows = [
        [
            one["name"] + " *" * (one["name"] == summary["selected"]),
            *(points(one.get(name)) for name in ("rank", "target", "general")),
            *(f"{one.get('calls', 0):.1f}", str(one["rows"]), one["note"]),
        ]
        for one in summary["candidates"]
    ]
    show_table("Candidates, before test (* is selected)", ["", "rank", "target", "general", "calls", "rows", ""], rows)
    counts = summary["reflections"]
    say(
        f"{counts['accepted']} of {counts['rounds']} reflections passed the checks, "
        f"and {counts['summarised']} were summarised."
    )


def show_seeds(table: dict[str, Any]) -> None:
    rows = [
        [
            kind,
            *(points(one[name]) for name in ("mean", "max", "min")),
            "" if one["variance"] is None else f"{1e4 * one['variance']:.2f}",
            *("" if (p := one[f"p_against_{name}"]) is None else f"{p:.3f}" for name in ("direct", "framed")),
        ]
        for kind, one in table.items()
    ]
    if rows:
        header = ["", "mean", "max", "min", "variance", "p, to direct", "p, to framed"]
        show_table("Each chain's last experience, on validation", header, rows)
        say("The t-tests cover variation over seeds only, not over rows.")


def show_cost(cost: dict[str, Any]) -> None:
    say(
        f"\n{cost['student_calls']:,} student calls, {cost['cached_calls']:,} more from the cache, "
        f"{cost['teacher_calls']:,} teacher calls, {cost['seconds']:.0f} s."
    )
