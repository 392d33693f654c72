"""The one queue in which all callers' requests wait for a model."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from evaluate.models.protocol import ModelInfo, Request, Result


@dataclass(frozen=True, slots=True)
class _Waiting:
    request: Request
    future: Future[Result]

    def photos(self) -> list[str]:
        return [image.digest for image in self.request.images]


class Batcher:
    """Joins the requests of several callers into batches, with those about one photo side by side."""

    def __init__(self, complete: Callable[[list[Request]], list[Result]], info: ModelInfo, linger: float) -> None:
        """A batch with room waits `linger` seconds for other callers."""
        self._complete = complete
        self._size = info.batch_size
        self._linger = linger
        self._workers = ThreadPoolExecutor(info.concurrency)
        self._lock = threading.Lock()
        self._queue: list[_Waiting] = []

    def submit(self, requests: Sequence[Request]) -> list[Future[Result]]:
        """Returns a future for each request. Cancelling one withdraws its request, unless that has begun."""
        entries = [_Waiting(request, Future()) for request in requests]
        with self._lock:
            self._queue += sorted(entries, key=_Waiting.photos)
        for _ in range(math.ceil(len(entries) / self._size)):
            self._workers.submit(self._run_a_batch)
        return [entry.future for entry in entries]

    def close(self) -> None:
        self._workers.shutdown(wait=False)

    def _run_a_batch(self) -> None:
        batch = self._take_a_batch()
        if not batch:
            return
        try:
            results = self._complete([entry.request for entry in batch])
        except BaseException as error:  # each caller raises it from its own future
            for entry in batch:
                entry.future.set_exception(error)
        else:
            for entry, result in zip(batch, results, strict=True):
                entry.future.set_result(result)

    def _take_a_batch(self) -> list[_Waiting]:
        """Takes the oldest requests from the queue, and drops those among them that have been withdrawn."""
        if 0 < len(self._queue) < self._size:
            time.sleep(self._linger)
        with self._lock:
            taken = self._queue[: self._size]
            del self._queue[: self._size]
        return [entry for entry in taken if entry.future.set_running_or_notify_cancel()]
