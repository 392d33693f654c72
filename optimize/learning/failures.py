"""The teacher's rounds in the search: each goes to a training row that the current experience gets wrong."""

from collections.abc import Callable, Sequence

from evaluate.data.sample import Sample
from evaluate.models.lockstep import run
from evaluate.results import Outcome
from optimize.learning.board import Board, Candidate
from optimize.learning.reflection import Case, Reflection
from optimize.learning.study import Study
from optimize.strategies.empirical import FIRST_EXPERIENCE

_WRONG = 0.5
_TRIES = 2
"""How many of the known failures a round tries, to find one that is still a failure."""


def _failed(study: Study, outcome: Outcome | None) -> bool:
    score = outcome.score(study.bench.task.metric) if outcome else None
    return score is not None and score < _WRONG


def _case(study: Study, row: Sample, outcome: Outcome) -> Case:
    task = study.bench.task
    scored = task.in_words(row, outcome.prediction), task.reference(row), outcome.score(task.metric) or 0
    return Case(row.id, row.images, row.instruction, outcome.rewrite, *scored, noun=task.noun)


def learn_from_failures(
    study: Study, board: Board, start: Candidate, advised: Callable[[str], Candidate], train: Sequence[Sample]
) -> list[Reflection]:
    """The paper's loop, with the answer, the reference and the score before the teacher."""
    teacher, known = study.recipe.teacher(study.teacher), board.outcomes[start]
    waiting = [row for row in train if _failed(study, known.get(row.id))]
    experience, rounds = FIRST_EXPERIENCE, list[Reflection]()
    while waiting and len(rounds) < study.recipe.rounds:
        outcomes = known
        if experience != FIRST_EXPERIENCE:
            current = advised(experience)
            if study.calls_left() < _TRIES * study.bench.most_calls([current.strategy]):
                break
            (outcomes,) = study.bench.score([current.stand_in or current.strategy], waiting[:_TRIES])
        row = next((row for row in waiting[:_TRIES] if _failed(study, outcomes[row.id])), None)
        del waiting[: waiting.index(row) + 1 if row else _TRIES]
        if row:
            case = _case(study, row, outcomes[row.id])
            rounds.append(run(teacher.reflect(experience, case, study.recipe.seed, len(rounds) + 1)))
            experience = rounds[-1].after
    return rounds


def improved_frames(study: Study, board: Board, train: Sequence[Sample], count: int) -> list[Candidate]:
    """The teacher's versions of the best frame, each for another row that it gets wrong."""
    teacher, known = study.recipe.teacher(study.teacher), board.outcomes[board.framed]
    template, keep = board.framed.strategy.prompt.template, not study.recipe.frames
    proposed = []
    for number, row in enumerate([row for row in train if _failed(study, known.get(row.id))][:count], 1):
        reflection = run(
            teacher.improve_frame(template, _case(study, row, known[row.id]), [study.recipe.seed, number], keep)
        )
        strategy = study.framing("", reflection.after).strategy
        proposed.append(Candidate(f"teacher's frame {number}", "frame", strategy, reflection=reflection))
    return proposed
