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
"""For each turn, and once more for the chat template's own opening."""

Cost = NDArray[np.float64]
"""Tokens, and money."""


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
        return np.asarray(self._caps - reserved - sum(model.charged for model in self.models))

    def calls_left(self) -> dict[str, float]:
        """An estimate for the first model, under each cap's key."""
        remaining, mean = self._remaining() - self.models[0].largest_estimate, self.models[0].mean_cost()
        return {key: max(0.0, left / one) for key, left, one in zip(_KEYS, remaining, mean, strict=True) if one}

    @contextmanager
    def reserve(self, model: "MeteredModel", requests: Sequence[Request]) -> Iterator[list[Request]]:
        """The first of the requests that are sure to fit. Charge them before leaving."""
        with self._changed:
            while not (batch := self._fitting(model, requests)):
                if not self._in_flight:
                    raise CapReached(_KEYS[int(np.argmax(model.worst_case(requests[0]) > self._remaining()))])
                self._changed.wait()
            self._in_flight.append(cost := np.sum([model.worst_case(request) for request in batch], axis=0))
        try:
            yield batch
        finally:
            with self._changed:
                self._in_flight = [one for one in self._in_flight if one is not cost]
                self._changed.notify_all()

    def _fitting(self, model: "MeteredModel", requests: Sequence[Request]) -> list[Request]:
        """A model's first image travels alone, since only its reply tells what an image counts for."""
        remaining, batch = self._remaining() - sum(self._in_flight), list[Request]()
        for request in requests:
            cost, alone = model.worst_case(request), bool(request.images) and not model.image_tokens
            if (cost.any() and (cost > remaining).any()) or (alone and (batch or self._in_flight)):
                break
            batch.append(request)
            remaining -= cost
            model.largest_estimate = np.maximum(model.largest_estimate, cost)
            if alone:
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
        self._model, self.cap, self._spending, self._role = model, cap, spending, role
        self.tariff, self._tally, self._lock = model.info().tariff, Tally(), threading.Lock()
        self._admitted, self._counted, self._computed = set[str](), set[str](), set[str]()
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
        """No tokenizer makes more tokens of a text than it has bytes."""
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
        with self._lock:
            new = {request.key for request in requests} - self._admitted
            if new and len(new) > self.calls_left():
                raise CapReached(f"budget.{self._role}_calls")
            self._admitted |= set() if check and self.cap is None else new
        results: list[Result] = []
        try:
            while rest := requests[len(results) :]:
                with self._spending.reserve(self, rest) if self._spending else nullcontext(rest) as batch:
                    results += (found := (check or self._model).complete(batch))
                    with self._lock:
                        for request, result in {one[0].key: one for one in zip(batch, found, strict=True)}.values():
                            self._record(request, result, is_check=bool(check))
        except CapReached:
            with self._lock:
                self._admitted -= new - self._counted
            raise
        return results

    def _record(self, request: Request, result: Result, is_check: bool) -> None:
        """An endpoint that reports no usage is charged the worst case."""
        usage, is_new = result.usage, request.key not in self._counted
        is_billed = isinstance(result, Reply) or usage.tokens or result.kind in ("refused", "malformed")
        if is_billed and (is_new or (not result.cached and request.key in self._computed)):
            self.charged = self.charged + (self._cost(usage) if usage.prompt_tokens else self.worst_case(request))
        if not result.cached:
            self._tally.prompt_tokens += usage.prompt_tokens
            self._tally.completion_tokens += usage.completion_tokens
            self._tally.money += self.tariff.money(usage) if isinstance(result, Reply) or usage.tokens else 0
        if is_check:
            self._tally.checks += 1
            return
        self._counted.add(request.key)
        if is_new and isinstance(result, Failure) and request.step != PROBE:
            self._tally.failed += 1
        if not result.cached:
            self._computed.add(request.key)
        if is_billed and (isinstance(result, Reply) or not result.retryable):
            self._answered.add(request.key)
        if is_billed and request.images:
            self.image_tokens = max(1, self.image_tokens, math.ceil(usage.prompt_tokens / len(request.images)))
