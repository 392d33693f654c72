"""Ray tasks, what their failures mean, and their messages. Use this only inside `cluster()`."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluate.errors import UserError
from optimize.scoring import in_turn
from pipelines.cluster.pickling import NotPortable, Pickled
from pipelines.cluster.placement import Node

log = logging.getLogger("pipelines")
T = TypeVar("T")
_TASKS_AT_ONCE = 4
"""Tasks only wait on models, and each costs a process."""


class WorkerDied(UserError):
    pass


def fetch(reference: Any) -> Any:
    """Waits for a result, as `ray.get` does. A worker's `UserError` or `OSError` is raised here as it was there."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, UserError | OSError | NotPortable):
            raise error.cause from None
        if isinstance(error.cause, ModuleNotFoundError):
            raise UserError(f"A worker lacks a package ({error.cause}). Install the same ones on every node.") from None
        raise
    except (ActorUnschedulableError, RayActorError, WorkerCrashedError, OutOfMemoryError) as error:
        cause = str(error).strip().splitlines()[-1][:300]
        raise WorkerDied(
            f"A worker died ({cause}). If memory ran out, free some or choose a smaller model. The same command "
            "resumes the run."
        ) from None


@dataclass(frozen=True, slots=True)
class _Message:
    level: int
    text: str


@dataclass(frozen=True)
class Logged(Generic[T]):
    """An actor's result, with the messages that it has logged since its last one."""

    result: T
    messages: list[_Message]

    def log_and_unwrap(self) -> T:
        """Logs the messages in this process, and returns the result."""
        for message in self.messages:
            log.log(message.level, "%s", message.text)
        return self.result


class Outbox:
    """Keeps an actor's log messages for the driver, which sees none of the workers' output."""

    def __init__(self) -> None:
        self._records: SimpleQueue[logging.LogRecord] = SimpleQueue()
        for name in ("evaluate", "pipelines"):
            logging.getLogger(name).addHandler(QueueHandler(self._records))
            logging.getLogger(name).setLevel(logging.INFO)

    def attached_to(self, result: T) -> Logged[T]:
        """Empties the outbox, so that its messages travel with a result."""
        messages = []
        with suppress(Empty):
            while True:
                record = self._records.get_nowait()
                messages.append(_Message(record.levelno, record.getMessage()))
        return Logged(result, messages)


def worker_variables(loads_weights: bool) -> dict[str, str]:
    """Returns the variables to hand on. On another node, a worker has neither the driver's own nor its login."""
    from huggingface_hub import get_token

    variables = {
        "HF_TOKEN": get_token() if loads_weights else None,
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS"),
    }
    return {name: value for name, value in variables.items() if value}


def nodes() -> list[Node]:
    """Lists the living nodes, always in the same order."""
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [
        Node(id=name, cpus=int(resources.get("CPU", 0)), gpus=int(resources.get("GPU", 0)))
        for name, resources in sorted(alive.items())
    ]


def most_gpus() -> int:
    """Says how many GPUs the autoscaler may bring up. That is 0 without one, and for the older kind, which is mute."""
    resources = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    return int(resources.get("GPU", 0))


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> Any:
    """Pins work to a node. Ray does not always honour a soft wish for work that asks for no CPU."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


@ray.remote(num_cpus=0, max_calls=0)  # a worker is kept even after GPU work, with the model that it has loaded
def call(job: Callable[[], Any] | Pickled[Callable[[], Any]]) -> Any:
    if isinstance(job, Pickled):
        job = job.load()
    return job()


def in_tasks(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Runs each job as a Ray task on the driver's node, which has the files. This is an `Executor`."""
    try:
        references = _start_tasks([Pickled(job, "The task or a row") for job in jobs])
        ray.wait(references, num_returns=len(references))  # none is left running behind an error
        return [fetch(reference) for reference in references]
    except NotPortable as error:
        log.warning("%s, so the rounds run in this process.", error)
        return in_turn(jobs)


def _start_tasks(jobs: list[Pickled[Callable[[], Any]]]) -> list[Any]:
    """Starts a task for each job, a few at a time, and returns their references."""
    references: list[Any] = []
    running: list[Any] = []
    for job in jobs:
        if len(running) == _TASKS_AT_ONCE:
            (done,), running = ray.wait(running)
            fetch(done)  # an error starts no more of them
        reference = call.options(scheduling_strategy=on_node(this_node())).remote(job)
        references.append(reference)
        running.append(reference)
    return references
