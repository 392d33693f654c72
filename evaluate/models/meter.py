"""Counts a run's calls, and holds them under its caps."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from evaluate.errors import CapReached
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result
from evaluate.models.spending import SpendingCap


@dataclass(slots=True)
class Tally:
    computed: int = 0
    cached: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    money: float = 0.0
    """Tokens and money are those of everything that this run has sent, failures and checks included."""
    seconds: float = 0.0
    """What all the calls took when they were computed."""
    checks: int = 0
    """The opening calls, which are no part of the work."""

    @property
    def calls(self) -> int:
        return self.computed + self.cached


class MeteredModel:
    """Counts each distinct request once, computed or cached, so that a warm cache never changes what fits.

    It goes around a `CachedModel`, which is what makes a repeated request free. Threads may share it. Requests that
    would pass a cap raise `CapReached` and are not sent.
    """

    def __init__(
        self, model: Model, cap: int | None = None, spending: SpendingCap | None = None, role: str = "student"
    ) -> None:
        self._model, self.cap, self._spending, self._role = model, cap, spending, role
        self._tariff = model.info().tariff
        self._share = spending.add_model(self._tariff) if spending else None
        self._lock = threading.Lock()
        self._admitted: set[str] = set()
        self._counted: set[str] = set()
        self._computed: set[str] = set()
        self._tally = Tally()

    def info(self) -> ModelInfo:
        return self._model.info()

    def tally(self) -> Tally:
        with self._lock:
            return replace(self._tally, computed=len(self._computed), cached=len(self._counted) - len(self._computed))

    def calls_left(self) -> float:
        return math.inf if self.cap is None else self.cap - len(self._admitted)

    def admit(self, requests: Sequence[Request]) -> set[str]:
        """Takes room for the requests under the cap on calls. Returns the keys of those that are new."""
        with self._lock:
            new = {request.key for request in requests} - self._admitted
            if new and len(new) > self.calls_left():
                raise CapReached(f"budget.{self._role}_calls is used up. Raise it to go on.")
            self._admitted |= new
        return new

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        new = self.admit(requests)
        try:
            return self._send(self._model.complete, requests, is_check=False)
        except CapReached:
            with self._lock:
                self._admitted -= new - self._counted
            raise

    def check(self, model: Callable[[Sequence[Request]], list[Result]], requests: Sequence[Request]) -> list[Result]:
        """Asks `model`, which goes past the cache. The calls count against the tokens and the money alone."""
        return self._send(model, requests, is_check=True)

    def read_tariff(self) -> None:
        """Again, since a first call may have changed it."""
        if self._share:
            self._share.tariff = self._model.info().tariff

    def _send(
        self, model: Callable[[Sequence[Request]], list[Result]], requests: Sequence[Request], is_check: bool
    ) -> list[Result]:
        results: list[Result] = []
        while len(results) < len(requests):
            with self._affordable(requests[len(results) :], is_check) as batch:
                found = model(batch)
                distinct = {request.key: (request, result) for request, result in zip(batch, found, strict=True)}
                with self._lock:
                    for request, result in distinct.values():
                        self._record(request, result, is_check)
            results += found
        return results

    def _affordable(self, requests: Sequence[Request], is_check: bool) -> AbstractContextManager[Sequence[Request]]:
        if self._spending and self._share:
            return self._spending.reserve(self._share, requests, is_check)
        return nullcontext(requests)

    def _record(self, request: Request, result: Result, is_check: bool) -> None:
        is_new = request.key not in self._counted
        is_sent_again = not result.cached and request.key in self._computed
        if self._spending and self._share and (is_check or is_new or is_sent_again):
            self._spending.charge(self._share, request, result, is_check)
        was_billed = isinstance(result, Reply) or result.usage.prompt_tokens or result.usage.completion_tokens
        if was_billed and not result.cached:
            self._tally.prompt_tokens += result.usage.prompt_tokens
            self._tally.completion_tokens += result.usage.completion_tokens
            self._tally.money += self._tariff.money(result.usage)
        if is_check:
            self._tally.checks += 1
            return
        self._counted.add(request.key)
        if not result.cached:
            self._computed.add(request.key)
        if is_new:
            self._tally.seconds += result.usage.seconds
            if isinstance(result, Failure):
                self._tally.failed += 1
