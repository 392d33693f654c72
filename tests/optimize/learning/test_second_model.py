from dataclasses import replace

from evaluate.models import Abilities
from optimize.learning.protocol import Ablation
from optimize.learning.search import Search
from optimize.strategies.parts.gates import AgreementGate
from tests.scripted import Scripted, problem_of, world_student


def with_second_model(rows, student, second):
    problem = problem_of(rows, student, second_model=True, ablation=Ablation(no_reflection=True))
    return Search().learn(replace(problem, evaluator=problem.evaluator.with_second_model(second)))


def unable_to_rewrite(request):
    return "Is it nice?" if "Rewrite" in request.turns[-1].text else world_student().script(request)


def test_without_log_probabilities_a_student_is_unsure_where_two_frames_disagree(rows):
    def script(request):
        last = request.turns[-1].text
        return "no" if "thingy" in last and last.startswith("Question:") else unable_to_rewrite(request)

    findings = with_second_model(rows, Scripted(script, Abilities()), world_student())
    points = {one["name"]: (one["calls"], one["score"]) for one in findings.details["disambiguator"]["points"]}
    assert points["disambiguator where two frames disagree"] == (0.5, 0.5)
    assert points["disambiguator on each row"] == (1, 1)
    assert not findings.selected.strategy.parts_of(AgreementGate)


def test_a_second_model_that_the_general_examples_mislead_gets_the_users_own(rows):
    def script(request):
        shown = "What colour is item" in request.turns[1].text
        return world_student().script(request) if shown else "Is it nice?"

    findings = with_second_model(rows, Scripted(unable_to_rewrite, Abilities()), Scripted(script))
    assert findings.leaderboard.standing(findings.selected)["target"] == 1
