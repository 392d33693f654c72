"""Tells a vague instruction from a clear one by its words, at no call."""

import re
from itertools import pairwise

from optimize.strategies.direct import Frozen
from optimize.words import opens_a_question


def features(instruction: str) -> dict[str, float]:
    """Case and the final mark are left out: people type them or not, whatever they ask."""
    tokens = re.findall(r"\w+|[,']", instruction.lower())
    found = dict.fromkeys([*tokens, *map(" ".join, pairwise(["^", *tokens, "$"]))], 1.0)
    return found | {
        "#bias": 3.0,
        "#question": 2.0 * opens_a_question(instruction),
        "#short": 0.4 * max(0, 7 - len(tokens)),
    }


class Screen(Frozen):
    """A linear classifier."""

    weights: dict[str, float]
    threshold: float

    def vagueness(self, instruction: str) -> float:
        return sum(value * self.weights.get(name, 0.0) for name, value in features(instruction).items())

    def is_vague(self, instruction: str) -> bool:
        return self.vagueness(instruction) > self.threshold
