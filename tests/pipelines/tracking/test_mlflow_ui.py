"""A real MLflow server: what a person sees in it, and what reaches it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from evaluate.models import Failure
from tests.browser import needs_chromium, opened
from tests.cluster import kill
from tests.commands import ROOT, children, client_of, free_port, hosted, read, wait_until
from tests.scripted import Endpoint, Scripted, world_endpoint, world_student, write_world

pytestmark = pytest.mark.slow

SECRET = "hush-hush"


@pytest.fixture(scope="module")
def ui(tmp_path_factory, store):
    """Starts what `make ui` does, at the first call. Returns the link that it printed, and its artifacts' folder."""
    folder, started = tmp_path_factory.mktemp("ui"), []

    def start():
        if not started:
            made = subprocess.check_output(["make", "-n", "--no-print-directory", "ui", "ARGS="], cwd=ROOT, text=True)
            command = [sys.executable, *made.split()[-2:], f"--backend-store-uri={store}", f"--port={free_port()}"]
            with (folder / "log").open("w") as log:
                environment = os.environ | {"PYTHONPATH": str(ROOT)}
                started.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
        wait_until(lambda: "Ctrl-C stops" in (folder / "log").read_text() or started[0].poll() is not None)
        return re.search(r"(\S+)\nCtrl-C stops", (folder / "log").read_text())[1], folder / "mlartifacts"

    yield start
    for process in started:
        kill(process)


@needs_chromium
def test_the_link_opens_on_the_scored_candidates_with_the_winner_first_and_two_compare_by_part(command, ui, capsys):
    write_world(Path())
    with Endpoint(world_endpoint(extras=True)) as server:
        summary = command("optimize", "data.path=rows.jsonl", "rounds=1", "seeds=1", *hosted(server))
    link, _ = ui()
    assert link.partition("#")[2] in capsys.readouterr().out
    with opened(link, 1280, 1000) as page:
        from playwright.sync_api import expect

        def cell(row, column):
            return page.locator(f'[row-index="{row}"] [col-id="{column}"]')

        expect(cell(0, "metrics.`vague score`")).to_have_text("100", timeout=60_000)
        expect(cell(0, "attributes.`Run Name`").locator("a")).to_have_text(summary["selected"])
        expect(cell(0, "metrics.`vague score`")).to_be_in_viewport(ratio=0.9)
        expect(page.get_by_text("★ selected")).to_be_in_viewport()
        page.reload()
        expect(cell(0, "metrics.`vague score`")).to_have_text("100", timeout=60_000)
        rows = {one["name"]: one["rows"] for one in summary["candidates"]}
        names = [cell(row, "attributes.`Run Name`").locator("a").inner_text() for row in range(len(rows))]
        assert [rows[name] for name in names] == sorted(rows.values(), reverse=True)
        assert len(set(rows.values())) > 1

        direct = next(one["name"] for one in summary["candidates"] if one["kind"] == "direct")
        for row in (0, names.index(direct)):
            page.locator(f'[row-index="{row}"]').get_by_role("checkbox", name="row selection").check()
        page.get_by_role("button", name="Compare", exact=True).click()
        parts = page.locator("tr", has=page.locator("th", has_text="prompt/"))
        parts.first.wait_for()
        differing = parts.and_(page.locator(".diff-row")).all_inner_texts()
        assert 0 < len(differing) < parts.count()
        assert max(map(len, differing)) < 250


def discreet_student():
    """Its failure quotes the row, as a model's own error may."""
    world = world_student()

    def script(request):
        text = request.turns[-1].text
        if "JSON" in text:
            return json.dumps({"ambiguous": True, "type": "ellipsis", "reason": "terse", "clear": "What is it?"})
        return Failure("rejected", f"cannot take {text}") if f"{SECRET} thingy" in text else world.script(request)

    return Scripted(script, world.abilities)


def test_no_private_row_reaches_a_server_and_the_folder_keeps_them(command, ui, store):
    link, artifacts = ui()
    rows = read(write_world(Path()))
    for row in rows:
        if int(Path(row["image"]).stem) % 4 == 0:  # one row is marked, which makes its photo's others private too
            row |= {"instruction": f"{SECRET} {row['instruction']}", "private": row["id"].endswith("-0")}
            row["image"] = shutil.copy(row["image"], f"{SECRET}-{row['image']}")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("bare.jsonl").write_text("\n".join(json.dumps(row | {"answers": None}) for row in rows))
    for role in ("student", "teacher"):
        Path("own", role).mkdir(parents=True)
        Path("own", role, "mine.yaml").write_text(f"_target_: {__name__}.discreet_student\n")
    uri = link.partition("/#")[0].rstrip("/")
    far = ["--config-dir=own", f"mlflow.uri={uri}", "mlflow.experiment=far", "max_failed_share=0.5"]
    learning = ["student=mine", "teacher=mine", "method=paper", "rounds=1", "seeds=1"]
    summary = command("optimize", *far, "data.path=rows.jsonl", *learning)
    command("evaluate", *far, "data.path=bare.jsonl", "student=mine", "strategies=[direct]", out="bare")
    command("screen", *far, "data.path=rows.jsonl", "teacher=mine", out="screened")

    for file in ("out/predictions.jsonl", "out/summary.json", "bare/predictions.jsonl", "screened/screened.csv"):
        assert SECRET in Path(file).read_text(), file
    assert Path("bare/submission.json").exists()
    sent = {file: file.read_bytes() for file in artifacts.rglob("*") if file.is_file()}
    names = {file.name for file in sent}
    assert {"predictions.jsonl", "report.html", "rows.json", "data.jsonl", "screened.csv"} <= names
    assert "submission.json" not in names
    assert [file for file, content in sent.items() if SECRET.encode() in content] == []
    assert SECRET.encode() not in Path(store.removeprefix("sqlite:///")).read_bytes()

    client = client_of(uri)
    run = client.get_run(summary["run_id"])
    traces = client.search_traces(locations=[run.info.experiment_id], run_id=summary["run_id"])
    counts = [json.loads(one.dataset.profile) for one in run.inputs.dataset_inputs]
    assert [sum(one[name] for one in counts) for name in ("num_rows", "private")] == [144, 36]
    steps = {row["id"]: row["steps"] for row in read("out/predictions.jsonl") if row["strategy"] == "selected"}
    assert traces
    for trace in traces:
        spans = sorted(trace.data.spans, key=lambda span: span.span_type)  # the row's own span, then its calls
        assert all(span.inputs["messages"][-1]["role"] == "user" for span in spans)
        assert sorted(span.outputs["text"] for span in spans[1:]) == sorted(
            step["text"] for step in steps[trace.info.tags["row"]]
        )
    assert len(children(client, summary["run_id"])) == len(summary["candidates"])
