"""Finds, without a call, the word of each request that says what is asked, and the filler around it.

A request has one such cue. Requests with the same cue have answers of the same sort, while filler and the names of
things stand beside all cues. So the word whose requests are most alike takes them as its own, and then the next does.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from evaluate.data.sample import Sample, target_rows
from evaluate.kinds import Likeness, photo_count, rows_by_word
from evaluate.words import QUESTION_WORDS, around, words

_MOSTLY = 2 / 3
"""The share of a cue's requests that no other cue has taken, and of the plain wordings that leave filler out."""
_TERM_ROWS = 3
"""Two words are one term if they stand side by side in at least so many requests, and never apart."""


@dataclass(frozen=True, slots=True)
class Cues:
    by_row: dict[str, str]
    """The cue of each row that has one. It may be a term of several words."""
    filler: frozenset[str]


def find_cues(rows: Sequence[Sample], answers: Mapping[str, str], wordings: Mapping[str, str]) -> Cues:
    """`rows` are all whose words may be counted. By id, some training rows have `answers` and plain `wordings`."""
    targets = target_rows(rows)
    by_word = {word: found for word, found in rows_by_word(targets).items() if photo_count(found) > 1}
    strengths = _strengths(by_word, rows, answers, wordings)
    free = {word: len(found) for word, found in by_word.items()}
    by_row: dict[str, str] = {}

    def free_share(word: str) -> float:
        return free[word] / len(by_word[word])

    while candidates := [word for word in strengths if free_share(word) >= _MOSTLY]:
        word = max(candidates, key=lambda word: (strengths[word] * free_share(word), -free[word]))
        taken = [row for row in by_word[word] if row.id not in by_row]
        term = _term(word, taken, by_word, wordings)
        for row in taken:
            by_row[row.id] = term
            for other in free.keys() & words(row.instruction):
                free[other] -= 1
    return Cues(by_row, _filler(by_word, by_row, wordings))


def _strengths(
    by_word: Mapping[str, list[Sample]], rows: Sequence[Sample], answers: Mapping[str, str], wordings: Mapping[str, str]
) -> dict[str, float]:
    """How much each word looks like a cue. One that clear requests use too, or that plain wordings keep, looks less."""
    by_answer = Likeness(answers)
    by_opening = Likeness({name: tuple(words(wording)[:2]) for name, wording in wordings.items()})
    everywhere = rows_by_word(rows)
    strengths = {}
    for word, found in by_word.items():
        if word not in QUESTION_WORDS:
            evidence = max(0.0, by_answer.evidence(found)) + max(0.0, by_opening.evidence(found))
            own_share = len(found) / len(everywhere[word])
            kept_share = _share_that_keeps(word, [wordings[row.id] for row in found if row.id in wordings])
            strengths[word] = (1 + evidence) * own_share * (1 - kept_share / 2)
    return strengths


def _share_that_keeps(word: str, wordings: Sequence[str]) -> float:
    if not wordings:
        return 0.0
    return fmean(any(_is_same_word(word, other) for other in words(wording)) for wording in wordings)


def _is_same_word(one: str, other: str) -> bool:
    """Also where one has a short ending that the other lacks, as a plural does."""
    shorter, longer = sorted((one, other), key=len)
    is_a_noun = len(shorter) > 2 and shorter not in QUESTION_WORDS
    return shorter == longer or (is_a_noun and longer[:-1] == shorter)


def _term(word: str, rows: Sequence[Sample], by_word: Mapping[str, list[Sample]], wordings: Mapping[str, str]) -> str:
    """With the words that stand next to it in all these rows, as in "sit rep", unless they name a thing."""
    if len(rows) < _TERM_ROWS:
        return word

    def constant(neighbours: list[list[str]]) -> list[str]:
        """The one word that all rows have in this place, or none."""
        first = neighbours[0]
        if not first or any(neighbour != first for neighbour in neighbours):
            return []
        (neighbour,) = first
        is_everywhere = len(by_word.get(neighbour, ())) > 2 * len(rows) or neighbour in QUESTION_WORDS
        is_a_thing = _share_that_keeps(neighbour, [wordings[row.id] for row in rows if row.id in wordings]) > 0.5
        return [] if is_everywhere or is_a_thing else first

    term = [word]
    while True:
        sides = [around(row.instruction, " ".join(term)) for row in rows]
        before = constant([words(left)[-1:] for left, _ in sides])
        after = constant([words(right)[:1] for _, right in sides])
        if not (before or after):
            break
        term = [*before, *term] if before else [*term, *after]
    typed = unicodedata.normalize("NFC", rows[0].instruction.lower())
    left, right = around(typed, " ".join(term))
    return typed.removeprefix(left).removesuffix(right)


def _filler(
    by_word: Mapping[str, list[Sample]], cues: Mapping[str, str], wordings: Mapping[str, str]
) -> frozenset[str]:
    """The words that stand beside several cues, and that plain wordings leave out.

    A wording that keeps its request's cue has mistaken that for the thing, and what it leaves out says nothing.
    """
    cue_words = {word for cue in cues.values() for word in words(cue)}
    several = min(2, len(set(cues.values())))
    found = set()
    for word in by_word.keys() - cue_words:
        rows = [row for row in by_word[word] if row.id in cues]
        reworded = [row for row in rows if row.id in wordings]
        plain = [wordings[row.id] for row in reworded if cues[row.id] not in wordings[row.id].lower()]
        is_left_out = len(plain) > 1 and 1 - _share_that_keeps(word, plain) >= _MOSTLY - 1e-9
        if is_left_out and len({cues[row.id] for row in rows}) >= several:
            found.add(word)
    return frozenset(found)
