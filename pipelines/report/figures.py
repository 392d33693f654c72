"""A summary's figures as text, for the page and the terminal. Scores are in points, from 0 to 100."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from evaluate.mistakes import NO_LABEL
from optimize.selection.wording import counted
from pipelines.report.names import KINDS, LESSON_STATUS, label
from pipelines.report.overview import cut_off, no_frame_won

SEEDS_TITLE = "Each seed's last experience; the t-tests cover variation over seeds only, not over rows"
_MOST_COLUMNS = 40
"""A confusion matrix with more labels than this would be too wide to read."""
_MOST_CONFUSIONS = 3
"""How many of a kind's commonest mistakes fit in one cell."""
_SMALLEST_P = 0.001
"""A p-value is shown to three places, so a smaller one would read as 0."""
_CANDIDATE_KINDS = {"direct": "your prompt", "frame": "an answer frame", "incumbent": "the starting experience"}
_IN_UNITS = ("error", "length", "distance")
"""Endings of the measures that are no share of anything."""


class TextTable(NamedTuple):
    """A table whose cells are ready to show. It is a tuple, since the templates index and unpack it."""

    header: list[str]
    rows: list[list[str]]


def points(score: float | None) -> str:
    return "" if score is None else f"{100 * score:.1f}"


def with_interval(scores: dict[str, Any] | None) -> str:
    """Writes a score such as "62.0 (55.1 to 68.4)"."""
    if not scores:
        return ""
    if not scores["ci"]:
        return points(scores["score"])
    low, high = scores["ci"]
    return f"{points(scores['score'])} ({points(low)} to {points(high)})"


def lead(found: dict[str, Any] | None) -> str:
    """Writes a difference such as "+12.0 (+3.5 to +20.5)". Its interval is kept within 100 points either way."""
    if not found or "difference" not in found:
        return ""
    difference = f"{100 * found['difference']:+.1f}"
    if not found["ci"]:
        return difference
    low, high = (max(-1, min(1, end)) for end in found["ci"])
    return f"{difference} ({100 * low:+.1f} to {100 * high:+.1f})"


def _p_value(p: float | None) -> str:
    if p is None:
        return ""
    return f"<{_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def results(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary's results, without a "framed" that only repeats the user's prompt."""
    found = dict(summary["results"])
    if no_frame_won(summary):
        del found["framed"]
    return found


