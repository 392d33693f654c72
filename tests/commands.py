"""Ways for a test to run a command, and to look at what it left."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from pipelines.config.compose import compose
from pipelines.config.settings import RunSettings
from pipelines.tracking.errors import explaining

ROOT = Path(__file__).parents[1]
KEY = "sk-very-secret-key"


def hosted(server, *roles):
    keys = ("=openai", ".name=m", f".base_url={server.url}")
    return [f"{role}{key}" for role in roles or ("student", "teacher") for key in keys]


def run_settings(cache_dir, *overrides):
    values = compose("screen", [f"cache_dir={cache_dir}", *overrides], None).values
    return RunSettings(**{key: values[key] for key in RunSettings.model_fields})


def start(folder, name, *arguments, before=(), **environment):
    """In a new process, through real Ray."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "MY_KEY": KEY} | environment
    command = [*before, sys.executable, "-m", f"pipelines.{name}", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and would pass that on
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes)


def finish(process, code=0):
    try:
        stdout, stderr = process.communicate(timeout=420)
    finally:
        process.kill()
    assert process.returncode == code, stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def sigkill(process):
    """Kills the driver alone, and sees its workers follow. Ray's two idle agents would take a minute to."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    wait_until(lambda: sum(map(running, family)) <= 2, 30)
    for one in filter(running, family):
        one.kill()
    return finish(process, -9)


def run(folder, name, *arguments, **environment):
    return finish(start(folder, name, *arguments, **environment))


def read(file):
    text = Path(file).read_text()
    return [json.loads(line) for line in text.splitlines()] if Path(file).suffix == ".jsonl" else json.loads(text)


def client_of(uri):
    with explaining("the test's store"):
        from pipelines.tracking.store import Store

        return Store(uri).client


def children(client, run_id):
    return client.search_runs([client.get_run(run_id).info.experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}'")


def free_port():
    with socket.socket() as one:
        one.bind(("127.0.0.1", 0))
        return one.getsockname()[1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def listens(port):
    with socket.socket() as one:
        return one.connect_ex(("127.0.0.1", port)) == 0
