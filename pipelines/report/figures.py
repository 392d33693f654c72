"""A summary's figures as text, for the page and the terminal. Scores are in points, from 0 to 100."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from evaluate.mistakes import NO_LABEL
from optimize.selection.wording import counted
from pipelines.report.overview import KINDS, LESSON_STATUS, cut_off, label, no_frame_won

TextTable = tuple[list[str], list[list[str]]]
"""A header, and rows."""

_MOST_COLUMNS = 40
SEEDS_TITLE = "Each seed's last experience; the t-tests cover variation over seeds only, not over rows"
_CANDIDATE_KINDS = {"direct": "your prompt", "frame": "an answer frame", "incumbent": "the starting experience"}
_IN_UNITS = ("error", "length", "distance")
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
    ends = " to ".join(f"{100 * max(-1, min(1, end)):+.1f}" for end in found["ci"] or ())
    return f"{100 * found['difference']:+.1f}" + (f" ({ends})" if ends else "")


def results(summary: dict[str, Any]) -> dict[str, Any]:
    """By their keys, without a "framed" that only repeats the user's prompt."""
    return {name: one for name, one in summary["results"].items() if name != "framed" or not no_frame_won(summary)}


def _p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def entries(summary: dict[str, Any]) -> dict[str, Any]:
    """The results and the baselines, by the names that people see."""
    found = {label(name): entry for name, entry in results(summary).items()}
    return found | {f"{label(name)} (no model)": entry for name, entry in summary["baselines"].items()}


def kinds(summary: dict[str, Any]) -> dict[str, int]:
    """How many rows of each kind were scored."""
    found = [(kind, scores["n"]) for entry in summary["results"].values() for kind, scores in entry.items()]
    return {kind: max(n for other, n in found if other == kind) for kind, _ in sorted(found)}


def score_table(summary: dict[str, Any]) -> TextTable:
    """The counts of cut-off answers and of failed rows have a column if there are any."""
    counts = {
        "cut off": {label(name): cut_off(entry) for name, entry in results(summary).items()},
        "failed": {label(name): summary["failed"][name] for name in results(summary)},
    }
    counts = {title: column for title, column in counts.items() if any(column.values())}
    header = ["", *(f"{count} {KINDS[kind]} rows" for kind, count in kinds(summary).items()), "calls per row", *counts]
    rows = []
    for name, entry in entries(summary).items():
        calls = sum(scores["calls_per_row"] * scores["n"] for scores in entry.values())
        scored = sum(scores["n"] for scores in entry.values())
        cells = [name, *(with_interval(entry.get(kind)) for kind in kinds(summary))]
        cells.append(f"{calls / scored:.1f}" if calls else "")
        rows.append([*cells, *(str(column.get(name, "")) for column in counts.values())])
    return header, rows


def is_corrected_for_entries(summary: dict[str, Any]) -> bool:
    """Whether the verdict picked the best of several entries, and so went by a corrected p as well as the interval."""
    return bool(summary.get("verdict", {}).get("best_of", 1) > 1)


def comparison_title(summary: dict[str, Any]) -> str:
    if is_corrected_for_entries(summary):
        return "Against your prompt, row by row; p is corrected for the number of comparisons (Holm)"
    return "Against your prompt, row by row; a difference is proven where its 95% interval leaves out 0"


def comparison_table(summary: dict[str, Any]) -> TextTable:
    """No rows, unless there is the user's prompt and something else. It shows only the tests that the verdict uses."""
    if "direct" not in summary["results"] or len(summary["results"]) < 2:
        return [], []
    with_p = is_corrected_for_entries(summary)
    header = [""]
    for kind in kinds(summary):
        header += [KINDS[kind], "difference", "p"] if with_p else [KINDS[kind], "difference"]
    rows = []
    for name, entry in summary["comparison"].items():
        cells = [label(name)]
        for kind in kinds(summary):
            cells += [points(summary["results"][name].get(kind, {}).get("score")), lead(entry.get(kind))]
            if with_p:
                cells.append(_p_value(entry.get(kind, {}).get("p_corrected")))
        costs = ["" if ratio is None else f"{ratio:.1f}x" for ratio in entry["relative"].values()]
        rows.append([*cells, str(entry["parse_failures"]), *costs])
    return [*header, "parse failures", "calls", "tokens", "time"], rows


def mistake_table(summary: dict[str, Any], most: int | None = None) -> TextTable:
    """A row for each kind of request or field, the worst first."""
    rows = []
    for entry in summary.get("mistakes", [])[:most]:
        commonest = [f'"{one["said"]}" for "{one["wanted"]}" ({one["rows"]})' for one in entry["commonest"][:3]]
        worst = min(entry.get("confusion", ()), key=lambda one: one["recall"], default=None)
        recall = f"{worst['label']}: {points(worst['recall'])}" if worst else ""
        figures = [points(entry["score"]), points(entry["before"]), f"{entry['wrong']} of {entry['rows']}"]
        rows.append([entry["kind"], *figures, recall, "; ".join(commonest)])
    return ["", "score", "your prompt", "wrong", "lowest recall", "said this, for that (rows)"], rows