def entries(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the results and the baselines, by the names that people see."""
    found = {label(name): entry for name, entry in results(summary).items()}
    return found | {f"{label(name)} (no model)": entry for name, entry in summary["baselines"].items()}


def kinds(summary: dict[str, Any]) -> dict[str, int]:
    """Counts the rows of each kind that were scored. Entries may differ in that, and the highest count is taken."""
    counts: dict[str, int] = {}
    for entry in summary["results"].values():
        for kind, scores in entry.items():
            counts[kind] = max(counts.get(kind, 0), scores["n"])
    return dict(sorted(counts.items()))


def score_table(summary: dict[str, Any]) -> TextTable:
    """The counts of cut-off answers and of failed rows have a column if there are any."""
    row_counts = kinds(summary)
    troubles = {
        "cut off": {label(name): cut_off(entry) for name, entry in results(summary).items()},
        "failed": {label(name): summary["failed"][name] for name in results(summary)},
    }
    troubles = {title: counts for title, counts in troubles.items() if any(counts.values())}
    score_titles = [f"{count} {KINDS[kind]} rows" for kind, count in row_counts.items()]
    rows = []
    for name, entry in entries(summary).items():
        scores = [with_interval(entry.get(kind)) for kind in row_counts]
        trouble_cells = [str(counts.get(name, "")) for counts in troubles.values()]
        rows.append([name, *scores, _calls_per_row(entry), *trouble_cells])
    return TextTable(["", *score_titles, "calls per row", *troubles], rows)


def _calls_per_row(entry: dict[str, Any]) -> str:
    calls = sum(scores["calls_per_row"] * scores["n"] for scores in entry.values())
    rows = sum(scores["n"] for scores in entry.values())
    return f"{calls / rows:.1f}" if calls else ""


def is_corrected_for_entries(summary: dict[str, Any]) -> bool:
    """A verdict that picks the best of several entries goes by a corrected p, as well as by the interval."""
    return bool(summary.get("verdict", {}).get("best_of", 1) > 1)


def comparison_title(summary: dict[str, Any]) -> str:
    if is_corrected_for_entries(summary):
        return "Against your prompt, row by row; p is corrected for the number of comparisons (Holm)"
    return "Against your prompt, row by row; a difference is proven where its 95% interval leaves out 0"


def comparison_table(summary: dict[str, Any]) -> TextTable:
    """The table is empty unless there is the user's prompt and something else. It shows only the verdict's tests."""
    if "direct" not in summary["results"] or len(summary["results"]) == 1:
        return TextTable([], [])
    with_p = is_corrected_for_entries(summary)
    header = [""]
    for kind in kinds(summary):
        header += [KINDS[kind], "difference"]
        if with_p:
            header.append("p")
    header += ["parse failures", "calls", "tokens", "time"]
    rows = []
    for name, entry in summary["comparison"].items():
        cells = [label(name)]
        for kind in kinds(summary):
            score = summary["results"][name].get(kind, {}).get("score")
            cells += [points(score), lead(entry.get(kind))]
            if with_p:
                cells.append(_p_value(entry.get(kind, {}).get("p_corrected")))
        cells.append(str(entry["parse_failures"]))
        cells += ["" if ratio is None else f"{ratio:.1f}x" for ratio in entry["relative"].values()]
        rows.append(cells)
    return TextTable(header, rows)


def mistake_table(summary: dict[str, Any], most: int | None = None) -> TextTable:
    """The table has a row for each kind of request or field, the worst first."""
    rows = [
        [
            entry["kind"],
            points(entry["score"]),
            points(entry["before"]),
            f"{entry['wrong']} of {entry['rows']}",
            _lowest_recall(entry),
            _commonest_mistakes(entry),
        ]
        for entry in summary.get("mistakes", [])[:most]
    ]
    return TextTable(["", "score", "your prompt", "wrong", "lowest recall", "said this, for that (rows)"], rows)


def _lowest_recall(entry: dict[str, Any]) -> str:
    worst = min(entry.get("confusion", ()), key=lambda line: line["recall"], default=None)
    return f"{worst['label']}: {points(worst['recall'])}" if worst and worst["recall"] < 1 else ""


def _commonest_mistakes(entry: dict[str, Any]) -> str:
    commonest = entry["commonest"][:_MOST_CONFUSIONS]
    return "; ".join(f'"{one["said"]}" for "{one["wanted"]}" ({one["rows"]})' for one in commonest)


def confusion_table(entry: dict[str, Any]) -> TextTable:
    """`entry` is one of the summary's `mistakes`. Of very many labels, only those said for another have a column."""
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
    return TextTable(["wanted", "rows", "recall", *columns], rows)


def metric_table(summary: dict[str, Any]) -> TextTable:
    """The table has no rows where there is only one measure, which the table of scores already shows."""
    shown = entries(summary)
    names = _metric_names(shown)
    header = ["", "rows", *(name.replace("_", " ") for name in names)]
    if len(names) <= 1:
        return TextTable(header, [])
    rows = []
    for title, entry in shown.items():
        for kind, scores in entry.items():
            cells = [_measure(name, scores["metrics"].get(name)) for name in names]
            rows.append([title, KINDS[kind], *cells])
    return TextTable(header, rows)


def _metric_names(shown: dict[str, Any]) -> list[str]:
    all_scores = [scores for entry in shown.values() for scores in entry.values()]
    names = list(dict.fromkeys(name for scores in all_scores for name in scores["metrics"]))
    if "refuses_answerable" in names and "answers_unanswerable" not in names:  # no row is unanswerable
        names.remove("refuses_answerable")
    return names


def _measure(name: str, value: float | None) -> str:
    if value is not None and name.endswith(_IN_UNITS):
        return f"{value:.2f}"
    return points(value)


def slice_table(summary: dict[str, Any], key: str) -> TextTable:
    """The table has a row for each entry and a column for each slice. For fields or many slices, it is turned."""
    slices = _cells_by_slice(summary, key)
    names = ["rows", *(label(name) for name in results(summary))]
    if len(slices) > len(names) or key == "by_field":
        rows = [[heading, *(cells.get(name, "") for name in names)] for heading, cells in slices.items()]
        return TextTable(["", *names], rows)
    if not slices:
        return TextTable([""], [])
    rows = [[name, *(cells.get(name, "") for cells in slices.values())] for name in names]
    return TextTable(["", *slices], rows)


def _cells_by_slice(summary: dict[str, Any], key: str) -> dict[str, dict[str, str]]:
    """Returns each slice's count under "rows", and each entry's score on it under that entry's label."""
    slices: dict[str, dict[str, str]] = {}
    for name, entry in results(summary).items():
        names_the_kind = key != "by_ambiguity" and len(entry) > 1
        for kind, scores in entry.items():
            for part, found in scores.get(key, {}).items():
                heading = f"{part}, {KINDS[kind]}" if names_the_kind else part
                cells = slices.setdefault(heading, {"rows": str(found["n"])})
                cells[label(name)] = points(found["score"])
    return slices


def asking_table(summary: dict[str, Any]) -> TextTable:
    """Sets one call for all fields beside a call for each field."""
    rows = []
    for way in summary.get("asking", {}).get("ways", []):
        costs = [f"{way['calls']:.1f}", f"{way['tokens']:,.0f}", f"{way['seconds']:.2f}"]
        rows.append([way["name"], points(way["score"]), str(way["parse_failures"]), *costs])
    return TextTable(["", "score", "parse failures", "calls per row", "tokens per row", "seconds per row"], rows)


def asking_title(summary: dict[str, Any]) -> str:
    return f"Ways to ask for the fields, on {summary.get('asking', {}).get('rows', 0)} selection rows"


def candidate_table(summary: dict[str, Any]) -> TextTable:
    columns = candidate_columns("ambiguous" in kinds(summary))
    rows = []
    for candidate in in_order(summary["candidates"], summary["selected"]):
        shown = {key: f"{rounded(key, candidate[key]):.1f}" for key in columns if key in candidate}
        shown["rows"] = str(candidate["rows"])
        is_selected = candidate["name"] == summary["selected"]
        outcome = candidate_outcome(candidate["kind"], candidate["note"], is_selected)
        rows.append([label(candidate["name"]), *(shown.get(key, "") for key in columns), outcome])
    return TextTable(["", *columns.values(), "outcome"], rows)


def lesson_table(summary: dict[str, Any], frozen: bool) -> TextTable:
    """Lists the frozen lessons, or the others. Changes since the starting experience have a column, if any."""
    lessons = [lesson for lesson in summary.get("lessons", []) if lesson["frozen"] == frozen]
    with_changes = any("change" in lesson for lesson in lessons)
    header = ["", "from", "applied to", "fixed", "broke", "finding"]
    if with_changes:
        header.append("since the start")
    rows = []
    for lesson in lessons:
        counts = [str(count) for count in lesson["evidence"].values()]
        cells = [lesson["text"], lesson["source"], *counts, _finding(lesson)]
        if with_changes:
            cells.append(lesson.get("change", ""))
        rows.append(cells)
    return TextTable(header, rows)


def _finding(lesson: dict[str, Any]) -> str:
    finding = LESSON_STATUS[lesson["status"]]
    if lesson.get("review") == "pinned":
        finding = f"pinned; {finding}"
    if "applied_by" in lesson:
        finding += f", as a {lesson['applied_by']}"
    return finding


def second_model_table(summary: dict[str, Any]) -> TextTable:
    """The table has no rows without a disambiguator. The price has a column if the disambiguator has one."""
    found = summary.get("disambiguator", {}).get("points", [])
    is_priced = any(point["money"] for point in found)
    header = ["", "score", "over the frame", "its calls per row", "its tokens per row", "added seconds"]
    if is_priced:
        header.append("price of 1,000 rows")
    rows = []
    for point in found:
        cells = [label(point["name"]), points(point["score"]), lead(point["gain"])]
        cells += [f"{point['calls']:.2f}", f"{point['tokens']:,.0f}", f"{point['seconds']:.2f}"]
        if is_priced:
            cells.append(f"{1000 * point['money']:,.3f}")
        rows.append(cells)
    return TextTable(header, rows)


def seed_table(summary: dict[str, Any]) -> TextTable:
    """The table has a row for each kind of row. An evaluation has such rows for each of its arms."""
    by_title = summary.get("seeds", {})
    if "candidates" not in summary:
        by_title = {f"{name}: {kind}": seeds for name, arm in by_title.items() for kind, seeds in arm.items()}
    rows = []
    for title, seeds in by_title.items():
        scores = [points(seeds[name]) for name in ("mean", "max", "min")]
        variance = "" if seeds["variance"] is None else f"{100**2 * seeds['variance']:.2f}"  # in points, squared
        p_values = [_p_value(seeds.get(name)) for name in ("p_against_direct", "p_against_framed")]
        rows.append([title.replace("ambiguous", "vague"), *scores, variance, *p_values])
    return TextTable(["", "mean", "max", "min", "variance", "p against your prompt", "p against the frame"], rows)


def latency_table(summary: dict[str, Any]) -> TextTable:
    direct = summary["comparison"].get("direct")
    header = ["", "calls", "tokens", "seconds"]
    if direct:
        header.append("added seconds")
    rows = []
    for name in results(summary):
        entry = summary["comparison"][name]
        cells = [label(name), f"{entry['calls']:.1f}", f"{entry['tokens']:,.0f}", f"{entry['seconds']:.2f}"]
        if direct:
            cells.append(f"{entry['seconds'] - direct['seconds']:+.2f}")
        rows.append(cells)
    return TextTable(header, rows)


def cost_sentence(cost: dict[str, Any]) -> str:
    calls = {key.removesuffix("_calls"): count for key, count in cost.items() if key.endswith("_calls") and count}
    parts = [counted(count, f"{name} call") for name, count in calls.items() if not name.startswith("cached")]
    if cached := sum(count for name, count in calls.items() if name.startswith("cached")):
        parts.append(f"{cached:,} replies from the cache")
    parts.append(f"{cost['prompt_tokens'] + cost['completion_tokens']:,} tokens")
    if cost["money"]:
        parts.append(f"{cost['money']:,.4f} at your prices")
    parts.append(f"{cost['seconds']:.0f} s.")
    return ", ".join(parts)


def in_order(candidates: Sequence[dict[str, Any]], selected: str | None) -> list[dict[str, Any]]:
    """Puts the winner first, then those scored on as many rows, best first, then those scored on ever fewer.

    A score from a few rows is not comparable with one from all, however high it is.
    """
    leaders = [one for one in candidates if selected is None or one["name"] == selected]
    enough_rows = max((one["rows"] for one in leaders), default=0)
    best_first = sorted(candidates, key=lambda one: one.get("rank", -1.0), reverse=True)
    by_rows = sorted(best_first, key=lambda one: min(one["rows"], enough_rows), reverse=True)
    return sorted(by_rows, key=lambda one: one["name"] != selected)


def candidate_columns(any_ambiguous: bool) -> dict[str, str]:
    """Returns the heading of each of a candidate's figures."""
    if not any_ambiguous:
        return {"target": "score", "rows": "rows scored", "calls": "calls per row"}
    return {"target": "vague score", "general": "general score", "rows": "rows scored", "calls": "calls per vague row"}


def rounded(figure: str, value: float) -> float:
    """Rounds one of a candidate's figures. A score is first put into points."""
    is_a_score = figure in ("target", "general", "rank")
    return round(100 * value if is_a_score else value, 1)


def candidate_outcome(kind: str, note: str, selected: bool) -> str:
    """Says what a candidate is, and what became of it."""
    parts = ["★ selected" if selected else "", _CANDIDATE_KINDS.get(kind, ""), note]
    return "; ".join(part for part in parts if part)


def selection_rows(summary: dict[str, Any]) -> str:
    """Says which rows the candidates' scores are from."""
    if "train" in summary["selection_rows"]:
        return "train and validation rows, each scored without the examples from its own photo"
    return "validation rows"


def details(summary: dict[str, Any]) -> dict[str, TextTable]:
    """Returns the further tables that have any rows, by their titles."""
    tables = {
        "All measures": metric_table(summary),
        "By field": slice_table(summary, "by_field"),
        asking_title(summary): asking_table(summary),
        "By type of vagueness": slice_table(summary, "by_ambiguity"),
        "By tag": slice_table(summary, "by_tag"),
        comparison_title(summary): comparison_table(summary),
        SEEDS_TITLE: seed_table(summary),
    }
    return {title: table for title, table in tables.items() if table.rows}
