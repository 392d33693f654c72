import re
from dataclasses import replace

import pytest

from evaluate.messages import Question
from evaluate.models import Abilities, Reply
from evaluate.models.protocol import Turn
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.protocol import Ablation
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.strategies.formats import read_strategy, write_strategy
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.protocol import Prompt
from tests.scripted import Scripted, problem_of, world_student

PROMPT = Prompt(template="{instruction}")
EARLIER = (Turn("user", "Is there a mug?"), Turn("assistant", "Yes."))


def as_follow_up(row):
    """It has the words of a clear question, so that only its earlier turns tell that it needs a rewrite."""
    number = re.findall(r"\d+", row.instruction)[0]
    if not row.ambiguous:
        return replace(row, instruction="What colour is it?", target=("plain",))
    history = (Turn("user", f"Is item {number} there?"), Turn("assistant", "Yes."))
    return replace(row, instruction="What colour is it?", history=history)


def script(request):
    """With the image in view, its rewrite strays."""
    last = request.turns[-1].text
    if "Rewrite" in last:
        item = re.findall(r"item \d+", last)
        return f"What colour is {item[0]}?" if item and not request.images else "Is it a nice photo?"
    return Reply("plain", logprob=-1) if "What colour is it?" in last else world_student().script(request)


def test_the_search_learns_to_rewrite_follow_ups_from_their_text_and_harms_nothing_else(rows):
    rows = list(map(as_follow_up, rows))
    student = Scripted(script, Abilities(logprob=True))
    strategy = Search().learn(problem_of(rows, student, ablation=Ablation(no_reflection=True))).selected.strategy
    stored = write_strategy(strategy)
    test = [row for row in rows if row.split == "test"]
    scores = summarise(Evaluator(Vqa(), student).score([read_strategy(stored)], test)[0], test, Vqa())
    assert (scores["ambiguous"]["score"], scores["general"]["score"]) == (1, 1)


@pytest.mark.parametrize(
    ("history", "broken", "frozen"), [(EARLIER, 6, "learned"), (EARLIER, 9, "direct"), ((), 6, "direct")]
)
def test_a_slight_lead_is_enough_for_follow_ups_alone(rows, history, broken, frozen):
    """Rewriting fixes 9 photos of 36, and breaks some. It leaves a clear question as it is."""
    rows = [replace(row, history=history) if row.ambiguous else row for row in rows]
    problem = problem_of(rows, Scripted(None))
    groups = list(dict.fromkeys(row.group for row in problem.leaderboard(problem.train + problem.validation).rows))
    fixed = groups[0::4]
    breaks = groups[1::4][:broken]

    def reply(request):
        last = request.turns[-1].text
        number = re.findall(r"\d+", last)[-1]
        row = next(row for row in rows if row.id == f"{number}-0")
        if "Rewrite" in last:
            return row.instruction if row.instruction in last else f"In clear words, item {number}?"
        is_right = row.instruction in last or row.group in (fixed if "In clear words" in last else breaks)
        return row.target[0] if is_right else "wrong"

    problem = problem_of(rows, Scripted(reply), ablation=Ablation(no_reflection=True))
    assert Search().learn(problem).selected.kind == frozen


def test_a_system_text_alone_makes_no_follow_up(rows):
    rows = [replace(row, history=(Turn("system", "Be kind."),)) for row in rows]
    student = world_student()
    strategy = Search().learn(problem_of(rows, student, ablation=Ablation(no_reflection=True))).selected.strategy
    assert [part.follow_ups_by_text for part in strategy.parts_of(FewShotRewriter)] == [False]
    assert all(request.images for request in student.requests)


@pytest.mark.parametrize(("history", "shown", "images"), [(EARLIER, "follow-up", 0), ((), "alone", 1)])
def test_each_kind_of_question_gets_examples_of_its_kind(rows, history, shown, images):
    examples = (
        Example(instruction="what shade", clear="alone"),
        Example(instruction="what shade", clear="follow-up", earlier="Earlier, the user: Is there a hat?\n"),
        Example(instruction="how many", clear="other"),
    )
    rewriter = FewShotRewriter(examples=examples, nearest=1, follow_ups_by_text=True)
    request = rewriter.request(Question("what shade", rows[0].images, history=history), PROMPT)
    assert (request.turns[1].text, len(request.images)) == (shown, images)
