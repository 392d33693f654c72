"""The candidates' order and columns, for the report and for MLflow. A candidate is given as in summary.json."""

from collections.abc import Sequence
from typing import Any

_KINDS = {"direct": "your prompt", "frame": "an answer frame", "incumbent": "the starting experience"}
_SCORES = ("target", "general", "rank")


def in_order(candidates: Sequence[dict[str, Any]], selected: str | None) -> list[dict[str, Any]]:
    """The winner, then those scored on as many rows, best first, then those scored on ever fewer.

    A score from a few rows is not comparable with one from all, however high it is.
    """
    enough = max((one["rows"] for one in candidates if selected in (None, one["name"])), default=0)

    def key(one: dict[str, Any]) -> tuple[bool, int, float]:
        return one["name"] != selected, -min(one["rows"], enough), -one.get("rank", -1.0)

    return sorted(candidates, key=key)


def columns(any_ambiguous: bool) -> dict[str, str]:
    """The heading of each figure."""
    if not any_ambiguous:
        return {"target": "score", "rows": "rows scored", "calls": "calls per row"}
    scores = {"target": "ambiguous score", "general": "general score"}
    return {**scores, "rows": "rows scored", "calls": "calls per ambiguous row"}


def rounded(figure: str, value: float) -> float:
    """Scores are in points."""
    return round(100 * value if figure in _SCORES else value, 1)


def outcome(kind: str, note: str, selected: bool) -> str:
    """What it is, and what became of it."""
    parts = ["★ selected" if selected else "", _KINDS.get(kind, ""), note]
    return "; ".join(filter(None, parts))
