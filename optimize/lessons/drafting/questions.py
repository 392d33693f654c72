"""A small teacher's round. It cannot write a lesson, but it can write the question that a right answer belongs to.

Plain code makes a lesson of each such question. Its worked examples are chat turns, since it copies those in a message.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from evaluate.data.images import Picture
from evaluate.models.lockstep import gather
from evaluate.models.protocol import Request, Turn
from evaluate.words import content_words, is_question
from optimize.lessons.drafting.edits import Edits, Pattern, objection
from optimize.lessons.drafting.wordings import about, generalised, names_its_own_thing, rewording
from optimize.strategies.parts.lessons import Lesson
from optimize.strategies.parts.rules import rest_of
from optimize.teacher.cases import Case
from optimize.teacher.reflection import Teacher

_NOTES = (
    ("um, tint far car thx", "silver", "What color is the far car?"),
    ("umbrella? lmk", "yes", "Is there an umbrella?"),
    ("gimme windows", "4", "How many windows are there?"),
    ("hey so keys, asap", "on table", "Where are the keys?"),
    ("update re old woman", "reading", "What is the old woman doing?"),
    ("ok outlook for me", "rainy", "What is the weather like?"),
)
_ANSWERS = (
    ("far car", "silver, red, white", "What color is the far car?"),
    ("umbrella", "yes, no", "Is there an umbrella?"),
    ("windows", "4, 1, 12", "How many windows are there?"),
    ("keys", "on table, outside, left", "Where are the keys?"),
    ("", "rainy, sunny", "What is the weather like?"),
    ("watch", "rolex, nike, dell", "What brand is the watch?"),
)
_KINDS = (
    ("rolex, nike, dell", "What brand is this?"),
    ("winter, summer", "What season is this?"),
    ("french, chinese", "What language is this?"),
    ("violin, drums, guitar", "What instrument is this?"),
)
_MEANINGS = (
    ("the brand of a thing", "watch", "What brand is the watch?"),
    ("whether something is open", "far door", "Is the far door open?"),
    ("asks about the weather", "", "What is the weather like?"),
    ("place", "keys", "Where are the keys?"),
    ("the number of things", "windows", "How many windows are there?"),
)
_ANY_THING = ("this", "the object")
"""A request that names no thing is about the whole photo, or about the thing that stands out in it."""
_TOKENS = 16


async def restate(teacher: Teacher, case: Case) -> str:
    """The plain question behind one request, or "". What it leaves out shows which words are the users' own."""
    shown = [(_asking(Note=note, Answer=answer), question) for note, answer, question in _NOTES]
    return await _question(teacher, _after(shown, _asking(Note=case.instruction.lower(), Answer=case.reference)), [])


@dataclass(frozen=True, slots=True)
class _Attempt:
    """One way to ask for the question behind a case."""

    case: Case
    request: Request
    seen: frozenset[str]
    """The photos that the question is written from."""


async def write_questions(teacher: Teacher, pattern: Pattern) -> Edits:
    """Asks for the question behind the round's answers in several ways, and makes a draft of each."""
    found = Edits()
    attempts = [*_attempts_for_each_case(teacher, pattern), _attempt_from_the_answers_alone(pattern)]
    questions = await gather(_question(teacher, attempt.request, found.rejected) for attempt in attempts)
    thing = rest_of(pattern.cases[0].instruction, pattern.cue, pattern.filler)
    if content_words(thing):
        questions[-1] = questions[-1].replace(" this?", f" the {thing.removeprefix('the ')}?")

    written = list(zip(attempts, questions, strict=True))
    for attempt, question in written:
        lesson = generalised(attempt.case.instruction, question, pattern.cue, pattern.filler, pattern.source)
        for_other_cases = {text for other, text in written if other.case is not attempt.case}
        if lesson is None or _fits_one_photo(lesson, attempt, is_shared=question in for_other_cases):
            if question:
                found.rejected.append(("fits only its own request", question))
        elif reason := objection(lesson, pattern.cases):
            found.rejected.append((reason, question))
        else:
            found.written += [(one, attempt.seen) for one in _with_general_wordings(lesson, pattern)]
    return found


