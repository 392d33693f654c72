"""Scores with cluster-t intervals. Rows of one photo are not independent, so the photo is the unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evaluate.tasks.protocol import Measure

MIN_GROUPS = 10


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    error: float
    """The standard error."""
    groups: int

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval, or None with too little data."""
        if self.groups < MIN_GROUPS:
            return None
        from scipy.special import stdtrit

        half = float(stdtrit(self.groups - 1, 0.975)) * self.error
        return self.value - half, self.value + half

    @property
    def p_value(self) -> float | None:
        """Two-sided, against a true value of 0."""
        if self.groups < 2:
            return None
        if not self.error:
            return float(self.value == 0)
        from scipy.special import stdtr

        return float(2 * stdtr(self.groups - 1, -abs(self.value) / self.error))

    def groups_to_clear(self, bound: float) -> int | None:
        """How many groups in all would lift the interval above `bound`, if value and spread stayed as they are."""
        if self.value <= bound or self.groups < 2:
            return None
        return max(
            MIN_GROUPS, self.groups + 1, math.ceil(self.groups * (2.05 * self.error / (self.value - bound)) ** 2)
        )


def ratio(measures: Sequence[Measure]) -> float:
    weight = math.fsum(measure.weight for measure in measures)
    return math.fsum(measure.value for measure in measures) / weight if weight else 0.0


def estimate(measures: Sequence[Measure], groups: Sequence[str]) -> Estimate:
    return _clustered(ratio(measures), _influence(measures), groups)


def difference(first: Sequence[Measure], second: Sequence[Measure], groups: Sequence[str]) -> Estimate:
    """The first score less the second, paired row by row."""
    return _clustered(ratio(first) - ratio(second), _influence(first) - _influence(second), groups)


def _influence(measures: Sequence[Measure]) -> NDArray[np.float64]:
    """Each row's pull on the ratio, to first order. For a plain mean that is its deviation over n."""
    values, weights = np.array(measures, dtype=float).reshape(-1, 2).T
    pull: NDArray[np.float64] = (values - ratio(measures) * weights) / (weights.sum() or 1)
    return pull


def _clustered(value: float, influence: NDArray[np.float64], groups: Sequence[str]) -> Estimate:
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], influence)
    count = len(sums)
    error = math.sqrt(count / (count - 1) * float(sums @ sums)) if count > 1 else 0.0
    return Estimate(round(value, 12), round(error, 12), count)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number, so that the chance of any false finding is the chance stated."""
    corrected, running = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        corrected[index] = running = min(1.0, max(running, (len(p_values) - rank) * p_values[index]))
    return corrected
