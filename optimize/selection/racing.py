"""Scores candidates on the same growing set of rows, and drops the clear losers on the way."""

from collections.abc import Sequence

from evaluate.data.sample import Sample
from evaluate.results import compare
from evaluate.statistics import MIN_GROUPS
from optimize.selection.leaderboard import Candidate, Leaderboard

FIRST_ROWS = 24
_CLEAR = 1.3
"""Standard errors behind the leader. A candidate as good as the leader is that far behind one time in ten."""
_CLEAR_ON_FEW = 2.5
"""On a few photos, the error itself is a rough guess."""


def race(
    leaderboard: Leaderboard,
    candidates: Sequence[Candidate],
    rows: Sequence[Sample],
    share: float,
    places: int | None = None,
) -> list[Candidate]:
    """The survivors, best first. It spends at most that share of the calls left.

    With `places`, it picks a team: at most so many go on after the first lap, and the best two always do, since a
    weaker rewriter still makes a useful second opinion.
    """
    alive, done, kept = list(candidates), 0, int(leaderboard.calls_left() * (1 - share))
    while done < len(rows) and (len(alive) > 1 or places):
        lap = rows[done : done + max(FIRST_ROWS, done)]
        scored = leaderboard.score(alive, lap, kept)
        done += len(scored)
        alive = leaderboard.ordered(alive)
        if len(scored) < len(lap) or done == len(rows):
            break
        errors = _CLEAR if len({row.group for row in rows[:done]}) >= MIN_GROUPS else _CLEAR_ON_FEW
        safe = alive[: 2 if places else 1]
        going_on = [c for c in alive if c in safe or not _is_behind(leaderboard, c, alive[0], rows[:done], errors)][
            :places
        ]
        _note_dropped(leaderboard, [c for c in alive if c not in going_on], done)
        alive = going_on
    return alive


def challenge(
    leaderboard: Leaderboard, holder: Candidate, challengers: Sequence[Candidate], rows: Sequence[Sample], share: float
) -> list[Candidate]:
    """The challengers that stay ahead of a candidate whose rows are scored, lap after lap."""
    alive, done, kept = list(challengers), 0, int(leaderboard.calls_left() * (1 - share))
    rows = [row for row in rows if row.id in leaderboard.outcomes[holder]]
    while done < len(rows) and alive:
        lap = rows[done : done + max(FIRST_ROWS, done)]
        if len(leaderboard.score(alive, lap, kept)) < len(lap):
            leaderboard.notes |= dict.fromkeys(alive, "the budget ran out")
            return []
        done += len(lap)
        ahead = [c for c in alive if c not in leaderboard.broken and _is_behind(leaderboard, holder, c, rows[:done], 0)]
        _note_dropped(leaderboard, [c for c in alive if c not in ahead], done)
        alive = ahead
    return alive if done else []


def _is_behind(
    leaderboard: Leaderboard, one: Candidate, other: Candidate, rows: Sequence[Sample], errors: float
) -> bool:
    targets = [row for row in rows if leaderboard.is_target(row)]
    lead = compare(leaderboard.outcomes[other], leaderboard.outcomes[one], targets, leaderboard.evaluator.task.metric)
    ranks = [leaderboard.standing(candidate, rows).rank or 0 for candidate in (other, one)]
    return lead is not None and ranks[0] - ranks[1] > errors * lead.error


def _note_dropped(leaderboard: Leaderboard, dropped: Sequence[Candidate], rows: int) -> None:
    for candidate in dropped:
        leaderboard.notes.setdefault(candidate, f"dropped after {rows} rows")
