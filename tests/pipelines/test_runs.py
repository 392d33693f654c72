"""Whole runs in new processes, through real Ray and MLflow."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines.runtime.tracking import connect, explaining
from tests.scripted import ADVICE, Endpoint, world_endpoint, write_world


def run(folder, name, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "MY_KEY": "sk-very-secret"}
    command = [sys.executable, "-m", f"pipelines.{name}", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=420)
    assert done.returncode == 0, done.stderr
    return done


def read(file):
    return (
        [json.loads(line) for line in file.read_text().splitlines()]
        if file.suffix == ".jsonl"
        else json.loads(file.read_text())
    )


def store(folder):
    with explaining("the test's store"):
        return connect(f"sqlite:///{folder}/artifacts/runs/mlflow.db")


def children(client, run_id):
    return client.search_runs([client.get_run(run_id).info.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'")


def test_a_hosted_run_is_logged_registered_resumed_and_exported(tmp_path):
    write_world(tmp_path)
    with Endpoint(world_endpoint(extras=False)) as server:
        hosted = [
            f"{role}{key}"
            for role in ("student", "teacher")
            for key in ("=openai", ".name=m", f".base_url={server.url}", ".api_key_env=MY_KEY")
        ]
        arguments = [
            "method=paper",
            "rounds=2",
            "seeds=2",
            "data.path=rows.jsonl",
            "output_dir=out",
            "gate.slices=[site]",
            *hosted,
        ]
        first = run(tmp_path, "optimize", *arguments)
        summary, calls = read(tmp_path / "out/summary.json"), len(server.bodies)
        run(tmp_path, "optimize", *arguments)
        assert len(server.bodies) == calls == summary["cost"]["student_calls"] + summary["cost"]["teacher_calls"]
    again = read(tmp_path / "out/summary.json")
    assert (again["run_id"], again["results"]) == (summary["run_id"], summary["results"])
    assert (again["cost"]["student_calls"], again["cost"]["cached_calls"]) == (0, summary["cost"]["student_calls"])
    assert {name: entry["ambiguous"]["score"] for name, entry in summary["results"].items()} == {
        "direct": 0,
        "framed": 0,
        "selected": 1,
    }
    assert (summary["verdict"]["gain"], summary["verdict"]["general"]) == ("proven", "safe")
    assert all(
        text in first.stdout for text in ("Plan", "variation over seeds only", ADVICE, "mlflow ui", "pipelines.export")
    )
    assert all("calls, up to" in line for line in first.stderr.splitlines()), "no library's noise"

    client = store(tmp_path)
    runs = {child.info.run_name: child for child in children(client, summary["run_id"])}
    assert len(children(client, summary["run_id"])) == len(runs) == len(summary["candidates"]) == 9
    child = runs["seed 1 round 2"].data
    assert (child.params["seed"], child.params["round"], child.metrics["val_rank"]) == ("1", "2", 1)
    assert ADVICE in child.params["prompt"]
    champion = client.load_prompt("prompts:/visual-o1-vqa@champion")
    assert (champion.version, ADVICE in champion.template) == (1, True)
    assert not any(b"very-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())

    run(tmp_path, "export", "run=champion", "to=deploy/a.json")
    run(tmp_path, "export", f"run={runs['frame 1'].info.run_id}", "to=b.json")
    assert read(tmp_path / "deploy/a.json") == read(tmp_path / "out/experience.json")
    assert "Short answer" in read(tmp_path / "b.json")["strategy"]["prompt"]["template"]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    models = ["student=smolvlm_256m", "teacher=smolvlm_256m"]
    run(folder, "optimize", *models, "data.limit=24", "rounds=1", "seeds=1", "output_dir=out")
    return folder


def test_the_real_model_learns_and_is_logged(real):
    summary, experience = read(real / "out/summary.json"), read(real / "out/experience.json")
    assert set(summary["results"]) == {"direct", "framed", "selected"}
    assert max(candidate.get("general", 0) for candidate in summary["candidates"]) >= 0.5
    assert summary["cost"]["teacher_calls"] > 0
    assert experience["student"]["name"].endswith("256M-Instruct")
    assert len(children(store(real), summary["run_id"])) == len(summary["candidates"])


def test_a_new_process_with_an_empty_cache_gives_the_answers_that_were_scored(real):
    done = run(
        real, "evaluate", "experience=out/experience.json", "data.limit=24", "cache_dir=empty", "output_dir=again"
    )
    scored = {row["id"]: row for row in read(real / "out/predictions.jsonl") if row["strategy"] == "selected"}
    assert {row["id"]: row["prediction"] for row in read(real / "again/predictions.jsonl")} == {
        k: v["prediction"] for k, v in scored.items()
    }
    assert "18 rows are left out" in done.stderr

    row = next(row for row in scored.values() if row["prediction"])
    image = next(real.glob(f"empty/builtin/*/images/{row['id'].partition('-')[0]}.png"))
    asked = run(real, "ask", "experience=out/experience.json", f"image={image}", f"instruction={row['instruction']}")
    assert asked.stdout.strip() == row["prediction"]
