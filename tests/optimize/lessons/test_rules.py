from collections import Counter
from itertools import product

import openpyxl
import pytest

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from optimize.lessons.drafting.edits import objection
from optimize.lessons.drafting.glossary import read_glossary
from optimize.lessons.drafting.wordings import about, generalised, names_its_own_thing, rewording
from optimize.lessons.finding.cues import find_cues
from optimize.strategies.parts import rules
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.protocol import Prompt
from optimize.teacher.cases import Case
from optimize.teacher.checks import BREVITY

COAT = Lesson(text="x", when=["coat"], wording="What colour is the {rest}?")


@pytest.mark.parametrize(
    ("lesson", "request_", "rewritten"),
    [
        (COAT, "gimme coat re the far valve, cheers!", "What colour is the far valve?"),
        (COAT, "Bob's pump - COAT?", "What colour is the bob's pump?"),
        (COAT, "coat PVC pipe re ply sheet", "What colour is the PVC pipe re ply sheet?"),
        (COAT, "coat {rest} {instruction}", "What colour is the rest} {instruction?"),
        (COAT, "coat cheers", None),
        (COAT, "coating on the valve", None),
        (
            Lesson(text="x", when=["PG"], replacement="the pressure gauge"),
            "Read the pg, please",
            "Read the pressure gauge, please",
        ),
        (Lesson(text="x", when=["外衣"], wording="{rest}是什么颜色"), "阀门外衣", "阀门是什么颜色"),
    ],
)
def test_a_rule_keeps_what_the_request_is_about_and_drops_the_filler_at_its_edges(lesson, request_, rewritten):
    assert rules.rewritten(lesson, request_, {"gimme", "re", "cheers"}) == rewritten


@pytest.mark.parametrize(
    ("request_", "wording", "rule"),
    [
        ("gimme coat re far valve", "what colour is the far valve?", "What colour is the {rest}?"),
        ("coat cheers", "What room is this?", "What room is this?"),
        ("is the coat of the pump dull", "Is the paint of the pump dull?", "paint"),
        ("coat far valve", "What is the coat of the far valve?", None),
        ("coat far valve", "What colour is the cat?", None),
    ],
)
def test_a_plain_wording_becomes_a_rule_for_other_things(request_, wording, rule):
    lesson = generalised(request_, wording, "coat", {"gimme", "re", "cheers"}, "teacher")
    assert (lesson and (lesson.wording or lesson.replacement)) == rule


def test_a_lessons_text_is_never_a_placeholder():
    pasted = Lessons(lessons=[Lesson(text="Echo {instruction}.")]).pasted(Prompt(template="{instruction}"))
    assert pasted.template.count("{instruction}") == 1


@pytest.mark.parametrize(
    ("line", "when", "rule"),
    [
        ('"coat" asks for the colour of the thing.', ("coat",), ""),
        ("- PG = pressure gauge", ("PG",), "pressure gauge"),
        ("1. sit rep: what someone is doing just now", ("sit rep",), ""),
        ("PG/P.G.\tpressure gauge", ("PG", "P.G."), "pressure gauge"),
        ("Count pipes,valves and tanks", (), ""),
        ("coat means colour.", ("coat",), "colour"),
        ("When users say \u201ccoat\u201d, they mean the colour", ("coat",), "the colour"),
        ("coat -> What colour is the {rest}?", ("coat",), "What colour is the {rest}?"),
        ('"coat X" means "What colour is the X?"', ("coat",), "What colour is the {rest}?"),
        ("With no part named, the question is about the nearest valve.", (), ""),
        ('Answer "yes" or "no" where you can.', (), ""),
        ("Give a rust grade as one letter, A to D.", (), ""),
    ],
)
def test_a_glossarys_line_is_read_as_people_write_it(tmp_path, line, when, rule):
    (tmp_path / "g.txt").write_bytes(f"\ufeff# ours\r\n\r\n{line}\r\n".encode())
    (lesson,) = read_glossary(tmp_path / "g.txt")
    assert (lesson.when, lesson.wording or lesson.replacement) == (when, rule)


