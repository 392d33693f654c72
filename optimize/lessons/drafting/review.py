"""Keeps what a person has rejected from coming back in other words."""

from collections.abc import Sequence

from evaluate.words import content_words, words
from optimize.strategies.parts.lessons import Lesson

_SHARED = 0.5
"""A lesson that has this share of a rejected one's own words says the same."""
_STEM = 5
"""Words that begin with the same so many letters count as one, as "reply" and "replying" do."""


def is_ruled_out(lesson: Lesson, rejected: Sequence[Lesson], accepted: Sequence[Lesson]) -> bool:
    """Whether it is one of the `rejected`, or a rewording. Words of the `accepted` lessons tell neither."""
    common = {stem for one in accepted for stem in _stems(one)}
    return any(_says_the_same(lesson, one, common) for one in rejected)


def _says_the_same(lesson: Lesson, rejected: Lesson, common: set[str]) -> bool:
    if lesson.id == rejected.id:
        return True
    if lesson.labels or rejected.labels:
        return False
    if lesson.is_a_meaning and rejected.is_a_meaning:
        return any(lesson.phrase_in(phrase) for phrase in rejected.when) or any(map(rejected.phrase_in, lesson.when))
    if lesson.requests and rejected.requests and words(lesson.requests[0]) != words(rejected.requests[0]):
        return False
    own = _stems(rejected) - common or _stems(rejected)
    return bool(own) and len(own & _stems(lesson)) >= _SHARED * len(own)


def _stems(lesson: Lesson) -> set[str]:
    return {word.removesuffix("s")[:_STEM] for word in content_words(lesson.text)}
