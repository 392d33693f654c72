"""A user's program that serves its own models, in a process of its own. It prints what it finds, as JSON."""

import asyncio
import faulthandler
import json
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import ray  # before us, so that it has read its settings

from evaluate.models import ModelInfo, Reply, Request, Turn
from pipelines.cluster.session import serving
from pipelines.cluster.start import cluster
from pipelines.report.terminal import showing_logs
from tests.commands import run_settings, wait_until


class Mine:
    def __init__(self, name):
        self.name, self.calls = name, 0

    def info(self):
        return ModelInfo({"name": self.name})

    def complete(self, requests):
        self.calls += 1
        return [Reply(f"{os.getpid()} {os.nice(0)}") for _ in requests]


def state():
    loggers = map(logging.getLogger, ("", "ray", "evaluate", "pipelines"))
    return {
        "environment": dict(os.environ),
        "logging": [(one.level, one.propagate, list(map(id, one.handlers))) for one in loggers],
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "faulthandler": faulthandler.is_enabled(),
    }


def serve(model, lock=None):
    with showing_logs(), serving(run_settings("cache"), {"student": model}, 1) as served:
        student, request = served.models["student"], Request((Turn("user", "hi"),))

        def job(_held=lock):
            return os.getpid(), student.complete([request])[0]

        ((job_pid, reply),) = served.executor([job])
        pid, niceness = map(int, reply.text.split())
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {
            "away": [pid != os.getpid(), job_pid != os.getpid()],
            "niceness": niceness - os.nice(0),
            "calls": model.calls,
            "address": ray.nodes()[0]["NodeManagerAddress"],
            "listening": sorted({host for process in family for host in listening(process)}),
        }


def listening(process):
    with suppress(psutil.NoSuchProcess):
        yield from (one.laddr.ip for one in process.net_connections("tcp") if one.status == "LISTEN")


async def serve_in_a_loop():
    return serve(Mine("first"))


def actors():
    return [one for one in ray._private.state.actors().values() if one["State"] != "DEAD"]


if __name__ == "__main__":
    heard = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: heard.set())
    found = {"before": state()}
    with ThreadPoolExecutor(1) as pool:
        found["in a thread's loop"] = pool.submit(asyncio.run, serve_in_a_loop()).result()
    os.kill(os.getpid(), signal.SIGTERM)
    wait_until(heard.is_set, 10)
    with cluster(None):
        found["with a job that cannot be pickled"] = serve(Mine("second"), threading.Lock())
        with suppress(ZeroDivisionError), serving(run_settings("cache"), {"student": Mine("third")}, 1):
            found["actors"] = len(actors())
            raise ZeroDivisionError
        wait_until(lambda: not actors(), 10)
        found["still open"] = ray.is_initialized()
    print(json.dumps(found | {"after": state()}))
