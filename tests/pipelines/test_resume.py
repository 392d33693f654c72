"""Runs against an endpoint, in new processes and through real Ray, that are killed, starved or run side by side."""

import json
import os
import signal
import subprocess
import threading
from collections import Counter

import psutil
import pytest

from tests.commands import KEY, children, client_of, finish, hosted, read, run, running, sigkill, start, wait_until
from tests.scripted import ADVICE, Endpoint, world_endpoint, write_world

pytestmark = pytest.mark.slow

PAPER = ["method=paper", "rounds=2", "seeds=2", "data.path=rows.jsonl", "gate.slices=[site]"]
KEYS = ["student.api_key_env=MY_KEY", "teacher.api_key_env=MY_KEY"]
CHECKS = 2
"""A resumed run opens the student and the teacher."""


def sent(server):
    return Counter(json.dumps(body, sort_keys=True) for body in server.bodies)


def frozen(folder):
    experience = read(folder / "experience.json")
    return experience["strategy"], experience["source"]["scores"], read(folder / "summary.json")["results"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Two runs at once, with one new cache and one new store."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_world(folder)
    with Endpoint(world_endpoint(extras=False)) as server:
        both = [start(folder, "optimize", *PAPER, *hosted(server), *KEYS, f"output_dir={out}") for out in "ab"]
        return folder, [finish(process) for process in both], server


def test_two_runs_share_a_cache_and_a_store(unbroken):
    folder, (first, _), server = unbroken
    assert frozen(folder / "a") == frozen(folder / "b")
    summary = read(folder / "a/summary.json")
    assert [entry["ambiguous"]["score"] for entry in summary["results"].values()] == [0, 0, 1]
    assert (summary["verdict"]["gain"], summary["verdict"]["general"]) == ("proven", "undetermined")
    assert all(text in first.stdout for text in ("Plan", "over seeds only", ADVICE, "mlflow ui", "serve experience="))
    assert all(" of at most " in line for line in first.stderr.splitlines()), "no library's noise"

    client = client_of(f"sqlite:///{folder}/artifacts/runs/mlflow.db")
    runs = {child.info.run_name: child for child in children(client, summary["run_id"])}
    assert len(children(client, summary["run_id"])) == len(runs) == len(summary["candidates"]) == 9
    child = runs["seed 1 round 2"].data
    assert (child.params["seed"], child.params["round"], child.metrics["val_rank"]) == ("1", "2", 1)
    champion = client.load_prompt("prompts:/visual-o1-vqa@champion", cache_ttl_seconds=0)
    assert ADVICE in champion.template
    outputs = [process.stdout for process in unbroken[1]]
    (winner,) = [text for text in outputs if "and has the alias champion" in text]
    assert f"version {champion.version} of the prompt" in winner
    assert sum(f"stays on version {champion.version}" in text for text in outputs) == 1
    assert set(server.keys) == {f"Bearer {KEY}"}


def test_the_key_is_in_no_file_and_no_message(unbroken):
    folder, ended, _ = unbroken
    assert not any(KEY.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert not any(KEY in one.stdout + one.stderr for one in ended)


def ctrl_c(process):
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    process.wait(60)
    wait_until(lambda: not any(map(running, family)), 10)
    return finish(process, 130)


def test_a_killed_run_ends_as_an_unbroken_one_and_repeats_only_its_checks(unbroken, tmp_path):
    write_world(tmp_path)
    world, state, released = world_endpoint(extras=False), {"allowed": 0}, threading.Event()
    answered, unanswered = Counter(), []

    def respond(body):
        if answered.total() >= state["allowed"]:
            unanswered.append(body)
            released.wait(60)
            return None, None
        answered[json.dumps(body, sort_keys=True)] += 1
        return world(body)

    with Endpoint(respond) as server:
        arguments = [*PAPER, *hosted(server), *KEYS, "output_dir=out", "student.concurrency=1", "teacher.concurrency=1"]
        for allowed, stop in ((60, sigkill), (200, ctrl_c)):
            state["allowed"], process = allowed, start(tmp_path, "optimize", *arguments)
            wait_until(lambda: unanswered)
            assert "Traceback" not in stop(process).stderr
            released.set(), released.clear(), unanswered.clear()
        state["allowed"] = 10**6
        run(tmp_path, "optimize", *arguments)
    assert set(answered) == set(sent(unbroken[2]))
    assert answered.total() - len(answered) <= 2 * CHECKS
    assert frozen(tmp_path / "out") == frozen(unbroken[0] / "a")
    client = client_of(f"sqlite:///{tmp_path}/artifacts/runs/mlflow.db")
    (parent,) = client.search_runs(["1"], "tags.command = 'optimize'")
    assert (parent.info.run_id, parent.info.status) == (read(tmp_path / "out/summary.json")["run_id"], "FINISHED")


def test_a_full_disk_stops_the_run_with_the_remedy_and_it_resumes(unbroken, tmp_path):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=64k none disk"
    if subprocess.run(["sh", "-c", f"unshare -rm {mount}"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    write_world(tmp_path)
    script = f'{mount} && ! "$@" 2> full.log && mount -o remount,size=64m disk && "$@" && cp -r disk/out out'
    with Endpoint(world_endpoint(extras=False)) as server:
        arguments = [*PAPER, *hosted(server), "output_dir=disk/out", "cache_dir=disk/cache", "student.concurrency=1"]
        finish(start(tmp_path, "optimize", *arguments, before=["unshare", "-rm", "sh", "-c", script, "sh"]))
    assert "Free some disk space" in (tmp_path / "full.log").read_text()
    assert frozen(tmp_path / "out") == frozen(unbroken[0] / "a")
    assert sent(server).total() - len(sent(server)) <= 1 + CHECKS, (
        "only the reply that found no room is asked for again"
    )
