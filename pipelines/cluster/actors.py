"""The gateway and the replicas as Ray actors. Use this only inside `cluster()`.

tasks -> gateway (caps, cache, endpoints) -> replicas (a local model)
"""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

import ray

from evaluate.models import LocalModel
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import Model, ModelInfo
from pipelines.cluster.gateway import Gateway, ModelPool, Setup
from pipelines.cluster.placement import Place, place
from pipelines.cluster.remote import Outbox, fetch, in_tasks, logged, most_gpus, nodes, on_node, this_node
from pipelines.cluster.replicas import Replicas
from pipelines.cluster.start import NotPortable, Pickled, is_embedded
from pipelines.report.plan import where_it_runs
from pipelines.tracking.client import Remote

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

    def count(self) -> Any:
        """With what it has logged since the last count."""
        return super().count(), self._outbox.take()


def pool_on_ray(
    models: dict[str, Model], pickled: dict[str, Pickled[Model]], setup: Setup, undo: ExitStack
) -> ModelPool:
    """`undo` ends every actor that this starts. Raises `NotPortable` for models that cannot run there."""
    if ray.util.client.ray.is_connected():
        raise NotPortable("A ray:// session has none of this machine's files")
    keys = {m.key_variable: m.key() for m in models.values() if isinstance(m, Endpoint) and m.key_variable}
    options = {"num_cpus": 0, "max_concurrency": 16, "scheduling_strategy": on_node(this_node())}
    actor: Any = ray.remote(GatewayActor).options(**options).remote(keys, os.getcwd())
    undo.callback(ray.kill, actor)
    local = {role: model for role, model in models.items() if not isinstance(model, Endpoint)}
    infos = _call_actor(actor, "open_pickled", pickled | _started(local, pickled, undo), setup)
    return ModelPool(cast(Gateway, Remote(partial(_call_actor, actor))), infos, in_tasks)


def _call_actor(actor: Any, method: str, *arguments: Any) -> Any:
    result = fetch(getattr(actor, method).remote(*arguments))
    return logged(*result) if method == "count" else result


def _started(models: dict[str, Model], pickled: dict[str, Pickled[Model]], undo: ExitStack) -> dict[str, Replicas]:
    """Each model's replicas, once they have said where they run. What the plan could not know is shown."""
    cluster, replicas = nodes(), dict[str, Replicas]()

    def start(role: str, places: list[Place]) -> None:
        replicas[role] = Replicas(models[role], pickled[role], places)
        undo.callback(replicas[role].close)

    for role, places in place(models, cluster, most_gpus()).items():
        start(role, places)
    for role, model in models.items():
        device = replicas[role].info().identity.get("device")
        if not isinstance(model, LocalModel):
            continue
        if replicas[role].places[0].on_gpu and device == "cpu":
            remedy = f"Install a CUDA build of torch that suits the driver, or set {role}.device=cpu."
            log.warning("The %s runs on the CPU: Ray sees a GPU that torch cannot use. %s", role, remedy)
            replicas[role].close()  # one copy with all the cores is faster than one for each GPU
            start(role, place({role: model}, [replace(node, gpus=0) for node in cluster])[role])
        info, copies = replicas[role].info(), len(replicas[role].places)
        if copies > 1 or not is_embedded():
            log.info("The %s runs %s, with replicas=%d.", role, where_it_runs(model, info), copies)
    return replicas
