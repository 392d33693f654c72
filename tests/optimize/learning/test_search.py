from dataclasses import replace

import pytest

from evaluate.models import Abilities, HostedModel
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.learning.paper import Paper
from optimize.learning.proposals import example_changes
from optimize.learning.protocol import SearchLimits
from optimize.learning.search import Search
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from tests.scripted import (
    EVERYTHING,
    Endpoint,
    Scripted,
    problem_of,
    replying,
    world_endpoint,
    world_rows,
    world_student,
)


def on_test(findings, rows, student=None):
    test = [row for row in rows if row.split == "test"]
    return summarise(
        Evaluator(Vqa(), student or world_student()).score([findings.selected.strategy], test)[0], test, Vqa()
    )


def test_vague_rows_are_put_right_and_clear_ones_stay_right(rows):
    findings = Search().learn(problem_of(rows, world_student()))
    scores = on_test(findings, rows)
    assert (scores["ambiguous"]["score"], scores["general"]["score"]) == (1, 1)
    assert scores["ambiguous"]["calls_per_row"] == 2, "of equally good candidates, the cheapest"
    assert findings.leaderboard.outcomes[findings.selected].keys() == {row.id for row in rows if row.split != "test"}


@pytest.mark.parametrize(("abilities", "kind"), [(Abilities(), "direct"), (EVERYTHING, "learned")])
def test_a_rewriter_that_ruins_clear_requests_is_selected_only_where_a_sure_answer_stops_it(rows, abilities, kind):
    student = world_student(abilities)
    world = student.script

    def script(request):
        last = request.turns[-1].text
        return "Is it nice?" if "Rewrite" in last and "What colour is item" in last else world(request)

    student.script = script
    findings = Search().learn(problem_of(rows, student))
    general = on_test(findings, rows, student)["general"]
    assert (findings.selected.kind, general["score"], general["calls_per_row"]) == (kind, 1, 1)


def test_without_clear_labels_the_examples_are_the_general_ones(tmp_path):
    findings = Search().learn(problem_of(world_rows(tmp_path, clear_labels=False), world_student()))
    assert {pair for part in findings.selected.strategy.parts for pair in part.quoted} == set(Vqa.examples)


def test_examples_come_from_train_and_no_row_meets_its_own(rows):
    student = world_student()
    findings = Search().learn(problem_of(rows, student))
    train = {row.instruction for row in rows if row.split == "train"}
    parts = [part for one in findings.leaderboard.candidates for part in getattr(one.strategy, "parts", ())]
    quoted = {instruction for part in parts for instruction, _ in part.quoted}
    assert quoted
    assert quoted <= train
    own = {row.images[0].digest: row for row in rows if row.ambiguous}
    for request in student.requests:
        row = own[request.images[0].digest]
        assert row.split != "test"
        assert row.clear not in [turn.text for turn in request.turns if turn.role == "assistant"]


def test_a_student_that_rewriting_cannot_help_keeps_its_prompt(rows):
    assert Search().learn(problem_of(rows, replying("yes", abilities=Abilities()))).selected.kind == "direct"


def test_a_clear_loser_is_dropped_after_the_first_lap(rows):
    world = world_student().script
    findings = Search().learn(
        problem_of(rows, Scripted(lambda r: "no" if r.turns[-1].text.startswith("Q:") else world(r), EVERYTHING))
    )
    loser = next(one for one in findings.leaderboard.candidates if one.name == "frame 3")
    assert (
        len(findings.leaderboard.outcomes[loser])
        == 24
        < len(findings.leaderboard.outcomes[findings.leaderboard.framed])
    )


@pytest.mark.parametrize("method", [Search, Paper])
@pytest.mark.parametrize("budget", [48, 60, 130, 250, 400])
def test_the_budget_is_a_hard_cap_and_the_best_so_far_is_returned(rows, method, budget):
    student = world_student()
    findings = method().learn(problem_of(rows, student, budget=budget))
    assert len({request.key for request in student.requests}) <= budget
    assert findings.selected.kind == "learned" or budget < 400 or method is Paper


@pytest.mark.parametrize("limit", [1, 2, 3, 5])
def test_the_winner_keeps_to_the_calls_allowed_for_a_request(rows, limit):
    findings = Search().learn(problem_of(rows, world_student(), search=SearchLimits(max_calls_per_request=limit)))
    assert max(candidate.strategy.max_calls for candidate in findings.leaderboard.candidates) <= limit
    assert (findings.selected.kind == "learned") == (limit > 1)


def test_a_portable_search_keeps_to_plain_chat(rows):
    student = world_student()
    findings = Search().learn(problem_of(rows, student, search=SearchLimits(portable=True)))
    assert findings.selected.kind == "learned"
    assert not any(request.logprob or request.start or request.continuations for request in student.requests)


@pytest.mark.parametrize("extras", [True, False])
def test_a_hosted_student_is_used_for_what_it_can_really_do(rows, tmp_path, extras):
    with Endpoint(world_endpoint(extras)) as server:
        student = CachedModel(HostedModel(name="m", base_url=server.url), ReplyStore(tmp_path))
        findings = Search().learn(problem_of(rows, student, seeds=1))
        assert on_test(findings, rows, student)["ambiguous"]["score"] == 1
    assert findings.details["student_can"] == (["images", "logprob", "start"] if extras else ["images"])
    assert any("logprob" in candidate.strategy.needs for candidate in findings.leaderboard.candidates) == extras


def test_the_examples_of_the_experience_to_continue_from_stay_in_the_bank_and_any_that_leave_are_listed(rows):
    old = [
        Example(instruction=f"whatsit no{number}", clear=f"What colour is item {number}?") for number in range(100, 120)
    ]
    start = Composed(
        prompt=problem_of(rows, world_student()).params.prompt, parts=(FewShotRewriter(examples=old, nearest=3),)
    )
    findings = Search().learn(replace(problem_of(rows, world_student()), start=start))
    nearest = next(one for one in findings.leaderboard.candidates if one.name == "nearest examples")
    assert set(old) < set(nearest.strategy.parts[0].examples)
    assert findings.details["examples"] == {"added": [], "dropped": []}
    fewer = start.model_copy(update={"parts": (FewShotRewriter(examples=old[1:]),)})
    assert example_changes(start, fewer)["dropped"] == ["whatsit no100 -> What colour is item 100?"]