def confusion_table(entry: dict[str, Any]) -> TextTable:
    """For one entry of `mistakes`. Of very many labels, only those that were said for another have a column."""
    lines = entry["confusion"]
    columns = [line["label"] for line in lines]
    if len(columns) > _MOST_COLUMNS:
        mistaken = Counter(said for line in lines for said in line["said"] if said not in (line["label"], NO_LABEL))
        columns = [name for name, _ in mistaken.most_common(_MOST_COLUMNS)]
    if any(NO_LABEL in line["said"] for line in lines):
        columns.append(NO_LABEL)
    rows = []
    for line in lines:
        counts = [str(line["said"].get(name, "")) for name in columns]
        rows.append([line["label"], str(line["rows"]), points(line["recall"]), *counts])
    return ["wanted", "rows", "recall", *columns], rows


def metric_table(summary: dict[str, Any]) -> TextTable:
    found = [(name, kind, one["metrics"]) for name, entry in entries(summary).items() for kind, one in entry.items()]
    names = list(dict.fromkeys(metric for *_, metrics in found for metric in metrics))
    if "answers_unanswerable" not in names and "refuses_answerable" in names:
        names.remove("refuses_answerable")

    def cell(metric: str, value: float | None) -> str:
        return f"{value:.2f}" if value is not None and metric.endswith(_IN_UNITS) else points(value)

    rows = [[name, KINDS[kind], *(cell(one, metrics.get(one)) for one in names)] for name, kind, metrics in found]
    return ["", "rows", *(name.replace("_", " ") for name in names)], rows if len(names) > 1 else []


def slice_table(summary: dict[str, Any], key: str) -> TextTable:
    """A row for each entry, and a column for each slice, or the other way round where slices are many."""
    columns: dict[str, dict[str, str]] = {}
    for name, entry in results(summary).items():
        for kind, scores in entry.items():
            for part, one in scores.get(key, {}).items():
                heading = f"{part}, {KINDS[kind]}" if key != "by_ambiguity" and len(entry) > 1 else part
                columns.setdefault(heading, {"rows": str(one["n"])})[label(name)] = points(one["score"])
    names = ["rows", *map(label, results(summary))]
    if len(columns) > len(names) or key == "by_field":
        return ["", *names], [[part, *(cells.get(name, "") for name in names)] for part, cells in columns.items()]
    return ["", *columns], [[name, *(cells.get(name, "") for cells in columns.values())] for name in names if columns]


def asking_table(summary: dict[str, Any]) -> TextTable:
    """For fields: one call beside a call for each field."""
    rows = []
    for way in summary.get("asking", {}).get("ways", []):
        costs = [f"{way['calls']:.1f}", f"{way['tokens']:,.0f}", f"{way['seconds']:.2f}"]
        rows.append([way["name"], points(way["score"]), str(way["parse_failures"]), *costs])
    return ["", "score", "parse failures", "calls per row", "tokens per row", "seconds per row"], rows


def asking_title(summary: dict[str, Any]) -> str:
    return f"Ways to ask for the fields, on {summary.get('asking', {}).get('rows', 0)} selection rows"


def candidate_table(summary: dict[str, Any]) -> TextTable:
    columns = candidate_columns("ambiguous" in kinds(summary))
    rows = []
    for one in in_order(summary["candidates"], summary["selected"]):
        shown = {key: f"{rounded(key, one[key]):.1f}" for key in columns if key in one}
        shown["rows"] = str(one["rows"])
        outcome = candidate_outcome(one["kind"], one["note"], one["name"] == summary["selected"])
        rows.append([label(one["name"]), *(shown.get(key, "") for key in columns), outcome])
    return ["", *columns.values(), "outcome"], rows


def lesson_table(summary: dict[str, Any], frozen: bool) -> TextTable:
    """The frozen lessons, or the others. A change since the starting experience has a column if there is one."""
    lessons = [one for one in summary.get("lessons", []) if one["frozen"] == frozen]
    changes = any("change" in one for one in lessons)
    header = ["", "from", "applied to", "fixed", "broke", "finding"]
    rows = [[one["text"], one["source"], *map(str, one["evidence"].values()), _finding(one)] for one in lessons]
    if not changes:
        return header, rows
    return [*header, "since the start"], [[*row, one.get("change", "")] for row, one in zip(rows, lessons, strict=True)]


def _finding(lesson: dict[str, Any]) -> str:
    finding = LESSON_STATUS[lesson["status"]]
    if lesson.get("review") == "pinned":
        finding = f"pinned; {finding}"
    return f"{finding}, as a {lesson['applied_by']}" if "applied_by" in lesson else finding


