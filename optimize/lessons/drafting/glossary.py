"""Reads the user's own glossary or rules: one lesson a line, or a table of terms."""

import re
from itertools import zip_longest
from pathlib import Path
from typing import Any

from evaluate.data.records import refuse
from evaluate.errors import UserError
from evaluate.files import read_text
from evaluate.words import is_question, words
from optimize.strategies.parts.lessons import Lesson

MOST_LINES = 500
LONGEST = 500
_BULLET = re.compile(r"^(?:[-*\u2022]|\d+[.)])\s+")
_QUOTED = r"[\"'`\u201c\u2018\u300c]([^\"`\u201d\u300d]{1,40}?)[\"'`\u201d\u2019\u300d]"
_SIGN = r"\s*(?:->|=>|\u2192|[:=\t\uff1a]|\s[-\u2013\u2014]+\s)\s*"
_VERB = r",?\s+(?:(?:they|we|it|that) )?(?:means?|stands for|is short for|refers to|(?=asks\b))\s*"
_ENTRIES = (
    re.compile(rf"[^\"'`\u201c]*?{_QUOTED}(?:{_SIGN}|{_VERB})(.+)", re.IGNORECASE),
    re.compile(rf"{_QUOTED}\s*(.+)"),
    re.compile(rf"((?:[^\s:=]+ ){{0,2}}?[^\s:=]+?)(?:{_SIGN}|{_VERB})(.+)", re.IGNORECASE),
)
_TABLES = (".csv", ".tsv", ".xlsx")
_TERMS = ("term", "word", "abbreviation", "acronym", "shorthand", "phrase", "source")
_MEANINGS = ("meaning", "definition", "description", "explanation", "means", "expansion", "target")
_TABLE_RULE = re.compile(r"(?=.*-)(?=.*\|)[-:| ]+")
_SHORT_MEANING = 4
_HEADINGS = frozenset("note notes nb rule tip hint important warning caution reminder example always never".split())
"""Before a colon, these open a sentence and are no term."""


def read_glossary(file: Path) -> tuple[Lesson, ...]:
    """A term with its meaning applies where that term is. Any other line always applies."""
    lessons = _from_table(file) if file.suffix.lower() in _TABLES else _from_lines(read_text(file).splitlines())
    if not lessons:
        raise UserError(f'lessons: {file} has no lesson. Write one a line, such as: "PG" means the pressure gauge')
    if len(lessons) > MOST_LINES:
        raise UserError(f"lessons: {file} has {len(lessons):,} lessons, and the limit is {MOST_LINES}. Remove some.")
    for place, lesson in lessons.items():
        if len(lesson.text) > LONGEST:
            raise UserError(f"lessons: {file}, {place}, has over {LONGEST} characters. Write one lesson a line.")
    return tuple(dict.fromkeys(lessons.values()))


def _from_table(file: Path) -> dict[str, Lesson]:
    """By their places. Other columns than the term and its meaning are left out."""
    from evaluate.data.spreadsheets import NoHeader, delimited_records, workbook_records  # openpyxl is slow to import

    known = (*_TERMS, *_MEANINGS)
    remedy = "Give it a header row with the columns term and meaning."
    try:
        if file.suffix.lower() == ".xlsx":
            records = workbook_records(file, known, None)
        else:
            records = delimited_records(file, known, None, is_strict=False)
    except NoHeader:
        raise UserError(f"lessons: {file} is a table, and its columns have no names that are known. {remedy}") from None
    refuse(file, [f"{record.place}: {record.problem}" for record in records if record.problem])
    lessons = {}
    for record in records:
        if len(record.fields) < 2:
            raise UserError(f"lessons: {file} has one column. {remedy}")
        term, meaning = _term_and_meaning(record.fields)
        if not words(term + meaning):
            continue
        if not (words(term) and words(meaning)):
            raise UserError(
                f"lessons: {file}, {record.place}, lacks its term or its meaning. Fill it in, or remove it."
            )
        lessons[record.place] = _defined(term, meaning)
    return lessons


def _term_and_meaning(cells: dict[str, Any]) -> tuple[str, str]:
    """From the columns that are named so, or else from the first two."""
    meaning = next((name for name in cells if name in _MEANINGS), None)
    others = [name for name in cells if name != meaning]
    term = next((name for name in others if name in _TERMS), others[0])
    meaning = meaning or next(name for name in others if name != term)
    return " ".join(str(cells[term]).split()).strip("*`"), " ".join(str(cells[meaning]).split())


def _from_lines(lines: list[str]) -> dict[str, Lesson]:
    """By their places. In a Markdown table, the line above the dashes is the header."""
    lessons = {}
    header: list[str] = []
    for number, (line, following) in enumerate(zip_longest(map(str.strip, lines), lines[1:], fillvalue=""), 1):
        if "|" in line and _TABLE_RULE.fullmatch(following.strip()):
            header = [cell.lower() for cell in _cells(line)]
        elif "|" not in line:
            header = []
        if not words(line) or line.startswith("#") or [cell.lower() for cell in _cells(line)] == header:
            continue
        if header and len(cells := dict(zip(header, _cells(line), strict=False))) > 1:
            lessons[f"line {number}"] = _defined(*_term_and_meaning(cells))
        else:
            lessons[f"line {number}"] = _lesson(_BULLET.sub("", line))
    return lessons


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def _defined(term: str, meaning: str) -> Lesson:
    return _lesson(f'"{term}" means {meaning}', term, meaning)


def meaning_of(lesson: Lesson) -> str:
    """What an entry says that its word means."""
    return _entry(lesson.text)[1]


def _lesson(line: str, term: str = "", meaning: str = "") -> Lesson:
    if not term:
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
