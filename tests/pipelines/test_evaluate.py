import csv
import json
from pathlib import Path

import pytest

from tests.commands import ROOT, client_of, hosted, read
from tests.scripted import ADVICE, Endpoint, completion, texts_of, world_endpoint, write_world

pytestmark = pytest.mark.slow

STRATEGIES = sorted(file.stem for file in (ROOT / "conf/strategy").glob("*.yaml"))
WORLD = world_endpoint(extras=False)


@pytest.fixture(autouse=True)
def world(workplace):
    write_world(workplace, photos=12)


def test_all_strategies_are_compared_with_direct_in_one_table(command, store, capsys):
    write_world(Path(), photos=20)
    Path("mine.txt").write_text(ADVICE)
    with Endpoint(WORLD) as server:
        names = f"strategies=[{','.join(STRATEGIES)}]"
        summary = command("evaluate", "data.path=rows.jsonl", names, "experience=mine.txt", *hosted(server, "student"))
    table = summary["comparison"]
    assert sorted(summary["results"]) == sorted(table) == STRATEGIES
    assert (table["empirical"]["ambiguous"]["difference"], table["empirical"]["relative"]["calls"]) == (1, 2)
    assert table["cot"]["ambiguous"]["p_corrected"] == 1
    assert (table["fudd"]["parse_failures"], table["cot"]["parse_failures"]) == (60, 0)
    assert (summary["verdict"]["subject"], summary["verdict"]["gain"]) == ("empirical", "proven")
    joint = next(row for row in read("out/predictions.jsonl") if row["strategy"] == "empirical_joint")
    assert [step["name"] for step in joint["steps"]] == ["rewrite", "joint", "answer"]
    assert client_of(store).get_run(summary["run_id"]).data.metrics["Scored lead/points"] == 100
    assert "parse failures" in capsys.readouterr().out


def test_another_model_disambiguates_and_a_text_only_one_decides(command):
    with Endpoint(WORLD) as student, Endpoint(WORLD) as other, Endpoint(WORLD) as blind:
        models = [*hosted(student, "student"), *hosted(other, "disambiguator"), *hosted(blind, "decider")]
        names = "strategies=[empirical,describe_then_text_qa]"
        command("evaluate", "data.path=rows.jsonl", names, *models, "decider.images=false")
    assert {texts_of(body)[0].split()[0] for body in other.bodies} == {"Repeat", "Describe"}
    assert all("single word" in texts_of(body)[0] for body in student.bodies)
    assert (len(blind.bodies), "image_url" in json.dumps(blind.bodies)) == (36, False)


@pytest.mark.parametrize("role", ["student", "disambiguator"])
def test_a_model_that_cannot_run_a_strategy_is_refused_before_any_call(command, role):
    with Endpoint(WORLD) as server, pytest.raises(SystemExit, match=f"needs a {role} that supports images"):
        command(
            "evaluate",
            "data.path=rows.jsonl",
            "strategies=[cot]",
            *hosted(server, *{"student", role}),
            f"{role}.images=false",
        )
    assert not server.bodies


def test_the_ablations_follow_the_papers_protocol(command):
    with Endpoint(WORLD) as student, Endpoint(WORLD) as teacher:
        models = [*hosted(student, "student"), *hosted(teacher, "teacher")]
        summary = command("evaluate", "data.path=rows.jsonl", "experiment=ablations", "seeds=2", *models)
    scores = {name: arm["ambiguous"]["scores"] for name, arm in summary["seeds"].items()}
    assert (scores["whole"], scores["no synthesis"], scores["no reflection"]) == ([1, 1], [1, 1], [0])
    assert summary["results"]["whole"]["ambiguous"]["n"] == 12, "validation and test, and no training row"
    assert {"image_url" in json.dumps(body) for body in teacher.bodies} == {True, False}


def test_the_ablations_change_what_is_learned(command):
    write_world(Path(), photos=40)
    with Endpoint(WORLD) as server:
        switches = [f"ablation.{name}=true" for name in ("one_sample", "no_synthesis", "no_summary")]
        command("optimize", "data.path=rows.jsonl", "method=paper", "rounds=5", "seeds=1", *switches, *hosted(server))
    assert len({one["sample_id"] for one in read("out/reflections.jsonl")}) == 1
    assert read("out/experience.json")["strategy"]["synthesis"] is None
    assert "Shorten" not in json.dumps(server.bodies)


@pytest.mark.parametrize(
    ("rows", "entry"),
    [
        ([{"image": "0.png", "question": "What?"}], {"image": "0.png"}),
        ([{"id": 17, "image": "0.png", "instruction": "What?"}], {"question_id": 17}),
    ],
)
def test_rows_without_answers_get_the_official_submission_file(command, rows, entry):
    Path("test.json").write_text(json.dumps(rows))
    with Endpoint(lambda _: (200, completion("Unanswerable."))) as server:
        command("evaluate", "data.path=test.json", "experiment=vizwiz", *hosted(server, "student"))
    assert read("out/submission.json") == [entry | {"answer": "unanswerable"}]
    assert "'Unanswerable'" in texts_of(server.bodies[0])[0]


def test_screened_rows_can_be_corrected_in_a_spreadsheet_and_fed_back(command, capsys):
    rows = [*read("rows.jsonl"), {"id": "007", "image": "0.png", "instruction": "=1+1"}]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def respond(body):
        text = texts_of(body)[0]
        label = {"ambiguous": "item" not in text, "type": "Ellipsis", "reason": "@terse", "clear": "What is it?"}
        said = (
            "No idea." if "thingy no3" in text else f"```json\n{json.dumps(label)}\n```" if "JSON" in text else "Two."
        )
        return 200, completion(said)

    with Endpoint(respond) as server:
        summary = command("screen", "data.path=rows.jsonl", "draft_answers=true", *hosted(server, "teacher"))
    assert (summary["failed"], summary["agreement"]["recall"], summary["agreement"]["type"]) == (1, 1, 11 / 23)
    assert "What colour is item 1?" not in json.dumps([b for b in server.bodies if "thingy" in texts_of(b)[0]])
    sheet = list(csv.DictReader(Path("out/screened.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert (sheet[-1]["instruction"], sheet[-1]["reason"], sheet[-1]["answers"]) == ("'=1+1", "'@terse", '["Two"]')
    assert "model-labelled" in sheet[0]["labels"]

    def previewed(file):
        capsys.readouterr()
        command("preview", f"data.path=out/{file}")
        return capsys.readouterr().out

    assert previewed("screened.csv") == previewed("screened.jsonl")


def test_a_task_a_metric_and_a_model_plug_in_from_the_users_folder(command, tiny_model):
    Path("counts.csv").write_text("image,instruction,count\n" + "".join(f"{n}.png,how many {n},3\n" for n in range(12)))
    own = ["--config-dir", ROOT / "examples/counting", "task=counting", "data.path=counts.csv"]
    with Endpoint(lambda _: (200, completion("Four."))) as server:
        assert command("optimize", *own, *hosted(server))["results"]["direct"]["general"]["score"] == 0.5
    summary = command("evaluate", *own, "student=plain", f"student.name={tiny_model}", "data.limit=2", out="plain")
    assert (summary["metric"], summary["cost"]["student_calls"]) == ("closeness", 2)
