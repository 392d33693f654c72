"""Makes a lesson about a word from one request that has it, and that request in plain words."""

import re
from collections.abc import Collection
from difflib import SequenceMatcher

from evaluate.words import around, content_words, has_phrase, opens_a_question, without_edges, words
from optimize.strategies.parts.lessons import Author, Lesson
from optimize.strategies.parts.rules import rest_of

_PHOTO = "(?:image|photo|picture)"
_ABOUT_A_THING = re.compile(rf"(?P<opening>(?:\S+ ){{3,}}?)the (?!{_PHOTO}\?)\w+(?: in (?:the|this) {_PHOTO})?\?")


def generalised(request: str, wording: str, cue: str, filler: Collection[str], source: Author) -> Lesson | None:
    """None where the wording still has the cue, or lacks some of what the request is about."""
    wording = " ".join(wording.replace("{", "(").replace("}", ")").split())
    if not words(wording) or has_phrase(wording, cue):
        return None
    said = words(wording)
    before, after = map(words, around(request, cue))
    middle = said[len(before) : len(said) - len(after)]
    if middle and before and len(before + after) > 1 and said == before + middle + after:
        return replacing(cue, " ".join(middle), source)
    rest = words(rest_of(request, cue, filler))
    shared = SequenceMatcher(None, rest, said, autojunk=False).find_longest_match()
    thing = " ".join(said[shared.b : shared.b + shared.size])
    if not content_words(thing):
        return None if content_words(" ".join(rest)) else rewording(cue, wording[0].upper() + wording[1:], source)
    template = "{rest}".join(around(wording, thing)).replace(" an {rest}", " a {rest}")
    if content_words(" ".join(rest)) & set(words(template)) or words(template) == ["rest"]:
        return None
    return rewording(cue, template[0].upper() + template[1:], source)


def names_its_own_thing(lesson: Lesson) -> bool:
    """As "What color is the car?" does for a request that names none. Written without a photo, that is made up."""
    return bool(_ABOUT_A_THING.fullmatch(lesson.wording))


def about(thing: str, lesson: Lesson) -> str:
    """The wording of a lesson that names its own thing, with this thing in its place."""
    return _ABOUT_A_THING.sub(rf"\g<opening>{thing}?", lesson.wording)


def rewording(cue: str, wording: str, source: Author) -> Lesson:
    wording += "?" * (opens_a_question(wording) and wording[-1] not in "?.!")
    typed = f"{cue} X" if "{rest}" in wording else cue
    text = f'"{typed}" means "{wording.replace("{rest}", "X")}"'
    return Lesson(text=text, when=(cue,), wording=wording, source=source)


def replacing(cue: str, meaning: str, source: Author) -> Lesson:
    meaning = without_edges(meaning, ())
    return Lesson(text=f'"{cue}" means "{meaning}".', when=(cue,), replacement=meaning, source=source)
