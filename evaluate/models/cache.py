"""A model behind its stored replies, and the one queue in which requests wait for it."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result
from evaluate.models.store import ReplyStore, Stored

__all__ = ["CachedModel", "ReplyStore"]
_OUTAGE_CALLS, _OUTAGE_IMAGES = 24, 8
"""So many calls in a row without a reply, about so many images, are no fault of single rows."""
_LINGER_SECONDS = 0.03
"""Generating for three chains costs little more than for one."""


class Batcher:
    """Joins the requests of several callers into batches, with those about one photo side by side."""

    def __init__(self, complete: Callable[[list[Request]], list[Result]], info: ModelInfo, linger: float) -> None:
        """A batch with room waits `linger` seconds for other callers."""
        self._complete, self._size, self._linger = complete, info.batch_size, linger
        self._workers = ThreadPoolExecutor(info.concurrency)
        self._lock = threading.Lock()
        self._queue: list[tuple[Request, Future[Result]]] = []

    def submit(self, requests: Sequence[Request]) -> list[Future[Result]]:
        """Cancelling a future withdraws its request, unless that has begun."""
        entries = [(request, Future[Result]()) for request in requests]
        with self._lock:
            self._queue += sorted(entries, key=lambda entry: [image.digest for image in entry[0].images])
        for _ in range(math.ceil(len(entries) / self._size)):
            self._workers.submit(self._run_a_batch)
        return [future for _, future in entries]

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    def _run_a_batch(self) -> None:
        if 0 < len(self._queue) < self._size:
            time.sleep(self._linger)
        with self._lock:
            taken, self._queue[: self._size] = self._queue[: self._size], []
        batch = [(request, future) for request, future in taken if future.set_running_or_notify_cancel()]
        try:
            results = self._complete([request for request, _ in batch]) if batch else []
        except BaseException as error:  # each caller raises it from its own future
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


class CachedModel:
    """Asks the model only what the store lacks, and saves each batch as it arrives.

    Threads may share it. A request that several make is sent once: for all but its first caller it is `cached`.
    While `refresh` is set, only what this run has stored counts.
    """

    def __init__(self, model: Model, store: ReplyStore, refresh: bool = False) -> None:
        self._model, self._store, self.refresh, self._info = model, store, refresh, model.info()
        self._prefix = digest(self._info.identity)[:24]
        self._batcher = Batcher(self._compute, self._info, _LINGER_SECONDS)
        self._lock = threading.Lock()
        self._pending: dict[str, Future[Result]] = {}
        self._failed: dict[str, Failure] = {}
        """Failures that a fix may end. They hold for this run, and are not stored."""
        self._fatal: BaseException | None = None
        self._unanswered: list[tuple[str, ...]] = []
        self.computed = 0
        """How many requests the model has worked through."""

    def info(self) -> ModelInfo:
        """An endpoint may learn from its first reply that it thinks, which changes its tariff."""
        return replace(self._info, tariff=self._model.info().tariff)

    def is_cold(self) -> bool:
        """Whether the store has nothing to use from this model, which is then sure to be needed."""
        return self.refresh or not self._store.has_any(self._prefix)

    def _stored(self, request: Request) -> Stored | None:
        """What would be used for the request. Older caches hold failures that a fix may have ended."""
        found = self._store.get(self._prefix + request.key)
        if found is None or (self.refresh and found.run != self._store.run):
            return None
        return found if (found.result.is_finite if isinstance(found.result, Reply) else found.result.final) else None

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        awaited: dict[str, Future[Result]] = {}
        missing: dict[str, Request] = {}
        with self._lock:
            for key, request in {request.key: request for request in requests}.items():
                if key in self._pending and not self._pending[key].done():
                    awaited[key] = self._pending[key]
                elif key in self._failed:
                    results[key] = replace(self._failed[key], cached=True)
                elif stored := self._stored(request):
                    results[key] = stored.result
                else:
                    missing[key] = request
            submitted = dict(zip(missing, self._batcher.submit(list(missing.values())), strict=True))
            self._pending = {key: one for key, one in self._pending.items() if not one.done()} | submitted
        awaited |= submitted
        for key, future in awaited.items():
            results[key] = future.result() if key in missing else replace(future.result(), cached=True)
        return [results[request.key] for request in requests]

    def forget(self, request_keys: Sequence[str]) -> None:
        self._store.forget([self._prefix + key for key in request_keys])

    def afresh(self, requests: Sequence[Request]) -> list[Result]:
        """The model's results of this moment. The store is neither read nor written."""
        return self._model.complete(requests)

    def close(self) -> None:
        """Sends nothing more. What is in flight is still stored when it arrives."""
        self._fatal = self._fatal or UserError("The run has ended.")
        self._batcher.close()

    def _compute(self, batch: list[Request]) -> list[Result]:
        if self._fatal:  # a bad key is not tried once for every request in the queue
            raise self._fatal
        try:
            return self._computed(batch)
        except UserError as error:
            self._fatal = error
            raise

    def _computed(self, batch: list[Request]) -> list[Result]:
        results, to_keep = list(self._model.complete(batch)), dict[str, Result]()
        if len(results) != len(batch) or not all(isinstance(result, Reply | Failure) for result in results):
            raise UserError(
                f"{self._info.identity['name']}: complete() must return a Reply or Failure for each request."
            )
        for request, result in zip(batch, results, strict=True):
            if isinstance(result, Reply) or result.final:
                to_keep[self._prefix + request.key] = result
            elif not result.retryable:
                self._failed[request.key] = result
        self._store.put(to_keep)
        self.computed += len(results)
        self._stop_in_an_outage(batch, results)
        return results

    def _stop_in_an_outage(self, batch: list[Request], results: list[Result]) -> None:
        """Every request in the queue would otherwise wait out its retries."""
        for request, result in zip(batch, results, strict=True):
            if not (isinstance(result, Failure) and result.kind == "unavailable"):
                self._unanswered = []
                continue
            self._unanswered.append(tuple(image.digest for image in request.images) or (request.key,))
            if len(self._unanswered) >= _OUTAGE_CALLS and len(set(self._unanswered)) >= _OUTAGE_IMAGES:
                raise UserError(
                    f"{self._info.identity['name']} is unavailable: {len(self._unanswered)} calls in a row failed "
                    f"({result.message}). The replies so far are kept, and the same command resumes the run."
                )
