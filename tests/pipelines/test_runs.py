"""Whole runs in new processes, with the real model, through real Ray and MLflow."""

import shlex
import subprocess

import pytest

from tests.commands import ROOT, children, client_of, read, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The README's `make run`, made small."""
    folder = tmp_path_factory.mktemp("real")
    models = ["student=smolvlm_256m", "teacher=smolvlm_256m"]
    made = subprocess.check_output(["make", "--dry-run", "run", "ARGS="], cwd=ROOT, text=True)
    module, *arguments = shlex.split(next(line for line in made.splitlines() if "pipelines." in line))[2:]
    run(
        folder,
        module.removeprefix("pipelines."),
        *arguments,
        *models,
        "data.limit=60",
        "output_dir=out",
    )
    return folder


def test_the_real_model_learns_and_is_logged(real):
    summary, experience = read(real / "out/summary.json"), read(real / "out/experience.json")
    assert set(summary["results"]) == {"direct", "framed", "selected"}
    assert max(candidate.get("general", 0) for candidate in summary["candidates"]) >= 0.5
    assert summary["cost"]["teacher_calls"] > 0
    assert experience["student"]["name"].endswith("256M-Instruct")
    assert len(children(client_of(f"sqlite:///{real}/artifacts/runs/mlflow.db"), summary["run_id"])) == len(
        summary["candidates"]
    )


def test_the_real_model_gains_from_its_own_lessons_on_photos_that_it_has_not_seen(real):
    summary = read(real / "out/summary.json")
    scores = {name: summary["results"][name]["ambiguous"]["score"] for name in ("framed", "selected")}
    assert scores["selected"] >= scores["framed"] + 0.2
    assert any(lesson["frozen"] and lesson["evidence"]["fixed"] > 1 for lesson in summary["lessons"])


def test_a_new_process_with_an_empty_cache_gives_the_answers_that_were_scored(real):
    same_rows = ["data.limit=60"]
    done = run(real, "evaluate", "experience=out/experience.json", *same_rows, "cache_dir=empty", "output_dir=again")
    scored = {row["id"]: row for row in read(real / "out/predictions.jsonl") if row["strategy"] == "selected"}
    assert {row["id"]: row["prediction"] for row in read(real / "again/predictions.jsonl")} == {
        k: v["prediction"] for k, v in scored.items()
    }
    assert "45 rows are left out" in done.stderr

    row = next(row for row in scored.values() if row["prediction"])
    image = next(real.glob(f"empty/builtin/*/images/{row['id'].partition('-')[0]}.png"))
    asked = run(real, "ask", "experience=out/experience.json", f"image={image}", f"instruction={row['instruction']}")
    assert asked.stdout.strip() == row["prediction"]
