"""The teacher's rounds in the search: each goes to a training row that the current experience gets wrong."""

from collections.abc import Callable, Sequence

from evaluate.data.sample import Sample
from evaluate.models.lockstep import run
from evaluate.results import Outcome
from optimize.learning.protocol import Problem
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.empirical import FIRST_EXPERIENCE
from optimize.teacher.reflection import Case, Reflection

_WRONG = 0.5
_TRIES = 2
"""How many of the known failures a round tries, to find one that is still a failure."""


def _failed(problem: Problem, outcome: Outcome | None) -> bool:
    score = outcome.score(problem.evaluator.task.metric) if outcome else None
    return score is not None and score < _WRONG


def _case(problem: Problem, row: Sample, outcome: Outcome) -> Case:
    task = problem.evaluator.task
    scored = task.in_words(row, outcome.prediction), task.reference(row), outcome.score(task.metric) or 0
    return Case(row.id, row.images, row.instruction, outcome.rewrite, *scored, noun=task.noun)


def learn_from_failures(
    problem: Problem,
    leaderboard: Leaderboard,
    start: Candidate,
    advised: Callable[[str], Candidate],
    train: Sequence[Sample],
) -> list[Reflection]:
    """The paper's loop, with the answer, the reference and the score before the teacher."""
    teacher, known = problem.params.teacher(problem.teacher), leaderboard.outcomes[start]
    waiting = [row for row in train if _failed(problem, known.get(row.id))]
    experience, rounds = FIRST_EXPERIENCE, list[Reflection]()
    while waiting and len(rounds) < problem.params.rounds:
        outcomes = known
        if experience != FIRST_EXPERIENCE:
            current = advised(experience)
            if problem.calls_left() < _TRIES * problem.evaluator.most_calls([current.strategy]):
                break
            (outcomes,) = problem.evaluator.score([current.stand_in or current.strategy], waiting[:_TRIES])
        row = next((row for row in waiting[:_TRIES] if _failed(problem, outcomes[row.id])), None)
        del waiting[: waiting.index(row) + 1 if row else _TRIES]
        if row:
            case = _case(problem, row, outcomes[row.id])
            rounds.append(run(teacher.reflect(experience, case, problem.params.seed, len(rounds) + 1)))
            experience = rounds[-1].after
    return rounds


def improved_frames(problem: Problem, leaderboard: Leaderboard, train: Sequence[Sample], count: int) -> list[Candidate]:
    """The teacher's versions of the best frame, each for another row that it gets wrong."""
    teacher, known = problem.params.teacher(problem.teacher), leaderboard.outcomes[leaderboard.framed]
    template, keep = leaderboard.framed.strategy.prompt.template, not problem.params.frames
    proposed = []
    for number, row in enumerate([row for row in train if _failed(problem, known.get(row.id))][:count], 1):
        reflection = run(
            teacher.improve_frame(template, _case(problem, row, known[row.id]), [problem.params.seed, number], keep)
        )
        strategy = problem.framing("", reflection.after).strategy
        proposed.append(Candidate(f"teacher's frame {number}", "frame", strategy, reflection=reflection))
    return proposed
