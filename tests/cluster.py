"""A model that tells where it ran, and a Ray cluster of two nodes on loopback."""

import os
import secrets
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
        import ray

        node = "worker" if "worker" in ray.get_runtime_context().get_node_labels().values() else "head"
        assert all(isinstance(image.source, bytes) for request in requests for image in request.images)
        if digests := [image.digest for request in requests for image in request.images]:
            with Path(self.folder, f"{node}.images").open("a") as file:
                file.writelines(f"{digest}\n" for digest in digests)
        while node == "worker" and Path(self.folder, "hold").exists() and len(seen(self.folder, node)) > 60:
            Path(self.folder, "held").touch()
            time.sleep(0.1)
        return world_student().complete(requests)


def seen(folder, node):
    return file.read_text().split() if (file := Path(folder, f"{node}.images")).exists() else []


def kill(process):
    """A process that the test started, with all that it has started."""
    with suppress(psutil.NoSuchProcess):
        for one in [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()


@contextmanager
def two_nodes():
    """Yields the address, the driver's environment and the worker's process. See `pipelines.cluster.start`."""
    with tempfile.TemporaryDirectory(prefix="vo1", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        quiet |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_TMPDIR": home}
        quiet["RAY_USAGE_STATS_REPORT_URL"] = "none"  # a cluster like this would report that reporting is off
        environment = os.environ | quiet | {"HOME": home, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "tests.cluster"]
        nodes = subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True)
        try:
            address, worker = nodes.stdout.readline().split()
            yield address, quiet, psutil.Process(int(worker))
        finally:
            kill(nodes)


if __name__ == "__main__":  # `ray start` refuses a second node while it is kept to loopback
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head = {"include_dashboard": False, "gcs_server_port": free_port()}
    head["_system_config"] = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    for name, options in (("head", head), ("worker", {})):
        node = cluster.add_node(num_cpus=1, object_store_memory=10**8, labels={"role": name}, **options)
    print(cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
    time.sleep(600)
