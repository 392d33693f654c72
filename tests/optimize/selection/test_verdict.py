import json
from dataclasses import replace

import pytest

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import Failure
from evaluate.results import Outcome, Step, summarise
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.selection import wording
from optimize.selection.verdict import judge_test, slice_rows

REFUSED = Outcome(failure=Failure("refused", "no"))
CUT_OFF = Outcome("", {"m": Measure(0.0)}, (Step("answer", "The photo shows", cut_off=True),))


def rows_of(groups):
    return [
        Sample(f"{kind}{n}", (), "", group=str(n), ambiguous=kind == "a", extra={"site": n % 2})
        for kind in "ag"
        for n in range(groups)
    ]


def right_on(rows, ambiguous, general, others=()):
    """The first so many of each kind are right."""
    return {
        r.id: Outcome("", {"m": Measure(float(int(r.group) < (ambiguous if r.ambiguous else general)))}) for r in rows
    } | dict(others)


def on(kind, numbers, outcome):
    return {f"{kind}{number}": outcome for number in numbers}


def verdict(selected, framed=(10, 20), direct=(10, 20), groups=40, slices=(), options=(), **rivals):
    rows = rows_of(groups)
    counts = {"selected": selected, "framed": framed, "direct": direct, **rivals}
    outcomes = {name: right_on(rows, *given) for name, given in counts.items() if given}
    found = judge_test(outcomes, rows, slice_rows(rows, slices), "m", 0.02, **dict(options))
    stored = json.loads(json.dumps(wording.as_json(found)))
    assert stored["champion"] == stored["advice"].startswith("Deploy") == stored["action"].startswith("deploy")
    assert "framed" not in stored["text"] + stored["advice"]
    return found


def text(found):
    return wording.as_json(found)["text"]


@pytest.mark.parametrize(
    ("selected", "framed", "gain", "action"),
    [
        ((30, 20), (10, 20), "proven", "deploy"),
        ((30, 20), (20, 20), "proven", "deploy"),
        ((30, 19), (29, 20), "frame only", "deploy frame"),
        ((30, 20), (30, 20), "frame only", "deploy frame"),
        ((30, 5), (10, 20), "proven", "keep"),
        ((12, 20), (10, 20), "unproven", "keep"),
        ((10, 20), (0, 20), "none", "keep"),
        pytest.param((12, 20), (0, 20), "unproven", "keep", id="a lead over a bad frame proves nothing"),
        pytest.param((20, 20), (35, 20), "frame only", "deploy frame", id="far below the frame"),
        pytest.param((5, 20), (35, 20), "frame only", "deploy frame", id="the frame needs no help from the selected"),
        pytest.param((35, 5), (20, 20), "proven", "deploy frame", id="only the selected harms"),
        pytest.param((30, 20), (29, 5), "frame only", "deploy", id="only the frame harms"),
        pytest.param((30, 5), (29, 5), "frame only", "keep", id="both harm"),
        pytest.param((16, 20), (13, 20), "frame only", "deploy", id="the frame's own gain is unproven"),
        pytest.param((10, 40), (10, 40), "frame only", "deploy frame", id="a tie, and far better on clear rows"),
        pytest.param((7, 40), (7, 40), "none", "keep", id="better on clear rows at the cost of vague ones"),
    ],
)
def test_the_action_follows_from_the_intervals(selected, framed, gain, action):
    found = verdict(selected, framed)
    assert (found.gain, found.action) == (gain, action)
    assert ("the answer frame" in wording.advice(found)) == (action == "deploy frame")


def test_advice_to_deploy_the_frame_gives_the_frames_own_figures():
    found = verdict((20, 5), (35, 20))
    assert wording.sentences(found)[0].startswith(
        "On vague instructions, the answer frame is proven better than your prompt (+62.5"
    )
    assert "the experience is worse than the answer frame alone (-37.5 points" in text(found)
    assert (wording.as_json(found)["general"], wording.as_json(found)["frame"]["general"]) == ("harmed", "undetermined")


def test_no_change_on_a_few_photos_is_not_safe_and_the_advice_states_the_doubt():
    few = verdict((10, 10), None, (0, 10), groups=10)
    many = verdict((30, 20), groups=200)
    assert (few.selected.safety["general"], few.action) == ("undetermined", "deploy")
    assert "neither shown nor ruled out" in wording.advice(few)
    assert (many.selected.safety["general"], wording.advice(many)) == ("safe", "Deploy the experience.")


def test_a_sure_loss_within_the_tolerance_is_safe():
    assert verdict((100, 490), direct=(10, 500), groups=1000).selected.safety["general"] == "safe"


@pytest.mark.parametrize("groups", [1, 9])
def test_below_ten_groups_the_verdict_is_withheld(groups):
    found = verdict((9, 9), (0, 0), (0, 0), groups=groups, constant=(9, 9))
    assert (found.gain, found.selected.safety["general"], found.action) == ("unproven", "undetermined", "withheld")
    assert "too little data" in wording.sentences(found)[0]
    assert "more photos" in wording.advice(found)
    assert "student" not in text(found) + wording.advice(found)


@pytest.mark.parametrize(("outcome", "remedy"), [(CUT_OFF, "prompt.max_tokens"), (REFUSED, "calls fail")])
def test_a_broken_baseline_is_not_beaten(outcome, remedy):
    found = verdict((160, 160), (150, 160), (10, 20, on("a", range(170, 200), outcome)), groups=200)
    assert (found.action, found.gain, found.selected.safety["general"]) == ("withheld", "unproven", "undetermined")
    assert "30 of 200 rows" in wording.sentences(found)[0]
    assert remedy in wording.advice(found)


