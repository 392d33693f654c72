"""A local model's copies as Ray actors, which together act as one model. Use this only inside `cluster()`."""

import functools
import logging
import os
import tempfile
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray

from evaluate.data.images import Picture
from evaluate.errors import UserError
from evaluate.models import LocalModel
from evaluate.models.protocol import Model, ModelInfo, Request, Result, under_way
from pipelines.cluster import remote
from pipelines.cluster.pickling import Pickled
from pipelines.cluster.placement import Place
from pipelines.cluster.start import usable_cores

log = logging.getLogger("pipelines")
_NOTICE_SECONDS = 30
"""After so long without a GPU, the user is told what the run is waiting for."""
_START_SECONDS = 600
"""An autoscaler can take minutes to bring up a node."""
_RESTARTS = 2
"""A model's last replica is started again so many times. Whatever kills it more often will not pass."""
_LOSING = threading.Lock()
"""One thread at a time deals with a dead replica. The lock is no attribute, since `Replicas` is pickled."""


@dataclass(frozen=True, slots=True)
class _Driver:
    """What a replica needs to know of the driver's process."""

    node: str
    folder: str
    adapter_files: dict[str, bytes]


class Replica:
    """The actor that holds one copy of a model."""

    _model: Model

    def open(self, pickled: Pickled[Model], variables: dict[str, str], threads: int, driver: _Driver) -> ModelInfo:
        """Unpickles the model. The variables are set first, since that may import torch."""
        os.environ.update({"OMP_NUM_THREADS": str(min(threads, usable_cores()))} | variables)
        is_beside_driver = remote.this_node() == driver.node
        if is_beside_driver:
            os.chdir(driver.folder)
        self._model = pickled.load()
        if isinstance(self._model, LocalModel) and not is_beside_driver:
            self._do_without_drivers_files(self._model, driver.adapter_files)
        info = self._model.info()
        self._outbox = remote.Outbox()  # only now, since the driver says where the model runs
        return info

    def _do_without_drivers_files(self, model: LocalModel, adapter_files: dict[str, bytes]) -> None:
        """On another node, the model keeps no encoded images on disk, and reads a copy of its adapter."""
        model.cache_dir = None
        self._folder = tempfile.TemporaryDirectory()
        model.adapter = Path(self._folder.name) if adapter_files else None
        for name, content in adapter_files.items():
            Path(self._folder.name, name).write_bytes(content)

    def load(self) -> None:
        self._model.complete([])

    @ray.method(concurrency_group="progress")
    def under_way(self) -> float:
        return under_way(self._model) if hasattr(self, "_model") else 0.0

    def complete(self, requests: list[Request]) -> remote.Logged[list[Result]]:
        results = self._model.complete(requests)
        return self._outbox.attached_to(results)


def _adapter_files(model: Model) -> dict[str, bytes]:
    if not (isinstance(model, LocalModel) and model.adapter):
        return {}
    return {file.name: file.read_bytes() for file in model.adapter.glob("adapter_*")}


def _all_open_within(opening: list[Any], seconds: int) -> bool:
    _, unfinished = ray.wait(opening, num_returns=len(opening), timeout=seconds)
    return not unfinished


