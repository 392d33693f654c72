import json
from collections import Counter

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.data.sample import Sample
from evaluate.models import Abilities, Reply
from evaluate.results import score_baselines, score_predictions, summarise
from evaluate.tasks.drawing import scene
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.metrics import accuracy, bleu1, normalise, token_f1
from tests.scripted import Scripted, replying


@pytest.mark.parametrize(("matches", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_accuracy_leaves_one_of_ten_out(matches, score):
    assert accuracy("Red.", ["red"] * matches + ["blue"] * (10 - matches)) == pytest.approx(score)


def test_with_fewer_references_any_match_scores_one():
    assert [accuracy(answer, ["red", "crimson", "A"]) for answer in ("crimson", "blue", "", "a", "the")] == [
        1,
        0,
        0,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("The Two dogs!", "2 dogs"),
        ("3.5 m.", "3.5 m"),
        ("1,000", "1000"),
        ("black-and-white", "black and white"),
        ("dont know", "don't know"),
        ("its well", "its well"),
        ("None", "0"),
        ("12:50", "12:50"),
    ],
)
def test_answers_are_normalised_as_in_the_vqa_evaluation(text, normal):
    assert normalise(text) == normal


def test_bleu1_and_f1_on_worked_cases():
    assert bleu1("red red car", ["red car here"]) == pytest.approx(2 / 3)
    assert bleu1("red", ["red car"]) == pytest.approx(0.36788, abs=1e-5)  # the brevity penalty, 1/e
    assert bleu1("", ["red"]) == 0
    assert token_f1("a red car", ["blue", "big red old bus"]) == pytest.approx(1 / 3)


def row(*answers, name="1"):
    return Sample(name, (), "what", answers, group=name)


def test_the_judge_gets_the_rubric_and_an_unclear_verdict_is_a_failure(tmp_path):
    (tmp_path / "rubric.txt").write_text("Only {colours} count.")
    task = Vqa(metric="judge", rubric=tmp_path / "rubric.txt")
    judge = replying("Yes.", "no", "Perhaps")
    outcomes = score_predictions(task, [row("red", name=name) for name in "abc"], ["x", "y", "z"], {"judge": judge})
    assert [outcome.score("judge") for outcome in outcomes.values()] == [1, 0, None]
    assert judge.requests[0].turns[0].text.startswith("Only {colours} count.")


def test_a_local_judge_decides_by_likelihood():
    judge = Scripted(lambda _: Reply(scores=(-2, -1)), Abilities(continuations=True))
    rows = [row("red", name=name) for name in "ab"]
    outcomes = score_predictions(Vqa(metric="judge"), rows, ["crimson", "Red."], {"judge": judge})
    assert [outcome.score("judge") for outcome in outcomes.values()] == [0, 1], "it is not asked about an exact match"


def test_sentences_under_exact_match_are_warned_of():
    sentences = [row("the mug on the left is red")]
    assert "token_f1" in Vqa().warnings(sentences)[0]
    assert not Vqa(metric="token_f1").warnings(sentences) + Vqa().warnings([row("red")])


def test_guesses_and_refusals_are_reported_apart():
    rows = [row(answer, name=str(n)) for n, answer in enumerate(["unanswerable"] * 4 + ["red"] * 2)]
    outcomes = score_predictions(Vqa(), rows, ["red", *["Unanswerable"] * 4, "red"], None)
    metrics = summarise(outcomes, rows, Vqa())["general"]["metrics"]
    assert (metrics["answers_unanswerable"], metrics["refuses_answerable"]) == (0.25, 0.5)


def test_the_best_constant_on_vizwiz_is_unanswerable(shared, tmp_path):
    rows = load(Vqa(), DataSpec(path=shared / "vizwiz/val_full_no_photos.json"), 0, tmp_path, "unused").samples
    constant = score_baselines(Vqa(), rows, None)["constant"]
    assert constant["VizWiz_val_00000000.jpg"].prediction == "unanswerable"
    always = score_predictions(Vqa(), rows, ["unanswerable"] * len(rows), None)
    assert summarise(always, rows, Vqa())["general"]["score"] == pytest.approx(0.521, abs=5e-4)
    assert summarise(constant, rows, Vqa())["general"]["score"] == pytest.approx(0.524, abs=5e-4)


def test_the_built_in_set_has_every_type_and_no_tell_in_case_or_punctuation(tmp_path):
    rows = load(Vqa(shorthand=False), DataSpec(limit=900), 0, tmp_path).samples
    assert set(Counter(r.ambiguity for r in rows if r.ambiguous)) == {
        "ellipsis",
        "colloquialism",
        "subjectivity",
        "relativity",
        "other",
        "follow-up",
    }
    for tell in (lambda text: text[0].isupper(), lambda text: text.endswith("?")):
        for kind in (True, False):
            marks = [tell(r.instruction) for r in rows if r.ambiguous == kind]
            assert 0.4 < sum(marks) / len(marks) < 0.6


def test_the_built_in_answers_match_the_pixels(tmp_path):
    from evaluate.tasks.drawing import COLOURS

    checked = 0
    for sample in load(Vqa(), DataSpec(limit=200), 3, tmp_path).samples:
        areas = {rgb: count for count, rgb in sample.images[0].open().getcolors() if rgb in COLOURS.values()}
        question = (sample.clear or sample.instruction).lower()
        assert len(areas) == len(scene(3, int(sample.id.partition("-")[0])).things)
        if "color" in question and ("largest" in question or "smallest" in question):
            assert COLOURS[sample.target[0]] == (max if "largest" in question else min)(areas, key=areas.get)
            checked += 1
    assert checked > 5


def test_a_smaller_built_in_set_is_the_start_of_a_larger(tmp_path):
    small, large = ([json.loads(x) for x in Vqa().builtin(tmp_path, 0, n).read_text().splitlines()] for n in (10, 15))
    assert large[:10] == small


def _fields():
    answers = {"gender": ["Women"] * 7 + ["Men"] * 3, "usage": ["Casual"] * 9 + ["Formal"]}
    pairs = [(field, answer) for field, some in answers.items() for answer in some * 2]
    return [Sample(str(at), (), field, (answer,), group=str(at % 20)) for at, (field, answer) in enumerate(pairs)]


def test_the_baseline_gives_each_kind_of_request_its_commonest_answer():
    constant = score_baselines(Vqa(), _fields(), None)["constant"]
    assert summarise(constant, _fields(), Vqa())["general"]["score"] == pytest.approx(0.8)


def test_macro_f1_counts_a_rare_label_as_much_as_a_common_one_whatever_its_spelling():
    task = Vqa(metric="macro_f1")
    rows = _fields()[20:]
    scores = summarise(score_predictions(task, rows, ["casual."] * len(rows), None), rows, task)["general"]
    assert (scores["score"], scores["metrics"]["accuracy"]) == pytest.approx((0.9 / 1.9, 0.9))
