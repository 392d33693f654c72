"""Finds out early whether the student only has to be shown the users' labels.

A frame says how to word the answer. For a student that picks from a list, the list says that already, and the race
between the frames would take more calls than the lessons do.
"""

from collections.abc import Sequence
from statistics import fmean

from evaluate.kinds import ALL_BUT_ALWAYS
from evaluate.results import RIGHT, scored
from optimize.learning.protocol import Problem
from optimize.lessons.finding.labels import LabelSet
from optimize.lessons.judging.trials import Trials
from optimize.selection.leaderboard import FIRST_ROWS, Leaderboard
from optimize.strategies.parts.lessons import Lessons

_SHARE_OF_CALLS = 0.5
"""Under a budget in which this check would take more, the frames come first."""


def lists_are_enough(problem: Problem, leaderboard: Leaderboard, label_sets: Sequence[LabelSet]) -> bool:
    """Whether every request has a list, and the student picks from it, mostly rightly, in the user's own prompt."""
    label_set_of = {name: one for one in label_sets if one.is_one_instruction for name in one.labels}
    if problem.evaluator.student.info().small or any(row.id not in label_set_of for row in leaderboard.rows):
        return False
    rows = leaderboard.rows[:FIRST_ROWS]
    if len(rows) > _SHARE_OF_CALLS * problem.calls_left():
        return False

    trials = Trials(problem.evaluator, leaderboard.direct.strategy.prompt, rows, {}, label_sets, problem.calls_left)
    lists = Lessons(lessons=tuple(one.lesson for one in label_sets), way="matching")
    (outcomes,) = trials.score([(lists, rows)])
    answered = scored(rows, outcomes)
    answers = {row.id: problem.evaluator.task.answer_in(outcomes[row.id].prediction) for row in answered}
    on_the_list = sum(label_set_of[name].named(answer) is not None for name, answer in answers.items())
    if not answered or on_the_list < ALL_BUT_ALWAYS * len(rows):
        return False
    return fmean(trials.scales.score(outcomes[row.id]) for row in answered) > RIGHT
