"""Reads the user's own glossary or rules: one lesson a line."""

import re
from pathlib import Path

from evaluate.errors import UserError
from evaluate.files import read_text
from evaluate.words import is_question, words
from optimize.strategies.parts.lessons import Lesson

MOST_LINES, LONGEST = 500, 500
_BULLET = re.compile(r"^(?:[-*\u2022]|\d+[.)])\s+")
_QUOTED = r"[\"'`\u201c\u2018\u300c]([^\"`\u201d\u300d]{1,40}?)[\"'`\u201d\u2019\u300d]"
_SIGN = r"\s*(?:->|=>|\u2192|[:=\t\uff1a]|\s[-\u2013\u2014]+\s)\s*"
_VERB = r",?\s+(?:(?:they|we|it|that) )?(?:means?|stands for|is short for|refers to|(?=asks\b))\s*"
_ENTRIES = (
    re.compile(rf"[^\"'`\u201c]*?{_QUOTED}(?:{_SIGN}|{_VERB})(.+)", re.IGNORECASE),
    re.compile(rf"{_QUOTED}\s*(.+)"),
    re.compile(rf"((?:[^\s:=]+ ){{0,2}}?[^\s:=]+?)(?:{_SIGN}|{_VERB}|[,;](?=\S))(.+)", re.IGNORECASE),
)
_SHORT_MEANING = 4
_HEADINGS = frozenset("note notes nb rule tip hint important warning caution reminder example always never".split())
"""Before a colon, these open a sentence and are no term."""


def read_glossary(file: Path) -> tuple[Lesson, ...]:
    """A line that opens with a word and its meaning applies where that word is. Any other always applies."""
    lines = {number: line.strip() for number, line in enumerate(read_text(file).splitlines(), 1)}
    lines = {number: _BULLET.sub("", line) for number, line in lines.items() if words(line) and line[0] != "#"}
    if not lines:
        raise UserError(f'lessons: {file} has no lesson. Write one a line, such as: "PG" means the pressure gauge')
    if len(lines) > MOST_LINES:
        raise UserError(f"lessons: {file} has {len(lines):,} lessons, and the limit is {MOST_LINES}. Remove some.")
    lessons: dict[str, Lesson] = {}
    for number, line in lines.items():
        if len(line) > LONGEST:
            raise UserError(f"lessons: {file}, line {number}, has over {LONGEST} characters. Write one lesson a line.")
        lessons.setdefault(line, _lesson(line))
    return tuple(lessons.values())


def meaning_of(lesson: Lesson) -> str:
    """What an entry says that its word means."""
    return _entry(lesson.text)[1]


def _lesson(line: str) -> Lesson:
    term, meaning = _entry(line)
    when = _spellings(re.sub(r" (X|\{rest\})$", "", term))
    if not (when and words(meaning)) or term.lower() in _HEADINGS:
        return Lesson(text=line)
    if "{rest}" in meaning or (term.endswith(" X") and is_question(meaning)):
        return Lesson(text=line.replace("{rest}", "X"), when=when, wording=re.sub(r"\bX\b", "{rest}", meaning))
    is_name = len(words(meaning)) <= _SHORT_MEANING and not is_question(meaning) and not meaning.startswith("asks")
    return Lesson(text=line, when=when, replacement=meaning if is_name else "")


def _spellings(term: str) -> tuple[str, ...]:
    """A slash parts two spellings, as in "PG/P.G.", unless it is part of an abbreviation such as "A/C" or "km/h"."""
    parts = [part.strip() for part in re.split(r"[/|]", term) if words(part)]
    is_one_term = any(len(part) == 1 and part.isascii() for part in parts)
    return (term.strip(),) if is_one_term else tuple(parts)


def _entry(line: str) -> tuple[str, str]:
    """The term and its meaning, or two empty texts."""
    found = next(filter(None, (pattern.fullmatch(line) for pattern in _ENTRIES)), None)
    return (found[1].strip("* "), found[2].strip(' ."\u201c\u201d')) if found else ("", "")
