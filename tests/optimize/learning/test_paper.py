import pytest

from evaluate.errors import UserError
from evaluate.models import Failure
from evaluate.results import Outcome
from evaluate.statistics import ratio
from evaluate.tasks.protocol import LabelMeasure
from optimize.learning.paper import Paper, averaged, chain
from optimize.strategies.direct import Prompt
from optimize.strategies.empirical import Empirical
from tests.scripted import ADVICE, Scripted, problem_of, replying, teacher_of, world_student


def test_each_round_rewrites_under_the_last_experience_and_replaces_it(rows):
    samples = [row for row in rows if row.ambiguous][::2][:3]
    texts = [f"Rewrite the request, version {letter}." for letter in "abc"]
    student = replying("first", "second", "third")
    teacher = replying(*texts)
    rounds = chain(Empirical(prompt=Prompt(template="{instruction}")), student, teacher_of(teacher), samples, 0)
    assert [one.after for one in rounds] == texts
    befores = ["Repeat the question.", *texts[:2]]
    for sample, before, rewrite, asked, told in zip(
        samples, befores, ["first", "second", "third"], student.requests, teacher.requests, strict=True
    ):
        assert (asked.turns[0].text, asked.images) == (f"{before} {sample.instruction}", sample.images)
        assert told.images == sample.images
        assert all(part in told.turns[0].text for part in (before, sample.instruction, rewrite))
        assert sample.target[0] not in told.turns[0].text


def test_a_useful_experience_is_selected_and_each_seed_is_in_the_table(rows):
    problem = problem_of(rows, world_student(), seeds=2)
    findings = Paper().learn(problem)
    assert findings.selected.strategy.experience == ADVICE
    assert len(findings.leaderboard.candidates) == 4 + 1 + 2 * 3
    assert all(len({one.sample_id for one in findings.reflections if one.chain == seed}) == 3 for seed in (0, 1))
    assert findings.details["seeds"]["ambiguous"]["scores"] == [1, 1]
    assert (
        problem.evaluator.student.tally().calls
        <= Paper().needs(problem.params, problem.train, problem.validation).student
    )


def test_the_teacher_sees_train_only_and_the_student_no_test_row(rows):
    student = world_student()
    teacher = world_student()
    Paper().learn(problem_of(rows, student, teacher))
    split = {row.images[0].digest: row.split for row in rows}
    assert {split[image.digest] for request in teacher.requests for image in request.images} == {"train"}
    assert {split[request.images[0].digest] for request in student.requests} == {"train", "validation"}


def test_an_experience_that_only_ties_is_not_frozen(rows):
    findings = Paper().learn(problem_of(rows, replying("yes")))
    assert findings.selected is findings.leaderboard.framed is findings.leaderboard.direct


def test_a_gain_that_costs_as_much_on_general_rows_is_not_frozen(rows):
    world = world_student().script

    def script(request):
        return "wrong" if "Original question: What" in request.turns[-1].text else world(request)

    findings = Paper().learn(problem_of(rows, Scripted(script)))
    best = findings.leaderboard.standing(findings.leaderboard.candidates[-1])
    assert (best["target"], best["general"], best["rank"]) == (1, 0, 0)
    assert findings.selected.kind == "direct"


def test_a_better_frame_wins_and_every_candidate_keeps_the_system_text(rows):
    right = {row.images: row.target[0] for row in rows}
    student = Scripted(lambda request: right[request.images] if "Short answer" in request.turns[-1].text else "wrong")
    findings = Paper().learn(problem_of(rows, student, prompt=Prompt(system="Be kind.", template="{instruction}")))
    assert findings.leaderboard.framed.name == "frame 1"
    assert {request.turns[0].text for request in student.requests} == {"Be kind."}


def test_a_candidate_that_overflows_is_dropped_but_an_outage_stops_the_run(rows):
    world = world_student().script

    def failing(kind):
        return Scripted(lambda r: Failure(kind, "no") if "Clarified" in r.turns[-1].text else world(r))

    findings = Paper().learn(problem_of(rows, failing("context")))
    assert findings.selected.kind == "direct"
    assert "rows failed" in findings.leaderboard.notes[findings.leaderboard.candidates[-1]]
    with pytest.raises(UserError, match="max_failed_share"):
        Paper().learn(problem_of(rows, failing("unavailable")))


def test_the_mean_over_seeds_of_macro_f1_is_the_mean_of_their_macro_f1():
    def seed(*given):
        pairs = zip("aab", given, strict=True)
        return {str(at): Outcome(measures={"f1": LabelMeasure.of(*pair)}) for at, pair in enumerate(pairs)}

    mean = averaged([seed(*"aab"), seed(*"aaa")])
    assert ratio([outcome.measures["f1"] for outcome in mean.values()]) == pytest.approx((1 + 0.4) / 2)
