import json
import math
import re
from dataclasses import replace

import pytest

from evaluate.data.dataset import DataSpec, load
from evaluate.errors import UserError
from evaluate.results import score_baselines, score_predictions
from evaluate.tasks.vln import Vln
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct, Prompt
from optimize.strategies.empirical import Empirical
from tests.scripted import Scripted, replying

PLAIN = Prompt(template="{instruction}")
PLACES = {"a": (0, 0), "b": (0, 4), "c": (4, 4), "d": (4, 6), "near": (4, 3), "gone": (2, 2)}
DOORS = [{"a", "b"}, {"b", "c"}, {"c", "d"}, {"a", "near"}, {"a", "gone"}, {"gone", "c"}]


def episode(folder, views=None, path="abc"):
    viewpoints = [
        {
            "image_id": name,
            "pose": [0, 0, 0, x, 0, 0, 0, y, 0, 0, 0, 1, 0, 0, 0, 0],
            "included": name != "gone",
            "unobstructed": [{name, other} in DOORS for other in PLACES],
        }
        for name, (x, y) in PLACES.items()
    ]
    files = {
        "connectivity/s_connectivity.json": viewpoints,
        "views/s.json": {name: f"room {name}" for name in PLACES} if views is None else views,
        "R2R_val.json": [
            {
                "distance": 99,
                "scan": "s",
                "path_id": 5,
                "path": list(path),
                "heading": 0,
                "instructions": ["go, then go on"],
            }
        ],
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return load(Vln(), DataSpec(path=folder), 0, folder).samples


@pytest.mark.parametrize(
    ("path", "success", "spl", "error", "illegal"),
    [
        (["a", "b", "b", "c"], 1, 1, 0, 0),
        (["a", "b", "c", "d"], 1, 0.8, 2, 0),
        (["a", "near"], 0, 0, 13, 0),
        (["a", "b", "d"], 0, 0, 4, 1),
        (["a", "b", "c", "nowhere"], 0, 0, 0, 1),
        (["b", "c"], 0, 0, 8, 1),
    ],
)
def test_distances_follow_the_graph_and_a_move_to_a_non_neighbour_fails(tmp_path, path, success, spl, error, illegal):
    measures = score_predictions(Vln(), episode(tmp_path), [path], {})["5_0"].measures
    names = ("success", "spl", "navigation_error", "illegal_moves")
    assert [measures[name].value for name in names] == [success, spl, error, illegal]


def test_the_references_and_the_submission_of_the_built_in_houses(tmp_path):
    rows = load(Vln(), DataSpec(limit=9), 0, tmp_path).samples
    found = score_baselines(Vln(), rows, {})
    assert {o.score("spl") for o in found["shortest path"].values()} == {1}
    assert {o.score("success") for o in found["stop at once"].values()} == {0}
    submitted = Vln().submission(rows, [row.target for row in rows])
    assert [Vln().read_prediction(one["trajectory"]) for one in submitted] == [row.target for row in rows]
    assert (len({row.group for row in rows}), submitted[0]["instr_id"]) == (3, "0_0")


def test_the_instruction_is_clarified_once_from_the_first_view_and_the_steps_are_limited(tmp_path):
    student = replying("walk on", "A")
    rows = episode(tmp_path)
    (outcomes,) = Evaluator(Vln(agent="choice", max_steps=3), student).score([Empirical(prompt=PLAIN)], rows)
    assert outcomes["5_0"].prediction == list("abab")
    texts = [request.turns[0].text for request in student.requests]
    assert ["room a" in texts[0], *("walk on" in text for text in texts)] == [True, False, True, True, True]
    assert "go 4 m to the right, to room c" in texts[2]
    assert Vln().submission(rows, [list("abc")])[0]["trajectory"][2] == ["c", pytest.approx(math.pi / 2), 0]


def test_the_landmark_agent_takes_the_legs_in_order_and_skips_one_that_fits_nothing(tmp_path):
    (row,) = episode(tmp_path)
    student = Scripted(lambda r: "Yes" if len(set(re.findall(r"room \w+", r.turns[0].text))) == 1 else "No")
    route = replace(row, instruction="Find room b, room d; then room c, and stop there.")
    assert Evaluator(Vln(), student).score([Direct(prompt=PLAIN)], [route])[0]["5_0"].prediction == list("abc")
    assert len(student.requests) == 4


def test_a_reply_that_names_no_option_stops_the_walk_and_is_counted(tmp_path):
    (outcome,) = (
        Evaluator(Vln(agent="choice"), replying("Z")).score([Direct(prompt=PLAIN)], episode(tmp_path))[0].values()
    )
    assert (outcome.prediction, outcome.unparsed) == (["a"], True)


def test_a_missing_view_is_warned_of_and_not_entered_and_a_missing_file_refused(tmp_path):
    rows = episode(tmp_path, {"b": "room b", "c": {"d": ""}})
    (outcomes,) = Evaluator(Vln(), Scripted(lambda _: "Yes")).score([Direct(prompt=PLAIN)], rows)
    assert outcomes["5_0"].prediction == ["a", "b"]
    assert "6 of 8 ways have no view" in Vln().warnings(rows)[0]
    with pytest.raises(UserError, match=r"b\.jpg does not exist"):
        episode(tmp_path, {"b": "b.jpg"})


def test_a_path_through_an_excluded_viewpoint_is_refused_and_a_start_alone_has_no_target(tmp_path):
    with pytest.raises(UserError, match=r"item 1.*included viewpoints"):
        episode(tmp_path, path=["a", "gone"])
    assert episode(tmp_path, path="a")[0].target is None
