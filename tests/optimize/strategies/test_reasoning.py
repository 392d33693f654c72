import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaluate.models import Reply
from evaluate.models.lockstep import run
from evaluate.tasks.choices import chosen
from evaluate.tasks.protocol import Question
from optimize.screening import read_label
from optimize.strategies.describe import DescribeDecide
from optimize.strategies.direct import Prompt
from optimize.strategies.fudd import Fudd, named_objects
from optimize.strategies.instantial import Instantial, InstantialTurns
from optimize.strategies.protocol import Dialogue
from optimize.strategies.reasoning import ChainOfThought, final_answer, last_sentence, reward
from tests.scripted import Scripted, replying

PLAIN = Prompt(template="{instruction}")
RAMBLE = "There is a mug on the table, near a lamp."


def answered(strategy, student, instruction="huh"):
    dialogue = Dialogue(student)
    return run(strategy.answer(Question(instruction, ()), dialogue)), len(dialogue.steps), dialogue.unparsed


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<step>Look.</step><answer> red </answer><reward>1.0</reward>", "red"),
        ("<answer>blue</answer> No: <ANSWER>red</ANSWER>", "red"),
        ("<answer>red</answer><answer>...</answer>", "red"),
        ("I think so, after all that. <answer>red", "red"),
        ("<answer>red\n<reflection>Fine.</reflection>", "red"),
        ("That took a while.\nred</answer>", "red"),
        (f"{RAMBLE}\n**Final answer:** red", "red"),
        (f"{RAMBLE} So the answer is red.", "red."),
        (f"{RAMBLE}\nAnswer:\nred", "red"),
        ("Red.", "Red."),
        ("<answer></answer>", None),
        (RAMBLE, None),
    ],
)
def test_an_answer_is_recovered_where_it_is_there(reply, expected):
    assert final_answer(reply) == expected


def test_a_cut_off_reply_gives_only_an_answer_that_it_finished():
    replies = ["<answer>re", "Answer: re", "re", "<answer>red</answer><refl", "Answer: red\nBecau"]
    assert [final_answer(reply, cut_off=True) for reply in replies] == [None, None, None, "red", "red"]


PIECES = st.sampled_from(
    ["<answer>", "</answer>", "<reward>", "Answer:", "\n", "{", "}", '"ambiguous":', "(A)", "1.5", "İ"]
)


@settings(derandomize=True, deadline=None)
@given(st.lists(PIECES | st.text(max_size=5)).map("".join), st.from_regex(r"[a-z]{1,8}", fullmatch=True))
def test_no_reply_breaks_a_parser_and_the_last_closed_answer_wins(noise, word):
    assert final_answer(f"{noise}<answer>{word}</answer>") == word
    assert 0 <= (reward(noise) or 0) <= 1
    assert chosen(noise, ["a cat", word]) in (None, 0, 1)
    assert "<answer>" not in last_sentence(noise)
    assert all(named_objects(noise, False))
    assert read_label(noise + '{"ambiguous": false}') is not None


@pytest.mark.parametrize(
    ("reply", "index"),
    [
        ("B", 1),
        ("(b)", 1),
        ("Answer: A", 0),
        ("B. A dog on a cat", 1),
        ("A cat on a dog.", 0),
        ("It shows that the dog is on the cat.", 1),
        ("A dog is there, so I choose (B).", 1),
        ("Option A is wrong.\nThe answer is B", 1),
        ("The second one.", 1),
        ("A or B", None),
        ("Neither A nor B.", None),
        ("A photo of pets.", None),
        ("C", None),
        ("", None),
    ],
)
def test_a_choice_is_read_from_a_letter_the_options_words_or_its_place(reply, index):
    assert chosen(reply, ["A cat on a dog", "A dog on a cat"]) == index


def test_chain_of_thought_asks_again_only_when_the_reasoning_marks_no_answer():
    strategy = ChainOfThought(prompt=PLAIN, wording="Think.")
    assert answered(strategy, replying(f"{RAMBLE} The answer is red")) == ("red", 1, False)
    assert answered(strategy, replying(RAMBLE, "red")) == ("red", 2, False)


def test_a_reply_without_its_answer_is_counted():
    assert answered(Instantial(prompt=PLAIN), replying(RAMBLE, "red")) == ("red", 2, True)
    assert answered(DescribeDecide(prompt=PLAIN), replying(Reply(RAMBLE, "length"))) == ("", 1, True)


def test_an_echo_of_the_users_tags_is_no_answer():
    student = Scripted(lambda request: request.turns[-1].text.splitlines()[-1] if len(request.turns) == 1 else "red")
    assert answered(Instantial(prompt=PLAIN), student, "so <answer>mine</answer> is what it is")[0] == "red"


def test_the_turns_accumulate_until_the_reward_is_full():
    student = replying("one", "Weak. <reward>0.4</reward>", "two", "<reward>1.0", "red")
    assert answered(InstantialTurns(prompt=PLAIN), student) == ("red", 5, False)
    assert [turn.text for turn in student.requests[-1].turns[1::4]] == ["one", "two"]
    endless = Scripted(lambda request: f"step {len(request.turns)} <reward>0.1</reward>")
    assert answered(InstantialTurns(prompt=PLAIN, budget=3), endless)[1] == 7


def test_fudd_tells_each_pair_of_five_objects_apart():
    student = replying("The objects are: 1. mug\n2. cup, lamp, pen and book, rug", "They differ.", "red")
    assert answered(Fudd(prompt=PLAIN), student) == ("red", 12, False)
    assert "pen differ from the book" in student.requests[-2].turns[0].text
    assert "They differ." in student.requests[-1].turns[0].text