def _attempts_for_each_case(teacher: Teacher, pattern: Pattern) -> list[_Attempt]:
    """From the answers and the case's thing, from those and its photo, and from its photo alone."""
    shown = [(_asking(Answers=answers, About=thing), question) for thing, answers, question in _ANSWERS]
    all_photos = frozenset(pattern.photos)
    attempts = []
    for case, photo in zip(map(teacher.visible, pattern.cases), pattern.photos, strict=True):
        answers = ", ".join(dict.fromkeys(one.reference for one in (case, *pattern.cases)))
        text = _asking(Answers=answers, About=rest_of(case.instruction, pattern.cue, pattern.filler))
        attempts.append(_Attempt(case, _after(shown, text), all_photos))
        if case.images:
            attempts.append(_Attempt(case, _after(shown, text, case.images), all_photos))
            text = f'Write a short question about this image whose answer is "{case.reference}".'
            start = "Question:" if teacher.model.info().abilities.start else ""
            alone = Request((Turn("user", text, case.images),), _TOKENS, stop=("\n",), start=start)
            attempts.append(_Attempt(case, alone, frozenset([photo])))
    return attempts


def _attempt_from_the_answers_alone(pattern: Pattern) -> _Attempt:
    shown = [(_asking(Answers=answers), question) for answers, question in _KINDS]
    answers = ", ".join(dict.fromkeys(case.reference for case in pattern.cases))
    return _Attempt(pattern.cases[0], _after(shown, _asking(Answers=answers)), frozenset(pattern.photos))


def _fits_one_photo(lesson: Lesson, attempt: _Attempt, is_shared: bool) -> bool:
    """Without a thing to ask about, the teacher takes one from the photo, unless another gets the same question."""
    if "{rest}" in lesson.wording:
        return False
    return not is_shared if attempt.request.images else names_its_own_thing(lesson)


def _with_general_wordings(lesson: Lesson, pattern: Pattern) -> list[Lesson]:
    """A lesson may name a thing that the round's photos share only by chance."""
    if not names_its_own_thing(lesson):
        return [lesson]
    return [lesson, *(rewording(pattern.cue, about(thing, lesson), pattern.source) for thing in _ANY_THING)]


def in_the_users_words(pattern: Pattern) -> Edits:
    """A small teacher cannot put a comment into other words, so the draft quotes it."""
    comment = " ".join(pattern.cases[0].comment.split())
    lesson = Lesson(text=f"Users have said of earlier replies: {comment}", source="feedback")
    if reason := objection(lesson, pattern.cases):
        return Edits(rejected=[(reason, lesson.text)])
    return Edits(written=[(lesson, frozenset(pattern.photos))])


async def as_rule(
    writer: Teacher, lesson: Lesson, meaning: str, request: str, filler: Collection[str]
) -> Lesson | None:
    """The user's lesson with a wording that says the same, for a student that does not follow prose."""
    cue = lesson.phrase_in(request) or ""
    shown = [(_asking(Asked=asked, About=thing), question) for asked, thing, question in _MEANINGS]
    question = await _question(writer, _after(shown, _asking(Asked=meaning, About=rest_of(request, cue, filler))), [])
    found = generalised(request, question, cue, filler, "user")
    return lesson.changed(wording=found.wording, replacement="") if found and found.wording else None


def _asking(**facts: str) -> str:
    lines = [f"{label}: {' '.join(text.split())}" for label, text in facts.items() if text]
    return "\n".join([*lines, "Write the question."])


def _after(shown: Sequence[tuple[str, str]], text: str, images: tuple[Picture, ...] = ()) -> Request:
    turns = [turn for asked, question in shown for turn in (Turn("user", asked), Turn("assistant", question))]
    return Request((*turns, Turn("user", text, images)), _TOKENS, stop=("\n",))


async def _question(teacher: Teacher, request: Request, rejected: list[tuple[str, str]]) -> str:
    """The reply up to its question mark, or "" if it has none."""
    if not (reply := await teacher.draft(request, rejected)):
        return ""
    question, mark, _ = reply.text.strip().partition("?")
    if not (mark or (reply.finish == "stop" and is_question(question))):
        rejected.append(("not a question", reply.text))
        return ""
    return question + mark
