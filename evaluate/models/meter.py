"""Counts a run's calls, tokens and money, and holds them under its caps.

What a request will cost is known only afterwards. So the most that it can cost is reserved while it is in flight.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evaluate.errors import CapReached
from evaluate.models.protocol import PROBE, Failure, Model, ModelInfo, Reply, Request, Result, Usage

_KEYS = ("budget.tokens", "budget.money")
_TEMPLATE_TOKENS = 16
"""A chat template adds at most so many tokens for each turn, and as many for its own opening."""

Cost = NDArray[np.float64]
"""A vector of tokens and money, in the order of `_KEYS`, so that each sum and comparison covers both caps."""


class SpendingCap:
    """Cached replies count at what they first cost, so a resumed run stays under the same cap. Threads share it."""

    def __init__(self, tokens: int | None, money: float | None) -> None:
        self._caps = np.array([tokens or math.inf, money or math.inf])
        self._in_flight: list[Cost] = []
        self._changed = threading.Condition()
        self.models: list[MeteredModel] = []
        self.reserved_calls = 0
        """Room for so many calls of the first model is kept for later, up to half of each cap."""

    def _remaining(self) -> Cost:
        reserved = np.minimum(self._caps / 2, self.reserved_calls * self.models[0].mean_cost())
        spent = sum(model.charged for model in self.models)
        return np.asarray(self._caps - reserved - spent)

    def calls_left(self) -> dict[str, float]:
        """Estimates how many more calls of the first model each cap allows, by the cap's key."""
        first = self.models[0]
        remaining = self._remaining() - first.largest_estimate
        return {
            key: max(0.0, left / per_call)
            for key, left, per_call in zip(_KEYS, remaining, first.mean_cost(), strict=True)
            if per_call
        }

    @contextmanager
    def reserve(self, model: "MeteredModel", requests: Sequence[Request]) -> Iterator[list[Request]]:
        """Yields as many of the first requests as are sure to fit. The caller charges them before it leaves."""
        with self._changed:
            batch = self._wait_for_room(model, requests)
            cost = np.sum([model.worst_case(request) for request in batch], axis=0)
            self._in_flight.append(cost)
        try:
            yield batch
        finally:
            with self._changed:
                self._in_flight = [one for one in self._in_flight if one is not cost]
                self._changed.notify_all()

    def _wait_for_room(self, model: "MeteredModel", requests: Sequence[Request]) -> list[Request]:
        """Calls in flight mostly cost less than was reserved, so a cap is reached only once none is left."""
        while True:
            if batch := self._fitting(model, requests):
                return batch
            if not self._in_flight:
                is_passed = model.worst_case(requests[0]) > self._remaining()
                raise CapReached(_KEYS[int(np.argmax(is_passed))])
            self._changed.wait()

    def _fitting(self, model: "MeteredModel", requests: Sequence[Request]) -> list[Request]:
        """Returns the first requests that fit now.

        A model's first image travels alone, since only its reply tells what an image counts for.
        """
        remaining = self._remaining() - sum(self._in_flight)
        batch: list[Request] = []
        for request in requests:
            cost = model.worst_case(request)
            if cost.any() and (cost > remaining).any():
                break
            travels_alone = bool(request.images) and not model.image_tokens
            if travels_alone and (batch or self._in_flight):
                break
            batch.append(request)
            remaining -= cost
            model.largest_estimate = np.maximum(model.largest_estimate, cost)
            if travels_alone:
                break
        return batch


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
        self._model = model
        self.cap = cap
        self._spending = spending
        self._role = role
        self.tariff = model.info().tariff
        self._tally = Tally()
        self._lock = threading.Lock()
        self._admitted: set[str] = set()
        """The keys of the requests that count against the cap on calls, those in flight included."""
        self._counted: set[str] = set()
        """The requests that have a result."""
        self._computed: set[str] = set()
        """The requests whose result did not come from the cache."""
        self._answered: set[str] = set()
        """The requests that are free from now on."""
        self.image_tokens = 0
        """The most that an image has counted for, once one has been sent."""
        self.charged: Cost = np.zeros(2)
        self.largest_estimate: Cost = np.zeros(2)
        if spending:
            spending.models.append(self)

    def info(self) -> ModelInfo:
        return self._model.info()

    def tally(self) -> Tally:
        with self._lock:
            return replace(self._tally, computed=len(self._computed), cached=len(self._counted) - len(self._computed))

    def calls_left(self) -> float:
        return math.inf if self.cap is None else self.cap - len(self._admitted)

    def mean_cost(self) -> Cost:
        return self.charged / len(self._answered) if self._answered else np.zeros(2)

    def worst_case(self, request: Request) -> Cost:
        """Returns the most that a request can cost. No tokenizer makes more tokens of a text than it has bytes."""
        if request.key in self._answered:
            return np.zeros(2)
        texts = [*(turn.text for turn in request.turns), request.start, *request.continuations]
        prompt = sum(len(text.encode(errors="replace")) + _TEMPLATE_TOKENS for text in texts)
        prompt += max(self.image_tokens, self.tariff.image_tokens) * len(request.images)
        usage = Usage(prompt, request.max_tokens + self.tariff.reasoning_tokens)
        return np.array([usage.tokens, self.tariff.most_money(usage)])

    def _cost(self, usage: Usage) -> Cost:
        return np.array([usage.tokens, self.tariff.money(usage)])

    def complete(self, requests: Sequence[Request], check: Model | None = None) -> list[Result]:
        """For an opening call, `check` is the model without its cache."""
        new_keys = self._admit(requests, is_check=bool(check))
        results: list[Result] = []
        try:
            while len(results) < len(requests):
                results += self._complete_those_that_fit(requests[len(results) :], check)
        except CapReached:
            with self._lock:
                self._admitted -= new_keys - self._counted
            raise
        return results

    def _admit(self, requests: Sequence[Request], is_check: bool) -> set[str]:
        """Counts the requests against the cap on calls, and returns the keys of those that are new."""
        with self._lock:
            new_keys = {request.key for request in requests} - self._admitted
            if new_keys and len(new_keys) > self.calls_left():
                raise CapReached(f"budget.{self._role}_calls")
            if self.cap is not None or not is_check:
                self._admitted |= new_keys
        return new_keys

    def _complete_those_that_fit(self, requests: Sequence[Request], check: Model | None) -> list[Result]:
        """Returns the results of the first requests: as many as the caps on tokens and money let go at once."""
        model = check or self._model
        reservation = self._spending.reserve(self, requests) if self._spending else nullcontext(requests)
        with reservation as batch:
            results = model.complete(batch)
            distinct = {request.key: (request, result) for request, result in zip(batch, results, strict=True)}
            with self._lock:
                for request, result in distinct.values():
                    self._record(request, result, is_check=bool(check))
        return results

    def _record(self, request: Request, result: Result, is_check: bool) -> None:
        self._charge(request, result)
        if not result.cached:
            self._tally_usage(result)
        if is_check:
            self._tally.checks += 1
            return
        self._count(request, result)
        if _is_billed(result):
            self._learn_costs(request, result)

    def _charge(self, request: Request, result: Result) -> None:
        """Counts a result against the caps. An endpoint that reports no usage is charged the worst case."""
        is_new = request.key not in self._counted
        is_computed_again = not result.cached and request.key in self._computed
        if _is_billed(result) and (is_new or is_computed_again):
            cost = self._cost(result.usage) if result.usage.prompt_tokens else self.worst_case(request)
            self.charged = self.charged + cost  # a new array, since other threads read it without the lock

    def _tally_usage(self, result: Result) -> None:
        self._tally.prompt_tokens += result.usage.prompt_tokens
        self._tally.completion_tokens += result.usage.completion_tokens
        if isinstance(result, Reply) or result.usage.tokens:
            self._tally.money += self.tariff.money(result.usage)

    def _count(self, request: Request, result: Result) -> None:
        if request.key not in self._counted and isinstance(result, Failure) and request.step != PROBE:
            self._tally.failed += 1
        self._counted.add(request.key)
        if not result.cached:
            self._computed.add(request.key)

    def _learn_costs(self, request: Request, result: Result) -> None:
        """Notes what a billed result tells `worst_case` about later requests."""
        if isinstance(result, Reply) or not result.retryable:
            self._answered.add(request.key)
        if request.images:
            per_image = math.ceil(result.usage.prompt_tokens / len(request.images))
            self.image_tokens = max(1, self.image_tokens, per_image)


def _is_billed(result: Result) -> bool:
    """Tells whether the model worked on the request, so that the service charges for it."""
    return isinstance(result, Reply) or bool(result.usage.tokens) or result.kind in ("refused", "malformed")
