import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from evaluate.statistics import difference, estimate, holm, t_test
from evaluate.tasks.protocol import LabelMeasure, Measure


def measures(values):
    return [Measure(float(value)) for value in values]


def paired(fixed, broken, photos):
    """One yes-or-no row for each photo."""
    same = [0] * (photos - fixed - broken)
    first = [1] * fixed + [0] * broken + same
    second = [0] * fixed + [1] * broken + same
    return difference(measures(first), measures(second), list(map(str, range(photos))))


@pytest.mark.parametrize("right", [0, 1, 13, 40])
def test_a_share_of_right_answers_gets_wilsons_interval(right):
    found = estimate(measures([1] * right + [0] * (40 - right)), list(map(str, range(40))))
    level = 2 * stats.norm.cdf(stats.t.ppf(0.975, 39)) - 1
    assert found.interval == pytest.approx(tuple(stats.binomtest(right, 40).proportion_ci(level, "wilson")), abs=1e-6)


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (5, 0), (0, 3), (12, 4)])
@pytest.mark.parametrize("truth", [-0.2, -0.02, 0.01, 0.3])
def test_paired_yes_or_no_rows_get_tangos_statistic(fixed, broken, truth):
    linear = -fixed - broken + (100 - fixed + broken) * truth
    share_broken = (math.sqrt(linear**2 + 400 * broken * truth * (1 - truth)) - linear) / 200
    expected = (fixed - broken - 50 * truth) / math.sqrt(50 * (2 * share_broken + truth * (1 - truth)))
    assert paired(fixed, broken, 50).z_score(truth) == pytest.approx(expected, abs=1e-6)


def test_where_no_row_changes_the_interval_keeps_a_width():
    assert paired(0, 0, 10).interval == pytest.approx((-0.339, 0.339), abs=1e-3)
    assert not paired(0, 0, 180).is_above(-0.02)
    assert paired(0, 0, 200).is_above(-0.02)
    assert paired(0, 0, 10).p_value == 1


def test_the_same_small_gain_on_a_few_photos_proves_nothing():
    assert not difference(measures([0.51] * 12), measures([0.5] * 12), list("abcdefghijkl")).is_above(0)


def test_on_many_photos_it_is_no_wider_than_the_t_interval():
    first, second = np.random.default_rng(0).random((2, 360))
    low, high = difference(measures(first), measures(second), list(map(str, range(360)))).interval
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert high - low == pytest.approx(expected.high - expected.low, rel=0.02)


ROW = st.tuples(st.floats(0, 1), st.floats(0, 1), st.integers(1, 50), st.integers(1, 50))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(ROW, min_size=12, max_size=30), st.floats(0, 1))
def test_the_interval_the_p_value_and_the_tests_agree(rows, worse):
    first = [Measure(score * weight, weight) for score, _, weight, _ in rows]
    second = [Measure(worse * score * weight, weight) for _, score, _, weight in rows]
    found = difference(first, second, [str(number % 12) for number in range(len(rows))])
    low, high = found.interval
    assert -1 <= low <= found.value <= high <= 1
    assert (found.is_above(0), found.is_below(0), found.p_value < 0.05) == (low > 0, high < 0, not low <= 0 <= high)


@pytest.mark.parametrize(("fixed", "broken", "bound"), [(1, 0, 0), (3, 2, 0), (0, 0, -0.02)])
def test_so_many_groups_like_these_clear_the_bound_and_fewer_do_not(fixed, broken, bound):
    copies = math.ceil(paired(fixed, broken, 10).groups_to_clear(bound) / 10)
    assert paired(fixed * copies, broken * copies, 10 * copies).is_above(bound)
    assert not paired(fixed * (copies - 1), broken * (copies - 1), 10 * (copies - 1)).is_above(bound)
    assert paired(2, 3, 10).groups_to_clear(0) is None


@settings(derandomize=True, deadline=None, max_examples=40)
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


def test_a_metric_beyond_0_and_1_gets_an_interval_around_its_value():
    low, high = estimate(measures([2, 3, 4, 5] * 5), list(map(str, range(20)))).interval
    assert 2 < low < 3.5 < high < 5


def rare_loss(rng, groups):
    """One photo in twenty loses all its rows, and nothing else changes."""
    return measures((rng.random(len(groups)) > 0.05)[groups]), measures(np.ones(len(groups))), -0.05


def small_gains_and_rare_ruin(rng, groups):
    ruined = (rng.random(len(groups)) < 0.1)[groups]
    return measures(np.where(ruined, 0, 1)), measures(np.full(len(groups), 0.9)), 0.0


def whole_photos_flip(rng, groups):
    luck = rng.random(len(groups))[groups]
    return measures(luck < 0.15), measures(luck > 0.8), -0.05


def areas(rng, groups):
    """A ratio of sums whose weights differ between the two, as cumulative IoU's do."""
    size = rng.lognormal(0, 0.7, len(groups))[groups]
    unions = size * rng.uniform(1, 2, (2, len(groups)))
    return *(list(map(Measure, union * rng.beta(0.6, 0.6, len(groups)), union)) for union in unions), 0.0


@pytest.mark.parametrize("draw", [rare_loss, small_gains_and_rare_ruin, whole_photos_flip, areas])
def test_the_interval_seldom_lies_to_one_side_of_the_truth(draw):
    rng = np.random.default_rng(0)
    above = 0
    below = 0
    for photos in [10, 25, 60] * 200:
        groups = np.repeat(np.arange(photos), rng.geometric(0.5, photos))
        first, second, truth = draw(rng, groups)
        found = difference(first, second, groups)
        if found.is_above(truth):
            above += 1
        if found.is_below(truth):
            below += 1
    assert max(above, below) <= 0.04 * 600


def test_the_t_test_over_seeds_is_scipys():
    assert t_test([0.02, 0.05, 0.03]) == pytest.approx(stats.ttest_1samp([0.02, 0.05, 0.03], 0).pvalue)
    assert t_test([0.02, 0.02]) is None


def test_holms_correction_matches_a_worked_case():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def _labelled(wanted, given):
    return [LabelMeasure.of(one, other) for one, other in zip(wanted, given, strict=True)]


def _noisy_labels(rng, count):
    wanted = rng.choice(list("abc"), count, p=[0.7, 0.2, 0.1])
    return wanted, np.where(rng.random(count) < 0.3, rng.choice(list("aax"), count), wanted)


def test_macro_f1_is_scikit_learns_over_the_references_labels_and_its_interval_holds_the_truth():
    from sklearn.metrics import f1_score

    rng = np.random.default_rng(0)
    wanted, given = _noisy_labels(rng, 50_000)
    truth = estimate(_labelled(wanted, given), ["all"] * len(wanted)).value
    assert truth == pytest.approx(f1_score(wanted, given, labels=list("abc"), average="macro"))
    intervals = [estimate(_labelled(*_noisy_labels(rng, 200)), list(map(str, range(200)))).interval for _ in range(200)]
    assert 0.92 <= np.mean([low <= truth <= high for low, high in intervals]) <= 0.995
