"""The search, the gate and the verdict together, where the truth is known. benchmarks/verdicts.py has the full size."""

import pytest

from optimize.learning.paper import Paper
from optimize.learning.search import Search
from optimize.selection.leaderboard import FIRST_ROWS, race
from tests.simulation import Truth, problem_of, rows_of, simulate

pytestmark = pytest.mark.slow


def test_the_simulated_student_scores_as_it_is_told():
    problem = problem_of(Truth(frame=0.2, frame_on_clear=-0.1), 10, 0, Search())
    rows = rows_of(0, 1200, "test")
    strategies = [problem.leaderboard(rows).direct.strategy, problem.frames()[0].strategy]
    direct, framed = problem.evaluator.score(strategies, rows)
    for vague, gain in [(True, 0.2), (False, -0.1)]:
        ids = [row.id for row in rows if row.ambiguous == vague]
        scores = [sum(one[name].score("accuracy") for name in ids) / len(ids) for one in (direct, framed)]
        assert (scores[0], scores[1] - scores[0]) == pytest.approx((0.5, gain), abs=0.035)


def test_among_equals_a_learned_candidate_is_seldom_frozen_and_a_gain_seldom_claimed():
    runs = [simulate(Truth(), 40, seed, tests=2) for seed in range(20)]
    verdicts = [verdict for _, verdicts in runs for verdict in verdicts]
    assert sum(frozen.kind == "learned" for frozen, _ in runs) <= 0.2 * len(runs)
    assert {verdict.action for verdict in verdicts} != {"withheld"}
    assert sum(verdict.champion or verdict.gain == "proven" for verdict in verdicts) <= 0.05 * len(verdicts)


def test_a_true_gain_is_frozen_and_then_proven():
    runs = [simulate(Truth(rewrite=0.2), 160, seed) for seed in range(3)]
    assert [frozen.kind for frozen, _ in runs] == ["learned"] * 3
    assert sum(verdict.action == "deploy" for _, (verdict,) in runs) >= 2


@pytest.mark.parametrize("photos", [40, 100])
def test_a_loss_that_the_test_rows_happen_to_miss_is_not_called_safe(photos):
    truth = Truth(frame=0.3, frame_on_clear=-0.05, steady_on_clear=True)
    frozen, verdicts = simulate(truth, photos, 0, tests=20, method=Paper())
    assert frozen.kind != "direct"
    assert any(verdict.selected.slices["general"].value == 0 for verdict in verdicts)
    assert sum(verdict.selected.safety["general"] == "safe" for verdict in verdicts) <= 0.05 * len(verdicts)


def test_a_frame_that_is_ten_points_better_seldom_leaves_the_first_lap():
    left = 0
    for seed in range(100):
        problem = problem_of(Truth(frame=0.1, frames=("very brief",)), 100, seed, Search())
        leaderboard = problem.leaderboard(problem.train + problem.validation)
        frames = problem.frames()
        score = leaderboard.score
        leaderboard.score = lambda some, rows, kept, score=score, first=leaderboard.rows[0]: (
            score(some, rows, kept) if rows[0] is first else []  # the first lap alone
        )
        race(leaderboard, [leaderboard.direct, *frames], leaderboard.rows, 1)
        left += leaderboard.notes.get(frames[1]) == f"dropped after {FIRST_ROWS} rows"
    assert left <= 5


def calls_to_learn(truth, photos, seed=0):
    problem = problem_of(truth, photos, seed, Search())
    return Search().learn(problem).selected, len(problem.evaluator.student.replies)


def test_ten_times_the_rows_take_at_most_twice_the_calls():
    (_, few), (_, many) = (calls_to_learn(Truth(), photos) for photos in (334, 3334))
    assert many <= 2 * few


@pytest.mark.parametrize(("gain", "kind"), [(-0.05, "frame"), (0.3, "learned")])
def test_the_search_stops_when_more_rows_cannot_change_the_choice(gain, kind):
    selected, calls = calls_to_learn(Truth(frame=0.1, rewrite=gain), 320)
    assert selected.kind == kind
    assert calls < 5 * 720, "half of what it may spend on its 720 rows"
