"""Counts a run's calls, and holds them under its caps."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.errors import CapReached
from evaluate.models.protocol import Failure, Model, ModelInfo, Request, Result
from evaluate.models.purse import Purse


@dataclass(slots=True)
class Tally:
    computed: int = 0
    cached: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    money: float = 0.0
    """Tokens and money are those of the computed calls."""
    seconds: float = 0.0
    """What all the calls took when they were computed."""

    @property
    def calls(self) -> int:
        return self.computed + self.cached


class MeteredModel:
    """Counts each distinct request once, computed or cached, so that a warm cache never changes what fits.

    It goes around a `CachedModel`, which is what makes a repeated request free. Threads may share it.
    """

    def __init__(self, model: Model, cap: int | None = None, purse: Purse | None = None, role: str = "student") -> None:
        self._model, self.cap, self._purse, self._role = model, cap, purse, role
        self._tariff = model.info().tariff
        self._account = purse and purse.account(self._tariff)
        self._lock = threading.Lock()
        self._admitted: set[str] = set()
        self._counted: set[str] = set()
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
                raise CapReached(f"budget.{self._role}_calls is used up. Raise it to go on.")
            self._admitted |= new
        if not (self._purse and self._account):
            return self._counting(requests)
        results: list[Result] = []
        try:
            while len(results) < len(requests):
                with self._purse.admitted(self._account, requests[len(results) :]) as batch:
                    results += self._counting(batch)
                    self._purse.charge(self._account, batch, results[-len(batch) :])
        except CapReached:
            with self._lock:
                self._admitted -= new - self._counted
            raise
        return results

    def _counting(self, requests: Sequence[Request]) -> list[Result]:
        results = self._model.complete(requests)
        with self._lock:
            for request, result in zip(requests, results, strict=True):
                if request.key not in self._counted:
                    self._counted.add(request.key)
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
        self._tally.money += self._tariff.money(result.usage) * (not isinstance(result, Failure) or result.final)
