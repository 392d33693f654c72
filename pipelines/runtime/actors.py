"""Models in Ray actors, and jobs in Ray tasks. Import this only inside `cluster()`.

tasks -> Gateway (meter, cache, hosted models) -> Replica (a local model)
"""

import logging
import os
from collections.abc import Callable, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayActorError, RayTaskError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.coalesce import CoalescedModel
from evaluate.models.hosted import HostedModel
from evaluate.models.meter import MeteredModel, Tally
from evaluate.models.protocol import Model, ModelInfo, Request, Result

T = TypeVar("T")
_TASKS_AT_ONCE = 4
"""Tasks only wait on models, and each costs a process."""


def fetch(reference: Any) -> Any:
    """`ray.get`, with a `UserError` as it was raised."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise
    except (RayActorError, WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise UserError(
            f"A worker died, most often for lack of memory ({str(error).splitlines()[0]}). Free some, or choose a "
            "smaller model. The same command resumes the run."
        ) from None


class _Warnings(BufferingHandler):
    """Keeps an actor's warnings for the driver, which sees none of the workers' output."""

    def __init__(self) -> None:
        super().__init__(capacity=1000)
        logging.getLogger("evaluate").addHandler(self)

    def take(self) -> list[str]:
        records, self.buffer = self.buffer, []
        return [record.getMessage() for record in records]


class Replica:
    def __init__(self, model: Model, threads: str) -> None:
        os.environ["OMP_NUM_THREADS"] = threads  # before torch is imported; Ray would give it one
        self._model, self._warnings = model, _Warnings()

    def info(self) -> ModelInfo:
        return self._model.info()

    def load(self) -> None:
        self._model.complete([])

    def complete(self, requests: list[Request]) -> tuple[list[Result], list[str]]:
        return self._model.complete(requests), self._warnings.take()


class _ReplicaModel:
    def __init__(self, replica: Any) -> None:
        self._replica, self._info = replica, replica.info.remote()  # it imports torch while the gateway starts

    def info(self) -> ModelInfo:
        info: ModelInfo = fetch(self._info)
        return info

    def load(self) -> None:
        """Does not wait. If loading fails, the first call tries again and raises."""
        self._replica.load.remote()

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        loaded: dict[str, Picture] = {}  # its node may not have the files
        results, warnings = fetch(self._replica.complete.remote([r.with_embedded_images(loaded) for r in requests]))
        for warning in warnings:
            logging.getLogger("evaluate").warning("%s", warning)
        return list(results)


class Gateway:
    """The one place where calls are counted and cached, so that a cap holds across workers."""

    def open(self, models: list[Model], roles: dict[str, int], cache_dir: Path) -> dict[str, ModelInfo]:
        self._warnings, store = _Warnings(), ReplyStore(cache_dir)
        cached = [CachedModel(model, store) for model in models]
        for model, front in zip(models, cached, strict=True):
            if isinstance(model, _ReplicaModel) and front.is_cold():
                model.load()
        # Each request to an endpoint travels alone, so there is nothing to gain by waiting for others.
        shared = [model if model.info().concurrency > 1 else CoalescedModel(model) for model in cached]
        self._meters = {role: MeteredModel(shared[index]) for role, index in roles.items()}
        return {role: meter.info() for role, meter in self._meters.items()}

    def complete(self, role: str, requests: list[Request]) -> list[Result]:
        return self._meters[role].complete(requests)

    def set_cap(self, role: str, cap: int | None) -> None:
        self._meters[role].cap = cap

    def tallies(self) -> dict[str, Tally]:
        return {role: meter.tally() for role, meter in self._meters.items()}

    def warnings(self) -> list[str]:
        return self._warnings.take()


class RemoteModel:
    """One role's model, for the driver and for tasks."""

    def __init__(self, gateway: Any, role: str, info: ModelInfo) -> None:
        self._gateway, self._role, self._info = gateway, role, info

    def info(self) -> ModelInfo:
        return self._info

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return list(fetch(self._gateway.complete.remote(self._role, list(requests))))


class Served:
    """The models of a run, by role. A model with two roles is loaded once."""

    def __init__(self, models: dict[str, Model], cache_dir: Path) -> None:
        distinct: list[Model] = []
        for model in models.values():
            distinct += [] if model in distinct else [model]
        local = sum(not isinstance(model, HostedModel) for model in distinct)
        held = [m if isinstance(m, HostedModel) else _ReplicaModel(_replica(m, local)) for m in distinct]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)  # by the files
        self._gateway: Any = (
            ray.remote(Gateway).options(num_cpus=0, max_concurrency=16, scheduling_strategy=here).remote()
        )
        roles = {role: distinct.index(model) for role, model in models.items()}
        infos = fetch(self._gateway.open.remote(held, roles, cache_dir))
        self.models = {role: RemoteModel(self._gateway, role, info) for role, info in infos.items()}

    def tallies(self) -> dict[str, Tally]:
        """The calls so far. Shows the actors' warnings too."""
        for warning in fetch(self._gateway.warnings.remote()):
            logging.getLogger("pipelines").warning("%s", warning)
        return dict(fetch(self._gateway.tallies.remote()))

    def student_calls(self) -> int:
        return self.tallies()["student"].calls

    def cap_student(self, cap: int | None) -> None:
        fetch(self._gateway.set_cap.remote("student", cap))


def _replica(model: Model, sharing: int) -> Any:
    """Models take turns, so each may use all of a node's cores. They share a GPU unless there is one for each."""
    gpus = ray.cluster_resources().get("GPU", 0) if getattr(model, "device", "auto") != "cpu" else 0
    cores = max(node["Resources"].get("CPU", 1) for node in ray.nodes())
    threads = os.environ.get("OMP_NUM_THREADS") or str(int(cores))
    share = 1 if gpus >= sharing else (100 // sharing) / 100 if gpus else 0
    return ray.remote(Replica).options(num_cpus=0, num_gpus=share).remote(model, threads)


@ray.remote(num_cpus=0)
def _call(job: Callable[[], Any]) -> Any:
    return job()


def in_tasks(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """A `Spread`: each job is a Ray task."""
    references: list[Any] = []
    running: list[Any] = []
    for job in jobs:
        if len(running) == _TASKS_AT_ONCE:
            done, running = ray.wait(running)
            fetch(done[0])  # an error starts no more of them
        references.append(_call.remote(job))
        running.append(references[-1])
    return [fetch(reference) for reference in references]
