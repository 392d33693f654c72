"""A user's own rows: any language, any style, and some without answers."""

from dataclasses import replace

import pytest

from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models import Turn
from evaluate.models.lockstep import run
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.metrics import accuracy, bleu1, token_f1
from tests.scripted import replying

SAME = [
    ("红色。", "红色"),
    ("نَعَم،", "نعم"),
    ("¡Sí!", "sí"),
    ("**Red**", "red"),
    ("“red”", "red"),
    ("weiss", "weiß"),
    ("cafe\u0301", "café"),
    ("A", "A"),
    ("(A).", "a"),
    ("The two dogs", "2 dogs"),
    ("\u0663", "\uff13"),
    ("\u22125", "-5"),
    ("1,000", "1000"),
    ("1,5", "1.5"),
    ("5 €", "€5"),
    ("50 %", "50%"),
    ("U.S.A.", "usa"),
    ("T-shirt", "t shirt"),
    ("- red", "red"),
    ("dont", "don\u2019t"),
    ("लाल।", "लाल"),
    ("True", "yes"),
    ("?", "?"),
    ("5.0", "5"),
    ("eleven", "11"),
    ("Twenty-one", "21"),
    ('"5"', "5"),
    ("5\u2033", '5"'),
    ("A t-shirt", "t-shirt"),
]
DIFFERENT = [
    ("5", "-5"),
    ("B+", "B-"),
    ("A", "A+"),
    ("15", "1,5"),
    ("5", ".5"),
    ("C", "C++"),
    ("$5", "€5"),
    ("<5", ">5"),
    ("3/4", "3:4"),
    ("10²", "102"),
    ("si", "sí"),
    ("दिल", "दाल"),
    ("+", "-"),
    ("", "?"),
    ('5"', "5'"),
    ("1.000", "1"),
    ("10", "1.0"),
]


@pytest.mark.parametrize("metric", [accuracy, bleu1, token_f1])
def test_only_what_changes_a_meaning_counts(metric):
    assert [pair for pair in SAME if metric(pair[0], [pair[1]]) != 1] == []
    assert [pair for pair in DIFFERENT if metric(pair[0], [pair[1]]) != 0] == []


STATED = [
    ("Answer: B", "B"),
    ("The answer is **red**.", "red"),
    ("<answer>4</answer>", "4"),
    ("2 dogs", "2"),
    ("The mug is red.", "red"),
    ("It is a red mug. It stands on a white table.", "red"),
    ("Yes, it is.", "yes"),
    ("The mug on the white table is red.", "red"),
    ("There are two dogs in the photo.", "2"),
    ("No, it isn't.", "no"),
    ("The man is holding a tennis racket.", "tennis racket"),
    ("The table is made of wood.", "wood"),
    ("A dog is on the sofa.", "dog"),
    ("The mug is red and has a handle.", "red"),
    ("He is surfing.", "surfing"),
]
NOT_STATED = [
    ("C", "A, C"),
    ("1", "A-1"),
    ("red or blue", "red"),
    ("not red", "red"),
    ("red, blue, green", "red"),
    ("The mug is not red.", "red"),
    ("It is red or blue.", "blue"),
    ("It is red and blue.", "red"),
    ("It is red, blue.", "blue"),
    ("The mug on the white table is red.", "white"),
    ("It is dark red.", "red"),
    ("It is a hot dog.", "dog"),
    ("It is a dog bed.", "dog"),
    ("It is a cat, a dog.", "dog"),
    ("Is it red?", "red"),
    ("The cat is bigger than the dog.", "dog"),
    ("The cat is next to the dog.", "dog"),
    ("It might be red.", "red"),
    ("There are 2 cats and 3 dogs.", "2"),
    ("No idea.", "no"),
    ("Yes or no", "yes"),
    ("Yes, no", "yes"),
    ("2 dozens", "2"),
    ("It isn't red.", "red"),
    ("There is no dog.", "dog"),
    ("Answer: B or C", "B"),
]