def _wait_for_gpus(opening: list[Any]) -> None:
    if _all_open_within(opening, _NOTICE_SECONDS):
        return
    log.info("Waiting up to %d minutes for the cluster to give a GPU.", _START_SECONDS // 60)
    if not _all_open_within(opening, _START_SECONDS):
        remedy = "Wait for other jobs, look at its autoscaler with `ray status`, or lower replicas."
        raise UserError(f"The cluster gave no GPU in {_START_SECONDS} s. {remedy}")


def _can_host(place: Place) -> bool:
    """Tells whether the cluster still has, or can bring up, a GPU for a place that needs one."""
    return not place.gpus or remote.most_gpus() > 0 or any(node.gpus for node in remote.nodes())


class Replicas:
    """Requests about one image go to one replica, which has encoded it. A dead one's go to the others."""

    def __init__(self, model: Model, pickled: Pickled[Model], places: Sequence[Place]) -> None:
        is_local = isinstance(model, LocalModel)
        self._pickled = pickled
        self.places = places
        self._restarts_left = _RESTARTS
        self._names_its_gpu = str(getattr(model, "device", "")).startswith("cuda:")
        self._concurrency = 1 if is_local else model.info().concurrency
        self._driver = _Driver(node=remote.this_node(), folder=os.getcwd(), adapter_files=_adapter_files(model))
        self._variables = remote.worker_variables(loads_weights=is_local)
        self._visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._actors: dict[int, Any] = {}
        """The living actors, by the number of their place."""
        self._opening = [self._start(number, place) for number, place in enumerate(places)]
        self._info: ModelInfo | None = None

    def _start(self, number: int, place: Place) -> Any:
        """Starts an actor, and returns a reference to its `ModelInfo`."""
        actor_class: Any = ray.remote(concurrency_groups={"progress": 1})(Replica)
        actor = actor_class.options(
            num_cpus=0,
            num_gpus=place.gpus,
            max_concurrency=self._concurrency,
            scheduling_strategy=remote.on_node(place.node) if place.node else "DEFAULT",
        ).remote()
        self._actors[number] = actor
        variables = dict(self._variables)
        if place.gpu_index is not None:
            variables["CUDA_VISIBLE_DEVICES"] = self._gpus_to_show(place.gpu_index)
        return actor.open.remote(self._pickled, variables, place.threads, self._driver)

    def _gpus_to_show(self, index: int) -> str:
        """A model with a device such as cuda:1 must see the GPUs as the driver counts them. Any other sees its own."""
        visible = self._visible_gpus.split(",") if self._visible_gpus else [str(one) for one in range(index + 1)]
        return ",".join(visible) if self._names_its_gpu else visible[index]

    def _agreed(self, opening: list[Any]) -> ModelInfo:
        """Waits for replicas to open, and checks that they would all give the same replies."""
        if self.places[0].gpus:
            _wait_for_gpus(opening)
        infos: list[ModelInfo] = [remote.fetch(reference) for reference in opening]
        first = self._info or infos[0]
        for info in infos:
            if info.identity != first.identity:
                raise UserError(
                    f"The nodes would run the model differently ({first.identity} and {info.identity}). "
                    "Set its precision and revision, so that all give the same replies."
                )
        return first

    def info(self) -> ModelInfo:
        self._info = self._info or self._agreed(self._opening)
        return replace(self._info, batch_size=self._info.batch_size * len(self.places))

    def load(self) -> None:
        """Starts loading the weights, and does not wait. If loading fails, the first call tries again and raises."""
        for actor in self._actors.values():
            actor.load.remote()

    def under_way(self) -> float:
        """Adds up the progress of the replicas that answer in time. `complete` deals with one that has died."""
        asked = [actor.under_way.remote() for actor in self._actors.copy().values()]
        answered, _ = ray.wait(asked, num_returns=len(asked), timeout=1)
        done = 0.0
        for reference in answered:
            with suppress(remote.WorkerDied):
                done += remote.fetch(reference)
        return done

    def close(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        embedded = functools.cache(Picture.embedded)  # so that each file is read once
        results: dict[str, Result] = {}
        waiting = list(requests)
        while waiting:
            results |= self._ask_owners(waiting, embedded)
            waiting = [request for request in requests if request.key not in results]
        return [results[request.key] for request in requests]

    def _ask_owners(self, requests: list[Request], embedded: Callable[[Picture], Picture]) -> dict[str, Result]:
        """Sends each replica its share. Returns the results by key, without the shares of any that have died."""
        shares: dict[Any, list[Request]] = {}
        for request in requests:
            shares.setdefault(self._owner(request), []).append(request)
        sent = {actor: [request.with_images(embedded) for request in share] for actor, share in shares.items()}
        calls = {actor: actor.complete.remote(share) for actor, share in sent.items()}
        results: dict[str, Result] = {}
        for actor, reference in calls.items():
            try:
                replies = remote.fetch(reference).log_and_unwrap()
            except remote.WorkerDied as error:
                with _LOSING:
                    self._lose(actor, error)
            else:
                keys = [request.key for request in shares[actor]]
                results.update(zip(keys, replies, strict=True))
        return results

    def _owner(self, request: Request) -> Any:
        """Picks the replica for a request by its first image. When a replica dies, only its own images move."""
        subject = request.images[0].digest if request.images else request.key
        ticket = zlib.crc32(subject.encode())
        alive = self._actors.copy()
        number = ticket % len(self.places)
        if number in alive:
            return alive[number]
        return list(alive.values())[ticket % len(alive)]

    def _lose(self, actor: Any, error: remote.WorkerDied) -> None:
        """Goes on without a dead replica. The last one is started again, and where it cannot be, this raises."""
        number = next((number for number, one in self._actors.items() if one is actor), None)
        if number is None:  # another thread has seen it die
            return
        if len(self._actors) > 1:
            del self._actors[number]
        elif self._restarts_left and _can_host(self.places[number]):
            self._restart(number)
        else:
            raise error
        log.warning("A replica died. Its requests go to another, of which there are %d.", len(self._actors))

    def _restart(self, number: int) -> None:
        self._restarts_left -= 1
        place = self.places[number]
        if place.node:
            place = replace(place, node=self._driver.node)  # the one node that is sure to be alive
        self._agreed([self._start(number, place)])
