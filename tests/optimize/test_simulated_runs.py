"""The gate and the verdict, on simulated scores whose truth is known."""

import numpy as np
import pytest

from evaluate.data.sample import Sample
from evaluate.results import Outcome, compare
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.scoring import Evaluator
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.selection.verdict import judge_test

RUNS = 600


def rows_of(groups):
    return [Sample(f"{g}-{n}", (), "", group=str(g), ambiguous=n > 0) for g in range(groups) for n in range(2 + g % 3)]


def drawn(rng, rows, ease, lead=0.0):
    """Photos differ in ease, and in how well they suit the candidate."""
    chances = ease + rng.uniform(-0.2, 0.2, len(ease)) + lead
    return {row.id: Outcome("", {"accuracy": Measure(float(rng.random() < chances[int(row.group)]))}) for row in rows}


def test_equal_candidates_are_seldom_proven_better():
    rng, rows, proven = np.random.default_rng(0), rows_of(30), 0
    direct, *learned = (Candidate(str(n), "learned" if n else "direct", None) for n in range(6))
    for _ in range(RUNS):
        leaderboard, ease = Leaderboard(Evaluator(Vqa(), None), rows, direct, lambda: 0), rng.uniform(0.3, 0.7, (2, 30))
        leaderboard.outcomes = {one: drawn(rng, rows, ease[0]) for one in (direct, *learned)}
        test = {one: drawn(rng, rows, ease[1]) for one in leaderboard.outcomes}
        outcomes = {"selected": test[leaderboard.gate(learned)], "direct": test[direct], "framed": test[direct]}
        proven += judge_test(outcomes, rows, {}, "accuracy", 0.02).gain in ("proven", "frame only")
    assert 0 < proven <= 0.05 * RUNS


@pytest.mark.parametrize("groups", [40])
def test_the_intervals_cover_the_truth(groups):
    rng, rows, covered = np.random.default_rng(0), rows_of(groups), 0
    for _ in range(RUNS):
        ease = rng.uniform(0.3, 0.7, groups)
        low, high = compare(drawn(rng, rows, ease, 0.1), drawn(rng, rows, ease), rows, "accuracy").interval
        covered += low <= 0.1 <= high
    assert 0.92 <= covered / RUNS <= 0.98
