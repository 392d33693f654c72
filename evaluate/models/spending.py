"""Holds a run's tokens and money under their caps.

What a request will cost is known only afterwards. So the most that it can cost is reserved while it is in flight.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from evaluate.errors import CapReached
from evaluate.models.protocol import Reply, Request, Result, Tariff, Usage

_KEYS = ("budget.tokens", "budget.money")
_TEMPLATE_TOKENS = 16
"""For each turn, and once more for the chat template's own opening."""

Cost = NDArray[np.float64]
"""Tokens, and money."""


def is_billed(result: Result) -> bool:
    """Whether the model worked on the request, which it may have done though the response counts no tokens."""
    counted = result.usage.prompt_tokens or result.usage.completion_tokens
    return isinstance(result, Reply) or bool(counted) or result.kind in ("refused", "malformed")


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
        if not is_billed(result):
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

    def calls_left(self) -> float:
        """An estimate, for the first model."""
        with self._changed:
            remaining, mean = self._remaining() - self._models[0].largest_estimate, self._mean_call()
        return max(0.0, min((left / one for left, one in zip(remaining, mean, strict=True) if one), default=math.inf))

    @contextmanager
    def reserve(self, model: ModelSpending, requests: Sequence[Request], is_check: bool) -> Iterator[list[Request]]:
        """The first of the requests that are sure to fit. Charge them before leaving."""
        with self._changed:
            while True:
                batch, cost = self._fitting(model, requests, is_check)
                if batch:
                    break
                if not self._in_flight:
                    short = _KEYS[int(np.argmax(model.worst_case(requests[0]) > self._remaining()))]
                    raise CapReached(f"{short} is used up. Raise it to go on.")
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
