import numpy as np
import pytest
from scipy import stats

from evaluate.errors import UserError
from evaluate.models import Failure
from evaluate.results import Outcome
from evaluate.tasks.protocol import Measure
from optimize.learning.protocol import SearchLimits
from optimize.learning.search import Search
from optimize.selection.leaderboard import Candidate, dunnett_quantile
from tests.scripted import Scripted, problem_of
from tests.simulation import verdict_on

REFUSAL = Failure("refused", "not this photo")


def frames_only(rows, script):
    """`script` takes the row and whether the frame is "Short answer", and says whether the answer is right."""

    def reply(request):
        text = request.turns[-1].text
        row = next(row for row in rows if row.images == request.images and row.instruction in text)
        result = script(row, "Short answer" in text)
        if isinstance(result, Failure):
            return result
        return row.target[0] if result else "wrong"

    problem = problem_of(rows, Scripted(reply), search=SearchLimits(portable=True, max_calls_per_request=1))
    return problem, Search().learn(problem)


def board_order(rows):
    problem = problem_of(rows, Scripted(None))
    return problem.leaderboard(problem.train + problem.validation).rows


def test_the_luck_of_the_best_is_that_of_drawn_scores():
    scores = np.random.default_rng(0).normal(size=(100_000, 9))
    leads = (scores[:, 1:].max(axis=1) - scores[:, 0]) / np.sqrt(2)
    assert dunnett_quantile(8, 0.15) == pytest.approx(np.quantile(leads, 0.85), abs=0.02)
    assert dunnett_quantile(1, 0.1) == pytest.approx(stats.norm.ppf(0.9))


def test_a_frame_that_ties_on_vague_rows_and_wins_on_clear_ones_is_frozen_and_deployed(rows):
    problem, findings = frames_only(rows, lambda row, framed: row.id.endswith("1") or (framed and not row.ambiguous))
    assert findings.selected.name == "frame 1"
    assert verdict_on([row for row in rows if row.split == "test"], problem, findings).action == "deploy frame"


@pytest.mark.parametrize("refused_for", ["all", "the frames", "direct"])
def test_one_refused_photo_among_the_first_rows_drops_no_frame(rows, refused_for):
    first = board_order(rows)[0].group

    def script(row, framed):
        refused = {"all": True, "the frames": framed, "direct": not framed}[refused_for]
        return REFUSAL if refused and row.group == first else framed

    _, findings = frames_only(rows, script)
    assert (findings.selected.name, findings.leaderboard.broken) == ("frame 1", set())
    assert (findings.leaderboard.standing(findings.selected)["target"] == 1) == (refused_for != "the frames")


def test_a_candidates_own_failures_cost_it(rows):
    vague = [row.id for row in board_order(rows) if row.ambiguous]
    refused = vague[:6]
    fixed = vague[6:9]
    _, findings = frames_only(
        rows, lambda r, framed: REFUSAL if framed and r.id in refused else framed or r.id not in fixed
    )
    assert findings.selected.kind == "direct"


def test_a_prompt_of_the_users_that_keeps_failing_stops_the_run(rows):
    with pytest.raises(UserError, match="max_failed_share"):
        frames_only(rows, lambda row, framed: framed or REFUSAL)


def gated(rows, **right):
    """The name of what the gate freezes, where each candidate is right on so many of the vague rows."""
    problem = problem_of(rows, Scripted(None))
    leaderboard = problem.leaderboard(problem.train + problem.validation)
    vague = [row for row in leaderboard.rows if row.ambiguous]
    candidates = {name: Candidate(name, name.rstrip("0123456789"), None) for name in right}
    for name, numbers in right.items():
        scores = {row.id: Measure(float(number in numbers)) for number, row in enumerate(vague)}
        leaderboard.outcomes[candidates[name]] = {row: Outcome("", {"accuracy": one}) for row, one in scores.items()}
    leaderboard.framed = candidates["frame"]
    leaderboard.incumbent = candidates.get("incumbent")
    return leaderboard.gate([one for one in candidates.values() if one.kind == "learned"]).name


def test_the_more_candidates_were_tried_the_larger_a_lead_it_takes(rows):
    others = {f"learned{number}": range(20) for number in range(8)}
    assert gated(rows, frame=range(20), learned=range(2, 24)) == "frame"
    assert gated(rows, frame=range(20), learned=range(2, 28)) == "learned"
    assert gated(rows, frame=range(20), learned=range(2, 28), **others) == "frame"
    assert gated(rows, frame=range(20), learned=range(2, 40), **others) == "learned"


def test_the_incumbent_stays_until_something_leads_it_beyond_luck(rows):
    assert gated(rows, frame=range(20), incumbent=range(40), learned=range(2, 44)) == "incumbent"
    assert gated(rows, frame=range(20), incumbent=range(40), learned=range(56)) == "learned"
    assert gated(rows, frame=range(2, 44), incumbent=range(40)) == "incumbent"
    assert gated(rows, frame=range(56), incumbent=range(40)) == "frame"
