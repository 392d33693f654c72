"""A model behind its stored replies, and the one queue in which requests wait for it."""

import math
import threading
import time
from collections.abc import Sequence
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
"""How long a batch with room waits for other callers. Generating for three chains costs little more than for one."""


class CachedModel:
    """Asks the model only what the store lacks, and saves each batch as it arrives.

    Threads may share it. Their requests are joined into batches, and one that several make is sent once: for all but
    its first caller it is `cached`. While `refresh` is set, only what this run has stored counts.
    """

    def __init__(self, model: Model, store: ReplyStore, refresh: bool = False) -> None:
        self._model, self._store, self.refresh, self._info = model, store, refresh, model.info()
        self._prefix = digest(self._info.identity)[:24]
        self._workers = ThreadPoolExecutor(self._info.concurrency)
        self._lock = threading.Lock()
        self._queue: list[Request] = []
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
        return found if isinstance(found.result, Reply) or found.result.final else None

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        results: dict[str, Result] = {}
        awaited: dict[str, Future[Result]] = {}
        missing: dict[str, Request] = {}
        with self._lock:
            for key, request in {request.key: request for request in requests}.items():
                if key in self._pending:
                    awaited[key] = self._pending[key]
                elif key in self._failed:
                    results[key] = replace(self._failed[key], cached=True)
                elif stored := self._stored(request):
                    results[key] = stored.result
                else:
                    missing[key] = request
            for key in missing:
                awaited[key] = self._pending[key] = Future()
            self._queue += missing.values()
            self._queue.sort(key=lambda request: [image.digest for image in request.images])
            for _ in range(math.ceil(len(missing) / self._info.batch_size)):
                self._workers.submit(self._compute_a_batch)
        for key, future in awaited.items():
            results[key] = future.result() if key in missing else replace(future.result(), cached=True)
        return [results[request.key] for request in requests]

    def afresh(self, requests: Sequence[Request]) -> list[Result]:
        """The model's results of this moment. The store is neither read nor written."""
        size = self._info.batch_size
        batches = [list(requests[first : first + size]) for first in range(0, len(requests), size)]
        return [result for results in self._workers.map(self._model.complete, batches) for result in results]

    def close(self) -> None:
        """Sends nothing more. What is in flight is still stored when it arrives."""
        self._fatal = self._fatal or UserError("The run has ended.")
        self._workers.shutdown(wait=False)

    def _compute_a_batch(self) -> None:
        size = self._info.batch_size
        if 0 < len(self._queue) < size:
            time.sleep(_LINGER_SECONDS)
        with self._lock:
            batch, self._queue[:size] = self._queue[:size], []
            futures = [self._pending[request.key] for request in batch]
        try:
            results = self._compute(batch) if batch else []
        except BaseException as error:  # each caller raises it from its own future
            if isinstance(error, UserError):
                self._fatal = error
            results, raised = [], error
        with self._lock:
            self.computed += len(results)
            for request in batch:
                del self._pending[request.key]
        for number, future in enumerate(futures):
            if results:
                future.set_result(results[number])
            else:
                future.set_exception(raised)

    def _compute(self, batch: list[Request]) -> list[Result]:
        if self._fatal:  # a bad key is not tried once for every request in the queue
            raise self._fatal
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
