"""Sorts rows into kinds of request: those that ask for the same sort of answer.

A kind is the requests that share a word, or one fixed instruction, or all that are left. The rows with "plane" are a
kind if knowing that word makes their answers much easier to predict.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from evaluate.data.sample import Sample, by_group
from evaluate.words import words

MIN_PHOTOS = 8
"""A kind has at least so many photos. Fewer say little about the answers that it takes."""
ALL_BUT_ALWAYS = 0.9
"""The share of rows from which something counts as the rule, and the other rows as its exceptions."""
_FALSE_KINDS = 0.05
"""The chance of finding any kind by a word, where the answers have nothing to do with the requests."""
_PRIOR_ROWS = 4
"""A word's answers are first expected to be like all rows'. That counts for as much as so many of its own rows."""
_RARE = object()
"""Stands for every answer that occurs once, so that a word whose answers are all rare is told from the others."""


@dataclass(frozen=True, slots=True)
class Kind:
    rows: tuple[Sample, ...]
    word: str = ""
    """The word that its requests share, if it is a kind by that."""
    instruction: str = ""
    """The instruction of all its rows, if they have the same."""


class Likeness:
    """Measures how much more alike some rows are, in one respect, than rows drawn at random."""

    def __init__(self, values: Mapping[str, Hashable]) -> None:
        """`values` has, by row id, what is compared, such as the reference."""
        counts = Counter(values.values())
        self._values = {name: value if counts[value] > 1 else _RARE for name, value in values.items()}
        self._shares = {value: count / len(values) for value, count in Counter(self._values.values()).items()}

    def evidence(self, rows: Sequence[Sample]) -> float:
        """Returns the log of the Bayes factor for these rows having values of their own.

        By chance it passes x once in e^x. Each value is predicted from the rows before it, and that is set against its
        share among all rows.
        """
        seen = Counter[Hashable]()
        evidence = 0.0
        for value in (self._values[row.id] for row in rows if row.id in self._values):
            share = self._shares[value]
            predicted = (seen[value] + _PRIOR_ROWS * share) / (seen.total() + _PRIOR_ROWS)
            evidence += math.log(predicted / share)
            seen[value] += 1
        return evidence


def photo_count(rows: Sequence[Sample]) -> int:
    return len({row.group for row in rows})


def repeat(rows: Sequence[Sample], values: Mapping[str, str]) -> bool:
    """Whether a new row would all but always have one of these rows' values, which are given by id.

    By Good and Turing, a new value is as likely as the share of the photos whose value no other has.
    """
    photos = Counter(value for _, value in {(row.group, values[row.id]) for row in rows})
    alone = sum(count == 1 for count in photos.values())
    return 1 - alone / photos.total() >= ALL_BUT_ALWAYS


def rows_by_word(rows: Sequence[Sample]) -> dict[str, list[Sample]]:
    found: dict[str, list[Sample]] = {}
    for row in rows:
        for word in dict.fromkeys(words(row.instruction)):
            found.setdefault(word, []).append(row)
    return found


def kinds_of_request(
    rows: Sequence[Sample],
    answers: Mapping[str, str],
    is_of_use: Callable[[Sequence[Sample]], bool] = lambda rows: True,
) -> list[Kind]:
    """Every row is in one kind. `answers` has each row's reference by its id.

    A word makes a kind only if its rows are `is_of_use`.
    """
    if fields := dict.fromkeys(row.field for row in rows if row.field):
        return [Kind(tuple(row for row in rows if row.field == name), instruction=name) for name in fields]
    likeness = Likeness(answers)
    by_word = {word: found for word, found in rows_by_word(rows).items() if photo_count(found) >= MIN_PHOTOS}
    needed = math.log(max(1, len(by_word)) / _FALSE_KINDS)
    evidence = {word: likeness.evidence(found) for word, found in by_word.items()}
    telling = [word for word in by_word if evidence[word] > needed]

    kinds: list[Kind] = []
    taken: set[str] = set()
    for word in sorted(telling, key=lambda word: -evidence[word]):
        free = [row for row in by_word[word] if row.id not in taken]
        if photo_count(free) >= MIN_PHOTOS and likeness.evidence(free) > needed and is_of_use(free):
            kinds += _split_by_instruction(free, answers, word)
            taken.update(row.id for row in free)
    return kinds + _split_by_instruction([row for row in rows if row.id not in taken], answers)


def _split_by_instruction(rows: Sequence[Sample], answers: Mapping[str, str], word: str = "") -> list[Kind]:
    """A frequent instruction is a kind of its own, unless it only rewords the others."""
    by_instruction: dict[tuple[str, ...], list[Sample]] = {}
    for row in rows:
        by_instruction.setdefault(tuple(words(row.instruction)), []).append(row)
    likeness = Likeness({row.id: answers[row.id] for row in rows})
    needed = math.log(max(1, len(by_instruction)) / _FALSE_KINDS)
    # One photo has two answers only where two different things are asked of it.
    disputed = {photo for photo, found in by_group(rows).items() if _differ_by_instruction(found, answers)}
    fixed_rows = sum(len(found) for found in by_instruction.values() if photo_count(found) >= MIN_PHOTOS)
    are_all_fixed = fixed_rows >= ALL_BUT_ALWAYS * len(rows)

    kinds: list[Kind] = []
    others: list[Sample] = []
    for found in by_instruction.values():
        is_disputed = are_all_fixed and any(row.group in disputed for row in found)
        asks_something_else = is_disputed or likeness.evidence(found) > needed
        if len(found) == len(rows) or (photo_count(found) >= MIN_PHOTOS and asks_something_else):
            kinds.append(Kind(tuple(found), instruction=found[0].instruction))
        else:
            others += found
    if not others:
        return kinds
    if len({tuple(words(row.instruction)) for row in others}) == 1:
        return [*kinds, Kind(tuple(others), instruction=others[0].instruction)]
    return [*kinds, Kind(tuple(others), word=word)]


def _differ_by_instruction(rows: Sequence[Sample], answers: Mapping[str, str]) -> bool:
    instructions = {tuple(words(row.instruction)) for row in rows}
    return len(instructions) > 1 and len({answers[row.id] for row in rows}) > 1
