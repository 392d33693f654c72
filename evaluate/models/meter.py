"""Counts a run's calls, tokens and money, and holds them under its caps.

What a request will cost is known only afterwards. So the most that it can cost is reserved while it is in flight.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evaluate.errors import CapReached
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Tariff, Usage

_KEYS = ("budget.tokens", "budget.money")
_TEMPLATE_TOKENS = 16
"""For each turn, and once more for the chat template's own opening."""

Cost = NDArray[np.float64]
"""Tokens, and money."""


class ModelSpending:
    """One model's part of a `SpendingCap`, whose lock guards it."""

    def __init__(self, tariff: Tariff) -> None:
        self.tariff, self.image_tokens = tariff, tariff.image_tokens
        self.has_seen_an_image = False
        self.on_work: Cost = np.zeros(2)
        self.on_checks: Cost = np.zeros(2)
        self.largest_estimate: Cost = np.zeros(2)
        self.answered: set[str] = set()
        """The requests that are free from now on."""
        self._check_costs: dict[str, Cost] = {}

    def worst_case(self, request: Request) -> Cost:
        """No tokenizer makes more tokens of a text than it has bytes."""
        texts = [*(turn.text for turn in request.turns), request.start, *request.continuations]
        prompt = sum(len(text.encode(errors="replace")) + _TEMPLATE_TOKENS for text in texts)
        prompt += self.image_tokens * len(request.images)
        return self._cost(Usage(prompt, request.max_tokens + self.tariff.reasoning_tokens))

    def charge(self, request: Request, result: Result, is_check: bool) -> None:
        """An endpoint that reports no usage is charged the worst case."""
        counted = result.usage.prompt_tokens or result.usage.completion_tokens
        if not (isinstance(result, Reply) or counted or result.kind in ("refused", "malformed")):  # none was billed
            return
        cost = self._cost(result.usage) if result.usage.prompt_tokens else self.worst_case(request)
        if is_check:
            self.on_checks += cost
            self._check_costs[request.key] = cost
            return
        self.on_work += cost
        if result.cached and request.key in self._check_costs:  # this run has paid for the check alone
            self.on_checks -= np.minimum(cost, self._check_costs.pop(request.key))
        if isinstance(result, Reply) or not result.retryable:
            self.answered.add(request.key)
        if request.images:
            self.has_seen_an_image = True
            self.image_tokens = max(self.image_tokens, math.ceil(result.usage.prompt_tokens / len(request.images)))

    def _cost(self, usage: Usage) -> Cost:
        return np.array([usage.prompt_tokens + usage.completion_tokens, self.tariff.money(usage)])


class SpendingCap:
    """Cached replies count at what they first cost, so a resumed run stays under the same cap. Threads share it."""

    def __init__(self, tokens: int | None, money: float | None) -> None:
        self._caps = np.array([tokens or math.inf, money or math.inf])
        self._models: list[ModelSpending] = []
        self._in_flight: list[Cost] = []
        self._changed = threading.Condition()
        self.reserved_calls = 0
        """Room for so many calls of the first model is kept for later, up to half of each cap."""

    def add_model(self, tariff: Tariff) -> ModelSpending:
        self._models.append(ModelSpending(tariff))
        return self._models[-1]

    def _mean_call(self) -> Cost:
        return self._models[0].on_work / max(1, len(self._models[0].answered))

    def _remaining(self) -> Cost:
        reserved = np.minimum(self._caps / 2, self.reserved_calls * self._mean_call())
        remaining: Cost = self._caps - reserved - sum(model.on_work + model.on_checks for model in self._models)
        return remaining

    def calls_left(self) -> dict[str, float]:
        """An estimate for the first model, under each cap's key."""
        with self._changed:
            remaining, mean = self._remaining() - self._models[0].largest_estimate, self._mean_call()
        return {key: max(0.0, left / one) for key, left, one in zip(_KEYS, remaining, mean, strict=True) if one}

    @contextmanager
    def reserve(self, model: ModelSpending, requests: Sequence[Request], is_check: bool) -> Iterator[list[Request]]:
        """The first of the requests that are sure to fit. Charge them before leaving."""
        with self._changed:
            while True:
                batch, cost = self._fitting(model, requests, is_check)
                if batch:
                    break
                if not self._in_flight:
                    raise CapReached(_KEYS[int(np.argmax(model.worst_case(requests[0]) > self._remaining()))])
                self._changed.wait()
            self._in_flight.append(cost)
        try:
            yield batch
        finally:
            with self._changed:
                self._in_flight = [one for one in self._in_flight if one is not cost]
                self._changed.notify_all()

    def charge(self, model: ModelSpending, request: Request, result: Result, is_check: bool) -> None:
        with self._changed:
            model.charge(request, result, is_check)

    def _fitting(self, model: ModelSpending, requests: Sequence[Request], is_check: bool) -> tuple[list[Request], Cost]:
        """A model's first image travels alone, since only its reply tells what an image counts for."""
        remaining, batch, total = self._remaining() - sum(self._in_flight), list[Request](), np.zeros(2)
        for request in requests:
            is_free = request.key in model.answered and not is_check
            cost = np.zeros(2) if is_free else model.worst_case(request)
            alone = bool(request.images) and not model.has_seen_an_image
            if (not is_free and (total + cost > remaining).any()) or (alone and (batch or self._in_flight)):
                break
            batch.append(request)
            total += cost
            if not is_check:
                model.largest_estimate = np.maximum(model.largest_estimate, cost)
            if alone:
                break
        return batch, total


@dataclass(slots=True)
class Tally:
    computed: int = 0
    cached: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    money: float = 0.0
    """Tokens and money are those of everything that this run has sent, failures and checks included."""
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
                raise CapReached(f"budget.{self._role}_calls")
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
        self._tally.failed += is_new and isinstance(result, Failure)
