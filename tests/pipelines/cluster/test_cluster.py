import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from evaluate.errors import UserError
from evaluate.models import LocalModel
from pipelines.cluster.placement import Node, place
from pipelines.cluster.start import cluster
from tests.cluster import kill, seen, two_nodes
from tests.commands import children, client_of, finish, free_port, listens, read, start, wait_until
from tests.scripted import write_world

pytestmark = pytest.mark.slow


def gpus_given(gpus, **roles):
    models = {role: LocalModel(name=role, **options) for role, options in roles.items()}
    return {role: [one.gpus for one in places] for role, places in place(models, [Node("a", 8, gpus)]).items()}


def test_every_gpu_is_used_and_one_is_shared():
    assert gpus_given(4, student={}) == {"student": [1, 1, 1, 1]}
    assert gpus_given(3, student={}, teacher={}) == {"student": [1, 1], "teacher": [1]}
    assert gpus_given(1, student={}, teacher={}, judge={"device": "cpu"}) == {
        "student": [0.51],
        "teacher": [0.49],
        "judge": [0],
    }


@pytest.mark.parametrize(("gpus", "options"), [(2, {"replicas": 3}), (0, {"device": "cuda"}), (0, {"replicas": 9})])
def test_what_a_cluster_can_never_give_is_an_error(gpus, options):
    with pytest.raises(UserError, match="the cluster has"):
        gpus_given(gpus, student=options)


def test_a_named_gpu_is_the_one_used_and_the_student_takes_the_others():
    models = {"student": LocalModel(name="s"), "teacher": LocalModel(name="t", device="cuda:1")}
    places = place(models, [Node("a", 8, 3)])
    assert {role: [one.gpu_index for one in found] for role, found in places.items()} == {
        "student": [0, 2],
        "teacher": [1],
    }
    for nodes, cause in (([Node("a", 8, 1)], "counts from 0"), ([Node("a", 8, 2), Node("b", 8, 2)], "Ray picks")):
        with pytest.raises(UserError, match=cause):
            place(models, nodes)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_autoscaler_with_no_gpu_up_is_asked_for_one(device):
    (one,) = place({"student": LocalModel(name="s", device=device)}, [Node("head", 4, 0)], most_gpus=8)["student"]
    assert (one.gpus, one.node) == (1, None)


def test_the_plan_shows_the_device_and_the_precision_and_leaves_them_open_on_a_cluster(command, tiny_model, capsys):
    write_world(Path())
    job = ["data.path=rows.jsonl", "student=hf", f"student.name={tiny_model}", "student.precision=float32"]
    command("evaluate", *job, "student.device=cpu", "dry_run=true")
    assert "on cpu in float32" in capsys.readouterr().out
    command("evaluate", *job, "ray.address=auto", "dry_run=true")
    assert "device=auto and precision=float32 on the cluster's nodes" in capsys.readouterr().out


def test_an_address_where_nothing_listens_is_an_error():
    with pytest.raises(UserError, match="cannot be reached"), cluster(f"127.0.0.1:{free_port()}"):
        pass


@contextmanager
def mlflow_server(folder):
    port = free_port()
    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    options = ["--workers=1", "--host=127.0.0.1", f"--port={port}", "--backend-store-uri=sqlite:///server.db"]
    command = [sys.executable, "-m", "mlflow", "server", *options]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | quiet, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: listens(port))
        yield f"http://127.0.0.1:{port}"
    finally:
        kill(server)


def test_two_nodes_and_a_remote_store_give_the_local_result_though_a_node_is_killed(workplace, command):
    write_world(workplace)
    for role in ("student", "teacher"):
        (workplace / "own" / role).mkdir(parents=True)
        (workplace / f"own/{role}/local.yaml").write_text("_target_: tests.scripted.world_student\n")
        traced = f"_target_: tests.cluster.Traced\nfolder: {workplace}\nreplicas: 2\n"
        (workplace / f"own/{role}/traced.yaml").write_text(traced)
    job = ["--config-dir=own", "data.path=rows.jsonl", "rounds=1", "seeds=1"]
    local = command("optimize", *job, "student=local", "teacher=local", "cache_dir=local")

    (workplace / "hold").touch()
    with mlflow_server(workplace) as uri, two_nodes() as (address, environment, worker):
        places = [f"ray.address={address}", f"mlflow.uri={uri}", "output_dir=far"]
        process = start(workplace, "optimize", *job, "student=traced", "teacher=traced", *places, **environment)
        wait_until(lambda: (os.path.exists("held") and seen(workplace, "head")) or process.poll() is not None)
        before = [set(seen(workplace, node)) for node in ("head", "worker") if process.poll() is None]
        kill(worker)
        assert "A replica died" in finish(process).stderr
        assert all(before)
        assert not before[0] & before[1], "an image goes to one replica"

        far, client = read(workplace / "far/summary.json"), client_of(uri)
        assert (far["results"], far["candidates"]) == (local["results"], local["candidates"])
        assert (
            read(workplace / "far/experience.json")["strategy"] == read(workplace / "out/experience.json")["strategy"]
        )
        assert len(children(client, far["run_id"])) == len(far["candidates"])
        command("export", f"mlflow.uri={uri}", "run=champion", "to=fetched.json")
    assert read("fetched.json") == read("far/experience.json")


def test_an_embedded_cluster_that_is_not_on_loopback_is_stopped(monkeypatch):
    from pipelines.cluster import start as starting

    ray, stops = starting.import_ray(), []
    monkeypatch.setattr(starting, "_init", lambda address, folder: None)
    monkeypatch.setattr(ray, "nodes", lambda: [{"NodeManagerAddress": "192.0.2.7"}])
    monkeypatch.setattr(ray, "shutdown", lambda: stops.append("stopped"))
    with pytest.raises(UserError, match=r"Ray started on 192\.0\.2\.7"), cluster(None):
        pass
    assert stops == ["stopped"]
