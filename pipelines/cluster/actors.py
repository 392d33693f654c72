"""Puts the gateway and each local model's replicas on Ray, as actors. Use this only inside `cluster()`.

tasks -> gateway (caps, cache, endpoints) -> replicas (a local model)
"""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

import ray

from evaluate.models import LocalModel
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import Model, ModelInfo
from pipelines.cluster import remote
from pipelines.cluster.gateway import Gateway, ModelPool, Setup
from pipelines.cluster.pickling import NotPortable, Pickled
from pipelines.cluster.placement import Place, place
from pipelines.cluster.replicas import Replicas
from pipelines.cluster.start import is_embedded
from pipelines.report.plan import where_it_runs
from pipelines.tracking.worker import Remote

log = logging.getLogger("pipelines")
_GATEWAY_THREADS = 16
"""Each caller holds one while it waits for a model: the driver, the tasks, and whoever counts the progress."""


class GatewayActor(Gateway):
    def __init__(self, keys: dict[str, str], folder: str) -> None:
        os.environ.update(keys)  # an existing cluster's workers have neither the driver's environment nor its folder
        os.chdir(folder)
        self._outbox = remote.Outbox()

    def open_pickled(self, held: dict[str, Replicas | Pickled[Model]], setup: Setup) -> dict[str, ModelInfo]:
        """Opens the gateway, and has those models start loading that are sure to be needed."""
        models = {role: one.load() if isinstance(one, Pickled) else one for role, one in held.items()}
        infos = self.open(models, setup)
        for role, one in held.items():
            if isinstance(one, Replicas) and self.cached[role].is_cold():
                one.load()
        return infos

    def count(self) -> Any:
        """The driver asks for the count often, so it also carries what this actor has logged since the last one."""
        return self._outbox.attached_to(super().count())


def pool_on_ray(
    models: dict[str, Model], pickled: dict[str, Pickled[Model]], setup: Setup, undo: ExitStack
) -> ModelPool:
    """Starts the actors, which `undo` ends. Raises `NotPortable` for models that cannot run on Ray."""
    if ray.util.client.ray.is_connected():
        raise NotPortable("A ray:// session has none of this machine's files")
    endpoints = [model for model in models.values() if isinstance(model, Endpoint)]
    actor = _start_gateway(endpoints)
    undo.callback(ray.kill, actor)
    local = {role: model for role, model in models.items() if not isinstance(model, Endpoint)}
    replicas = _start_replicas(local, pickled, undo)
    infos = _call_actor(actor, "open_pickled", pickled | replicas, setup)
    gateway = cast(Gateway, Remote(partial(_call_actor, actor)))
    return ModelPool(gateway, infos, remote.in_tasks)


def _start_gateway(endpoints: Sequence[Endpoint]) -> Any:
    """Starts the gateway on the driver's node, which has the cache and the images."""
    keys = {endpoint.key_variable: endpoint.key() for endpoint in endpoints if endpoint.key_variable}
    actor_class: Any = ray.remote(GatewayActor)
    return actor_class.options(
        num_cpus=0,
        max_concurrency=_GATEWAY_THREADS,
        scheduling_strategy=remote.on_node(remote.this_node()),
    ).remote(keys, os.getcwd())


def _call_actor(actor: Any, method: str, *arguments: Any) -> Any:
    result = remote.fetch(getattr(actor, method).remote(*arguments))
    return result.log_and_unwrap() if isinstance(result, remote.Logged) else result


def _start_replicas(
    models: dict[str, Model], pickled: dict[str, Pickled[Model]], undo: ExitStack
) -> dict[str, Replicas]:
    """Starts each model's replicas, and waits until they say where they run. What the plan could not know is shown."""
    nodes = remote.nodes()
    replicas: dict[str, Replicas] = {}

    def start(role: str, places: list[Place]) -> None:
        replicas[role] = Replicas(models[role], pickled[role], places)
        undo.callback(replicas[role].close)

    for role, places in place(models, nodes, remote.most_gpus()).items():
        start(role, places)
    for role, model in models.items():
        device = replicas[role].info().identity.get("device")
        if not isinstance(model, LocalModel):
            continue
        if replicas[role].places[0].on_gpu and device == "cpu":
            remedy = f"Install a CUDA build of torch that suits the driver, or set {role}.device=cpu."
            log.warning("The %s runs on the CPU: Ray sees a GPU that torch cannot use. %s", role, remedy)
            replicas[role].close()  # one copy with all the cores is faster than one for each GPU
            without_gpus = [replace(node, gpus=0) for node in nodes]
            start(role, place({role: model}, without_gpus)[role])
        info = replicas[role].info()
        copies = len(replicas[role].places)
        if copies > 1 or not is_embedded():
            log.info("The %s runs %s, with replicas=%d.", role, where_it_runs(model, info), copies)
    return replicas