def test_a_few_cut_off_answers_are_said_and_no_gain_rests_on_them():
    direct = (10, 20, on("a", range(10, 14), CUT_OFF))
    assert verdict((16, 20), None, direct).reason == "baseline cut off"
    assert verdict((30, 20), None, direct).action == "deploy"
    assert "prompt.max_tokens on 4 of 80 rows" in text(verdict((30, 20), None, direct))


def test_a_candidates_own_failures_count_against_it():
    found = verdict((30, 20, on("g", range(8), REFUSED)))
    assert (found.selected.safety["general"], found.action, wording.as_json(found)["own_failures"]) == (
        "harmed",
        "keep",
        8,
    )
    assert "fails on 8 rows that your prompt answers" in text(found)
    assert verdict((30, 20, on("a", range(20), REFUSED))).selected.over["direct"].value == 0


def test_a_photo_that_is_refused_for_all_counts_against_nobody():
    refused = on("a", [0], REFUSED) | on("g", [0], REFUSED)
    found = verdict((30, 20, refused), None, (10, 20, refused))
    assert (found.action, found.selected.slices["general"].value, wording.as_json(found)["own_failures"]) == (
        "deploy",
        0,
        0,
    )
    assert "failed on 2 of 80 rows" in text(found)


def test_without_a_frame_none_is_mentioned():
    for selected in [(30, 20), (12, 20), (5, 5)]:
        found = verdict(selected, None, options={"subject": "cot"})
        assert "frame" not in text(found) + wording.advice(found)
        assert "On vague instructions, cot " in text(found)


@pytest.mark.parametrize(
    ("selected", "framed", "incumbent", "action"),
    [
        ((38, 20), (10, 20), (25, 20), "deploy"),
        ((30, 20), (10, 20), (29, 20), "keep"),
        ((30, 20), (30, 20), (35, 20), "keep"),
        ((36, 20), (35, 20), (20, 20), "deploy frame"),
        pytest.param((38, 20), (10, 20), (25, 35), "keep", id="it gives back what the incumbent won on clear rows"),
    ],
)
def test_the_incumbent_is_the_one_to_beat(selected, framed, incumbent, action):
    found = verdict(selected, framed, incumbent=incumbent)
    assert found.action == action
    assert ("Keep the experience that you started from" in wording.advice(found)) == (action == "keep")


def test_photos_that_were_learned_from_are_left_out_and_caveats_are_passed_on():
    def with_seen(count):
        return verdict((30, 20), options={"seen_groups": set(map(str, range(count))), "caveats": ["A cap."]})

    assert wording.as_json(with_seen(0))["caveats"] == ["A cap."]
    assert (with_seen(5).action, with_seen(5).selected.over["direct"].groups) == ("deploy", 35)
    assert "A cap. 10 of 80 test rows show a photo that was also used for learning" in text(with_seen(5))
    assert with_seen(30).gain == "none"
    assert with_seen(40).action == "withheld"
    assert "80 of 80 test rows" in text(with_seen(40))


def test_nothing_is_deployed_under_a_doubt():
    found = replace(verdict((30, 20)), gain="unproven", doubt="It is the best of 9.")
    assert (found.action, found.reason) == ("keep", "unproven")
    assert "is proven" not in text(found)


def test_the_estimate_of_more_photos_would_settle_it():
    more = verdict((12, 20)).more_for_gains()["direct"]
    scale = -(-(40 + more // 4) // 40)
    assert verdict((12 * scale, 0), (10 * scale, 0), (10 * scale, 0), groups=40 * scale).gain == "proven"
    assert f"about {more} more photos would prove it" in text(verdict((12, 20)))
    assert verdict((12, 20), options={"test_share": 1}).more_for_gains()["direct"] == more / 4


def test_an_absurd_number_of_photos_is_not_suggested():
    mixed = on("a", range(20, 31), Outcome("", {"m": Measure(1.0)}))
    found = verdict((0, 20, mixed))
    assert (found.gain, wording.as_json(found)["more_images"]) == ("unproven", {})
    assert "more photos" not in text(found) + wording.advice(found)


def test_a_named_slice_gets_its_own_verdict_and_an_unknown_one_is_refused():
    assert set(verdict((30, 20), slices=["site"]).selected.slices) == {"general", "site:0", "site:1"}
    assert verdict((0, 20), (0, 20), (30, 20), slices=["site:1"]).selected.safety["site:1"] == "harmed"
    with pytest.raises(UserError, match="site"):
        verdict((30, 20), slices=["sight"])


def test_no_better_than_a_constant_answer_is_said_and_not_deployed():
    assert "no better than the commonest answer" in text(verdict((30, 20), constant=(30, 0)))
    assert "may be no better" in text(verdict((30, 20), constant=(29, 0)))
    assert "no better" not in text(verdict((30, 20), constant=(5, 0)))
    assert verdict((30, 20), constant=(30, 0)).action == "keep"
    assert verdict((30, 20), (28, 20), constant=(29, 0)).action == "deploy", "the frame alone does not beat it"


def test_a_failed_row_is_counted_and_not_scored_as_wrong():
    rows = rows_of(4)
    scores = summarise(right_on(rows, 4, 4, {"a0": REFUSED}), rows, Vqa.model_construct(metric="m"))["ambiguous"]
    assert (scores["n"], scores["failed"], scores["score"]) == (3, 1, 1)
