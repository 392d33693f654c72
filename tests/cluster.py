"""A model that tells where it ran, and a Ray cluster of two nodes on loopback."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from tests.commands import ROOT, free_port
from tests.scripted import world_student


@dataclass
class Traced:
    """The world's student. It notes each image under its node's name, and waits there while the file `hold` exists."""

    folder: str
    replicas: int = 1

    def info(self):
        return replace(world_student().info(), batch_size=16)

    def complete(self, requests):
        node = os.environ.get("TEST_NODE", "embedded")
        assert all(isinstance(image.source, bytes) for request in requests for image in request.images)
        with Path(self.folder, f"{node}.images").open("a") as file:
            file.writelines(f"{image.digest}\n" for request in requests for image in request.images)
        while node == "worker" and Path(self.folder, "hold").exists() and len(seen(self.folder, node)) > 60:
            Path(self.folder, "held").touch()
            time.sleep(0.1)
        return world_student().complete(requests)


def seen(folder, node):
    return Path(folder, f"{node}.images").read_text().split()


def kill(process):
    """A process that the test started, with all that it has started."""
    with suppress(psutil.NoSuchProcess):
        for one in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


@contextmanager
def two_nodes():
    """Yields the address, the driver's environment and the worker's process. See `pipelines.runtime.cluster`."""
    with tempfile.TemporaryDirectory(prefix="vo1", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
        quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
        port, nodes = free_port(), []
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}"]
        try:
            for name, options in (("head", head), ("worker", [f"--address=127.0.0.1:{port}"])):
                command = [Path(sys.executable).with_name("ray"), "start", "--block", "--node-ip-address=127.0.0.1"]
                command += ["--num-cpus=1", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"]
                command += ["--min-worker-port=0", "--max-worker-port=0", "--disable-usage-stats", *options]
                own = {"HOME": home, "PYTHONPATH": str(ROOT), "TEST_NODE": name, "PYTHONUNBUFFERED": "1"}
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
                nodes.append(subprocess.Popen(command, cwd=home, env=os.environ | quiet | quick | own, **pipes))
                lines = []
                for line in nodes[-1].stdout:
                    lines.append(line)
                    if "Ray runtime started" in line:
                        break
                assert "Ray runtime started" in lines[-1], "".join(lines)
            yield f"127.0.0.1:{port}", quiet, nodes[1]
        finally:
            for node in nodes:
                kill(node)
