"""A local model as one or more Ray actors, on nodes that need none of the driver's files."""

import logging
import os
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel
from evaluate.models.protocol import Model, ModelInfo, Request, Result
from pipelines.cluster.placement import Place
from pipelines.cluster.remote import Warnings, WorkerDied, fetch, nodes, on_node, this_node

log = logging.getLogger("evaluate")
_START_SECONDS = 600
_RESTARTS = 2


class Replica:
    def __init__(self, model: Model, threads: str, adapter: dict[str, bytes], driver: str) -> None:
        os.environ["OMP_NUM_THREADS"] = threads  # before torch is imported; Ray would give it one
        self._model, self._warnings = model, Warnings()
        if isinstance(model, LocalModel) and this_node() != driver:
            model.cache_dir = None
            if adapter:
                self._folder = tempfile.TemporaryDirectory()
                model.adapter = Path(self._folder.name)
                for name, content in adapter.items():
                    (model.adapter / name).write_bytes(content)

    def info(self) -> ModelInfo:
        return self._model.info()

    def load(self) -> None:
        self._model.complete([])

    def complete(self, requests: list[Request]) -> tuple[list[Result], list[str]]:
        return self._model.complete(requests), self._warnings.take()


class Replicas:
    """Requests about one image go to one replica, which has encoded it. A dead one's go to the others."""

    def __init__(self, model: Model, places: Sequence[Place]) -> None:
        self._model, self._place, self._driver, self._restarts = model, places[0], this_node(), _RESTARTS
        folder = getattr(model, "adapter", None)
        self._adapter = {file.name: file.read_bytes() for file in folder.glob("adapter_*")} if folder else {}
        self._threads = os.environ.get("OMP_NUM_THREADS")
        self._actors = dict(enumerate(map(self._started, places)))
        self._infos = [actor.info.remote() for actor in self._actors.values()]  # torch imports as the gateway starts
        self._info: ModelInfo | None = None

    def _started(self, place: Place) -> Any:
        where = on_node(place.node) if place.node else "DEFAULT"
        actor = ray.remote(Replica).options(num_cpus=0, num_gpus=place.gpus, scheduling_strategy=where)
        return actor.remote(self._model, self._threads or str(place.threads), self._adapter, self._driver)

    def _agreed(self, references: list[Any]) -> ModelInfo:
        if ray.wait(references, num_returns=len(references), timeout=_START_SECONDS)[1]:
            raise UserError(f"The cluster gave no GPU in {_START_SECONDS} s. Wait for other jobs, or lower replicas.")
        infos: list[ModelInfo] = [*([self._info] if self._info else []), *map(fetch, references)]
        if other := next((info for info in infos if info.identity != infos[0].identity), None):
            raise UserError(
                f"The nodes would run the model differently ({infos[0].identity} and {other.identity}). "
                "Set its precision and revision, so that all give the same replies."
            )
        return infos[0]

    def info(self) -> ModelInfo:
        self._info = self._info or self._agreed(self._infos)
        return replace(self._info, batch_size=self._info.batch_size * len(self._infos))

    def load(self) -> None:
        """Does not wait. If loading fails, the first call tries again and raises."""
        for actor in self._actors.values():
            actor.load.remote()

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        loaded: dict[str, Picture] = {}
        results: dict[str, Result] = {}
        while waiting := [request for request in requests if request.key not in results]:
            shares: dict[int, list[Request]] = {}
            for request in waiting:
                shares.setdefault(self._owner(request), []).append(request)
            calls = {
                number: self._actors[number].complete.remote([one.with_embedded_images(loaded) for one in share])
                for number, share in shares.items()
            }
            for number, reference in calls.items():
                try:
                    found, warnings = fetch(reference)
                except WorkerDied as error:
                    self._lose(number, error)
                    continue
                results.update(zip((request.key for request in shares[number]), found, strict=True))
                for warning in warnings:
                    log.warning("%s", warning)
        return [results[request.key] for request in requests]

    def _owner(self, request: Request) -> int:
        """When one dies, only its own images move."""
        ticket = zlib.crc32((request.images[0].digest if request.images else request.key).encode())
        first = ticket % len(self._infos)
        return first if first in self._actors else list(self._actors)[ticket % len(self._actors)]

    def _lose(self, number: int, error: WorkerDied) -> None:
        del self._actors[number]
        if not self._actors:
            if not self._restarts or (self._place.gpus and not any(node.gpus for node in nodes())):
                raise error
            self._restarts -= 1
            node = self._place.node and self._driver  # the one node that is sure to be alive
            self._actors[number] = self._started(replace(self._place, node=node))
            self._agreed([self._actors[number].info.remote()])
        log.warning("A replica died. Its requests go to another, of which there are %d.", len(self._actors))
