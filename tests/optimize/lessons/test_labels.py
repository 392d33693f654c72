import random
from dataclasses import replace

import pytest

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import Reply
from evaluate.results import summarise
from evaluate.tasks.vqa import Vqa
from optimize.experience import Experience
from optimize.learning.search import Search
from optimize.lessons.finding.labels import held_out, label_lessons
from optimize.lessons.record import unlisted_references
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed, lessons_of
from optimize.strategies.parts.labels import Classifier
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.protocol import Prompt
from tests import shop
from tests.jargon import rows_of
from tests.scripted import Scripted, problem_of, replying
from tests.shop import LOCAL, shop_student, write_shop

pytestmark = pytest.mark.slow

OTHER_REQUESTS = [
    "Translate this sign into French.",
    "What colour is the car?",
    "Is there a plane in the sky above the old town, and if so, which airline does it belong to?",
]


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    return rows_of(write_shop(tmp_path_factory.mktemp("shop")))


def made(pairs):
    return [Sample(str(at), (), text, (answer,), group=str(at)) for at, (text, answer) in enumerate(pairs)]


def part_for(rows):
    return Lessons(lessons=[one.lesson for one in label_lessons(Vqa(), rows)])


def learn(rows, student, start=None, **params):
    problem = problem_of(rows, student, replying('{"edits": []}'), frames=(), **params)
    return Search().learn(replace(problem, start=start))


def score(strategy, rows, student):
    test = [row for row in rows if row.split == "test"]
    found = summarise(Evaluator(Vqa(), student).score([strategy], test)[0], test, Vqa())["general"]
    return found["score"], found["calls_per_row"]


def test_each_fixed_instruction_gets_its_own_labels_in_the_commonest_spelling_and_rare_ones_count():
    genders = [("gender", answer) for answer in ["Men", "Women", "women."] * 8 + ["Women", "Unisex"]]
    part = part_for(made(genders + [("Usage?", answer) for answer in ["Casual", "Formal"] * 10]))
    assert {lesson.text for lesson in part.lessons} == {
        'The answer to "gender" is one of: Men, Unisex, Women.',
        'The answer to "Usage?" is one of: Casual, Formal.',
    }
    assert [lesson.id for lesson in part.matching("usage")] == ["labels-usage"]
    assert not any(map(part.matching, [*OTHER_REQUESTS, "What gender is the cat?"]))


