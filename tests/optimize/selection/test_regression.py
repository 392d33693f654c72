import json

import numpy as np
import pytest

from evaluate.errors import UserError
from evaluate.results import Outcome
from evaluate.tasks.protocol import Measure
from optimize.selection import regression
from optimize.selection.verdict import slice_rows
from tests.optimize.selection.test_verdict import REFUSED, on, right_on, rows_of

WRONG = Outcome("", {"m": Measure(0.0)})
RIGHT = Outcome("", {"m": Measure(1.0)})


def check_regression(today, earlier, *others):
    scores = {name: one.score("m") for name, one in earlier.items() if one.measures}
    return regression.check_regression(today, scores, *others)


def checked(today, earlier, groups=40, slices=()):
    rows = rows_of(groups)
    found = check_regression(
        right_on(rows, *today), right_on(rows, *earlier), rows, slice_rows(rows, slices), "m", 0.02
    )
    return json.loads(json.dumps(found))


def regressed(found):
    return [name for name, change in found["changes"].items() if change["regressed"]]


@pytest.mark.parametrize(
    ("today", "earlier", "groups", "parts"),
    [
        ((30, 30), (30, 30), 40, []),
        ((40, 29), (30, 30), 40, []),
        ((24, 30), (30, 30), 40, ["ambiguous"]),
        pytest.param((40, 20), (20, 30), 40, ["general"], id="a gain elsewhere makes up for nothing"),
        pytest.param((0, 3), (3, 3), 3, ["ambiguous"], id="blatant on three photos"),
        pytest.param((5, 10), (9, 10), 10, ["ambiguous"], id="forty points on ten photos"),
        pytest.param((8, 8), (12, 12), 12, ["ambiguous", "general"], id="a third of the photos, and none better"),
        pytest.param((1, 2), (2, 2), 2, [], id="one row"),
        pytest.param((490, 500), (500, 500), 1000, [], id="sure, and within the tolerance"),
    ],
)
def test_a_drop_beyond_noise_and_tolerance_is_a_regression(today, earlier, groups, parts):
    found = checked(today, earlier, groups)
    assert (regressed(found), found["regressed"]) == (parts, bool(parts))
    assert found["text"].startswith("There is a regression" if parts else "There is no regression")


def test_a_slice_that_drops_is_found_although_the_whole_holds():
    swapped = on("a", range(1, 20, 2), WRONG) | on("a", range(20, 40, 2), RIGHT)
    found = checked((20, 20, swapped), (20, 20), slices=["site"])
    assert regressed(found) == ["site:1"]
    assert found["worse"] == [f"a{number}" for number in range(1, 20, 2)]


def test_rows_that_now_fail_count_and_rows_that_failed_before_do_not():
    found = checked((30, 30, on("g", range(8), REFUSED)), (30, 30, on("a", range(3), REFUSED)))
    assert (regressed(found), len(found["now_failing"]), found["only_today"]) == (["general"], 8, 3)
    assert "now fails on 8 rows" in found["text"]


def test_rows_of_one_run_alone_are_counted_and_runs_that_share_none_are_refused():
    rows = rows_of(10)
    earlier = right_on(rows_of(12), 12, 12)
    assert check_regression(right_on(rows, 10, 10), earlier, rows, {}, "m", 0.02)["only_earlier"] == 4
    with pytest.raises(UserError, match="no row has a score in both"):
        check_regression(right_on(rows, 10, 10), {"other": RIGHT}, rows, {}, "m", 0.02)


def test_noise_between_equal_models_seldom_trips_it():
    rng = np.random.default_rng(0)
    tripped = 0
    for groups in [3, 6, 15, 60] * 100:
        rows = rows_of(groups)
        ease = rng.beta(0.7, 0.7, groups)
        today, earlier = ({r.id: RIGHT if rng.random() < ease[int(r.group)] else WRONG for r in rows} for _ in "12")
        tripped += check_regression(today, earlier, rows, slice_rows(rows, ["site"]), "m", 0.02)["regressed"]
    assert 0 < tripped <= 0.05 * 400
