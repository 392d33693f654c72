import pickle

import pytest

from evaluate.data.sample import Sample
from evaluate.declining import Abstention, declines
from evaluate.errors import UserError
from evaluate.models.lockstep import run
from evaluate.tasks import builtin_task
from evaluate.tasks.rescoring import with_abstention, with_metric
from evaluate.tasks.vqa import Vqa
from tests.scripted import replying


@pytest.mark.parametrize(
    "text",
    [
        "Unanswerable.",
        "'Unanswerable'",
        "I can't tell from this photo",
        "I\u2019m sorry, but I cannot determine that from the image.",
        "I'm unable to identify people in photos.",
        "Based on the provided image, it is not possible to determine the brand.",
        "It cannot be determined.",
        "I don't know",
        "Not sure",
        "**Unknown**",
        "The image does not provide enough information to answer.",
        "The photo is too blurry to read.",
    ],
)
def test_a_models_own_ways_of_declining_count(text):
    assert declines(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "No",
        "none",
        "nothing",
        "0",
        "Unknown Pleasures",
        "a can opener",
        "No, it cannot fly.",
        "I can't tell for sure, but it looks like a beagle.",
        "It's hard to say; probably 12.",
        "I cannot see any damage.",
        "I can't make out a crack.",
        "I cannot see anything wrong.",
        'The sign says "I don\'t know".',
    ],
)
def test_answers_and_hedged_guesses_do_not(text):
    assert not declines(text)


def measures(task, reference, prediction, **helpers):
    sample = Sample("1", (), "what is it", reference and (reference,))
    return {name: one.value for name, one in run(task.measure(sample, prediction, helpers)).items()}


@pytest.mark.parametrize(
    ("terms", "credit"), [({"wrong_cost": 3}, 0.75), ({"max_error": 0.1}, 0.9), ({"wrong_cost": 1}, 0.5)]
)
def test_declining_earns_its_credit_and_accuracy_gives_none(terms, credit):
    task = pickle.loads(pickle.dumps(with_abstention(Vqa(), Abstention(reply="Which one?", **terms))))
    assert task.metric == "utility"
    scores = [measures(task, "cat", said) for said in ("cat", "dog", "", "Which one?", "I can't tell.")]
    assert [one["utility"] for one in scores] == pytest.approx([1, 0, 0, credit, credit])
    assert [one["accuracy"] for one in scores] == [1, 0, 0, 0, 0]
    assert [one["answered"] for one in scores] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize("reference", ["unanswerable", "Cannot be determined", "Which one?"])
def test_where_the_reference_declines_any_way_of_declining_is_right(reference):
    task = with_abstention(Vqa(), Abstention(reply="Which one?"))
    assert task.metric == "accuracy"
    assert [measures(task, reference, said)["accuracy"] for said in ("Which one?", "I don't know", "cat")] == [1, 1, 0]


def test_a_reply_earns_nothing_by_its_words():
    terms = Abstention(reply="Do you mean the red one?", wrong_cost=1)
    assert measures(with_abstention(Vqa(metric="token_f1"), terms), "red one", terms.reply)["utility"] == 0.5
    judged = with_abstention(Vqa(metric="judge"), terms)
    assert measures(judged, None, terms.reply, judge=replying("yes"))["utility"] == 0.5
    by_length = with_abstention(with_metric(Vqa(), lambda row, said: float(len(said) > 20)), terms)
    assert measures(by_length, "cat", terms.reply)["utility"] == 0.5


def test_a_task_without_answers_in_text_cannot_decline():
    with pytest.raises(UserError, match="task=ris"):
        with_abstention(builtin_task("ris")(), Abstention())
