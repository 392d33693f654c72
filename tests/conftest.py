import gc
import logging
import os
import sys
from pathlib import Path

import pytest

from evaluate.models import cache as reply_store
from tests.scripted import world_rows

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"

gc.set_threshold(100_000)  # torch and transformers make a million lasting objects, which the collector walks

SLOWEST = ("test_runs", "test_resume", "test_mlflow_ui", "test_cluster", "test_finetune", "test_families", "test_tasks")
READ_MLFLOW = ("test_mlflow_ui", "test_tracking")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))


@pytest.fixture(autouse=True)
def fewer_writes(request, monkeypatch):
    """Traces, the standings after each lap, and waiting for the disk take much of a short run's time."""
    monkeypatch.setattr(reply_store, "_TABLES", f"PRAGMA synchronous = OFF; {reply_store._TABLES}")
    if request.path.stem not in READ_MLFLOW:
        monkeypatch.setattr("pipelines.tracking.outputs.MOST_TRACES", 1)
        monkeypatch.setattr("pipelines.tracking.outputs.CandidateRuns.update", lambda self, leaderboard: None)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return world_rows(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of an Idefics3 with small random weights."""
    from tests.tiny import build

    folder = tmp_path_factory.mktemp("tiny")
    for part in build("idefics3"):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """One for all tests that can share it, since making one takes seconds."""
    from pipelines.tracking.worker import Worker

    with Worker.shared():
        yield f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """An empty working directory. What a command changes in its process is undone."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("evaluate", "optimize", "pipelines"):
        logging.getLogger(name).handlers, logging.getLogger(name).propagate = [], True


@pytest.fixture
def without_ray(monkeypatch):
    """`serving` keeps the real gateway in this process, as it does for a model that cannot be pickled."""
    from pipelines.cluster import session

    monkeypatch.setattr(session, "_open_pool", lambda _, *arguments: session.ModelPool.in_this_process(*arguments))


@pytest.fixture
def opening_calls():
    """Without this, `command` leaves out each endpoint's opening call, so that a server sees the work alone."""


@pytest.fixture
def command(workplace, store, without_ray, monkeypatch, request):
    """Runs a command in this process, with the real gateway and no cluster. Returns out/summary.json, if any."""
    from pipelines.cluster.gateway import Gateway
    from tests.commands import read

    if "opening_calls" not in request.fixturenames:
        monkeypatch.setattr(Gateway, "call_endpoints", lambda _: None)

    def run(name, *arguments, out="out"):
        places = {"ask": [], "preview": [], "export": [f"mlflow.uri={store}"]}
        places = places.get(name, [f"mlflow.uri={store}", f"output_dir={out}"])
        __import__(f"pipelines.{name}", fromlist=["main"]).main([*places, *map(str, arguments)])
        return read(file) if (file := Path(out, "summary.json")).exists() else None

    return run
