"""The store, as a program that calls us from Python meets it."""

import json
import sqlite3
import subprocess
import sys
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from evaluate.errors import UserError
from evaluate.messages import Question
from optimize.experience import Experience, as_one_prompt
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Prompt
from optimize.strategies.parts.lessons import Lesson, Lessons
from pipelines.config.compose import compose
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.address import database
from pipelines.tracking.candidates import params_of
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.lookup import fetch_run_files, load_experience
from pipelines.tracking.outputs import CandidateRuns
from pipelines.tracking.tracker import Tracker
from pipelines.tracking.worker import Worker
from tests.commands import ROOT, children, client_of, hosted, read
from tests.scripted import Endpoint, problem_of, world_student

pytestmark = pytest.mark.slow


def tracker_of(uri, name="out", experiment="visual-o1", command="optimize"):
    folder = RunFolder(compose(command, []), Path(name).absolute(), {})
    return Tracker(MlflowSettings(uri=uri, experiment=experiment), folder, "vqa", {})


def finished(uri, name, experiment, command="optimize"):
    with tracker_of(uri, name, experiment, command) as tracker:
        if command == "optimize":
            Experience.shipped().save(f"{name}/experience.json")
        summary = {"cost": {"seconds": 1}, "name": name, "selected": "a"}
        tracker.folder.write_summary(summary | {"verdict": {"action": "deploy"}})
        Path(name, "predictions.jsonl").write_text('{"id": "007"}')
        tracker.log_results(summary)
    return tracker.run.id


def test_a_run_is_found_by_its_folder_its_id_or_as_the_latest(workplace, store):
    settings = MlflowSettings(uri=store, experiment="finding")
    first, second = finished(store, "a", "finding"), finished(store, "b", "finding", "evaluate")
    for reference in ("a", "a/experience.json", first, "latest"):
        assert load_experience(reference, settings).text() == Experience.shipped().text()
    for reference, name in (("a", "a"), (first, "a"), (second, "b"), ("latest", "b")):
        folder = fetch_run_files(reference, settings)
        assert (read(folder / "summary.json")["name"], read(folder / "predictions.jsonl")) == (name, [{"id": "007"}])
    Path("a").rename("latest")
    assert read(fetch_run_files("latest", settings) / "summary.json")["name"] == "a"
    for reference, cause in ((second, "has no experience"), ("0" * 32, "no run"), ("chmapion", "no alias chmapion")):
        with pytest.raises(UserError, match=cause):
            load_experience(reference, settings)


def test_a_path_never_starts_mlflow(workplace, monkeypatch):
    monkeypatch.setattr(Worker, "shared", lambda: pytest.fail("MLflow was started"))
    settings = MlflowSettings(uri="http://127.0.0.1:1", experiment="none")
    assert load_experience(ROOT / "artifacts/vqa", settings).task == "vqa"
    with pytest.raises(UserError, match=r"gone\.json does not exist"):
        load_experience("gone.json", settings)


_BESIDE = """
import json, logging, os, sys, warnings, mlflow, psutil
from tests.pipelines.tracking.test_tracking import MlflowSettings, Worker, finished, load_experience

def state():
    loggers = [logging.getLogger(name) for name in ("", "mlflow", "alembic", "sqlalchemy.engine")]
    return [dict(os.environ), list(warnings.filters), [(one.level, list(one.handlers)) for one in loggers],
            mlflow.get_tracking_uri(), mlflow.get_registry_uri(), mlflow.active_run().info.run_id]

mlflow.set_tracking_uri(sys.argv[1])
experiment = mlflow.set_experiment("the user's").experiment_id
with mlflow.start_run() as theirs:
    before = state()
    with Worker.shared():
        ours = [finished(sys.argv[1], name, "beside") for name in "ab"]
        load_experience("latest", MlflowSettings(uri=sys.argv[1], experiment="beside"))
        assert state() == before
    assert state() == before
assert not psutil.Process().children()
print(json.dumps([theirs.info.run_id, ours]))
"""


