"""A round that is more than the teacher's service takes, and lessons that are long enough to cache."""

import re

import pytest

from evaluate.data.images import Picture
from evaluate.messages import Question
from evaluate.models import Failure
from evaluate.models.lockstep import run
from evaluate.models.service_errors import read_error
from optimize.lessons.drafting.edits import Pattern, edit
from optimize.strategies.composed import Composed
from optimize.strategies.parts.lessons import Lesson, Lessons
from optimize.strategies.protocol import Dialogue, Prompt
from optimize.teacher.cases import Case
from tests.scripted import Scripted, replying, teacher_of

CASES = tuple(Case(str(n), (Picture(bytes([n])),), f"tint {n}", "", "no", "red") for n in range(4))
PATTERN = Pattern("tint", CASES, tuple("abcd"), (0,))
EDITS = '{"edits": [{"when": ["tint"], "text": "tint asks for the colour."}]}'


@pytest.mark.parametrize(
    "words", ["This model supports up to 3 images", "Total number of images exceeds the maximum allowed of 8"]
)
def test_past_a_limit_on_images_the_teacher_sees_fewer_rows_each_with_its_photo(words):
    model = Scripted(lambda request: read_error(400, words, "m") if len(request.images) > 2 else EDITS)
    ((_, seen),) = run(edit(teacher_of(model), PATTERN)).written
    last = model.requests[-1]
    assert (len(model.requests), len(last.images), seen) == (3, 2, {"a", "d"})
    assert re.findall(r"Request \d \(photo \d\)", last.turns[0].text) == ["Request 1 (photo 1)", "Request 2 (photo 2)"]


def test_a_context_that_overflows_is_not_taken_for_a_teacher_that_cannot_write_edits():
    edits = run(edit(teacher_of(Scripted(lambda _: Failure("context", "too long"))), PATTERN))
    assert (edits.is_too_large, edits.is_readable) == (True, True)


def test_notes_can_open_the_turn_where_a_service_caches_them():
    part = Lessons(lessons=(Lesson(text="Be exact."),), way="prompt", before_photos=True)
    student = replying("red")
    strategy = Composed(prompt=Prompt(template="Q: {instruction}"), parts=(part,))
    run(strategy.answer(Question("tint", CASES[0].images), Dialogue(student)))
    notes, photo, request = student.requests[0].turns[0].blocks
    assert (notes.text.endswith("Be exact."), bool(photo.image), request.text) == (True, True, "Q: tint")
