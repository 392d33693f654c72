"""Ray tasks, and what their failures mean. Import this only inside `cluster()`."""

import logging
from collections.abc import Callable, Sequence
from logging.handlers import BufferingHandler
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluate.errors import UserError
from pipelines.cluster.placement import Node

T = TypeVar("T")
_TASKS_AT_ONCE = 4
"""Tasks only wait on models, and each costs a process."""


class WorkerDied(UserError):
    pass


def fetch(reference: Any) -> Any:
    """`ray.get`, with a `UserError` or an `OSError` as it was raised."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, UserError | OSError):
            raise error.cause from None
        if isinstance(error.cause, ModuleNotFoundError):
            raise UserError(f"A worker lacks a package ({error.cause}). Install the same ones on every node.") from None
        raise
    except (ActorUnschedulableError, RayActorError, WorkerCrashedError, OutOfMemoryError) as error:
        raise WorkerDied(
            f"A worker died ({str(error).strip().splitlines()[-1][:300]}). If memory ran out, free some or choose a "
            "smaller model. The same command resumes the run."
        ) from None


class Warnings(BufferingHandler):
    """Keeps a worker's warnings for the driver, which sees none of the workers' output."""

    def __init__(self) -> None:
        super().__init__(capacity=1000)
        logging.getLogger("evaluate").addHandler(self)

    def take(self) -> list[str]:
        records, self.buffer = self.buffer, []
        return [record.getMessage() for record in records]


def nodes() -> list[Node]:
    alive = sorted((node["NodeID"], node["Resources"]) for node in ray.nodes() if node["Alive"])
    return [Node(name, int(has.get("CPU", 0)), int(has.get("GPU", 0))) for name, has in alive]


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> Any:
    """Never soft, which Ray does not always honour for work that asks for no CPU."""
    return NodeAffinitySchedulingStrategy(node, soft=False)


@ray.remote(num_cpus=0, max_calls=0)  # a worker is kept even after GPU work, with the model that it has loaded
def call(job: Callable[[], Any]) -> Any:
    return job()


def in_tasks(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """A `Spread`: each job is a Ray task on the driver's node, which has the files."""
    references: list[Any] = []
    running: list[Any] = []
    for job in jobs:
        if len(running) == _TASKS_AT_ONCE:
            done, running = ray.wait(running)
            fetch(done[0])  # an error starts no more of them
        references.append(call.options(scheduling_strategy=on_node(this_node())).remote(job))
        running.append(references[-1])
    ray.wait(references, num_returns=len(references))  # none is left running behind an error
    return [fetch(reference) for reference in references]
