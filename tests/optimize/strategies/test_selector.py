import math
import re
from dataclasses import replace

import pytest

from evaluate.models import Abilities, Reply
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed
from optimize.strategies.formats import read_strategy, write_strategy
from optimize.strategies.parts.choosers import Selector, kind_of
from optimize.strategies.parts.gates import VaguenessGate
from optimize.strategies.protocol import Prompt
from tests.scripted import EVERYTHING, Scripted


@pytest.fixture
def asking_for_kinds(rows):
    """One vague wording asks for a colour, and the other for yes or no."""
    return [replace(row, target=("yes" if "doodad" in row.instruction else "red",)) for row in rows]


def student_that_names_the_thing(abilities):
    """To a vague wording, unless the frame says what kind of answer is wanted."""

    def script(request):
        last = request.turns[-1].text
        text = "Thing."
        probability = 0.4
        if "What colour is" in last or ("thingy" in last and "a color" in last):
            text = "Red."
            probability = 0.3
        elif re.search("doodad.*yes or no", last, re.DOTALL):
            text = "Yes."
            probability = 0.3
        return Reply(text, logprob=math.log(probability) if abilities.logprob else None)

    return Scripted(script, abilities)


@pytest.mark.parametrize("abilities", [EVERYTHING, Abilities()])
def test_in_a_stored_selector_an_answer_of_the_right_kind_wins_over_a_likelier_one(asking_for_kinds, abilities):
    gate = VaguenessGate(weights={"thingy": 1, "doodad": 1})
    weights = {"colour": {"thingy": 5}, "yes or no": {"doodad": 5}, "other": {}}
    frames = {"colour": "{instruction} Name a color.", "yes or no": "{instruction} Say yes or no."}
    selector = Selector(kind_frames=frames, weights=weights, by_probability=abilities.logprob)
    stored = write_strategy(Composed(prompt=Prompt(template="{instruction}"), parts=(gate, selector)))
    evaluator = Evaluator(Vqa(), student_that_names_the_thing(abilities))
    scores = summarise(evaluator.score([read_strategy(stored)], asking_for_kinds)[0], asking_for_kinds, Vqa())
    assert [(one["score"], one["calls_per_row"]) for one in scores.values()] == [(1, 2), (1, 1)]


def test_kinds():
    answers = ["Yes.", "No hat", "3", "Two.", "Black and white", "red bus", ""]
    assert list(map(kind_of, answers)) == ["yes or no", "other", "number", "number", "colour", "other", "other"]