def test_two_questions_with_the_same_labels_stay_apart_where_one_photo_answers_them_differently():
    rng = random.Random(0)
    rows = made((text, rng.choice(["dent", "none"])) for text in ["front damage", "rear damage"] * 30)
    rows = [replace(row, group=str(at // 2)) for at, row in enumerate(rows)]
    assert {lesson.requests for lesson in part_for(rows).lessons} == {("front damage",), ("rear damage",)}


def test_requests_that_share_a_word_get_a_list_and_the_open_questions_around_them_none():
    planes = ["axial", "coronal", "sagittal"]
    rows = [(f"{('What', 'Which')[n % 2]} plane is scan {n} in?", planes[n % 3]) for n in range(30)]
    part = part_for(made(rows + [(f"What is wrong in scan {n}?", f"finding{n}") for n in range(90)]))
    assert [(lesson.when, lesson.labels) for lesson in part.lessons] == [(("plane",), tuple(planes))]
    assert part.matching("Which plane is this?")
    assert not any(map(part.matching, [*OTHER_REQUESTS, "What is wrong in scan 3?", "Describe the plane."]))


def test_a_whole_file_of_varied_requests_is_one_kind_and_other_requests_are_not_of_it():
    part = part_for(made((f"What defect does part {n} have?", ["dent", "rust", "none"][n % 3]) for n in range(60)))
    assert part.matching("What defect does part 900 have?")
    assert not any(map(part.matching, OTHER_REQUESTS))


def test_answers_that_do_not_repeat_get_no_list():
    assert part_for(made(("total", f"{n % 40}.50") for n in range(60))).lessons == ()


def test_a_row_is_scored_without_the_label_that_only_it_has_and_the_result_counts_such_rows():
    rows = made(("gender", answer) for answer in ["Unisex", *["Men", "Women"] * 10])
    label_sets = label_lessons(Vqa(), rows)
    part = held_out(Lessons(lessons=[label_sets[0].lesson]), label_sets)
    assert [part.without(photo).lessons[0].labels for photo in "01"] == [("Men", "Women"), ("Men", "Unisex", "Women")]
    strategy = Composed(prompt=Prompt(template="{instruction}"), parts=(part,))
    test = made([("gender", "men"), ("gender", "Girls"), ("colour", "red")])
    assert unlisted_references(Vqa(), strategy, test) == {"labels-gender": {"rows": 2, "not_listed": 1}}


@pytest.mark.parametrize(("skill", "way"), [("list", "list"), ("words", "map"), ("none", "classifier")])
def test_the_labels_are_applied_in_the_simplest_way_that_the_student_allows(catalogue, skill, way):
    student = shop_student(skill, LOCAL)
    findings = learn(catalogue, student)
    assert [one["applied_by"] for one in findings.details["lessons"] if one["frozen"]] == [way, way]
    assert score(findings.selected.strategy, catalogue, student) == (1, 1)
    assert (findings.prompted is not None) == (way == "classifier")


def test_a_portable_search_has_no_classifier_and_no_map_that_only_guesses(catalogue):
    findings = learn(catalogue, shop_student("none", LOCAL), search={"portable": True})
    assert not lessons_of(findings.selected.strategy)


def test_a_classifier_is_chosen_by_photos_that_it_has_not_learned_from(catalogue):
    """Features that tell each photo apart, and say nothing of its label, would be perfect on their own rows."""

    def script(request):
        if not request.features:
            return "Cloth."
        noise = random.Random(shop.photo_of(request))
        return Reply(scores=(-1.0,) * len(request.continuations), features=tuple(noise.random() for _ in range(300)))

    assert not lessons_of(learn(catalogue, Scripted(script, LOCAL)).selected.strategy)


def test_with_shuffled_references_no_labels_are_frozen_although_a_list_lifts_the_score_from_nothing(catalogue):
    genders = [row for row in catalogue if row.instruction == "gender"]
    frozen = 0
    for seed in range(20):
        targets = random.Random(seed).sample([row.target for row in genders], len(genders))
        rows = [replace(row, target=target) for row, target in zip(genders, targets, strict=True)]
        findings = learn(rows, shop_student("list", LOCAL), rounds=0, search={"max_calls_per_request": 1})
        frozen += bool(lessons_of(findings.selected.strategy))
    assert frozen <= 1


def test_a_private_rows_label_is_in_no_lesson(catalogue):
    rows = [replace(row, private=True, target=("Secret",)) if row.id[:2] == "10" else row for row in catalogue]
    strategy = learn(rows, shop_student("none", LOCAL)).selected.strategy
    assert strategy.parts_of(Classifier)
    assert "Secret" not in strategy.model_dump_json()


@pytest.mark.parametrize("budget", [100, 250])
def test_the_budget_is_a_hard_cap(catalogue, budget):
    student = shop_student("none", LOCAL)
    learn(catalogue, student, budget=budget)
    assert len({request.key for request in student.requests}) <= budget


def test_a_stored_classifier_answers_alike_leaves_other_requests_alone_and_refuses_another_model(catalogue, tmp_path):
    student = shop_student("none", LOCAL)
    strategy = learn(catalogue, student).selected.strategy
    experience = Experience(task="vqa", strategy=strategy, needs=tuple(strategy.needs), student={"name": "scripted"})
    experience.save(tmp_path / "shop.yaml")
    loaded, photo = Experience.load(tmp_path / "shop.yaml"), catalogue[0].images[0]
    assert (loaded.format, loaded.answer(photo, "Gender?", student).text) == (4, shop.label(0, "gender"))
    assert loaded.answer(photo, OTHER_REQUESTS[0], student).text == "Cloth."
    assert student.requests[-1].turns[-1].text == strategy.prompt.template.format(instruction=OTHER_REQUESTS[0])
    with pytest.raises(UserError, match="run optimize again"):
        loaded.answer(photo, "gender", replace(student, name="another"))


def test_a_continued_run_keeps_the_labels_and_the_classifier_of_a_kind_that_its_rows_lack(catalogue, tmp_path):
    student = shop_student("none", LOCAL)
    start = learn(catalogue, student).selected.strategy
    newer = [row for row in rows_of(write_shop(tmp_path, first=200)) if row.instruction == "gender"]
    findings = learn(newer, student, start=start)
    assert findings.selected.kind == "lessons"
    assert score(findings.selected.strategy, catalogue, student) == (1, 1)


def test_the_rows_that_no_kind_takes_are_no_kind_together_although_their_requests_and_answers_repeat():
    colours = ["red", "blue", "green", "pink"]
    left = [(text, colours[n]) for text in ("banner", "livery star", "livery ring") for n in range(4)]
    part = part_for(
        made(left + [(f"muster {n}", str(n % 2)) for n in range(40)] + [("usage", "A"), ("usage", "B")] * 20)
    )
    assert not part.matching("banner")
    assert part.matching("usage")
