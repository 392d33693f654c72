"""Ray tasks, what their failures mean, and their messages. Use this only inside `cluster()`."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluate.errors import UserError
from optimize.scoring import in_turn
from pipelines.cluster.placement import Node
from pipelines.cluster.start import NotPortable, Pickled

log = logging.getLogger("pipelines")
_TASKS_AT_ONCE = 4
"""Tasks only wait on models, and each costs a process."""


class WorkerDied(UserError):
    pass


def fetch(reference: Any) -> Any:
    """`ray.get`, with a `UserError` or an `OSError` as it was raised."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, UserError | OSError | NotPortable):
            raise error.cause from None
        if isinstance(error.cause, ModuleNotFoundError):
            raise UserError(f"A worker lacks a package ({error.cause}). Install the same ones on every node.") from None
        raise
    except (ActorUnschedulableError, RayActorError, WorkerCrashedError, OutOfMemoryError) as error:
        raise WorkerDied(
            f"A worker died ({str(error).strip().splitlines()[-1][:300]}). If memory ran out, free some or choose a "
            "smaller model. The same command resumes the run."
        ) from None


class Outbox:
    """Keeps an actor's log messages for the driver, which sees none of the workers' output."""

    def __init__(self) -> None:
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        for name in ("evaluate", "pipelines"):
            logging.getLogger(name).addHandler(QueueHandler(self._records))
            logging.getLogger(name).setLevel(logging.INFO)

    def take(self) -> list[tuple[int, str]]:
        """Each message once, with its level."""
        records = []
        with suppress(Empty):
            while True:
                records.append(self._records.get_nowait())
        return [(record.levelno, record.getMessage()) for record in records]


def logged(result: Any, messages: list[tuple[int, str]]) -> Any:
    """An actor's result, once what its `Outbox` held is logged here."""
    for level, message in messages:
        log.log(level, "%s", message)
    return result


def worker_variables(loads_weights: bool) -> dict[str, str]:
    """On another node, a worker has neither the driver's environment nor its login."""
    from huggingface_hub import get_token

    variables = {"HF_TOKEN": loads_weights and get_token(), "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS")}
    return {name: value for name, value in variables.items() if value}


def nodes() -> list[Node]:
    alive = sorted((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"])
    return [Node(name, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for name, has in alive]


def most_gpus() -> int:
    """How many the cluster's autoscaler may bring up. 0 without one, or with the older kind, which does not tell."""
    return int((ray._private.state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0))


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> Any:
    """Never soft, which Ray does not always honour for work that asks for no CPU."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


@ray.remote(num_cpus=0, max_calls=0)  # a worker is kept even after GPU work, with the model that it has loaded
def call(job: Callable[[], Any] | Pickled[Callable[[], Any]]) -> Any:
    return job.load()() if isinstance(job, Pickled) else job()


def in_tasks(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """An `Executor`: each job is a Ray task on the driver's node, which has the files."""
    references, running = list[Any](), list[Any]()
    try:
        for job in [Pickled(job, "The task or a row") for job in jobs]:
            if len(running) == _TASKS_AT_ONCE:
                done, running = ray.wait(running)
                fetch(done[0])  # an error starts no more of them
            references.append(call.options(scheduling_strategy=on_node(this_node())).remote(job))
            running.append(references[-1])
        ray.wait(references, num_returns=len(references))  # none is left running behind an error
        return [fetch(reference) for reference in references]
    except NotPortable as error:
        log.warning("%s, so the rounds run in this process.", error)
        return in_turn(jobs)
