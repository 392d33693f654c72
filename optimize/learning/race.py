"""Scores candidates on the same growing set of rows, and drops the clear losers on the way."""

from collections.abc import Sequence

from evaluate.data.sample import Sample
from evaluate.results import compare
from evaluate.statistics import MIN_GROUPS
from optimize.learning.board import Board, Candidate

FIRST_ROWS = 24
_CLEAR = 1.3
"""Standard errors behind the leader. A candidate as good as the leader is that far behind one time in ten."""
_CLEAR_ON_FEW = 2.5
"""On a few photos, the error itself is a rough guess."""


def race(
    board: Board, candidates: Sequence[Candidate], rows: Sequence[Sample], share: float, places: int | None = None
) -> list[Candidate]:
    """The survivors, best first. It spends at most that share of the calls left.

    With `places`, it picks a team: at most so many go on after the first lap, and the best two always do, since a
    weaker rewriter still makes a useful second opinion.
    """
    alive, done, kept = list(candidates), 0, int(board.calls_left() * (1 - share))
    while done < len(rows) and (len(alive) > 1 or places):
        lap = rows[done : done + max(FIRST_ROWS, done)]
        scored = board.score(alive, lap, kept)
        done += len(scored)
        alive = board.ordered(alive)
        if len(scored) < len(lap) or done == len(rows):
            break
        errors = _CLEAR if len({row.group for row in rows[:done]}) >= MIN_GROUPS else _CLEAR_ON_FEW
        safe = alive[: 2 if places else 1]
        going_on = [c for c in alive if c in safe or not _is_behind(board, c, alive[0], rows[:done], errors)][:places]
        _note_dropped(board, [c for c in alive if c not in going_on], done)
        alive = going_on
    return alive


def challenge(
    board: Board, holder: Candidate, challengers: Sequence[Candidate], rows: Sequence[Sample], share: float
) -> list[Candidate]:
    """The challengers that stay ahead of a candidate whose rows are scored, lap after lap."""
    alive, done, kept = list(challengers), 0, int(board.calls_left() * (1 - share))
    rows = [row for row in rows if row.id in board.outcomes[holder]]
    while done < len(rows) and alive:
        lap = rows[done : done + max(FIRST_ROWS, done)]
        if len(board.score(alive, lap, kept)) < len(lap):
            board.notes |= dict.fromkeys(alive, "the budget ran out")
            return []
        done += len(lap)
        ahead = [c for c in alive if c not in board.broken and _is_behind(board, holder, c, rows[:done], 0)]
        _note_dropped(board, [c for c in alive if c not in ahead], done)
        alive = ahead
    return alive if done else []


def _is_behind(board: Board, one: Candidate, other: Candidate, rows: Sequence[Sample], errors: float) -> bool:
    targets = [row for row in rows if board.is_target(row)]
    lead = compare(board.outcomes[other], board.outcomes[one], targets, board.bench.task.metric)
    ranks = [board.standing(candidate, rows).rank or 0 for candidate in (other, one)]
    return lead is not None and ranks[0] - ranks[1] > errors * lead.error


def _note_dropped(board: Board, dropped: Sequence[Candidate], rows: int) -> None:
    for candidate in dropped:
        board.notes.setdefault(candidate, f"dropped after {rows} rows")
