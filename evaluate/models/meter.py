"""Counts a run's calls, and holds them under a cap."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.errors import CapReached
from evaluate.models.protocol import Failure, Model, ModelInfo, Request, Result


@dataclass(slots=True)
class Tally:
    computed: int = 0
    cached: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """Tokens are those of the computed calls."""
    seconds: float = 0.0
    """What all the calls took when they were computed."""

    @property
    def calls(self) -> int:
        return self.computed + self.cached


class MeteredModel:
    """Counts each distinct request once, computed or cached, so that a warm cache never changes what fits.

    It goes around a `CachedModel`, which is what makes a repeated request free. Threads may share it.
    """

    def __init__(self, model: Model, cap: int | None = None) -> None:
        self._model, self.cap = model, cap
        self._lock = threading.Lock()
        self._admitted: set[str] = set()
        self._tally = Tally()

    def info(self) -> ModelInfo:
        return self._model.info()

    def tally(self) -> Tally:
        with self._lock:
            return replace(self._tally)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        with self._lock:
            new = {request.key for request in requests} - self._admitted
            if new and self.cap is not None and len(self._admitted) + len(new) > self.cap:
                raise CapReached("budget.student_calls is used up. Raise it to go on.")
            self._admitted |= new
        results = self._model.complete(requests)
        with self._lock:
            for key, result in {request.key: r for request, r in zip(requests, results, strict=True)}.items():
                if key in new:
                    self._count(result)
        return results

    def _count(self, result: Result) -> None:
        self._tally.failed += isinstance(result, Failure)
        self._tally.seconds += result.usage.seconds
        if result.cached:
            self._tally.cached += 1
            return
        self._tally.computed += 1
        self._tally.prompt_tokens += result.usage.prompt_tokens
        self._tally.completion_tokens += result.usage.completion_tokens
