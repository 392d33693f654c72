"""A summary's figures as text, for the page and the terminal. Scores are in points, from 0 to 100."""

from typing import Any

Table = tuple[list[str], list[list[str]]]
"""A header, and rows."""

_IN_UNITS = ("error", "length")
"""Endings of the measures that are no share of anything."""


def points(score: float | None) -> str:
    return "" if score is None else f"{100 * score:.1f}"


def with_interval(scores: dict[str, Any] | None) -> str:
    if not scores:
        return ""
    return points(scores["score"]) + (f" ({' to '.join(map(points, scores['ci']))})" if scores["ci"] else "")


def lead(found: dict[str, Any] | None) -> str:
    if not found or "difference" not in found:
        return ""
    low, high = (100 * max(-1, min(1, end)) for end in found["ci"] or (0, 0))
    return f"{100 * found['difference']:+.1f}" + f" ({low:+.1f} to {high:+.1f})" * bool(found["ci"])


def entries(summary: dict[str, Any]) -> dict[str, Any]:
    """The results, and the baselines in brackets."""
    return {**summary["results"], **{f"({name})": entry for name, entry in summary["baselines"].items()}}


def kinds(summary: dict[str, Any]) -> dict[str, int]:
    """How many rows of each kind were scored."""
    found = [(kind, scores["n"]) for entry in summary["results"].values() for kind, scores in entry.items()]
    return {kind: max(n for other, n in found if other == kind) for kind, _ in sorted(found)}


def score_table(summary: dict[str, Any]) -> Table:
    header = ["", *(f"{kind}, {count} rows" for kind, count in kinds(summary).items()), "calls a row"]
    return header, [
        [
            name,
            *(with_interval(entry.get(kind)) for kind in kinds(summary)),
            " / ".join(f"{scores['calls_per_row']:.1f}" for scores in entry.values()),
        ]
        for name, entry in entries(summary).items()
    ]


def comparison_table(summary: dict[str, Any]) -> Table:
    header = ["", *(text for kind in kinds(summary) for text in (kind, "difference", "p"))]
    rows = []
    for name, entry in summary["comparison"].items():
        cells = [name]
        for kind in kinds(summary):
            p = entry.get(kind, {}).get("p_corrected")
            cells += [points(summary["results"][name].get(kind, {}).get("score")), lead(entry.get(kind))]
            cells += ["" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"]
        costs = ["" if ratio is None else f"{ratio:.1f}x" for ratio in entry["relative"].values()]
        rows.append([*cells, str(entry["parse_failures"]), *costs])
    return [*header, "parse failures", "calls", "tokens", "time"], rows


def metric_table(summary: dict[str, Any]) -> Table:
    found = [(name, kind, one["metrics"]) for name, entry in entries(summary).items() for kind, one in entry.items()]
    names = list(dict.fromkeys(metric for *_, metrics in found for metric in metrics))
    if "answers_unanswerable" not in names and "refuses_answerable" in names:
        names.remove("refuses_answerable")

    def cell(metric: str, value: float | None) -> str:
        return f"{value:.2f}" if value is not None and metric.endswith(_IN_UNITS) else points(value)

    rows = [[name, kind, *(cell(one, metrics.get(one)) for one in names)] for name, kind, metrics in found]
    return ["", "rows", *(name.replace("_", " ") for name in names)], rows if len(names) > 1 else []


def slice_table(summary: dict[str, Any], key: str) -> Table:
    """A row for each entry, and a column for each slice, or the other way round where slices are many."""
    columns: dict[str, dict[str, str]] = {}
    for name, entry in summary["results"].items():
        for kind, scores in entry.items():
            for label, one in scores.get(key, {}).items():
                label += f", {kind}" * (key != "by_ambiguity" and len(entry) > 1)
                columns.setdefault(label, {"rows": str(one["n"])})[name] = points(one["score"])
    names = ["rows", *summary["results"]]
    if len(columns) > len(names):
        return ["", *names], [[label, *(cells.get(name, "") for name in names)] for label, cells in columns.items()]
    return ["", *columns], [[name, *(cells.get(name, "") for cells in columns.values())] for name in names if columns]


def candidate_table(summary: dict[str, Any]) -> Table:
    return ["", "rank", "target", "general", "calls", "rows", ""], [
        [
            one["name"] + " *" * (one["name"] == summary["selected"]),
            *(points(one.get(name)) for name in ("rank", "target", "general")),
            *(f"{one.get('calls', 0):.1f}", str(one["rows"]), one["note"]),
        ]
        for one in summary["candidates"]
    ]


def latency_table(summary: dict[str, Any]) -> Table:
    direct = summary["comparison"].get("direct")
    return ["", "calls", "tokens", "seconds", *["added latency"] * bool(direct)], [
        [
            *(name, f"{one['calls']:.1f}", f"{one['tokens']:,.0f}", f"{one['seconds']:.2f}"),
            *([f"{one['seconds'] - direct['seconds']:+.2f} s"] if direct else []),
        ]
        for name, one in summary["comparison"].items()
    ]


def cost_sentence(cost: dict[str, Any]) -> str:
    calls = {key.removesuffix("_calls"): count for key, count in cost.items() if key.endswith("_calls") and count}
    cached = sum(count for name, count in calls.items() if name.startswith("cached"))
    parts = [f"{count:,} {name} calls" for name, count in calls.items() if not name.startswith("cached")]
    parts += [f"{cached:,} replies from the cache"] * bool(cached)
    parts += [f"{cost['prompt_tokens'] + cost['completion_tokens']:,} tokens"]
    parts += [f"{cost['money']:,.4f} at your prices"] * bool(cost["money"])
    return ", ".join([*parts, f"{cost['seconds']:.0f} s."])
