"""The gateway and each local model's replicas as Ray actors. Use this only inside `cluster()`.

tasks -> gateway (caps, cache, endpoints) -> replicas (a local model)
"""

import functools
import logging
import os
import tempfile
import threading
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel
from evaluate.models.endpoint import Endpoint
from evaluate.models.protocol import Model, ModelInfo, Request, Result, under_way
from pipelines.cluster import remote
from pipelines.cluster.gateway import Gateway, ModelPool, Setup
from pipelines.cluster.placement import Place, place
from pipelines.cluster.start import NotPortable, Pickled, is_embedded, usable_cores
from pipelines.report.plan import where_it_runs
from pipelines.tracking.worker import Remote

log = logging.getLogger("pipelines")
_NOTICE_SECONDS, _START_SECONDS = 30, 600
_RESTARTS = 2
_LOSING = threading.Lock()


class _Driver(NamedTuple):
    """What a replica needs to know of the driver's process."""

    node: str
    folder: str
    adapter_files: dict[str, bytes]


class Replica:
    _model: Model

    def open(self, pickled: Pickled[Model], variables: dict[str, str], threads: int, driver: _Driver) -> ModelInfo:
        """Sets the variables first, since unpickling may import torch."""
        os.environ.update({"OMP_NUM_THREADS": str(min(threads, usable_cores()))} | variables)
        if remote.this_node() == driver.node:
            os.chdir(driver.folder)
        self._model = pickled.load()
        if isinstance(self._model, LocalModel) and remote.this_node() != driver.node:
            self._model.cache_dir, self._folder = None, tempfile.TemporaryDirectory()
            self._model.adapter = Path(self._folder.name) if driver.adapter_files else None
            for name, content in driver.adapter_files.items():
                Path(self._folder.name, name).write_bytes(content)
        info = self._model.info()
        self._outbox = remote.Outbox()  # only now, since the driver says where the model runs
        return info

    def load(self) -> None:
        self._model.complete([])

    @ray.method(concurrency_group="progress")
    def under_way(self) -> float:
        return under_way(self._model) if hasattr(self, "_model") else 0.0

    def complete(self, requests: list[Request]) -> tuple[list[Result], list[tuple[int, str]]]:
        return self._model.complete(requests), self._outbox.take()


