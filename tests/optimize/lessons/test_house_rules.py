import re

import numpy as np
import pytest

from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.search import Search
from optimize.lessons.drafting.edits import objection
from optimize.lessons.judging.evidence import sign_test
from optimize.scoring import Evaluator
from optimize.strategies.composed import lessons_in, lessons_of
from optimize.strategies.parts.lessons import Lesson
from optimize.teacher.cases import Case
from tests.jargon import rows_of
from tests.scripted import problem_of
from tests.shop import RULES, foreman, inspector, write_parts

pytestmark = pytest.mark.slow

IDLE = "Look at the edges with care."


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return rows_of(write_parts(tmp_path_factory.mktemp("parts")))


def learn(rows, student, teacher, **params):
    """With the calls that a run would plan."""
    problem = problem_of(rows, student, teacher, frames=(), **params)
    budget = Search().needs(problem.params, problem.train, problem.validation).student
    return Search().learn(problem_of(rows, student, teacher, budget, frames=(), **params))


def rules_in(findings):
    return {lesson.text for lesson in lessons_of(findings.selected.strategy) if not lesson.labels}


def test_every_true_rule_is_kept_although_the_classes_are_unequal_and_no_false_or_idle_one_is(parts):
    findings = learn(parts, inspector(), foreman(IDLE, "A part with dent counts as OK."))
    assert rules_in(findings) == RULES
    test = [row for row in parts if row.split == "test"]
    (outcomes,) = Evaluator(Vqa(), inspector()).score([findings.selected.strategy], test)
    assert summarise(outcomes, test, Vqa())["general"]["score"] > 0.95
    assert not lessons_in(findings.selected.strategy).matching("Translate the label on this part.")
    assert findings.pasteable


def test_the_teacher_sees_both_sides_of_a_confusion_and_answers_that_had_the_lessons_so_far(parts):
    teacher = foreman()
    findings = learn(parts, inspector(slips=0), teacher)
    for text in (request.turns[0].text for request in teacher.requests):
        pair = re.search(r'mixes up "(\w+)" and "(\w+)"', text).groups()
        assert set(re.findall(r'Right answer: "(\w+)"', text)) == set(pair)
    assert rules_in(findings) == RULES
    assert max(one.round for one in findings.reflections) < 3, "nothing is left to show once the rules are in place"


def test_of_two_rules_that_say_the_same_one_stays(parts):
    findings = learn(parts, inspector(slips=0), foreman("Any part with rust counts as Scrap."))
    assert sum("rust" in text for text in rules_in(findings)) == 1


def test_an_idle_lesson_does_not_pass_on_the_students_slips(parts):
    rows, once = parts[:240], {"rounds": 1, "search": {"max_calls_per_request": 1}}
    passed = [IDLE in rules_in(learn(rows, inspector(0.25, seed), foreman(IDLE), **once)) for seed in range(20)]
    assert sum(passed) <= 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Hairline cracks count as Rework.", ""),
        ("Photo 2 is Rework.", "is about one row"),
        ("The first photo shows Rework.", "is about one row"),
        ("Part 4711 is Rework.", "is about one row"),
    ],
)
def test_a_house_rule_may_name_a_label_but_not_tie_it_to_one_row(text, reason):
    cases = [Case("1", (), "Grade part 4711.", "", "OK", "Rework"), Case("2", (), "Grade part 12.", "", "OK", "OK")]
    assert objection(Lesson(text=text, when="grade", longest=5), cases, {"OK", "Rework"}) == reason


def test_the_sign_test_is_the_binomial_one_for_whole_rows_and_counts_graded_gains():
    from scipy.stats import binomtest

    assert sign_test(np.array([1.0] * 13 + [-1.0] * 2 + [0.0] * 80)) == pytest.approx(
        binomtest(13, 15, alternative="greater").pvalue
    )
    assert sign_test(np.full(10, 0.1)) == pytest.approx(0.5**10)
