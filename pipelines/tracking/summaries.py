"""A run's summary as MLflow's metrics, tables and tags."""

import html
import json
import re
from collections.abc import Sequence
from typing import Any

from pipelines.report import figures
from pipelines.report.names import KINDS, label
from pipelines.report.overview import answers, deciding_contest, subject

_LONGEST_PART = 80
"""A user's own part of a metric's name is cut to this, so that the whole name stays within MLflow's limit."""
_Table = Sequence[dict[str, Any]]


def metrics_of(summary: dict[str, Any]) -> dict[str, float]:
    """Scores are in points."""
    rows = "test" if "candidates" in summary else "scored"
    metrics = _verdict_metrics(summary, rows) if "verdict" in summary else {}
    metrics |= {f"cost/{name}": value for name, value in summary["cost"].items()}
    metrics |= _score_metrics(summary, rows)
    for name, entry in summary.get("comparison", {}).items():
        metrics |= {f"per 1000/{label(name)}/{key}": 1000 * entry[key] for key in ("calls", "tokens", "money")}
    for entry in summary.get("mistakes", []):
        metrics[_path("by kind", entry["kind"])] = _in_points(entry["score"])
    if "lessons" in summary:
        metrics |= _lesson_metrics(summary["lessons"])
    return metrics


def _verdict_metrics(summary: dict[str, Any], rows: str) -> dict[str, float]:
    """The UI lists names with a capital first, so the figures that matter most have one."""
    metrics = {}
    for kind, scores in summary["results"][subject(summary)].items():
        metrics[f"{rows.title()} score/{KINDS[kind]}"] = _in_points(scores["score"])
        metrics[f"{rows.title()} rows/{KINDS[kind]}"] = scores["n"]
    contest = deciding_contest(summary["verdict"])
    for name, lead in contest.evidence["over"].items():
        title = f"{rows.title()} lead" if name == contest.rival else f"{rows} lead/over {label(name)}"
        metrics[f"{title}/points"] = _in_points(lead["difference"])
        if lead["ci"]:
            low, high = lead["ci"]
            metrics[f"{title}/interval low"] = _in_points(low)
            metrics[f"{title}/interval high"] = _in_points(high)
    return metrics


def _score_metrics(summary: dict[str, Any], rows: str) -> dict[str, float]:
    metrics = {}
    entries = summary.get("results", {}) | summary.get("baselines", {})
    for name, entry in entries.items():
        for kind, scores in entry.items():
            metrics[f"{rows} score/{label(name)}/{KINDS[kind]}"] = _in_points(scores["score"])
            for field, field_scores in scores.get("by_field", {}).items():
                metrics[_path("field", field, label(name), KINDS[kind])] = _in_points(field_scores["score"])
    return metrics


def _lesson_metrics(lessons: list[dict[str, Any]]) -> dict[str, float]:
    frozen = [lesson for lesson in lessons if lesson["frozen"]]
    return {
        "lessons/tried": len(lessons),
        "lessons/frozen": len(frozen),
        "lessons/fixed": sum(lesson["evidence"]["fixed"] for lesson in frozen),
        "lessons/broke": sum(lesson["evidence"]["broke"] for lesson in frozen),
    }


def _in_points(score: float) -> float:
    return round(100 * score, 1)


def _path(*parts: str) -> str:
    """MLflow takes a name for a path, so a part of the user's own may hold no slash and be no mere dots."""
    safe = [re.sub(r"[^\w. -]|^\.", "_", part.replace('"', "")) for part in parts]
    return "/".join(part[:_LONGEST_PART] or "_" for part in safe)


def tables_of(summary: dict[str, Any], rows: _Table) -> dict[str, str]:
    """Returns the text of each table that has any rows, by its path among the artifacts.

    They are written as texts, since `log_table` would append on a resumed run, and turn the id 007 into 7.
    """
    tables = {
        "rows.json": rows,
        "lessons.json": [_lesson_row(lesson) for lesson in summary.get("lessons", [])],
        "mistakes.json": _as_records(figures.mistake_table(summary)),
    }
    for place, entry in enumerate(summary.get("mistakes", []), 1):
        if "confusion" in entry:
            path = _path("confusion", f"{place} {entry['kind']}")
            tables[f"{path}.json"] = _as_records(figures.confusion_table(entry))
    return {path: _as_json(table) for path, table in tables.items() if table}


def _lesson_row(lesson: dict[str, Any]) -> dict[str, Any]:
    return {name: lesson[name] for name in ("id", "text", "frozen", "status", "source")} | lesson["evidence"]


def _as_records(table: figures.TextTable) -> _Table:
    columns = [table.header[0] or "kind", *table.header[1:]]
    return [dict(zip(columns, row, strict=True)) for row in table.rows]


def _as_json(table: _Table) -> str:
    return json.dumps({"columns": list(table[0]), "data": [list(row.values()) for row in table]}, default=str)


def verdict_tags(summary: dict[str, Any], candidates_link: str) -> dict[str, str]:
    verdict = summary["verdict"]
    return {
        "gain": verdict["gain"],
        "action": action_in_words(verdict),
        "verdict": verdict["advice"],
        "mlflow.note.content": _description(summary, candidates_link),
    }


def action_in_words(verdict: dict[str, Any]) -> str:
    """On a run or a version, "keep" would read as advice to keep that one."""
    return "do not deploy" if verdict["action"] == "keep" else str(verdict["action"])


def _description(summary: dict[str, Any], candidates_link: str) -> str:
    lines = []
    if "candidates" in summary:
        lines.append(f"[The candidates, best first]({candidates_link})")  # further down, the UI covers it
    lines += [f"**{question}** {_as_markdown(answer)}" for question, answer in answers(summary).items()]
    lines += [f"- {_as_markdown(lesson['text'])}" for lesson in summary.get("lessons", []) if lesson["frozen"]]
    if summary.get("diagnosis"):
        lines.append(f"**Where does it go wrong?** {_as_markdown(summary['diagnosis'])}")
    return "\n\n".join(lines)


def _as_markdown(text: str) -> str:
    """A description is Markdown, and a user's or a model's text must stay text in it."""
    return re.sub(r"[\\`*_\[\]#|]", r"\\\g<0>", html.escape(text, quote=False))
