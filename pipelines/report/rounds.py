"""The page's section on the teacher: what each round wrote, and what became of it."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from optimize.teacher.reflection import Reflection
from pipelines.report.overview import LESSON_STATUS

_IN_THE_EXPERIENCE = "in the selected experience"
_SOURCES = {
    "teacher": "from one row's plain wording",
    "correction": "from a user's correction",
    "references": "by plain code, from your references",
}


@dataclass(frozen=True, slots=True)
class Wording:
    text: str
    fate: str
    is_frozen: bool


@dataclass(frozen=True, slots=True)
class Round:
    reflection: Reflection
    title: str
    wordings: list[Wording]
    """Of a round on lessons."""
    changes: list[tuple[str, str]]
    """Of a round that rewrote one text: runs of words, each under the element that shows what became of it."""


def rounds_of(reflections: Sequence[Reflection], lessons: Sequence[dict[str, Any]]) -> list[Round]:
    by_text = {lesson["text"]: lesson for lesson in reversed(lessons)}  # the frozen ones are listed first
    found = []
    for one in reflections:
        if one.sample_ids:
            wordings = [_wording(text, by_text.get(text)) for text in one.after.split("\n") if text]
            found.append(Round(one, f"Round {one.round}, group {one.chain + 1}", wordings, []))
        else:
            name = f"Seed {one.chain}, round {one.round}" if one.sample_id else "A summary of the lessons"
            found.append(Round(one, f"{name}: {_fate_of_round(one)}", [], _changes(one.before, one.after)))
    return found


def from_no_round(reflections: Sequence[Reflection], lessons: Sequence[dict[str, Any]]) -> list[Wording]:
    """The frozen lessons that no round wrote, each with where it is from."""
    written = {text for one in reflections for text in one.after.split("\n")}
    found = []
    for lesson in lessons:
        if lesson["frozen"] and lesson["text"] not in written:
            origin = "yours" if lesson["source"] == "user" else _SOURCES.get(lesson["source"], "from a summary")
            if lesson.get("change") == "kept":
                origin = "from the starting experience"
            found.append(Wording(lesson["text"], origin, is_frozen=True))
    return found


def _wording(text: str, lesson: dict[str, Any] | None) -> Wording:
    if lesson is None:
        return Wording(text, "not tested: it is on filler, or other wordings were proposed more often", False)
    if lesson["frozen"]:
        return Wording(text, _IN_THE_EXPERIENCE, True)
    if lesson["status"] == "helps":
        return Wording(text, "helps, but a candidate without it was selected", False)
    return Wording(text, LESSON_STATUS[lesson["status"]], False)


def _fate_of_round(reflection: Reflection) -> str:
    if reflection.in_experience:
        return _IN_THE_EXPERIENCE
    if reflection.status == "accepted":
        return "its wording passed the checks, but its scores did not get it selected"
    return "no draft passed the checks on its wording" if reflection.sample_id else "not kept"


def _changes(before: str, after: str) -> list[tuple[str, str]]:
    old, new = before.split(), after.split()
    parts = []
    for change, first, last, start, end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs = [("span", old[first:last])] if change == "equal" else [("del", old[first:last]), ("ins", new[start:end])]
        parts += [(element, " ".join(words)) for element, words in runs if words]
    return parts
