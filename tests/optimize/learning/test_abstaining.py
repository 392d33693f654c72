import random
from dataclasses import replace

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.declining import Abstention
from evaluate.models import Abilities, Reply
from evaluate.models.lockstep import CallFailed
from evaluate.results import summarise
from evaluate.tasks.rescoring import with_abstention
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.learning.abstaining import Rated, lowest_safe_threshold, most_useful_threshold
from optimize.learning.protocol import Ablation, SearchLimits
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.few_shot import FewShotRewriter
from optimize.strategies.protocol import Prompt
from tests.scripted import problem_of, replying, world_student
from tests.unsure import unsure_student, write_rows


@pytest.fixture(scope="module")
def unsure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsure")
    return load(Vqa(), DataSpec(path=write_rows(folder)), 0, folder).samples


def learn(rows, student, terms, calls=1, **options):
    """The selected strategy, its measures on the test rows by kind, and the student calls that learning made."""
    limits = {"search": SearchLimits(max_calls_per_request=calls), "ablation": Ablation(no_reflection=True)}
    problem = problem_of(rows, student, abstention=terms, **limits, **options)
    task = with_abstention(Vqa(), terms)
    strategy = Search().learn(replace(problem, evaluator=replace(problem.evaluator, task=task))).selected.strategy
    spent = problem.evaluator.student.tally().calls
    test = [row for row in rows if row.split == "test"]
    scores = summarise(Evaluator(task, student).score([strategy], test)[0], test, task)
    return strategy, {kind: one["metrics"] for kind, one in scores.items()}, spent


def test_the_dearer_a_wrong_answer_the_fewer_are_given(unsure):
    found = [learn(unsure, unsure_student(), Abstention(wrong_cost=cost))[1]["general"] for cost in (0, 2, 200)]
    assert [one["answered"] for one in found] == pytest.approx([2 / 3, 1 / 3, 0], abs=0.03)
    assert found[0]["answers_unanswerable"] == 0
    assert found[1]["wrong_when_answered"] < 0.15


def test_a_few_rows_without_an_answer_are_enough_to_learn_from(unsure):
    few = [row for row in unsure if row.split != "test"][:18] + [row for row in unsure if row.split == "test"]
    assert learn(few, unsure_student(), Abstention())[1]["general"]["answers_unanswerable"] == 0


def test_no_frame_wins_by_giving_up(unsure):
    student = unsure_student()
    script = student.script
    student.script = lambda request: "I can't tell" if "brief" in request.turns[-1].text else script(request)
    scores = learn(unsure, student, Abstention(wrong_cost=2))[1]["general"]
    assert scores["answered"] == pytest.approx(1 / 3, abs=0.03)


def test_the_confidence_is_the_chance_of_being_right_and_not_the_models_probability(unsure):
    student = unsure_student()
    script = student.script
    student.script = lambda request: replace(script(request), logprob=script(request).logprob / 10)  # overconfident
    strategy = learn(unsure, student, Abstention(wrong_cost=1))[0]
    experience = Experience(task="vqa", strategy=strategy, needs=(), student={"name": "scripted"})
    answers = experience.answer_all([(unsure[0].images, f"item {number}") for number in (900, 901, 902)], student)
    assert [answer.confidence for answer in answers] == pytest.approx([0.95, 0.3, 0], abs=0.15)
    assert [answer.status for answer in answers] == ["answered", "declined", "declined"]


@pytest.mark.parametrize("frames", [Vqa().frames[1:], ()])
def test_without_probabilities_it_goes_by_agreement(unsure, frames):
    strategy, scores, _ = learn(unsure, unsure_student(logprob=False), Abstention(wrong_cost=1), 3, frames=frames)
    assert (strategy.needs, strategy.max_calls) == ({"images"}, 3)
    assert scores["general"]["wrong_when_answered"] == 0
    assert scores["general"]["answered"] > 0.3


@pytest.mark.parametrize("budget", [150, 400])
def test_it_keeps_to_the_budget_and_to_the_calls_for_a_request(unsure, budget):
    strategy, scores, spent = learn(unsure, unsure_student(logprob=False), Abstention(wrong_cost=1), 2, budget=budget)
    assert spent <= budget
    assert strategy.max_calls == 2
    assert scores["general"]["answered"] < 0.6


