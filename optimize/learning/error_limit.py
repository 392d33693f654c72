"""The lowest threshold on a confidence at which the answers' error is under a limit, with 95% confidence.

Trying every threshold and taking the lowest that passes would find one by luck. So the thresholds are tested in a
fixed order, from strict to lax, and the first failure ends the run of tests: fixed-sequence testing, which makes a
false claim no more often than one test does. A strict threshold may fail for its few rows alone, so there are several
runs, which start at different coverages and share the 5%.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from evaluate.statistics import MIN_GROUPS, Estimate, estimate
from evaluate.tasks.protocol import Measure

_CHANCE = 0.05
_STARTS = (0.1, 0.3, 0.7)
"""Shares of the answers."""
_STEPS = 50


class Rated(NamedTuple):
    """An answer, with a confidence from a model that has not seen its group."""

    confidence: float
    score: float
    group: str


def error_above(answers: Sequence[Rated], threshold: float) -> Estimate:
    """Among the answers with at least this confidence. Rows of one group count as one piece of evidence."""
    given = [answer for answer in answers if answer.confidence >= threshold]
    return estimate([Measure(1 - answer.score) for answer in given], [answer.group for answer in given])


def threshold_at(answers: Sequence[Rated], share: float) -> float:
    """The one that lets this share of the answers through, or more where confidences tie. For all of them, it is 0."""
    confidences = sorted((answer.confidence for answer in answers), reverse=True)
    threshold = confidences[max(1, math.ceil(share * len(confidences))) - 1]
    return threshold if threshold > confidences[-1] else 0.0


def lowest_safe_threshold(answers: Sequence[Rated], max_error: float) -> float | None:
    """None where the limit is out of reach on these answers."""
    if not answers:
        return None
    safe = []
    for start in _STARTS:
        for step in range(round(start * _STEPS), _STEPS + 1):
            threshold = threshold_at(answers, step / _STEPS)
            if not _is_under(error_above(answers, threshold), max_error, _CHANCE / len(_STARTS)):
                break
            safe.append(threshold)
    return min(safe, default=None)


def _is_under(error: Estimate, limit: float, chance: float) -> bool:
    """A one-sided test at that level."""
    if error.groups < MIN_GROUPS or error.value >= limit:
        return False
    least, most = error.limits
    two_sided = replace(error, value=error.value - limit, limits=(least - limit, most - limit)).p_value
    return two_sided is not None and two_sided / 2 < chance
