"""With default settings, no command deploys a loser, gives a wrong result or loses work."""

import json
from pathlib import Path

import pytest

import visual_o1
from evaluate.files import json_lines
from evaluate.models import Failure
from optimize.experience import Experience
from optimize.strategies.direct import Direct
from tests.commands import client_of, hosted, read
from tests.pipelines.test_iterating import WORLD, frame, keys, learned  # noqa: F401
from tests.scripted import (
    EVERYTHING,
    Endpoint,
    Scripted,
    completion,
    texts_of,
    world_endpoint,
    world_student,
    write_world,
)

pytestmark = pytest.mark.slow


def rows_with_test_photos(first):
    rows = read(write_world(Path()))
    return [row | {"split": "test" if int(row["id"].partition("-")[0]) >= first else "train"} for row in rows]


def is_about_a_test_photo(request):
    return request.images[0].open().getpixel((0, 0))[0] >= 30


def loses_on_test(request):
    """A rewrite helps on the photos that are learned from, and on none of the others."""
    if "Rewrite" in request.turns[-1].text and request.images and is_about_a_test_photo(request):
        return "Is it nice?"
    text = request.turns[-1].text
    if "one or two words" in text and "gimme" in text and loses_on_test.has_frame:
        return f"colour{request.images[0].open().getpixel((0, 0))[0]}"
    return world_student().script(request)


@pytest.mark.parametrize(
    ("has_frame", "action", "said"), [(False, "keep", "own prompt"), (True, "deploy frame", "frame")]
)
def test_a_run_stands_for_what_its_verdict_advises(keys, command, capsys, has_frame, action, said):  # noqa: F811
    loses_on_test.has_frame = has_frame
    keys["student"] = Scripted(loses_on_test, EVERYTHING)
    rows = rows_with_test_photos(30)
    search = {"max_calls_per_request": 2}
    result = visual_o1.optimize(rows, teacher=world_student(), rounds=0, search=search, output_dir="run", **keys)
    selected = Experience.load("run/experience.json")
    assert (result.summary["verdict"]["action"], selected) == (action, result.selected)
    assert selected.strategy.max_calls > 1

    command("export", "run=latest", f"mlflow.experiment={keys['mlflow']['experiment']}", "to=advised.json")
    printed = capsys.readouterr()
    assert said in printed.out.splitlines()[-1]
    for advised in (Experience.load("advised.json"), Experience.load("run"), result.experience):
        assert isinstance(advised.strategy, Direct)
        assert ("one or two words" in advised.strategy.prompt.template) == has_frame

    candidate = printed.err.rpartition("experience=")[2].strip().rstrip(".")
    command("export", f"run={candidate}", "to=overruled.json")
    assert Experience.load("overruled.json").strategy == selected.strategy


def test_an_export_never_overwrites_an_edited_file(command):
    frame("e.json")
    command("export", "experience=e.json", "format=yaml", "to=mine.yaml")
    Path("mine.yaml").write_text(edited := Path("mine.yaml").read_text() + "# my note\n")
    command("export", "experience=e.json", "format=yaml", "to=mine.yaml")
    assert Path("mine.1.yaml").read_text() == edited


def test_a_model_that_changes_a_tenth_of_its_answers_behind_its_name_is_scored_as_it_is_today(command):
    write_world(Path(), photos=40)

    def score(out, *more):
        summary = command("evaluate", "data.path=rows.jsonl", *hosted(server, "student"), *more, out=out)
        return summary["results"]["direct"]["general"]["score"]

    with Endpoint(WORLD) as server:
        assert score("first") == 1
        server.respond = lambda body: (200, completion("no")) if "7?" in texts_of(body)[-1] else WORLD(body)
        assert (score("trusting", "refresh=false"), score("second"), score("first")) == (1, 0.9, 0.9)