def test_a_sentence_scores_for_what_it_states_and_for_nothing_that_it_only_mentions():
    assert [pair for pair in STATED if accuracy(pair[0], [pair[1]]) != 1] == []
    assert [pair for pair in NOT_STATED if accuracy(pair[0], [pair[1]]) != 0] == []


@pytest.mark.parametrize("reference", ["B", "dark green"])
def test_multiple_choice_is_scored_by_the_option_that_is_chosen(reference):
    sample = replace(row(reference), instruction="Which shade?\nChoices:\nA. green\nB. dark green\nC. blue")
    replies = {"B": 1, "(b)": 1, "B. dark green": 1, "It is dark green.": 1, "green": 0, "A": 0, "A or B": 0}
    assert {one: run(Vqa().measure(sample, one, {}))["accuracy"][0] for one in replies} == replies


def test_text_without_spaces_earns_part_of_a_point():
    assert token_f1("这个杯子是红色的", ["杯子是红色的"]) == pytest.approx(6 / 7)
    assert accuracy("温度是5", ["温度是-5"]) == accuracy("vitamin", ["vitamin A"]) == 0


def test_ten_references_keep_the_vqa_rules():
    assert (accuracy("5", ["-5"] * 10), accuracy("**red**", ["red"] * 10)) == (1, 0)


def row(*answers, name="1", **more):
    return Sample(name, (Picture(b"photo"),), "what", answers or None, **more)


def test_a_submission_is_exact_where_the_official_script_does_not_normalise():
    answers = ["Two.", "The dog", "Yes!", "A", None]
    unanimous = ["2", "dog", "yes", "a", ""]
    lines = Vqa().submission([row(name=str(n)) for n in range(5)], answers)
    assert lines == [{"question_id": n, "answer": answer} for n, answer in enumerate(unanimous)]
    assert Vqa().submission([row(name="VizWiz_test_07")], ["x"]) == [{"image": "VizWiz_test_07.jpg", "answer": "x"}]


def test_rows_with_and_without_answers_mix():
    rows = [row(), row("red")]
    task = Vqa()
    assert [task.can_score(one) for one in rows] == [False, True]
    assert (task.baselines(rows, {}), task.baselines(rows[:1], {})) == ({"constant": ["red", "red"]}, {})
    assert (task.warnings(rows), task.warnings(rows[:1]), task.submission(rows, ["a", "b"])) == ([], [], None)
    assert [task.reference(one) for one in rows] == ["", "red"]


def test_without_a_reference_the_judge_sees_the_images_and_the_earlier_turns():
    earlier = Picture(b"earlier")
    sample = row(history=(Turn("user", "see this", (earlier,)), Turn("assistant", "a mug")))
    task = Vqa(metric="judge")
    judge = replying("yes", "no")
    assert task.can_score(sample)
    assert run(task.measure(sample, "red", {"judge": judge})) == {"judge": (1, 1)}
    run(task.measure(replace(sample, target=("blue",)), "red", {"judge": judge}))
    alone, with_reference = (request.turns[0] for request in judge.requests)
    assert (alone.images, with_reference.images) == ((earlier, *sample.images), ())
    assert "a mug" in alone.text
    assert "eference" not in alone.text


@pytest.mark.parametrize(
    ("sample", "has_system"),
    [
        (row("red"), True),
        (row("red", history=(Turn("system", "Be kind."),)), False),
        (row("the mug on the left is red"), False),
        (row("左边的那个杯子是红色的"), False),
    ],
)
def test_no_frame_asks_for_one_word_against_the_users_style(sample, has_system):
    style = Vqa().style([sample], has_system)
    assert not any(word in frame.lower() for frame in style.frames for word in ("word", "short", "brief"))
    assert style.max_tokens >= 128
    assert Vqa().style([row("红色"), row("red")], False).frames == Vqa().frames
