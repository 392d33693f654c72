"""Scores candidates on the same growing set of rows, and drops the clear losers on the way."""

from collections.abc import Callable, Sequence

from evaluate.data.sample import Sample
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.selection.margins import luck_of_the_best

FIRST_ROWS = 24
_DROPPED_BY_LUCK = 0.1
"""How often a lap may drop a candidate that is as good as all the others."""
_CHALLENGER_BEHIND = 1.0
"""Standard deviations. A challenger is scored at an extra cost, so it leaves sooner."""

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
        luck = luck_of_the_best(max(1, len(ranked) - 1), _DROPPED_BY_LUCK)
        safe = ranked[: 2 if places else 1]
        near = [one for one in ranked if one in safe or not leaderboard.margin(ranked[0], one, so_far).exceeds(luck)]
        return near[:places]

    alive, _ = _laps(leaderboard, list(candidates), rows, share, near_the_leader, fewest=1 if places else 2)
    return leaderboard.ordered(alive) if len(alive) > 1 else alive


def challenge(
    leaderboard: Leaderboard, holder: Candidate, challengers: Sequence[Candidate], rows: Sequence[Sample], share: float
) -> list[Candidate]:
    """The challengers that end ahead of a candidate whose rows are scored.

    One leaves early when it is well behind, or when it has scored just as the holder on every photo.
    """

    def ahead(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        least = 0.0 if len(so_far) == len(rows) else -_CHALLENGER_BEHIND
        sound = [one for one in alive if one not in leaderboard.broken]
        return [one for one in sound if leaderboard.margin(one, holder, so_far).exceeds(least)]

    rows = [row for row in rows if row.id in leaderboard.outcomes[holder]]
    alive, done = _laps(leaderboard, list(challengers), rows, share, ahead, fewest=1)
    if rows and done == len(rows):
        return alive
    leaderboard.add(alive, "the budget ran out")
    return []