class Replicas:
    """Requests about one image go to one replica, which has encoded it. A dead one's go to the others."""

    def __init__(self, model: Model, pickled: Pickled[Model], places: Sequence[Place]) -> None:
        self._pickled, self.places, self._restarts = pickled, places, _RESTARTS
        self._keeps_index = str(getattr(model, "device", "")).startswith("cuda:")
        is_local, adapter = isinstance(model, LocalModel), getattr(model, "adapter", None)
        self._concurrency = 1 if is_local else model.info().concurrency
        files = {file.name: file.read_bytes() for file in adapter.glob("adapter_*")} if is_local and adapter else {}
        self._driver, self._variables = (
            _Driver(remote.this_node(), os.getcwd(), files),
            remote.worker_variables(is_local),
        )
        self._visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._actors: dict[int, Any] = {}
        self._opening = [self._start(number, place) for number, place in enumerate(places)]
        self._info: ModelInfo | None = None

    def _start(self, number: int, place: Place) -> Any:
        where = remote.on_node(place.node) if place.node else "DEFAULT"
        options = {"num_gpus": place.gpus, "max_concurrency": self._concurrency, "scheduling_strategy": where}
        actor: Any = ray.remote(concurrency_groups={"progress": 1})(Replica)
        self._actors[number] = actor.options(num_cpus=0, **options).remote()
        variables = dict(self._variables)
        if place.gpu_index is not None:
            visible = self._visible_gpus.split(",") if self._visible_gpus else [*map(str, range(place.gpu_index + 1))]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible) if self._keeps_index else visible[place.gpu_index]
        return self._actors[number].open.remote(self._pickled, variables, place.threads, self._driver)

    def _agreed(self, opening: list[Any]) -> ModelInfo:
        """Waits for replicas to open, and checks that they would all give the same replies."""
        if self.places[0].gpus and ray.wait(opening, num_returns=len(opening), timeout=_NOTICE_SECONDS)[1]:
            log.info("Waiting up to %d minutes for the cluster to give a GPU.", _START_SECONDS // 60)
            if ray.wait(opening, num_returns=len(opening), timeout=_START_SECONDS)[1]:
                remedy = "Wait for other jobs, look at its autoscaler with `ray status`, or lower replicas."
                raise UserError(f"The cluster gave no GPU in {_START_SECONDS} s. {remedy}")
        infos: list[ModelInfo] = [remote.fetch(reference) for reference in opening]
        first = self._info or infos[0]
        if other := next((info for info in infos if info.identity != first.identity), None):
            raise UserError(
                f"The nodes would run the model differently ({first.identity} and {other.identity}). "
                "Set its precision and revision, so that all give the same replies."
            )
        return first

    def info(self) -> ModelInfo:
        self._info = self._info or self._agreed(self._opening)
        return replace(self._info, batch_size=self._info.batch_size * len(self.places))

    def load(self) -> None:
        """Does not wait. If loading fails, the first call tries again and raises."""
        for actor in self._actors.values():
            actor.load.remote()

    def under_way(self) -> float:
        """Of the replicas that answer in time. One that is starting or has died is for `complete` to deal with."""
        asked = [actor.under_way.remote() for actor in self._actors.copy().values()]
        done = 0.0
        for reference in ray.wait(asked, num_returns=len(asked), timeout=1)[0]:
            with suppress(remote.WorkerDied):
                done += remote.fetch(reference)
        return done

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        embedded = functools.cache(Picture.embedded)
        results: dict[str, Result] = {}
        while waiting := [request for request in requests if request.key not in results]:
            shares: dict[Any, list[Request]] = {}
            for request in waiting:
                shares.setdefault(self._owner(request), []).append(request)
            sent = {actor: [one.with_images(embedded) for one in share] for actor, share in shares.items()}
            calls = {actor: actor.complete.remote(share) for actor, share in sent.items()}
            for actor, reference in calls.items():
                try:
                    results.update(
                        zip((one.key for one in shares[actor]), remote.logged(*remote.fetch(reference)), strict=True)
                    )
                except remote.WorkerDied as error:
                    with _LOSING:
                        self._lose(actor, error)
        return [results[request.key] for request in requests]

    def _owner(self, request: Request) -> Any:
        """When one dies, only its own images move."""
        ticket = zlib.crc32((request.images[0].digest if request.images else request.key).encode())
        alive = self._actors.copy()
        return alive.get(ticket % len(self.places)) or list(alive.values())[ticket % len(alive)]

    def _lose(self, actor: Any, error: remote.WorkerDied) -> None:
        number = next((number for number, one in self._actors.items() if one is actor), None)
        if number is None:  # another thread has seen it die
            return
        place = self.places[number]
        if len(self._actors) > 1:
            del self._actors[number]
        elif not self._restarts or (
            place.gpus and not remote.most_gpus() and not any(node.gpus for node in remote.nodes())
        ):
            raise error
        else:
            self._restarts -= 1
            node = place.node and self._driver.node  # the one node that is sure to be alive
            self._agreed([self._start(number, replace(place, node=node))])
        log.warning("A replica died. Its requests go to another, of which there are %d.", len(self._actors))


class GatewayActor(Gateway):
    def __init__(self, keys: dict[str, str], folder: str) -> None:
        os.environ.update(keys)  # an existing cluster's workers have neither the driver's environment nor its folder
        os.chdir(folder)
        self._outbox = remote.Outbox()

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
    options = {"num_cpus": 0, "max_concurrency": 16, "scheduling_strategy": remote.on_node(remote.this_node())}
    actor: Any = ray.remote(GatewayActor).options(**options).remote(keys, os.getcwd())
    undo.callback(ray.kill, actor)
    local = {role: model for role, model in models.items() if not isinstance(model, Endpoint)}
    infos = _call_actor(actor, "open_pickled", pickled | _started(local, pickled, undo), setup)
    return ModelPool(cast(Gateway, Remote(partial(_call_actor, actor))), infos, remote.in_tasks)


def _call_actor(actor: Any, method: str, *arguments: Any) -> Any:
    result = remote.fetch(getattr(actor, method).remote(*arguments))
    return remote.logged(*result) if method == "count" else result


def _started(models: dict[str, Model], pickled: dict[str, Pickled[Model]], undo: ExitStack) -> dict[str, Replicas]:
    """Each model's replicas, once they have said where they run. What the plan could not know is shown."""
    cluster, replicas = remote.nodes(), dict[str, Replicas]()

    def start(role: str, places: list[Place]) -> None:
        replicas[role] = Replicas(models[role], pickled[role], places)
        undo.callback(replicas[role].close)

    for role, places in place(models, cluster, remote.most_gpus()).items():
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
