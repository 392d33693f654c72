"""Scores candidates on the same growing set of rows, and drops the clear losers on the way."""

from collections.abc import Callable, Sequence

from evaluate.data.sample import Sample
from evaluate.results import compare
from evaluate.statistics import MIN_GROUPS
from optimize.selection.leaderboard import Candidate, Leaderboard

FIRST_ROWS = 24
_CLEAR = 1.3
"""Standard errors behind the leader. A candidate as good as the leader is that far behind one time in ten."""
_CLEAR_ON_FEW = 2.5
"""On a few photos, the error itself is a rough guess."""

Survivors = Callable[[list[Candidate], Sequence[Sample]], list[Candidate]]
"""Given the candidates of a lap and all the rows so far, those that go on."""


def _laps(
    leaderboard: Leaderboard,
    alive: list[Candidate],
    rows: Sequence[Sample],
    share: float,
    survivors: Survivors,
    fewest: int,
) -> tuple[list[Candidate], int]:
    """Who is left, after how many rows. Laps double, until fewer than `fewest` are left or the share is spent."""
    done, kept = 0, int(leaderboard.calls_left() * (1 - share))
    while done < len(rows) and len(alive) >= fewest:
        lap = rows[done : done + max(FIRST_ROWS, done)]
        scored = len(leaderboard.score(alive, lap, kept))
        done += scored
        if scored < len(lap):
            break
        going_on = survivors(alive, rows[:done])
        leaderboard.add([one for one in alive if one not in going_on], f"dropped after {done} rows")
        alive = going_on
    return alive, done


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

    def near_the_leader(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        ranked = leaderboard.ordered(alive)
        if len(so_far) == len(rows):
            return ranked
        errors = _CLEAR if len({row.group for row in so_far}) >= MIN_GROUPS else _CLEAR_ON_FEW
        safe = ranked[: 2 if places else 1]
        return [c for c in ranked if c in safe or not _is_behind(leaderboard, c, ranked[0], so_far, errors)][:places]

    alive, _ = _laps(leaderboard, list(candidates), rows, share, near_the_leader, fewest=1 if places else 2)
    return leaderboard.ordered(alive) if len(alive) > 1 else alive


def challenge(
    leaderboard: Leaderboard, holder: Candidate, challengers: Sequence[Candidate], rows: Sequence[Sample], share: float
) -> list[Candidate]:
    """The challengers that stay ahead of a candidate whose rows are scored, lap after lap."""

    def ahead(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        return [c for c in alive if c not in leaderboard.broken and _is_behind(leaderboard, holder, c, so_far, 0)]

    rows = [row for row in rows if row.id in leaderboard.outcomes[holder]]
    alive, done = _laps(leaderboard, list(challengers), rows, share, ahead, fewest=1)
    if rows and done == len(rows):
        return alive
    leaderboard.add(alive, "the budget ran out")
    return []


def _is_behind(
    leaderboard: Leaderboard, one: Candidate, other: Candidate, rows: Sequence[Sample], errors: float
) -> bool:
    targets = [row for row in rows if leaderboard.is_target(row)]
    lead = compare(leaderboard.outcomes[other], leaderboard.outcomes[one], targets, leaderboard.evaluator.task.metric)
    ours, theirs = (leaderboard.standing(candidate, rows).net_score or 0 for candidate in (one, other))
    return lead is not None and theirs - ours > errors * lead.error
