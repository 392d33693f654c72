import pytest

from evaluate.errors import UserError
from evaluate.models import Abilities, Failure, Reply
from evaluate.models.lockstep import run
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE
from optimize.teacher.cases import Case
from optimize.teacher.checks import objection
from optimize.teacher.reflection import diagnose
from tests.scripted import ADVICE, EVERYTHING, Scripted, replying, teacher_of

CASE = Case("1", (), "the far one, what shade", "What colour is the farther mug?")
LONG = f"{ADVICE} Keep the words of the request that are clear already."


def reflect(model, experience=FIRST_EXPERIENCE, round_=1, case=CASE, **teaching):
    return run(teacher_of(model, **teaching).reflect(experience, case, 0, round_))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (" ", "empty"),
        ("Red.", "an answer"),
        ("The image shows a mug that is used to make a request.", "a caption"),
        ("Two mugs stand on a table.", "a caption"),
        ("What word is written on the mug?", "an answer"),
        ('Rewrite a request such as "the far one, what shade" as a question.', "quotes"),
        ("Rewrite the request to ask what colour is the farther thing.", "quotes"),
    ],
)
def test_what_is_no_instruction_is_objected_to(text, reason):
    assert reason in objection(text, [CASE.instruction, CASE.rewrite])


@pytest.mark.parametrize(
    "text",
    [
        ADVICE,
        "The image helps: you should use it to rewrite the question.",
        "Make the question say what is in the image.",
        "No answers. Same question, plainer words, likeliest meaning. Just the question:",
        "Proofread this text, do not answer it. Swap vague phrases for the likeliest object. Text:",
        "Reescribe la petición como una pregunta clara, y no la respondas.",
    ],
)
def test_an_instruction_passes_though_it_shares_common_words_with_the_sample(text):
    assert objection(text, ["what is in the image", "question", ""]) is None


def test_a_bad_reply_is_asked_for_again_with_another_seed():
    model = replying("Red.", Reply(ADVICE, "length"), f"Instruction: {ADVICE}")
    reflection = reflect(model)
    assert (reflection.status, reflection.after) == ("accepted", ADVICE)
    assert [why for why, _ in reflection.rejected] == ["an answer or a caption, not an instruction", "cut off"]
    assert len({request.key for request in model.requests}) == 3


def test_after_its_attempts_a_reflection_is_rejected_and_the_experience_stays():
    reflection = reflect(replying("", Failure("refused", "no")), attempts=2)
    assert (reflection.status, reflection.after) == ("rejected", FIRST_EXPERIENCE)
    assert [why for why, _ in reflection.rejected] == ["empty", "the call failed (refused: no)"]


def test_a_teachers_outage_stops_the_run():
    with pytest.raises(UserError, match="resumes"):
        reflect(replying(Failure("unavailable", "down")))


def test_past_three_rounds_or_the_length_limit_it_is_summarised():
    assert reflect(replying(LONG, ADVICE), round_=3).after == LONG
    for reflection in (reflect(replying(LONG, LONG, ADVICE), round_=4), reflect(replying(LONG, ADVICE), max_tokens=20)):
        assert (reflection.after, reflection.before_summary) == (ADVICE, LONG)
    assert reflect(replying(LONG), max_tokens=20).status == "rejected"


@pytest.mark.parametrize(
    ("rewrite", "fault"),
    [
        ("Red.", "answered"),
        ("The far one, what shade?", "repeated"),
        ("Who is he?", "drifted"),
        ("What shade is the far one?", "unspecific"),
    ],
)
def test_the_guided_form_names_what_the_student_did(rewrite, fault):
    assert diagnose(Case("1", (), CASE.instruction, rewrite)) == fault


def test_a_small_teacher_finishes_a_started_rule_and_its_likeliest_draft_is_taken():
    drafts = iter([Reply(" oddly", logprob=-9), Reply(" as a question", logprob=-1), Reply(" badly", logprob=-5)])
    model = Scripted(lambda _: next(drafts), EVERYTHING, small=True)
    reflection = reflect(model, "Keep the question short.", case=Case("1", (), "huh", "Red."))
    assert reflection.after == "Keep the question short. Do not answer. Instead, rewrite the request as a question."
    assert '"Red."' in model.requests[0].turns[0].text


def test_a_text_only_teacher_gets_no_image(rows):
    model = replying(ADVICE, abilities=Abilities(images=False))
    reflect(model, case=Case("1", rows[0].images, "huh", "Red."))
    assert not model.requests[0].images
