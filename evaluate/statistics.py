"""Scores and paired differences, with score intervals over groups.

Rows of one photo are not independent, so the photo is the unit. A t interval takes its width from the spread that was
seen, and has none where no row changed. A score interval asks, of each value that the truth might have, what the spread
would then be: that of the likeliest population with this mean, which may hold photos as bad as a score can be though
none was drawn. With one yes-or-no row for each photo it is Wilson's interval, and Tango's for a difference, with
Student's quantile in place of the normal one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evaluate.tasks.protocol import LabelMeasure, Measure

MIN_GROUPS = 10
"""With fewer groups than this, no interval is given and no gain is claimed."""
_UPPER_TAIL = 0.975
"""A two-sided 95% interval ends at this quantile."""
_LEAST_QUANTILE = 1.95
"""Student's quantile never falls under this, however many groups there are."""
_DIGITS = 12
"""Values are rounded to so many decimals, so that equal scores do not differ by the order of their sums."""
_TOLERANCE = 1e-9
Vector = NDArray[Any]


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """The standard error, from the spread that was seen. No interval or test rests on it."""
    groups: int
    influences: tuple[float, ...] = field(default=(), repr=False)
    """How far each group draws the value up or down. They sum to 0."""
    shares: tuple[float, ...] = field(default=(), repr=False)
    """Each group's share of the weight. They sum to 1."""
    limits: tuple[float, float] = (-1.0, 1.0)
    """The least and the most that the value can be."""

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, or None with too little data."""
        if self.groups < MIN_GROUPS:
            return None
        return self._end(self.limits[0]), self._end(self.limits[1])

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value against a true value of 0. It is under 0.05 just when the interval leaves 0 out."""
        from scipy.special import stdtr

        if self.groups < 2:
            return None
        return float(2 * stdtr(self._degrees_of_freedom(self.groups), -abs(self.z_score(0.0))))

    def is_above(self, bound: float) -> bool:
        """Whether there is an interval, and all of it lies above `bound`."""
        return self.groups >= MIN_GROUPS and self.z_score(bound) > self._quantile(self.groups)

    def is_below(self, bound: float) -> bool:
        """Whether the value lies clearly below `bound`. Any number of groups will do, so that a plain loss shows."""
        return self.z_score(bound) < -self._quantile(self.groups)

    def groups_to_clear(self, bound: float) -> int | None:
        """Returns how many groups in all would lift the interval above `bound`, if the new ones were like these."""
        z = self.z_score(bound)
        if z <= 0 or self.groups < 2:
            return None
        # The score grows with the root of the count, so the search can start where it reaches the least quantile.
        needed = max(MIN_GROUPS, self.groups + 1, math.floor(self.groups * (_LEAST_QUANTILE / z) ** 2))
        while z * math.sqrt(needed / self.groups) <= self._quantile(needed):
            needed += max(1, needed // 1000)
        return needed

    def z_score(self, truth: float) -> float:
        """Returns how many standard errors the value lies above `truth`, with the spread that it would then have."""
        if self.value == truth or not any(self.shares):
            return 0.0
        least, most = self.limits
        side = 1.0 if self.value > truth else -1.0
        limit = least if self.value > truth else most
        shares = np.array(self.shares)
        excess = side * (np.array(self.influences) + (self.value - truth) * shares)
        # The group that was not drawn scores the limit, and is as large as the group of a typical row.
        unseen_shortfall = side * (truth - limit) * float(shares @ shares)
        if unseen_shortfall <= 0:
            return side * math.inf
        return side * math.sqrt(_tilt(excess, unseen_shortfall) * abs(self.value - truth))

    def _degrees_of_freedom(self, groups: int) -> float:
        """Returns the degrees of freedom of so many groups like these. Groups of unequal size count as fewer."""
        unevenness = self.groups * math.fsum(share**2 for share in self.shares) or 1.0
        return max(1.0, groups / unevenness - 1)

    def _quantile(self, groups: int) -> float:
        from scipy.special import stdtrit

        return float(stdtrit(self._degrees_of_freedom(groups), _UPPER_TAIL))

    def _end(self, limit: float) -> float:
        """Returns the end of the interval on the side of `limit`."""
        from scipy.optimize import brentq

        quantile = self._quantile(self.groups)

        def beyond(truth: float) -> float:
            return abs(self.z_score(truth)) - quantile

        farthest = limit + _TOLERANCE * (self.value - limit)
        if abs(self.value - limit) < 1e-6 or beyond(farthest) <= 0:
            return limit
        return float(brentq(beyond, self.value, farthest, xtol=1e-12))


def _tilt(excess: Vector, unseen_shortfall: float) -> float:
    """Returns the multiplier of empirical likelihood, for groups that exceed a supposed mean by so much each.

    The likeliest population with that mean weighs each group by 1 / (1 + tilt * excess). Where no tilt is enough, the
    rest of the weight goes to the unseen group. Under it, the variance of the summed excess is that sum over the tilt.
    """
    from scipy.optimize import brentq

    def mean_excess(tilt: float) -> float:
        return float(np.sum(excess / (1 + tilt * excess)))

    steepest = (1 - _TOLERANCE) / max(unseen_shortfall, -float(excess.min()))
    if mean_excess(steepest) >= 0:
        return steepest
    if mean_excess(0.0) <= 0:  # rounding, very near the value
        return 0.0
    return float(brentq(mean_excess, 0.0, steepest))


def additive(measures: Sequence[Measure]) -> Sequence[Measure]:
    """Macro F1 is no mean of rows' scores. So each row gets the whole score, plus how far it draws that up or down.

    Those values have macro F1 as their mean, and to first order its variance. The labels are those of the references.
    """
    pairs = [(measure.wanted, measure.given) for measure in measures if isinstance(measure, LabelMeasure)]
    if not pairs:
        return measures
    hits = Counter(wanted for wanted, given in pairs if wanted == given)
    mentions = Counter(label for pair in pairs for label in pair)
    f1 = {wanted: 2 * hits[wanted] / mentions[wanted] for wanted, _ in pairs}
    macro_f1 = math.fsum(f1.values()) / len(f1)

    def influence(wanted: str, given: str) -> float:
        if wanted == given:
            return 2 * (1 - f1[wanted]) / mentions[wanted]
        return -sum(f1.get(label, 0.0) / mentions[label] for label in (wanted, given))

    return [Measure(macro_f1 + len(pairs) / len(f1) * influence(*pair)) for pair in pairs]


def ratio(measures: Sequence[Measure]) -> float:
    """Returns the score: the sum of the values over the sum of the weights."""
    measures = additive(measures)
    weight = math.fsum(measure.weight for measure in measures)
    return math.fsum(measure.value for measure in measures) / weight if weight else 0.0


def estimate(measures: Sequence[Measure], groups: Sequence[str]) -> Estimate:
    return _estimate(ratio(measures), _by_group(measures, groups), _range(measures))


def difference(first: Sequence[Measure], second: Sequence[Measure], groups: Sequence[str]) -> Estimate:
    """Estimates the first score less the second, paired row by row."""
    ours = _by_group(first, groups)
    theirs = _by_group(second, groups)
    paired = _ByGroup(influences=ours.influences - theirs.influences, shares=(ours.shares + theirs.shares) / 2)
    least, most = _range([*first, *second])
    return _estimate(ratio(first) - ratio(second), paired, limits=(least - most, most - least))


def _range(measures: Sequence[Measure]) -> tuple[float, float]:
    """Scores run from 0 to 1. A metric of the user's own may go further, and then what was seen sets the range."""
    scores = [0.0, 1.0, *(measure.value / measure.weight for measure in measures if measure.weight)]
    return min(scores), max(scores)


@dataclass(frozen=True, slots=True)
class _ByGroup:
    influences: Vector
    """Each group's influence on the score, to first order."""
    shares: Vector
    """Each group's share of the weight."""


def _by_group(measures: Sequence[Measure], groups: Sequence[str]) -> _ByGroup:
    measures = additive(measures)
    values = np.array([measure.value for measure in measures], dtype=float)
    weights = np.array([measure.weight for measure in measures], dtype=float)
    total = weights.sum() or 1.0
    _, group_numbers = np.unique(groups, return_inverse=True)
    return _ByGroup(
        influences=np.bincount(group_numbers, (values - ratio(measures) * weights) / total),
        shares=np.bincount(group_numbers, weights / total),
    )


def _estimate(value: float, by_group: _ByGroup, limits: tuple[float, float]) -> Estimate:
    influences = by_group.influences
    count = len(influences)
    error = math.sqrt(count / (count - 1) * float(influences @ influences)) if count > 1 else 0.0
    return Estimate(
        value=round(value, _DIGITS),
        error=round(error, _DIGITS),
        groups=count,
        influences=tuple(influences.tolist()),
        shares=tuple(by_group.shares.tolist()),
        limits=limits,
    )


def changes_by_group(lead: Estimate) -> Vector:
    """Returns each group's part of a difference. They sum to it."""
    return np.array(lead.influences) + lead.value * np.array(lead.shares)


def noise_between_equals(lead: Estimate) -> float:
    """Returns the standard deviation of a difference, were each group's change as likely to have either sign."""
    return float(np.linalg.norm(changes_by_group(lead)))


def chance_of_a_drop(lead: Estimate) -> float:
    """Returns how often two equal models would differ by as much, in this direction: McNemar's test over groups."""
    noise = noise_between_equals(lead)
    return NormalDist().cdf(lead.value / noise) if noise > _TOLERANCE else 1.0


def t_test(differences: Sequence[float]) -> float | None:
    """Returns the two-sided p-value of a plain t-test against 0, as papers report over seeds.

    None without any spread.
    """
    from scipy.special import stdtr

    found = estimate([Measure(one) for one in differences], [str(number) for number in range(len(differences))])
    return float(2 * stdtr(found.groups - 1, -abs(found.value) / found.error)) if found.error else None


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrects p-values for their number, so that the chance of any false finding is the chance stated."""
    count = len(p_values)
    smallest_first = sorted(range(count), key=p_values.__getitem__)
    corrected = [1.0] * count
    highest = 0.0
    for rank, index in enumerate(smallest_first):
        highest = max(highest, (count - rank) * p_values[index])
        corrected[index] = min(1.0, highest)
    return corrected


def agreement_of(given: Sequence[bool], found: Sequence[bool]) -> dict[str, float | None]:
    """Returns the share of equal verdicts, and Cohen's kappa, which is 0 for a rater that guesses or never varies."""
    from sklearn.metrics import accuracy_score, cohen_kappa_score

    kappa = float(cohen_kappa_score(given, found)) if len({*given, *found}) > 1 else None
    return {"agreement": float(accuracy_score(given, found)), "kappa": kappa}