def test_rows_without_ids_are_paired_by_what_they_hold(keys):  # noqa: F811
    rows = [
        {"image": row["image"], "instruction": "What is it?", "answers": "yes"} for row in read(write_world(Path()))
    ]
    old = rows[:90:3]
    new = [row | {"answers": "no"} for row in rows[90::3]]
    earlier = visual_o1.evaluate(old, **keys).output_dir
    regression = visual_o1.evaluate(new + old, baseline=earlier, **keys).summary["regression"]
    assert (regression["regressed"], regression["worse"]) == (False, [])
    rescored = visual_o1.evaluate(new + old, predictions=earlier / "predictions.jsonl", **keys).summary
    assert [(one["general"]["n"], one["general"]["score"]) for one in rescored["results"].values()] == [(30, 1)]


def test_a_photo_in_two_splits_is_in_no_test_score(keys):  # noqa: F811
    rows = rows_with_test_photos(30)
    rows.append(rows[-1] | {"id": "again", "split": "train"})
    summary = visual_o1.optimize(rows, teacher=world_student(), rounds=0, **keys).summary
    assert {one["general"]["n"] for one in summary["results"].values()} == {17}


def test_screen_keeps_the_corrections_to_its_csv(command):
    write_world(Path(), photos=4)
    label = {"ambiguous": False, "type": None, "reason": "It is plain.", "clear": ""}
    with Endpoint(lambda _: (200, completion(json.dumps(label)))) as server:
        arguments = ["data.path=rows.jsonl", *hosted(server, "teacher")]
        command("screen", *arguments)
        command("screen", *arguments)
        table = Path("out/screened.csv")
        table.write_bytes(corrected := table.read_bytes().replace(b"colour1", b"red"))
        with pytest.raises(SystemExit, match="corrections"):
            command("screen", *arguments)
    assert table.read_bytes() == corrected


def test_a_finished_run_survives_its_repetition_failing_and_other_settings(command, store, workplace):
    rows = read(write_world(Path(), photos=12))
    with Endpoint(WORLD) as server:
        experiment = f"mlflow.experiment={workplace.name}"
        arguments = ["data.path=rows.jsonl", "rounds=0", experiment, *hosted(server)]
        first = command("optimize", *arguments)
        server.respond = lambda _: (401, {"error": {"message": "Incorrect key"}})
        with pytest.raises(SystemExit, match="401"):
            command("optimize", *arguments)
        with pytest.raises(SystemExit, match=r"holds another run(.|\n)*disambiguator"):
            command("optimize", *arguments, *hosted(server, "disambiguator"))
        Path("rows.jsonl").write_text(json_lines([row | {"site": "east"} for row in rows]))
        with pytest.raises(SystemExit, match="holds another run"):
            command("optimize", *arguments)
    assert client_of(store).get_run(first["run_id"]).info.status == "FINISHED"
    assert read("out/summary.json") == first
    command("export", "run=latest", experiment, "to=e.json")
    assert Experience.load("e.json").source.run_id == first["run_id"]


def test_one_refused_request_loses_no_other_answer(workplace):
    write_world(Path(), photos=1)
    frame("e.json")
    student = Scripted(lambda request: Failure("refused", "flagged") if "bad" in request.turns[-1].text else "red")
    experience = Experience.load("e.json")
    answers = experience.answer_all([("0.png", "good"), ("0.png", "bad"), ("0.png", "fine")], student)
    assert [(one.status, one.text) for one in answers] == [("answered", "red"), ("failed", ""), ("answered", "red")]
    assert answers[1].failure.message == "flagged"
    with pytest.raises(visual_o1.CallFailed, match="flagged"):
        experience.answer("0.png", "bad", student)


def test_without_rounds_no_teacher_is_needed_and_a_template_may_double_its_braces(command):
    Path("prompt.txt").write_text("Question: {{ instruction }}")
    with Endpoint(world_endpoint(extras=True)) as server:
        keys = [f"data.path={write_world(Path(), 8)}", "prompt.template=prompt.txt", *hosted(server, "student")]
        summary = command("optimize", *keys, "rounds=0", "teacher=hf", "teacher.name=/no/such/weights")
    assert (summary["deployment"]["own_prompt"], list(summary["models"])) == ("Question: {instruction}", ["student"])
