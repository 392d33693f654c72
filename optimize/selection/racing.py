"""Scores candidates on the same growing set of rows, and stops when more rows cannot change the choice."""

from collections.abc import Callable, Sequence
from functools import partial

from evaluate.data.sample import Sample
from optimize.selection.leaderboard import Candidate, Leaderboard, dunnett_quantile

FIRST_ROWS = 24
_LONGEST_LAP = 96
_DROPPED_BY_LUCK = 0.1
"""How often a lap may drop a candidate that is better than all the others."""
_NEGLIGIBLE = 0.01
"""A candidate that could end ahead, but by no more than this, is not worth its calls."""
_BEYOND_DOUBT = 2.0
"""The standard deviations, beyond those that the gate asks for, at which a lead needs no more rows."""


def laps(
    leaderboard: Leaderboard,
    alive: list[Candidate],
    rows: Sequence[Sample],
    survivors: Callable[[list[Candidate], Sequence[Sample]], list[Candidate]],
    is_settled: Callable[[list[Candidate], Sequence[Sample]], bool] = lambda alive, so_far: len(alive) == 1,
    first: int = FIRST_ROWS,
    share: float = 1,
) -> tuple[list[Candidate], int]:
    """Who is left, after how many rows. Laps grow, until the race is settled or the share of the calls is spent.

    `survivors` and `is_settled` are given the candidates that are left, and all the rows so far.
    """
    done, kept = 0, int(leaderboard.calls_left() * (1 - share))
    while done < len(rows) and alive and not is_settled(alive, rows[:done]):
        lap = rows[done : done + min(_LONGEST_LAP, max(first, done))]
        scored = len(leaderboard.score(alive, lap, kept))
        done += scored
        if scored < len(lap):
            break
        going_on = survivors(alive, rows[:done])
        leaderboard.add([one for one in alive if one not in going_on], f"dropped after {done} rows")
        alive = going_on
    return alive, done


def _near_the_leader(
    leaderboard: Leaderboard, alive: list[Candidate], so_far: Sequence[Sample], rows: int, per_call: float = 0.0
) -> list[Candidate]:
    """The leader, and those that the rest of so many rows could still put ahead of it."""
    if len(so_far) == rows:
        return alive
    leader, *others = leaderboard.ordered(alive, per_call)
    luck = dunnett_quantile(max(1, len(others)), _DROPPED_BY_LUCK)
    seen = len(so_far) / rows
    at_best = {one: leaderboard.margin(one, leader, so_far, per_call).at_best(luck, seen) for one in others}
    # A lead that all the rows could not tell from luck is not worth them. One lap is too few to know that noise.
    least = 0.5 if len(so_far) > FIRST_ROWS else 0
    return [leader, *(one for one, lead in at_best.items() if lead.value > _NEGLIGIBLE and lead.exceeds(least))]


def race(leaderboard: Leaderboard, candidates: Sequence[Candidate], rows: Sequence[Sample], share: float) -> Candidate:
    """The winner. It spends at most that share of the calls left."""
    survivors = partial(_near_the_leader, leaderboard, rows=len(rows))
    alive, done = laps(leaderboard, list(candidates), rows, survivors, share=share)
    return leaderboard.best(alive) if done else alive[0]


def final(
    leaderboard: Leaderboard, finalists: Sequence[Candidate], rows: Sequence[Sample], per_call: float
) -> tuple[list[Candidate], int]:
    """The finalists that go to the gate, and how many of the rows they were scored on. The frame has scored them all.

    One leaves when the remaining rows could take it neither through the gate nor past the leader. The race ends
    early when one is left, whose lead over the frame and any incumbent is beyond doubt, if that saves a whole lap.
    """
    luck = dunnett_quantile(1, _DROPPED_BY_LUCK)
    holders = [one for one in (leaderboard.base, leaderboard.incumbent) if one]

    def may_pass(one: Candidate, so_far: Sequence[Sample]) -> bool:
        margin = leaderboard.margin(one, leaderboard.base, so_far, per_call)
        return margin.at_best(luck, len(so_far) / len(rows)).exceeds(leaderboard.lead_to_pass())

    def hopeful(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        if len(so_far) < len(rows):
            alive = [one for one in alive if one not in leaderboard.broken and may_pass(one, so_far)]
        return alive and _near_the_leader(leaderboard, alive, so_far, len(rows), per_call)

    def is_settled(alive: list[Candidate], so_far: Sequence[Sample]) -> bool:
        if len(alive) > 1 or min(len(so_far), len(rows) - len(so_far)) < _LONGEST_LAP:
            return False
        needed = leaderboard.lead_to_pass() + _BEYOND_DOUBT
        return all(leaderboard.margin(alive[0], holder, so_far, per_call).exceeds(needed) for holder in holders)

    return laps(leaderboard, list(finalists), rows, hopeful, is_settled, first=2 * FIRST_ROWS)
