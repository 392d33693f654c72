"""How far one candidate must be ahead of another before selection believes it."""

import functools
import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Margin:
    value: float
    noise: float
    """The standard deviation that it would have between two equal candidates which disagree as often as these."""

    def exceeds(self, deviations: float) -> bool:
        return self.value > deviations * self.noise + 1e-9

    def at_best(self, deviations: float, seen: float) -> "Margin":
        """What it will be on all the rows, with that much luck on the rest. So far it is of the share `seen`."""
        return Margin(self.value + deviations * self.noise * math.sqrt(1 - seen), self.noise * math.sqrt(seen))


@functools.cache
def luck_of_the_best(count: int, chance: float) -> float:
    """By how many standard deviations the best of `count` equal candidates leads one more of them, with that chance.

    This is Dunnett's quantile. The leads share their rival, so they are correlated by a half.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr

    rival, weights = np.polynomial.hermite_e.hermegauss(40)

    def too_often(lead: float) -> float:
        none_leads = float(weights @ ndtr(rival + math.sqrt(2) * lead) ** count / weights.sum())
        return 1 - none_leads - chance

    return float(brentq(too_often, -6, 10))
