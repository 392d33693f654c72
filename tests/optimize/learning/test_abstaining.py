import random
from dataclasses import replace

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.declining import Abstention
from evaluate.models import Abilities, Reply
from evaluate.models.lockstep import CallFailed
from evaluate.results import Decision, Step, summarise
from evaluate.tasks.rescoring import with_abstention
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.learning.abstaining import Answered, Rated, _fit, lowest_safe_threshold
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
    spent, test = problem.evaluator.student.tally().calls, [row for row in rows if row.split == "test"]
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
    strategy = Composed(prompt=Prompt(template="{instruction}"), parts=(Decliner(right={"#bias": 3}, **fields),))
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


def test_an_unsure_answer_to_a_clear_question_stands_where_only_rewritten_ones_had_no_answer(unsure):
    blank = Decliner()

    def features(*steps):
        return blank.features("what is it", Decision("cup", probability=0.4), [Step(name, "cup") for name in steps])

    clear, rewritten = features("answer"), features("rewrite", "answer")
    answers = [Answered(row, clear, 1.0, 0.0) for row in unsure[:12]]
    answers += [Answered(row, rewritten, 0.0, 1.0) for row in unsure[12:36]]
    decliner = _fit(blank, answers)
    assert (decliner.should_decline(clear), decliner.should_decline(rewritten)) == (False, True)
