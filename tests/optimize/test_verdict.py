import pytest

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import Failure
from evaluate.results import Outcome, summarise
from evaluate.tasks.protocol import Measure
from evaluate.tasks.vqa import Vqa
from optimize.selection.verdict import judge_test, slice_rows


def rows_of(groups):
    return [
        Sample(f"{kind}{n}", (), "", group=str(n), ambiguous=kind == "a", extra={"site": n % 2})
        for kind in "ag"
        for n in range(groups)
    ]


def right_on(rows, ambiguous, general):
    """The first so many of each kind are right."""
    return {
        r.id: Outcome("", {"m": Measure(float(int(r.group) < (ambiguous if r.ambiguous else general)))}) for r in rows
    }


def verdict(selected, framed=(10, 20), direct=(10, 20), groups=40, slices=(), **baselines):
    rows = rows_of(groups)
    counts = {"selected": selected, "framed": framed, "direct": direct, **baselines}
    return judge_test(
        {name: right_on(rows, *two) for name, two in counts.items()}, rows, slice_rows(rows, slices), "m", 0.02
    )


@pytest.mark.parametrize(
    ("selected", "framed", "gain", "general", "champion"),
    [
        ((30, 20), (10, 20), "proven", "safe", True),
        ((30, 19), (29, 20), "frame only", "undetermined", True),
        ((30, 5), (10, 20), "proven", "harmed", False),
        ((12, 20), (10, 20), "unproven", "safe", False),
        ((10, 20), (0, 20), "none", "safe", False),
    ],
)
def test_the_verdict_follows_from_the_intervals(selected, framed, gain, general, champion):
    found = verdict(selected, framed)
    assert (found.gain, found.safety("general"), found.champion) == (gain, general, champion)


def test_below_ten_groups_nothing_is_proven():
    found = verdict((9, 9), (0, 0), (0, 0), groups=9)
    assert (found.gain, found.safety("general")) == ("unproven", "undetermined")
    assert "too little data" in found.sentences()[0]


def test_the_estimate_of_more_images_would_settle_it():
    more = verdict((12, 20)).more_groups()["gain over direct"]
    scale = -(-(40 + more // 4) // 40)
    assert verdict((12 * scale, 0), (10 * scale, 0), (10 * scale, 0), groups=40 * scale).gain == "proven"


def test_a_named_slice_gets_its_own_verdict_and_an_unknown_one_is_refused():
    assert set(verdict((30, 20), slices=["site"]).slices) == {"general", "site:0", "site:1"}
    assert verdict((0, 20), (0, 20), (30, 20), slices=["site:1"]).safety("site:1") == "harmed"
    with pytest.raises(UserError, match="site"):
        verdict((30, 20), slices=["sight"])


def test_no_better_than_a_constant_answer_is_said():
    assert "no better than the constant answer" in verdict((30, 20), constant=(30, 0)).as_json()["text"]
    assert "may be no better" in verdict((30, 20), constant=(29, 0)).as_json()["text"]
    assert "no better" not in verdict((30, 20), constant=(5, 0)).as_json()["text"]


def test_a_failed_row_is_counted_and_not_scored_as_wrong():
    rows = rows_of(4)
    scores = summarise(
        right_on(rows, 4, 4) | {"a0": Outcome(failure=Failure("refused", "no"))}, rows, Vqa.model_construct(metric="m")
    )["ambiguous"]
    assert (scores["n"], scores["failed"], scores["score"]) == (3, 1, 1)