def test_it_follows_a_rewriter_and_holds_nothing_back_where_all_is_right(rows):
    strategy, scores, _ = learn(rows, world_student(), Abstention(max_error=0.3), calls=None)
    assert strategy.parts_of(FewShotRewriter)
    assert (strategy.parts[-1].threshold, strategy.parts[-1].within_limit) == (0, True)
    assert scores["ambiguous"]["accuracy"] == 1


def test_the_words_of_private_rows_are_not_frozen(unsure):
    rows = [replace(row, private=True, instruction=f"secret {row.instruction}") for row in unsure[:90]] + unsure[90:]
    assert "secret" not in learn(rows, unsure_student(), Abstention(wrong_cost=1))[0].model_dump_json()


def answer_of(student, **fields):
    decliner = Decliner(**{"right": {"#bias": 3}, **fields})
    strategy = Composed(prompt=Prompt(template="{instruction}"), parts=(decliner,))
    experience = Experience(task="vqa", strategy=strategy, needs=(), student={"name": "scripted"})
    return lambda row: experience.answer(row.images, "what", student)


@pytest.mark.parametrize("reply", ["I can't tell from this photo.", "", Reply("It is a", finish="length")])
def test_no_answer_from_the_student_becomes_the_users_reply(rows, reply):
    answer = answer_of(replying(reply, abilities=Abilities(logprob=True)), terms=Abstention(reply="Which?"))(rows[0])
    assert (answer.text, answer.status, answer.confidence) == ("Which?", "declined", 0)


def test_an_endpoint_that_drops_its_probabilities_fails_and_does_not_decline_everything(rows):
    with pytest.raises(CallFailed, match="log-probabilities"):
        answer_of(replying(Reply("cat"), abilities=Abilities(logprob=True)))(rows[0])


def drawn(rng, photos, per_photo, error_at):
    """The rows of a photo are all right or all wrong, which is the worst case for a bound."""
    answers = []
    for photo in range(photos):
        confidence = rng.random()
        answers += [Rated(confidence, float(rng.random() > error_at(confidence)), str(photo))] * per_photo
    return answers


def test_a_limit_that_no_threshold_meets_is_seldom_claimed():
    """Every threshold is just over the limit, so each gives luck another try."""
    rng = random.Random(0)
    claims = [lowest_safe_threshold(drawn(rng, 100, 4, lambda _: 0.301), 0.3) is not None for _ in range(200)]
    assert sum(claims) <= 10


def test_a_limit_within_reach_is_met_with_most_of_the_coverage_that_it_allows():
    rng = random.Random(0)
    thresholds = [lowest_safe_threshold(drawn(rng, 600, 1, lambda c: 1 - c), 0.3) for _ in range(10)]
    assert all(0.4 <= threshold < 0.65 for threshold in thresholds), "the error is 30% from 0.4 on"


def test_a_few_right_answers_prove_no_limit():
    assert lowest_safe_threshold([Rated(0.9, 1.0, str(number % 5)) for number in range(500)], 0.3) is None
    assert lowest_safe_threshold([Rated(0.9, 1.0, str(number)) for number in range(30)], 0.01) is None
    assert lowest_safe_threshold([], 0.3) is None


def test_the_threshold_rises_above_the_credit_only_as_far_as_questions_without_an_answer_make_it_pay():
    answerable = [Rated(0.2, 0.0, "a"), Rated(0.6, 1.0, "b"), Rated(0.7, 0.0, "c"), Rated(0.9, 1.0, "d")]
    assert most_useful_threshold(answerable, credit=0.25) == 0.25
    unanswerable = Rated(0.4, 0.0, "e", score_of_declining=1.0)
    assert most_useful_threshold([*answerable, unanswerable], credit=0.25) == 0.5


def test_with_probabilities_nothing_else_is_weighed(unsure):
    decliner = learn(unsure, unsure_student(), Abstention())[0].parts[-1]
    assert (decliner.right.keys(), decliner.unanswerable) == ({"#bias", "#log-odds"}, {})


def test_a_stored_decliner_still_weighs_the_words_and_the_chance_of_no_answer(rows):
    student = replying(Reply("cat", logprob=-0.1), abilities=Abilities(logprob=True))
    unsure = {"right": {"what": -10}, "threshold": 0.04}
    answer = answer_of(student, **unsure)(rows[0])
    assert (answer.status, answer.confidence) == ("answered", 0.0474)
    assert answer_of(student, **unsure, unanswerable={"#bias": 1})(rows[0]).status == "declined"
