import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from evaluate.statistics import difference, estimate
from evaluate.tasks.protocol import Measure


def measures(values):
    return [Measure(float(value)) for value in values]


def test_with_a_row_for_each_group_it_is_the_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 15))
    found, expected = (
        difference(measures(first), measures(second), list(map(str, range(15)))),
        stats.ttest_rel(first, second),
    )
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert found.p_value == pytest.approx(expected.pvalue)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 1), min_size=10, max_size=30), st.integers(2, 5))
def test_copies_of_a_row_within_its_group_do_not_narrow_the_interval(values, copies):
    groups = [str(number) for number in range(len(values))]
    assert estimate(measures(values * copies), groups * copies).interval == pytest.approx(
        estimate(measures(values), groups).interval, abs=1e-9
    )


def test_below_ten_groups_there_is_no_interval():
    assert estimate(measures([0, 1] * 45), [str(number % 9) for number in range(90)]).interval is None


def test_a_weighted_metric_is_a_ratio_of_sums():
    assert estimate([Measure(1, 2), Measure(9, 98)], ["a", "b"]).value == pytest.approx(0.1)


def test_intervals_cover_the_truth_when_rows_of_a_photo_are_alike():
    rng, covered = np.random.default_rng(0), 0
    groups = np.repeat(np.arange(25), 4)
    for _ in range(600):
        low, high = estimate(measures(rng.random(100) < rng.beta(1.2, 0.8, 25)[groups]), groups.astype(str)).interval
        covered += low <= 0.6 <= high
    assert 0.92 <= covered / 600 <= 0.98
