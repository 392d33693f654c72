"""The second week: more rows, another model, an edited prompt."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import visual_o1
from evaluate.files import digest
from evaluate.models import Failure
from optimize.experience import Experience
from optimize.strategies.direct import Direct, Prompt
from tests.commands import ROOT, hosted, read
from tests.scripted import (
    EVERYTHING,
    Endpoint,
    Scripted,
    completion,
    replying,
    texts_of,
    world_endpoint,
    world_student,
    write_world,
)

pytestmark = pytest.mark.slow

WORLD = world_endpoint(extras=True)


@pytest.fixture
def keys(workplace, store, without_ray):
    return {"student": world_student(), "mlflow": {"uri": store, "experiment": workplace.name}}


def learned(keys, photos, folder, **more):
    rows = write_world(Path(), photos=photos)
    return visual_o1.optimize(rows, teacher=world_student(), rounds=1, seeds=1, output_dir=folder, **keys, **more)


def frame(file, template="{instruction}", **scores):
    experience = Experience(
        task="vqa", strategy=Direct(prompt=Prompt(template=template)), needs=(), student={"name": "m"}
    )
    experience.with_scores(scores).save(file)


def test_what_start_learned_from_is_never_tested_and_it_is_the_one_to_beat(keys):
    first = learned(keys, 48, "first")
    second = learned(keys, 60, "second", start=first.output_dir)
    rows = [row for row in read("second/predictions.jsonl") if row["strategy"] == "incumbent"]
    tested = {digest(Path(f"{row['id'].partition('-')[0]}.png").read_bytes()) for row in rows}
    assert len(tested) == 15
    assert tested.isdisjoint(first.experience.source.learned_from)
    assert set(first.experience.source.learned_from) < set(second.selected.source.learned_from)
    assert (first.summary["verdict"]["action"], second.summary["verdict"]["action"]) == ("deploy", "keep")
    assert second.summary["verdict"]["over"]["incumbent"]["difference"] == 0
    scores = first.experience.source.scores
    assert scores["selection"]["on"] == "train and validation"
    assert (scores["selection"]["rows"], scores["validation"]["rows"]) == (108, 36)


def test_an_edited_experience_loses_its_scores_and_is_scored_beside_the_original(keys, command, capsys):
    learned(keys, 48, "run")
    command("export", "experience=run", "format=yaml", "to=same.yaml")
    assert Experience.load("same.yaml") == Experience.load("run")
    for original, edited in (("same.yaml", "edited.yaml"), ("run/experience.json", "edited.json")):
        Path(edited).write_text(Path(original).read_text().replace("Rewrite as a clear", "Say as a clear"))
        assert "gain" in Experience.load(original).source.scores
        assert Experience.load(edited).source.scores.keys() == {"direct_prompt"}
    summary = visual_o1.evaluate("rows.jsonl", experience=["run", "edited.yaml"], **keys).summary
    scores = {name: entry["ambiguous"]["score"] for name, entry in summary["results"].items()}
    assert (list(scores), scores["experience: run"]) == (["direct", "experience: run", "experience: edited"], 1)
    assert summary["differences"][0]["ambiguous"]["difference"] == scores["experience: edited"] - 1
    assert "was edited" in capsys.readouterr().err

    command("export", "experience=run", "format=text")
    with pytest.raises(visual_o1.UserError, match="format=yaml"):
        visual_o1.evaluate("rows.jsonl", experience="experience.txt", **keys)


def test_direct_is_the_prompt_that_the_experience_was_learned_against_and_has_room(keys):
    Path("system.txt").write_text("You help with photos.")
    Path("template.txt").write_text("The user says: {instruction}")
    result = learned(keys, 12, "run", prompt={"system": "system.txt", "template": "template.txt"})
    assert not any("word" in turn.text for request in keys["student"].requests for turn in request.turns)
    keys["student"] = Scripted(keys["student"].script, EVERYTHING, name="another")
    visual_o1.evaluate("rows.jsonl", experience=result.experience, strategies=["direct"], **keys)
    direct = [one for one in keys["student"].requests if one.turns[-1].text.startswith("The user says:")]
    assert {(one.turns[0].text, one.max_tokens) for one in direct} == {("You help with photos.", 256)}


def test_a_cap_on_a_sorted_file_still_scores_both_kinds_and_marks_the_verdict(keys):
    rows = read(write_world(Path(), photos=40))
    rows = [row for row in rows if bool(row.get("ambiguous")) == (int(row["id"].partition("-")[0]) >= 20)]
    summary = visual_o1.evaluate(rows, strategies=["direct", "empirical"], budget={"student_calls": 60}, **keys).summary
    assert summary["results"]["direct"].keys() == {"ambiguous", "general"}
    assert "The cap budget.student_calls left room" in summary["verdict"]["text"]
    assert "frame" not in summary["verdict"]["text"]


def test_a_winner_that_is_refused_on_the_test_rows_is_judged_and_not_deployed(keys):
    world = keys["student"].script
    rows = [row | {"split": "test"} if n >= 90 else row for n, row in enumerate(read(write_world(Path(), photos=48)))]

    def script(request):
        last = request.turns[-1].text
        number = int(re.findall(r"\d+", f"0 {last}")[-1])
        rewrites_a_vague_row = "Rewrite" in last and "What colour is item" not in last
        return Failure("refused", "flagged") if number >= 30 and rewrites_a_vague_row else world(request)

    keys["student"] = Scripted(script, EVERYTHING)
    verdict = visual_o1.optimize(rows, teacher=world_student(), rounds=1, seeds=1, **keys).summary["verdict"]
    assert (verdict["action"], verdict["reason"], verdict["own_failures"]) == ("keep", "fails", 36)


def test_rows_that_now_fail_are_a_regression(keys):
    rows = read(write_world(Path(), photos=12))
    earlier = visual_o1.evaluate(rows, **keys).output_dir
    keys["student"] = replying(Failure("refused", "flagged"), name="strict")
    regression = visual_o1.evaluate(rows, baseline=earlier, **keys).summary["regression"]
    assert (regression["regressed"], len(regression["now_failing"])) == (True, 36)


def test_two_files_of_predictions_go_in_one_table(keys):
    rows = read(write_world(Path(), photos=12))
    for name, right in (("a", 12), ("b", 6)):
        lines = [
            {"id": row["id"], "prediction": row["answers"][0] if n < 3 * right else "x"} for n, row in enumerate(rows)
        ]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    summary = visual_o1.evaluate("rows.jsonl", predictions=["a.jsonl", "b.jsonl"], **keys).summary
    assert list(summary["results"]) == ["predictions: a", "predictions: b"]
    assert summary["differences"][0]["general"]["difference"] == -0.5


def test_a_baseline_of_other_rows_or_another_metric_is_refused_before_any_call(keys):
    rows = read(write_world(Path(), photos=4))
    earlier = visual_o1.evaluate(rows, **keys).output_dir
    keys["student"].requests.clear()
    with pytest.raises(visual_o1.UserError, match="metric=accuracy"):
        visual_o1.evaluate(rows, baseline=earlier, metric="bleu1", **keys)
    with pytest.raises(visual_o1.UserError, match="none of these rows"):
        visual_o1.evaluate([row | {"instruction": "Hm?"} for row in rows], baseline=earlier, **keys)
    assert not keys["student"].requests


def test_the_ci_recipe_passes_the_same_model_and_exits_with_3_on_a_worse_one(command, store):
    """The script chooses the commands, and they run here, which spares three starts of Ray."""
    write_world(Path(), photos=12)
    frame("experience.json")
    Path("visual-o1").write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    Path("visual-o1").chmod(0o755)

    def gate():
        script = [
            ROOT / "examples/ci/gate.sh",
            "experience=experience.json",
            "data.path=rows.jsonl",
            *hosted(server, "student"),
        ]
        printed = subprocess.check_output(script, env=os.environ | {"PATH": f".{os.pathsep}{os.environ['PATH']}"})
        command(*json.loads(printed))

    with Endpoint(WORLD) as server:
        gate()
        gate()
        assert not read("gate/summary.json")["regression"]["regressed"]
        server.respond = lambda body: WORLD(body) if "item 1" in texts_of(body)[-1] else (200, completion("no"))
        with pytest.raises(SystemExit) as ending:
            gate()
    assert ending.value.code == 3
    assert len(read("gate/summary.json")["regression"]["worse"]) == 9