def second_model_table(summary: dict[str, Any]) -> TextTable:
    """No rows without a disambiguator. The price has a column if it has one."""
    found = summary.get("disambiguator", {}).get("points", [])
    priced = any(point["money"] for point in found)
    header = ["", "score", "over the frame", "its calls per row", "its tokens per row", "added seconds"]
    rows = []
    for point in found:
        cells = [label(point["name"]), points(point["score"]), lead(point["gain"]), f"{point['calls']:.2f}"]
        cells += [f"{point['tokens']:,.0f}", f"{point['seconds']:.2f}"]
        rows.append([*cells, f"{1000 * point['money']:,.3f}"] if priced else cells)
    return [*header, "price of 1,000 rows"] if priced else header, rows


def seed_table(summary: dict[str, Any]) -> TextTable:
    """By the kind of row. An evaluation has such figures for each of its arms."""
    found, rows = summary.get("seeds", {}), []
    if "candidates" not in summary:
        found = {f"{name}: {kind}": one for name, arm in found.items() for kind, one in arm.items()}
    for kind, one in found.items():
        cells = [kind.replace("ambiguous", "vague"), *(points(one[name]) for name in ("mean", "max", "min"))]
        cells.append("" if one["variance"] is None else f"{1e4 * one['variance']:.2f}")
        rows.append([*cells, *(_p_value(one.get(f"p_against_{name}")) for name in ("direct", "framed"))])
    return ["", "mean", "max", "min", "variance", "p against your prompt", "p against the frame"], rows


def latency_table(summary: dict[str, Any]) -> TextTable:
    direct, rows = summary["comparison"].get("direct"), []
    for name in results(summary):
        one = summary["comparison"][name]
        added = [f"{one['seconds'] - direct['seconds']:+.2f}"] if direct else []
        rows.append([label(name), f"{one['calls']:.1f}", f"{one['tokens']:,.0f}", f"{one['seconds']:.2f}", *added])
    return ["", "calls", "tokens", "seconds", *(["added seconds"] if direct else [])], rows


def cost_sentence(cost: dict[str, Any]) -> str:
    calls = {key.removesuffix("_calls"): count for key, count in cost.items() if key.endswith("_calls") and count}
    parts = [counted(count, f"{name} call") for name, count in calls.items() if not name.startswith("cached")]
    if cached := sum(count for name, count in calls.items() if name.startswith("cached")):
        parts.append(f"{cached:,} replies from the cache")
    parts.append(f"{cost['prompt_tokens'] + cost['completion_tokens']:,} tokens")
    parts += [f"{cost['money']:,.4f} at your prices"] if cost["money"] else []
    return ", ".join([*parts, f"{cost['seconds']:.0f} s."])


def in_order(candidates: Sequence[dict[str, Any]], selected: str | None) -> list[dict[str, Any]]:
    """The winner, then those scored on as many rows, best first, then those scored on ever fewer.

    A score from a few rows is not comparable with one from all, however high it is.
    """
    enough = max((one["rows"] for one in candidates if selected in (None, one["name"])), default=0)
    best_first = sorted(candidates, key=lambda one: -one.get("rank", -1.0))
    return sorted(best_first, key=lambda one: (one["name"] != selected, -min(one["rows"], enough)))


def candidate_columns(any_ambiguous: bool) -> dict[str, str]:
    """The heading of each figure."""
    if not any_ambiguous:
        return {"target": "score", "rows": "rows scored", "calls": "calls per row"}
    return {"target": "vague score", "general": "general score", "rows": "rows scored", "calls": "calls per vague row"}


def rounded(figure: str, value: float) -> float:
    """Scores are in points."""
    return round(100 * value if figure in ("target", "general", "rank") else value, 1)


def candidate_outcome(kind: str, note: str, selected: bool) -> str:
    """What it is, and what became of it."""
    return "; ".join(filter(None, ["★ selected" if selected else "", _CANDIDATE_KINDS.get(kind, ""), note]))


def selection_rows(summary: dict[str, Any]) -> str:
    """What the candidates' scores are from."""
    if "train" in summary["selection_rows"]:
        return "train and validation rows, each scored without the examples from its own photo"
    return "validation rows"


def details(summary: dict[str, Any]) -> dict[str, TextTable]:
    """The further tables that have any rows, by their titles."""
    found = {
        "All measures": metric_table(summary),
        "By field": slice_table(summary, "by_field"),
        asking_title(summary): asking_table(summary),
        "By type of vagueness": slice_table(summary, "by_ambiguity"),
        "By tag": slice_table(summary, "by_tag"),
        comparison_title(summary): comparison_table(summary),
        SEEDS_TITLE: seed_table(summary),
    }
    return {title: table for title, table in found.items() if table[1]}
