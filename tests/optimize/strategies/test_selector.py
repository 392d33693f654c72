import math
import re
from dataclasses import replace

import pytest

from evaluate.models import Abilities, Reply
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.protocol import Ablation
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.strategies.formats import read_strategy, write_strategy
from optimize.strategies.parts.choosers import Selector, kind_of
from tests.scripted import EVERYTHING, Scripted, problem_of


@pytest.fixture
def asking_for_kinds(rows):
    """One vague wording asks for a colour, and the other for yes or no."""
    return [replace(row, target=("yes" if "doodad" in row.instruction else "red",)) for row in rows]


def student_that_names_the_thing(abilities):
    """To a vague wording, unless the frame says what kind of answer is wanted."""

    def script(request):
        last = request.turns[-1].text
        text, probability = "Thing.", 0.4
        if "What colour is" in last or ("thingy" in last and "a color" in last):
            text, probability = "Red.", 0.3
        elif re.search("doodad.*yes or no", last, re.DOTALL):
            text, probability = "Yes.", 0.3
        return Reply(text, logprob=math.log(probability) if abilities.logprob else None)

    return Scripted(script, abilities)


@pytest.mark.parametrize("abilities", [EVERYTHING, Abilities()])
def test_an_answer_of_the_right_kind_wins_over_a_likelier_one(asking_for_kinds, abilities):
    student, test = student_that_names_the_thing(abilities), [row for row in asking_for_kinds if row.split == "test"]
    selected = Search().learn(problem_of(asking_for_kinds, student, ablation=Ablation(no_reflection=True))).selected
    strategy = read_strategy(write_strategy(selected.strategy))
    scores = summarise(Evaluator(Vqa(), student).score([strategy], test)[0], test, Vqa())
    assert (selected.name, strategy) == ("selector over 2 frames", selected.strategy)
    assert [(one["score"], one["calls_per_row"]) for one in scores.values()] == [(1, 2), (1, 1)]


@pytest.mark.parametrize("params", [{"frames": ()}, {"keep_style": True}])
def test_no_frame_for_a_kind_overrides_the_users_own_style(asking_for_kinds, params):
    findings = Search().learn(problem_of(asking_for_kinds, student_that_names_the_thing(EVERYTHING), **params))
    assert not [one for one in findings.leaderboard.candidates if one.name.startswith("selector")]


def test_references_of_one_kind_teach_nothing(rows):
    assert not Selector.can_learn_from([replace(row, target=row.target[0]) for row in rows])


def test_kinds():
    answers = ["Yes.", "No hat", "3", "Two.", "Black and white", "red bus", ""]
    assert list(map(kind_of, answers)) == ["yes or no", "other", "number", "number", "colour", "other", "other"]
