"""Scores candidates on the same growing set of rows, and stops when more rows cannot change the choice."""

from collections.abc import Callable, Sequence

from evaluate.data.sample import Sample
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.selection.margins import Margin, luck_of_the_best

FIRST_ROWS = 24
_LONGEST_LAP = 96
_DROPPED_BY_LUCK = 0.1
"""How often a lap may drop a candidate that is better than all the others."""
_NEGLIGIBLE = 0.01
_BEYOND_DOUBT = 2.0
"""The standard deviations, beyond those that the gate asks for, at which a lead needs no more rows."""

Survivors = Callable[[list[Candidate], Sequence[Sample]], list[Candidate]]
"""Given the candidates of a lap and all the rows so far, those that go on."""
Settled = Callable[[list[Candidate], Sequence[Sample]], bool]
"""Given the survivors and all the rows so far, whether the race is over."""


def _laps(
    leaderboard: Leaderboard,
    alive: list[Candidate],
    rows: Sequence[Sample],
    share: float,
    survivors: Survivors,
    settled: Settled = lambda alive, so_far: False,
    first: int = FIRST_ROWS,
) -> tuple[list[Candidate], int]:
    """Who is left, after how many rows. Laps grow, until the race is settled or the share of the calls is spent."""
    done, kept = 0, int(leaderboard.calls_left() * (1 - share))
    while done < len(rows) and alive and not settled(alive, rows[:done]):
        lap = rows[done : done + min(_LONGEST_LAP, max(first, done))]
        scored = len(leaderboard.score(alive, lap, kept))
        done += scored
        if scored < len(lap):
            break
        going_on = survivors(alive, rows[:done])
        leaderboard.add([one for one in alive if one not in going_on], f"dropped after {done} rows")
        alive = going_on
    return alive, done


def _in_reach_of_the_leader(
    leaderboard: Leaderboard, ranked: list[Candidate], so_far: Sequence[Sample], seen: float, per_call: float = 0.0
) -> list[Candidate]:
    """The leader, and those that the remaining rows could still put ahead of it. `seen` is the share of the rows."""
    luck = luck_of_the_best(max(1, len(ranked) - 1), _DROPPED_BY_LUCK)
    at_best = {one: leaderboard.margin(one, ranked[0], so_far, per_call).at_best(luck, seen) for one in ranked[1:]}
    return [ranked[0], *(one for one, margin in at_best.items() if _is_worth_its_calls(margin))]


def _is_worth_its_calls(at_best: Margin) -> bool:
    """Not if its lead would be a trifle, or too small for all the rows to tell it from luck."""
    return at_best.value > _NEGLIGIBLE and at_best.exceeds(0.5)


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
            return ranked[:places]
        near = _in_reach_of_the_leader(leaderboard, ranked, so_far, len(so_far) / len(rows))
        return [one for one in ranked if one in near or (places and one in ranked[:2])][:places]

    def settled(alive: list[Candidate], so_far: Sequence[Sample]) -> bool:
        return len(alive) == 1 and not (places and not so_far)  # a team of one still has to show that it works

    alive, _ = _laps(leaderboard, list(candidates), rows, share, near_the_leader, settled)
    return leaderboard.ordered(alive) if len(alive) > 1 else alive


def challenge(
    leaderboard: Leaderboard, holder: Candidate, challengers: Sequence[Candidate], rows: Sequence[Sample], share: float
) -> list[Candidate]:
    """The challengers that end ahead of a candidate whose rows are scored.

    One leaves early when the remaining rows could no longer put it ahead.
    """

    def may_end_ahead(one: Candidate, so_far: Sequence[Sample]) -> bool:
        margin = leaderboard.margin(one, holder, so_far)
        if len(so_far) == len(rows):
            return margin.exceeds(0)
        at_best = margin.at_best(luck_of_the_best(1, _DROPPED_BY_LUCK), len(so_far) / len(rows))
        return _is_worth_its_calls(at_best)

    def ahead(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        return [one for one in alive if one not in leaderboard.broken and may_end_ahead(one, so_far)]

    rows = [row for row in rows if row.id in leaderboard.outcomes[holder]]
    alive, done = _laps(leaderboard, list(challengers), rows, share, ahead)
    if rows and done == len(rows):
        return alive
    leaderboard.add(alive, "the budget ran out")
    return []


def final(
    leaderboard: Leaderboard, finalists: Sequence[Candidate], rows: Sequence[Sample], per_call: float
) -> tuple[list[Candidate], int]:
    """The finalists that go to the gate, and how many of the rows they were scored on. The frame has scored them all.

    One leaves when the remaining rows could take it neither through the gate nor past the leader. The race ends
    early when one is left, whose lead over the frame and any incumbent is beyond doubt.
    """
    luck = luck_of_the_best(1, _DROPPED_BY_LUCK)
    holders = [one for one in (leaderboard.base, leaderboard.incumbent) if one]

    def may_pass(one: Candidate, so_far: Sequence[Sample]) -> bool:
        margin = leaderboard.margin(one, leaderboard.base, so_far, per_call)
        return margin.at_best(luck, len(so_far) / len(rows)).exceeds(leaderboard.lead_to_pass())

    def hopeful(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        if len(so_far) == len(rows):
            return alive
        passing = [one for one in alive if one not in leaderboard.broken and may_pass(one, so_far)]
        if not passing:
            return []
        ranked = leaderboard.ordered(passing, per_call)
        return _in_reach_of_the_leader(leaderboard, ranked, so_far, len(so_far) / len(rows), per_call)

    def settled(alive: list[Candidate], so_far: Sequence[Sample]) -> bool:
        if len(alive) > 1 or len(so_far) < _LONGEST_LAP:
            return False
        needed = leaderboard.lead_to_pass() + _BEYOND_DOUBT
        return all(leaderboard.margin(alive[0], holder, so_far, per_call).exceeds(needed) for holder in holders)

    return _laps(leaderboard, list(finalists), rows, 1, hopeful, settled, first=2 * FIRST_ROWS)
