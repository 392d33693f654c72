"""A local model as one or more Ray actors, on nodes that need none of the driver's files."""

import functools
import logging
import os
import tempfile
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel
from evaluate.models.protocol import Model, ModelInfo, Request, Result, under_way
from pipelines.cluster.placement import Place
from pipelines.cluster.remote import (
    Outbox,
    WorkerDied,
    fetch,
    logged,
    most_gpus,
    nodes,
    on_node,
    this_node,
    worker_variables,
)
from pipelines.cluster.start import Pickled, usable_cores

log = logging.getLogger("pipelines")
_NOTICE_SECONDS, _START_SECONDS = 30, 600
_RESTARTS = 2
_LOSING = threading.Lock()


class Replica:
    _model: Model

    def open(self, pickled: Pickled[Model], variables: dict[str, str], threads: int, driver: Any) -> ModelInfo:
        """Sets the variables first, since unpickling may import torch. `driver` is its node, folder and adapter."""
        driver_node, folder, adapter_files = driver
        os.environ.update({"OMP_NUM_THREADS": str(min(threads, usable_cores()))} | variables)
        if this_node() == driver_node:
            os.chdir(folder)
        self._model = pickled.load()
        if isinstance(self._model, LocalModel) and this_node() != driver_node:
            self._model.cache_dir, self._folder = None, tempfile.TemporaryDirectory()
            self._model.adapter = Path(self._folder.name) if adapter_files else None
            for name, content in adapter_files.items():
                Path(self._folder.name, name).write_bytes(content)
        info = self._model.info()
        self._outbox = Outbox()  # only now, since the driver says where the model runs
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
        self._driver, self._variables = (this_node(), os.getcwd(), files), worker_variables(is_local)
        self._visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._actors: dict[int, Any] = {}
        self._opening = [self._start(number, place) for number, place in enumerate(places)]
        self._info: ModelInfo | None = None

    def _start(self, number: int, place: Place) -> Any:
        where = on_node(place.node) if place.node else "DEFAULT"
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
        infos: list[ModelInfo] = [fetch(reference) for reference in opening]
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
            with suppress(WorkerDied):
                done += fetch(reference)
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
                    results.update(zip((one.key for one in shares[actor]), logged(*fetch(reference)), strict=True))
                except WorkerDied as error:
                    with _LOSING:
                        self._lose(actor, error)
        return [results[request.key] for request in requests]

    def _owner(self, request: Request) -> Any:
        """When one dies, only its own images move."""
        ticket = zlib.crc32((request.images[0].digest if request.images else request.key).encode())
        alive = self._actors.copy()
        return alive.get(ticket % len(self.places)) or list(alive.values())[ticket % len(alive)]

    def _lose(self, actor: Any, error: WorkerDied) -> None:
        number = next((number for number, one in self._actors.items() if one is actor), None)
        if number is None:  # another thread has seen it die
            return
        place = self.places[number]
        if len(self._actors) > 1:
            del self._actors[number]
        elif not self._restarts or (place.gpus and not most_gpus() and not any(node.gpus for node in nodes())):
            raise error
        else:
            self._restarts -= 1
            node = place.node and self._driver[0]  # the one node that is sure to be alive
            self._agreed([self._start(number, replace(place, node=node))])
        log.warning("A replica died. Its requests go to another, of which there are %d.", len(self._actors))
