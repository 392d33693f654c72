"""The gateway and the replicas as Ray actors. Use this only inside `cluster()`.

tasks -> gateway (caps, cache, endpoints) -> replicas (a local model)
"""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, cast

import ray

from evaluate.models import LocalModel
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import Tally
from evaluate.models.protocol import Model, ModelInfo, Request, Result
from pipelines.cluster.gateway import Gateway, Served, Setup
from pipelines.cluster.pickling import NotPortable, Pickled
from pipelines.cluster.placement import place
from pipelines.cluster.remote import Outbox, TasksOrHere, fetch, most_gpus, nodes, on_node, this_node
from pipelines.cluster.replicas import Replicas
from pipelines.cluster.start import is_embedded
from pipelines.report.plan import where_it_runs
from pipelines.report.progress import Count

log = logging.getLogger("pipelines")


class GatewayActor(Gateway):
    def __init__(self, keys: dict[str, str], folder: str) -> None:
        os.environ.update(keys)  # an existing cluster's workers have neither the driver's environment nor its folder
        os.chdir(folder)
        self._outbox = Outbox()

    def open_pickled(self, held: dict[str, Replicas | Pickled[Model]], setup: Setup) -> dict[str, ModelInfo]:
        infos = self.open({role: one.load() if isinstance(one, Pickled) else one for role, one in held.items()}, setup)
        for role, one in held.items():
            if isinstance(one, Replicas) and self.cached[role].is_cold():
                one.load()
        return infos

    def messages(self) -> list[tuple[int, str]]:
        return self._outbox.take()


@dataclass(frozen=True, slots=True)
class RemoteModel:
    """One role's model, for the driver and for tasks."""

    gateway: Any
    role: str
    known: ModelInfo

    def info(self) -> ModelInfo:
        return self.known

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return list(fetch(self.gateway.complete.remote(self.role, list(requests))))


class ServedOnRay(Served):
    """`undo` ends every actor that this starts. Raises `NotPortable` for models that cannot run there."""

    def __init__(self, models: dict[str, Model], pickled: dict[str, Pickled[Model]], setup: Setup, undo: ExitStack):
        if ray.util.client.ray.is_connected():
            raise NotPortable("A ray:// session has none of this machine's files")
        keys = {m.key_variable: m.key() for m in models.values() if isinstance(m, Endpoint) and m.key_variable}
        options = {"num_cpus": 0, "max_concurrency": 16, "scheduling_strategy": on_node(this_node())}
        self._actor: Any = ray.remote(GatewayActor).options(**options).remote(keys, os.getcwd())
        undo.callback(ray.kill, self._actor)
        local = {role: model for role, model in models.items() if not isinstance(model, Endpoint)}
        held = pickled | _started(local, pickled, undo)
        infos = self._call("open_pickled", held, setup)
        self.models = {role: RemoteModel(self._actor, role, info) for role, info in infos.items()}
        self.spread = TasksOrHere()

    def _call(self, method: str, *arguments: Any) -> Any:
        return fetch(getattr(self._actor, method).remote(*arguments))

    def tallies(self) -> dict[str, Tally]:
        self._show_messages()
        return dict(self._call("tallies"))

    def count(self) -> Count:
        self._show_messages()
        return cast(Count, self._call("count"))

    def _show_messages(self) -> None:
        for level, message in self._call("messages"):
            log.log(level, "%s", message)


def _started(models: dict[str, Model], pickled: dict[str, Pickled[Model]], undo: ExitStack) -> dict[str, Replicas]:
    """Each model's replicas, once they have said where they run. What the plan could not know is shown."""
    cluster, replicas = nodes(), {}
    for role, places in place(models, cluster, most_gpus()).items():
        replicas[role] = Replicas(models[role], pickled[role], places)
        undo.callback(replicas[role].close)
    for role, model in models.items():
        device = replicas[role].info().identity.get("device")
        if not isinstance(model, LocalModel):
            continue
        if replicas[role].places[0].on_gpu and device == "cpu":
            log.warning(
                "The %s runs on the CPU: Ray sees a GPU that torch cannot use. Install a CUDA build of torch that "
                "suits the driver, or set %s.device=cpu.",
                *(role, role),
            )
            replicas[role].close()  # one copy with all the cores is faster than one for each GPU
            places = place({role: model}, [replace(node, gpus=0) for node in cluster])[role]
            replicas[role] = Replicas(model, pickled[role], places)
            undo.callback(replicas[role].close)
        info, copies = replicas[role].info(), len(replicas[role].places)
        if copies > 1 or not is_embedded():
            log.info("The %s runs %s, with replicas=%d.", role, where_it_runs(model, info), copies)
    return replicas
