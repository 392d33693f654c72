"""Joins the calls that several threads make to one model into one batch."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future

from evaluate.models.protocol import Model, ModelInfo, Request, Result


class CoalescedModel:
    """Generating for three chains at once costs little more than for one."""

    def __init__(self, model: Model, linger_seconds: float = 0.03) -> None:
        self._model, self._linger = model, linger_seconds
        self._busy = threading.Lock()
        self._waiting: list[tuple[Sequence[Request], Future[list[Result]]]] = []

    def info(self) -> ModelInfo:
        return self._model.info()

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        mine: Future[list[Result]] = Future()
        self._waiting.append((requests, mine))
        with self._busy:
            if not mine.done():
                time.sleep(self._linger)
                self._serve([self._waiting.pop(0) for _ in range(len(self._waiting))])
        return mine.result()

    def _serve(self, calls: list[tuple[Sequence[Request], Future[list[Result]]]]) -> None:
        try:
            results = iter(self._model.complete([request for requests, _ in calls for request in requests]))
        except BaseException as error:  # each caller raises it from its own future
            for _, future in calls:
                future.set_exception(error)
            return
        for requests, future in calls:
            future.set_result([next(results) for _ in requests])
