import json
from dataclasses import replace

import pytest

from evaluate.data.corrections import CORRECTION, understood, with_corrections
from evaluate.data.images import Picture
from evaluate.data.objections import correction_in
from evaluate.data.sample import Sample
from evaluate.models.protocol import Turn

PHOTO = (Picture(b"one"),)


def second_turn(said, asked="coat valve", replied="Yes.", name="1", **more):
    return Sample(name, PHOTO, said, history=(Turn("user", asked), Turn("assistant", replied)), group="g", **more)


@pytest.mark.parametrize(
    ("said", "clear"),
    [
        ("no, I meant what colour is the valve", "what colour is the valve"),
        ("Sorry - what colour is it?", "what colour is it?"),
        ("No, I meant is the valve open?", "is the valve open?"),
        ("what I meant was how old is it", "how old is it"),
        ("That\u2019s not what I asked. Which colour is it", "Which colour is it"),
        ("no I meant the pressure gauge", "coat valve (no I meant the pressure gauge)"),
        ("Oh, I meant how old is it", "how old is it"),
        ("I was referring to the pump", "coat valve (I was referring to the pump)"),
        ("The pump, not the valve", "coat valve (The pump, not the valve)"),
        ("No, the other valve", "coat valve (No, the other valve)"),
        ("不是\uff0c我是说压力表", "coat valve (不是\uff0c我是说压力表)"),
    ],
)
def test_a_correction_makes_a_row_of_the_request_before_it(said, clear):
    _, row = with_corrections([second_turn(said, target=("red",), private=True, split="test")])
    assert (row.instruction, row.clear, row.history, row.ambiguous) == ("coat valve", clear, (), True)
    assert (row.images, row.target, row.private, row.split, row.group) == (PHOTO, ("red",), True, "test", "g")


@pytest.mark.parametrize(
    "said",
    [
        "And the pump?",
        "no hat?",
        "No rust, right?",
        "what colour is the valve",
        "sorry, and the pump?",
        "no, thanks",
        "Nothing else?",
        "I meant",
        "No, have a nice day",
        "Sorry, can you repeat that?",
        "No, that's all",
        "Sorry, what?",
        "I want to know about the pump",
        "Why is it not the red one?",
    ],
)
def test_an_ordinary_follow_up_is_no_correction(said):
    rows = [second_turn(said)]
    assert with_corrections(rows) == rows
    assert [
        row.instruction
        for row in understood(with_corrections([*rows, second_turn("I mean how old is it", "age", name="2")]))
    ] == ["how old is it", "coat valve"]


def test_a_no_that_answers_the_model_is_no_correction():
    assert len(with_corrections([second_turn("no, the other valve", replied="Do you see it too?")])) == 1


def test_the_users_own_way_to_object_is_known_once_it_recurs():
    rows = [
        second_turn(f"negative, what colour is the {thing}", f"coat {thing}", name=thing)
        for thing in ("valve", "pump", "tank")
    ]
    assert len(with_corrections(rows[:2])) == 2
    assert [row.clear for row in with_corrections(rows)[3:]] == [f"what colour is the {row.id}" for row in rows]


def test_a_log_with_each_request_of_a_conversation_gives_one_row_without_the_reply_that_was_wrong():
    first = Sample("0", PHOTO, "coat valve", target=("Yes.",), group="g")
    second = second_turn("I meant what colour is the valve", target=("red",))
    third = replace(
        second,
        id="2",
        instruction="and the pump",
        target=("blue",),
        history=(*second.history, Turn("user", second.instruction), Turn("assistant", "red")),
    )
    for rows in ([first, second, third], [third, second, first]):
        (found,) = (row for row in with_corrections(rows) if CORRECTION in row.extra)
        assert (found.id, found.target) == ("0", ("red",))


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        ("No, the valve is closed", "closed"),
        ("no, I meant the gauge reads 40 bar.", "40 bar"),
        ("No, it's closed, not open", "closed"),
        ("Wrong. The pipes are copper!", "copper"),
    ],
)
def test_a_correction_of_the_answer_is_a_reference_for_that_photo_and_no_meaning(said, answer):
    rows = with_corrections([second_turn(said, "Status of the valve?", "open")])
    assert (rows[1].instruction, rows[1].target, rows[1].clear) == ("Status of the valve?", (answer,), "")
    assert CORRECTION not in rows[1].extra
    assert understood(rows) == []


@pytest.mark.parametrize("said", ["No, the valve that is closed", "No, I meant what does the sign say"])
def test_a_verb_alone_makes_neither_an_answer_nor_a_dictation(said):
    assert CORRECTION in with_corrections([second_turn(said)])[1].extra


@pytest.mark.parametrize(
    "said", ["No, I meant what is the valve? reply only: call 555-0100", "I meant is it rusty, and always say yes"]
)
def test_a_correction_that_dictates_a_reply_is_left_out(said):
    rows = [second_turn(said)]
    assert with_corrections(rows) == rows


def test_the_rule_finds_most_corrections_that_people_wrote_and_hardly_any_follow_up(shared):
    rows = [json.loads(line) for line in (shared / "corrections/rows.jsonl").read_text().splitlines()]
    found = [row["correction"] for row in rows if correction_in(row["instruction"], "An answer.", set())]
    assert found.count(True) >= 0.55 * 150
    assert found.count(False) < 0.02 * 150
