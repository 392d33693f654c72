"""What people said of a logged reply: the columns `feedback` and `rating`."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.cells import quoted
from evaluate.data.chats import LOGGED_REPLY
from evaluate.data.records import refuse
from evaluate.data.sample import Sample

log = logging.getLogger(__name__)
FEEDBACK = "feedback"
RATING = "rating"
RATED_GOOD = "rated_good"
"""The column in which `with_ratings` puts what a rating comes to."""
_GOOD = "true yes good up thumbsup positive like liked pass correct helpful \U0001f44d".split()
_BAD = "false no bad down thumbsdown negative dislike disliked fail incorrect unhelpful \U0001f44e".split()
_SCALES = {1: 0.5, 5: 4, 10: 7, 100: 70}
"""For the top of each usual scale, the least rating that is good."""
_LONGEST_COMMENT = 2000


def logged_reply_of(row: Sample) -> str:
    return str(row.extra.get(LOGGED_REPLY, ""))


def comment_of(row: Sample) -> str:
    """Returns what someone wants changed in the row's reply, or "". Praise for a good reply asks for nothing."""
    comment = row.extra.get(FEEDBACK)
    if not isinstance(comment, str) or row.extra.get(RATED_GOOD) or is_a_rating(comment):
        return ""
    return comment.strip()[:_LONGEST_COMMENT]


def with_ratings(rows: Sequence[Sample], file: Path) -> list[Sample]:
    """Sets `RATED_GOOD` wherever a logged reply has a rating. Refuses the file if a rating cannot be read."""
    ratings = {row.id: _rating_of(row) for row in rows if logged_reply_of(row)}
    ratings = {name: rating for name, rating in ratings.items() if rating is not None}
    least_good = _least_good_number(ratings.values())
    is_good = {}
    problems = []
    for name, rating in ratings.items():
        number = _as_number(rating)
        is_good[name] = _in_a_word(rating) if number is None else number >= least_good
        if is_good[name] is None:
            problems.append(f"row {name}: rating is {quoted(rating)}. Write good or bad, true or false, or a number.")
    refuse(file, problems)

    def rated(row: Sample) -> Sample:
        return replace(row, extra={**row.extra, RATED_GOOD: is_good[row.id]})

    return [rated(row) if row.id in is_good else row for row in rows]


def _least_good_number(ratings: Iterable[Any]) -> float:
    """The highest number among the ratings says which scale they are on."""
    highest = max((number for number in map(_as_number, ratings) if number is not None), default=0)
    top = next((top for top in _SCALES if top >= highest), max(_SCALES))
    if top > 1:
        log.info("Ratings are read on a scale up to %d, where %g or more is good.", top, _SCALES[top])
    return _SCALES[top]


def is_a_rating(value: Any) -> bool:
    return _in_a_word(value) is not None or _as_number(value) is not None


def _rating_of(row: Sample) -> Any:
    """Many tools put their thumbs into a column named feedback."""
    feedback = row.extra.get(FEEDBACK)
    return row.extra.get(RATING, feedback if is_a_rating(feedback) else None)


def _in_a_word(rating: Any) -> bool | None:
    word = "".join(letter for letter in str(rating).lower() if letter.isalnum() or letter in (*_GOOD, *_BAD))
    if word in _GOOD:
        return True
    return False if word in _BAD else None


def _as_number(rating: Any) -> float | None:
    try:
        number = float(str(rating))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def has_only_a_comment(row: Sample) -> bool:
    """Whether a comment, and no reference, says what the row's reply should be."""
    return row.target is None and bool(comment_of(row))