def test_two_runs_beside_an_open_mlflow_run_leave_it_and_the_process_as_they_were(workplace, store, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    done = subprocess.run([sys.executable, "-c", _BESIDE, store], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    theirs, ours = json.loads(done.stdout)
    reader = client_of(store)
    data = reader.get_run(theirs).data
    assert (data.metrics, data.params, reader.list_artifacts(theirs)) == ({}, {}, [])
    for run in map(reader.get_run, ours):
        assert (run.info.status, run.data.metrics) == ("FINISHED", {"cost/seconds": 1})
        assert reader.get_experiment(run.info.experiment_id).name == "beside"


def test_a_store_that_another_run_has_locked_ends_in_one_message(workplace, store, monkeypatch):
    monkeypatch.setattr("pipelines.tracking.tracker.LOCK_SECONDS", 0.1)
    with FileLock(f"{database(store)}.lock"), pytest.raises(UserError, match=r"is locked.*mlflow\.db\.lock"):
        finished(store, "a", "locked")
    assert finished(store, "a", "locked")


def test_runs_take_turns_to_log_a_data_set_which_they_may_share(workplace, store):
    with tracker_of(store, "a", "taking turns") as tracker:
        tracker.store.write_datasets(tracker.run.id, {"train": {"num_rows": 1}})
        with FileLock(f"{database(store)}.lock"):
            writing = tracker.background.submit(tracker.store.write_datasets, tracker.run.id, {"test": {"num_rows": 1}})
            assert wait([writing], timeout=1).not_done
        writing.result()
    assert len(client_of(store).get_run(tracker.run.id).inputs.dataset_inputs) == 2


def test_a_database_that_another_program_has_locked_ends_in_one_message(workplace, store, capfd):
    with closing(sqlite3.connect("held.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(UserError, match="is locked: another process holds its database"):
            finished("sqlite:///held.db?timeout=0.1", "a", "locked")
    assert capfd.readouterr().err == ""


def test_candidates_are_in_the_store_while_the_search_goes_on_and_a_resumed_run_repeats_none(workplace, store, rows):
    reader, problem = client_of(store), problem_of(rows, world_student())
    leaderboard, frame = problem.leaderboard(problem.validation), problem.frames()[0]

    def freeze(candidate):
        return Experience(task="vqa", strategy=candidate.strategy, needs=(), student={})

    def found(tracker):
        runs = children(reader, tracker.run.id)
        return sorted((run.info.run_name, run.info.status, run.data.metrics["rows scored"]) for run in runs)

    with pytest.raises(KeyboardInterrupt), tracker_of(store, experiment="live") as tracker:  # noqa: PT012
        leaderboard.on_scored = CandidateRuns(tracker).update
        for count in (6, 12):
            leaderboard.score([leaderboard.direct, frame], leaderboard.rows[:count])
            tracker.background.submit(int).result()
            assert found(tracker) == [("direct", "RUNNING", count), (frame.name, "RUNNING", count)]
        raise KeyboardInterrupt
    assert [status for _, status, _ in found(tracker)] == ["KILLED", "KILLED"]

    for _ in range(2):
        with tracker_of(store, experiment="live") as tracker:
            live = CandidateRuns(tracker)
            live.update(leaderboard)
            live.finish(Findings(leaderboard, frame, []), freeze, {"selection_rows": "validation"})
        assert found(tracker) == [("direct", "FINISHED", 12), (frame.name, "FINISHED", 12)]


def test_a_run_has_its_test_figures_in_points_its_prompt_in_the_registry_and_whole_traces(command, store):
    import mlflow

    from tests import jargon

    Path("system.txt").write_text("Mind {{ braces }}.")
    Path("template.txt").write_text("Q: {instruction?}")
    keys = [
        "prompt.system=system.txt",
        "prompt.template=template.txt",
        "prompt.frames=false",
        "mlflow.experiment=whole",
    ]
    with Endpoint(jargon.endpoint()) as server:
        keys += [f"data.path={jargon.write_jargon(Path(), plain_sense=False)}", *hosted(server)]
        first = command("optimize", *keys)
        second = command("optimize", *keys, "abstain.wrong_cost=1", out="declining")
    client = client_of(store)
    run = client.get_run(first["run_id"])
    lead = first["verdict"]["over"]["direct"]
    assert run.data.metrics["test score/selected experience/vague"] == run.data.metrics["Test score/vague"] == 100
    assert run.data.metrics["Test lead/interval low"] == round(100 * lead["ci"][0], 1)
    assert (run.data.metrics["Test rows/vague"], run.data.tags["verdict"]) == (45, first["verdict"]["advice"])

    champion = mlflow.genai.load_prompt("prompts:/visual-o1-vqa-whole@champion")
    sent = as_one_prompt(Experience.load("out").strategy).request(Question("coat valve?", ()))
    assert champion.format(instruction="coat valve?")[-1]["content"] == sent.turns[-1].text
    assert "braces }}" in champion.format(instruction="x")[0]["content"]
    assert (champion.tags["run_id"], champion.tags["test score on vague rows"]) == (first["run_id"], "100.0")
    assert "run_id" not in client.get_prompt("visual-o1-vqa-whole").tags

    traces = client.search_traces(locations=[run.info.experiment_id], run_id=second["run_id"])
    spans = {span.name: span for trace in traces for span in trace.data.spans}
    assert "asks for the" in spans["lessons"].outputs["applied"][0]
    assert "Notes on how these users speak" in str(spans["answer"].inputs["messages"])
    assert spans["whether to decline"].outputs["status"] in ("answered", "declined")


def test_an_added_line_changes_no_other_parameter_of_a_candidate():
    def params(*texts):
        part = Lessons(lessons=[Lesson(text=text) for text in texts])
        strategy = Composed(prompt=Prompt(template="{instruction}"), parts=(part,))
        return params_of(Candidate("one", "lessons", strategy)).items()

    lines = [f"Lesson number {number}." for number in range(6)]
    assert [text for _, text in params("A new one.", *lines) ^ params(*lines)] == ["A new one."]
