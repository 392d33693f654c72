"""What a second model buys: the score against its added cost, for each rule on when to call it."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.protocol import Tariff
from evaluate.results import compare, described, scored
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.protocol import SECOND_MODEL


def trade_off(leaderboard: Leaderboard, candidates: Sequence[Candidate]) -> dict[str, Any]:
    """For summary.json: the frame and the candidates, cheapest first, on the target rows that all were scored on."""
    entrants = [leaderboard.base, *(one for one in candidates if one not in leaderboard.broken)]
    targets = [row for row in leaderboard.rows if leaderboard.is_target(row)]
    rows = scored(targets, *(leaderboard.outcomes[one] for one in entrants))
    tariff = leaderboard.evaluator.helpers[SECOND_MODEL].info().tariff
    points = [_point(leaderboard, one, rows, tariff) for one in entrants] if rows else []
    return {"rows": len(rows), "points": sorted(points, key=lambda point: point["calls"])}


def _point(leaderboard: Leaderboard, candidate: Candidate, rows: Sequence[Sample], tariff: Tariff) -> dict[str, Any]:
    """The costs are for one row. `calls`, `tokens` and `money` are the second model's, and `seconds` both models'."""
    outcomes, framed = leaderboard.outcomes[candidate], leaderboard.outcomes[leaderboard.base]
    steps = [step for row in rows for step in outcomes[row.id].steps]
    usages = [step.usage for step in steps if step.role == SECOND_MODEL]
    lead = compare(outcomes, framed, rows, leaderboard.evaluator.task.metric)
    plain_seconds = fmean(sum(step.usage.seconds for step in framed[row.id].steps) for row in rows)
    return {
        "name": candidate.name,
        "score": leaderboard.mean(candidate, rows),
        "gain": described(lead) if lead and candidate is not leaderboard.base else None,
        "calls": len(usages) / len(rows),
        "tokens": sum(usage.prompt_tokens + usage.completion_tokens for usage in usages) / len(rows),
        "money": sum(map(tariff.money, usages)) / len(rows),
        "seconds": max(0.0, sum(step.usage.seconds for step in steps) / len(rows) - plain_seconds),
    }
