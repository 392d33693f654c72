"""The page's section on the teacher: what each round wrote, and what became of it."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optimize.teacher.reflection import Reflection
from pipelines.report.names import LESSON_STATUS

_IN_THE_EXPERIENCE = "in the selected experience"
_SOURCES = {
    "user": "yours",
    "teacher": "from one row's plain wording",
    "correction": "from a user's correction",
    "references": "by plain code, from your references",
}


@dataclass(frozen=True, slots=True)
class Wording:
    text: str
    fate: str
    is_frozen: bool


class Passage(NamedTuple):
    """Some words of a rewritten text. It is a tuple, since the page's template unpacks it."""

    element: str
    """The HTML element that shows what became of the words: `span`, `del` or `ins`."""
    text: str


@dataclass(frozen=True, slots=True)
class Round:
    reflection: Reflection
    title: str
    wordings: list[Wording]
    """A round on lessons has the wordings that it proposed."""
    changes: list[Passage]
    """A round that rewrote one text has the passages that it kept, removed and added."""


def rounds_of(reflections: Sequence[Reflection], lessons: Sequence[dict[str, Any]]) -> list[Round]:
    by_text = {lesson["text"]: lesson for lesson in reversed(lessons)}  # the frozen ones are listed first
    return [_round_on_lessons(one, by_text) if one.sample_ids else _round_on_one_text(one) for one in reflections]


def _round_on_lessons(reflection: Reflection, lessons: dict[str, dict[str, Any]]) -> Round:
    wordings = [_wording(text, lessons.get(text)) for text in reflection.after.split("\n") if text]
    return Round(reflection, f"Round {reflection.round}, group {reflection.chain + 1}", wordings, changes=[])


def _round_on_one_text(reflection: Reflection) -> Round:
    name = f"Seed {reflection.chain}, round {reflection.round}" if reflection.sample_id else "A summary of the lessons"
    changes = _changes(reflection.before, reflection.after)
    return Round(reflection, f"{name}: {_fate_of_round(reflection)}", wordings=[], changes=changes)


def from_no_round(reflections: Sequence[Reflection], lessons: Sequence[dict[str, Any]]) -> list[Wording]:
    """Returns the frozen lessons that no round wrote, each with where it is from."""
    written = {text for one in reflections for text in one.after.split("\n")}
    unwritten = [lesson for lesson in lessons if lesson["frozen"] and lesson["text"] not in written]
    return [Wording(lesson["text"], _origin(lesson), is_frozen=True) for lesson in unwritten]


def _origin(lesson: dict[str, Any]) -> str:
    if lesson.get("change") == "kept":
        return "from the starting experience"
    return _SOURCES.get(lesson["source"], "from a summary")


def _wording(text: str, lesson: dict[str, Any] | None) -> Wording:
    if lesson is None:
        return Wording(text, "not tested: it is on filler, or other wordings were proposed more often", is_frozen=False)
    if lesson["frozen"]:
        return Wording(text, _IN_THE_EXPERIENCE, is_frozen=True)
    if lesson["status"] == "helps":
        return Wording(text, "helps, but a candidate without it was selected", is_frozen=False)
    return Wording(text, LESSON_STATUS[lesson["status"]], is_frozen=False)


def _fate_of_round(reflection: Reflection) -> str:
    if reflection.in_experience:
        return _IN_THE_EXPERIENCE
    if reflection.status == "accepted":
        return "its wording passed the checks, but its scores did not get it selected"
    return "no draft passed the checks on its wording" if reflection.sample_id else "not kept"


def _changes(before: str, after: str) -> list[Passage]:
    old = before.split()
    new = after.split()
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    passages = []
    for change, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        old_words = " ".join(old[old_start:old_end])
        new_words = " ".join(new[new_start:new_end])
        if change == "equal":
            passages.append(Passage("span", old_words))
        else:
            passages += [Passage("del", old_words), Passage("ins", new_words)]
    return [passage for passage in passages if passage.text]