@pytest.mark.parametrize(
    ("text", "message"),
    [("# none\n", "has no lesson"), ("a: b\n" + "x" * 501, "line 2"), ("a: b\n" * 501, "limit is 500")],
)
def test_a_glossary_that_cannot_be_used_is_refused(tmp_path, text, message):
    (tmp_path / "g.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_glossary(tmp_path / "g.txt")


@pytest.mark.parametrize(
    ("text", "reference", "leaks"),
    [
        ('"coat" asks for the colour, here Blue.', "blue", True),
        ('"coat" asks for the colour of the valve.', "valve", False),
        ("Give a grade as one letter, A to D.", "D", False),
        ("Answer intact or damaged.", "damaged", False),
        ("The valve is damaged.", "damaged", True),
    ],
)
def test_a_lesson_may_quote_the_request_and_name_the_form_but_not_a_rows_answer(text, reference, leaks):
    case = Case("1", (), "coat valve", "", "", reference)
    assert bool(objection(Lesson(text=text), [case], {"intact", "damaged"})) == leaks


@pytest.mark.parametrize(
    "text",
    ["Expand their shorthand.", "Read the serial number.", 'Take the phrase "PG" as gauge.', "PG is short for gauge."],
)
def test_talk_of_shorthand_numbers_or_phrases_asks_for_no_brevity(text):
    assert not BREVITY.search(text)


@pytest.mark.parametrize(
    "text", ["Be brief.", "Use one word.", "Short answer:", "Answer with a number.", "Keep it short.", "Say yes or no."]
)
def test_a_wish_for_a_terse_answer_is_known(text):
    assert BREVITY.search(text)


def test_filler_that_stands_beside_several_cues_is_no_cue_even_where_the_teacher_keeps_the_real_one():
    asked = {
        "coat valve": ("What colour is the valve?", "red"),
        "sweep pumps": ("How many pumps are there?", "2"),
        "flag": ("What is the flag?", "acme"),
    }
    rows, wordings, answers = [], {}, {}
    for number, (text, ending) in enumerate(product(asked, ["", " cheers"] * 3)):
        rows.append(Sample(str(number), (), text + ending, group=str(number)))
        wordings[str(number)], answers[str(number)] = asked[text]
    assert Counter(find_cues(rows, answers, wordings).by_row.values()) == {"coat": 6, "sweep": 6, "flag": 6}


def test_a_teacher_that_takes_the_cue_for_the_thing_makes_neither_a_cue_nor_filler_of_the_thing():
    rows, wordings, answers = [], {}, {}
    asked = [(f"coat {thing}", "What colour is the coat?") for thing in ("valve", "pump", "pipe")] * 3
    for number, (text, wording) in enumerate([*asked, *[("sweep bolts", "How many bolts are there?")] * 9]):
        rows.append(Sample(str(number), (), text, group=str(number)))
        wordings[str(number)], answers[str(number)] = wording, "red" if "coat" in text else "2"
    cues = find_cues(rows, answers, wordings)
    assert Counter(cues.by_row.values()) == {"coat": 9, "sweep": 9}
    assert cues.filler == set()


@pytest.mark.parametrize(
    ("forms", "terms"),
    [
        (["Paint job {}", "need paint job {}", "{}: mat'l?", "need mat'l {}"], {"paint job", "mat'l"}),
        (["{}外衣", "请{}外衣", "{}点名", "请{}点名"], {"外衣", "点名"}),
    ],
)
def test_a_cue_of_several_words_is_found_whole_and_without_its_filler(forms, terms):
    rows, wordings, answers = [], {}, {}
    for number, (form, thing) in enumerate(product(forms, ("valve", "pump", "pipe"))):
        rows.append(Sample(str(number), (), form.format(thing), group=str(number)))
        asked = ("What colour is the {}?", "red") if number < 6 else ("What is the {} made of?", "tin")
        wordings[str(number)], answers[str(number)] = asked[0].format(thing), asked[1]
    assert set(find_cues(rows, answers, wordings).by_row.values()) == terms


FINISH = Lesson(text="A colour.", when="finish", wording="What color is the {rest}?", shorthand_only=True)
FIXTURE = Lesson(text="A sport.", when="fixture", wording="What sport is this?", shorthand_only=True)
STORED = Lessons(lessons=[FINISH, FIXTURE], filler=["need", "for", "pls"])
LEARNED = STORED.changed(forms=("WORD THING", "THING WORD pls", "need WORD for the THING", "WORD pls"), longest_thing=4)


@pytest.mark.parametrize("part", [STORED, LEARNED])
@pytest.mark.parametrize(
    "request_",
    [
        "Translate this sign into French. Finish with a short summary.",
        "Finish the sentence on the sign",
        "Finish this drawing",
        "Describe the finish",
        "Compare the finish of both doors",
        "Who will finish first",
        "finish reading and tell me the total",
        "Name each runner\nfinish",
        "finish times of all runners from the top of the board to its bottom",
        "Light fixture",
        "fixture list for next season",
    ],
)
def test_a_request_of_another_shape_goes_through_whole_and_without_the_lesson(part, request_):
    reading = part.read(request_)
    assert (reading.wording, reading.told, reading.applied) == (request_, (), ())


@pytest.mark.parametrize("part", [STORED, LEARNED])
@pytest.mark.parametrize(
    ("request_", "wording"),
    [
        ("Finish: man's jacket?", "What color is the man's jacket?"),
        ("need finish for the lamp", "What color is the lamp?"),
        ("Buses at night - finish pls", "What color is the buses at night?"),
        ("fixture pls", "What sport is this?"),
    ],
)
def test_shorthand_is_still_rewritten(part, request_, wording):
    assert part.read(request_).wording == wording


def test_a_rule_keeps_to_the_forms_that_it_was_tested_on():
    assert STORED.read("whats the fixture").wording == "What sport is this?"
    assert (STORED.read("race finish").wording, LEARNED.read("race finish").wording) == (
        "What color is the race?",
        "race finish",
    )


def test_a_replacement_leaves_a_request_of_several_sentences_alone():
    part = Lessons(lessons=[Lesson(text="x", when="finish", replacement="colour")])
    assert part.read("Is the finish of the door dull?").wording == "Is the colour of the door dull?"
    assert part.read("Read the sign. Finish with a summary.").wording == "Read the sign. Finish with a summary."


def test_a_word_that_always_goes_with_the_cue_does_not_make_filler_of_it():
    """The teacher drops the cue and its companion alike, and only the companion is in clear requests too."""
    forms = ["{cue} {thing}", "send {cue} re {thing}", "{thing}, {cue} ta"]
    asked = [("sigil", f"{colour} object", "What shape is it?", "star") for colour in ("red", "blue", "pink")]
    asked += [("livery", shape, f"What color is the {shape}?", "red") for shape in ("star", "ring", "cube")]
    rows, wordings, answers = [], {}, {}
    for number, (form, (cue, thing, wording, answer)) in enumerate(product(forms, asked)):
        rows.append(Sample(str(number), (), form.format(cue=cue, thing=thing), group=str(number), ambiguous=True))
        wordings[str(number)], answers[str(number)] = wording, answer
    cues = find_cues([*rows, Sample("clear", (), "Which object is red?", group="clear")], answers, wordings)
    assert (set(cues.by_row.values()), cues.filler) == ({"sigil", "livery"}, {"send", "re", "ta"})


def test_abbreviations_that_look_like_common_words_leave_those_words_alone(tmp_path):
    (tmp_path / "g.txt").write_text("A/C = air conditioner\nIT = inlet\nNO = normally open\nNote: answer in German.")
    part = Lessons(lessons=read_glossary(tmp_path / "g.txt"))
    assert [lesson.when for lesson in part.lessons] == [("A/C",), ("IT",), ("NO",), ()]
    assert part.read("Is it a dog or no dog?").wording == "Is it a dog or no dog?"
    assert part.read("Is the a/c valve NO?").wording == "Is the air conditioner valve normally open?"


@pytest.mark.parametrize(
    ("wording", "general"),
    [
        ("What color is the triangle?", "What color is this?"),
        ("What color is the triangle in the image?", "What color is this?"),
        ("How many people are in the image?", None),
    ],
)
def test_the_photo_itself_is_not_the_thing_that_a_wording_names(wording, general):
    lesson = rewording("banner", wording, "teacher")
    assert (about("this", lesson) if names_its_own_thing(lesson) else None) == general


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.csv", 'Term,Meaning\n"tint","colour"\nlivery,colour,eng,eng\n'),
        ("g.csv", "Owner;Definition;Word\nann;colour;tint\nbob;colour;livery\n"),
        (
            "g.md",
            "| Begriff | Sinn | Note |\n| --- | :-- | - |\n| tint | colour | old |\n| **livery** | colour | |\n",
        ),
        ("g.xlsx", "term,meaning,note\ntint,colour,old\nlivery,colour"),
    ],
)
def test_a_glossary_that_is_a_table_gives_a_lesson_for_each_term(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    if name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        for line in text.splitlines():
            book.active.append(line.split(","))
        book.save(tmp_path / name)
    found = [(lesson.when, lesson.replacement) for lesson in read_glossary(tmp_path / name)]
    assert found == [(("tint",), "colour"), (("livery",), "colour")]


def test_a_table_without_a_header_is_refused_since_its_first_row_may_be_either(tmp_path):
    (tmp_path / "g.csv").write_text("tint,colour\n")
    with pytest.raises(UserError, match="header row with the columns term and meaning"):
        read_glossary(tmp_path / "g.csv")
