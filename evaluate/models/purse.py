"""Holds a run's tokens and money under their caps.

What a request will cost is known only afterwards. So the most that it can cost is set aside while it is on its way.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from evaluate.errors import CapReached
from evaluate.models.protocol import Failure, Request, Result, Tariff, Usage

_KEYS = ("budget.tokens", "budget.money")
_TEMPLATE_TOKENS = 16
"""For each turn, and once more for the chat template's own opening."""

Amount = NDArray[np.float64]
"""Tokens, and money."""


class Account:
    """One model's part in a purse."""

    def __init__(self, tariff: Tariff) -> None:
        self.tariff, self.image_tokens = tariff, tariff.image_tokens
        self.has_seen_an_image = False
        self.spent: Amount = np.zeros(2)
        self.largest_bound: Amount = np.zeros(2)
        self.charged: set[str] = set()

    def bound(self, request: Request) -> Amount:
        """No tokenizer makes more tokens of a text than it has bytes."""
        texts = [*(turn.text for turn in request.turns), request.start, *request.continuations]
        prompt = sum(len(text.encode(errors="replace")) + _TEMPLATE_TOKENS for text in texts)
        prompt += self.image_tokens * len(request.images)
        return self._amount(Usage(prompt, request.max_tokens + self.tariff.reasoning_tokens))

    def charge(self, request: Request, result: Result) -> None:
        """An endpoint that reports no usage is charged the bound."""
        if request.key in self.charged or (isinstance(result, Failure) and not result.final):
            return
        self.charged.add(request.key)
        self.spent += self._amount(result.usage) if result.usage.prompt_tokens else self.bound(request)
        if request.images:
            self.has_seen_an_image = True
            self.image_tokens = max(self.image_tokens, math.ceil(result.usage.prompt_tokens / len(request.images)))

    def _amount(self, usage: Usage) -> Amount:
        return np.array([usage.prompt_tokens + usage.completion_tokens, self.tariff.money(usage)])


class Purse:
    """Cached replies count at what they first cost, so a resumed run stays under the same cap. Threads share it."""

    def __init__(self, tokens: int | None, money: float | None) -> None:
        self._caps = np.array([tokens or math.inf, money or math.inf])
        self._accounts: list[Account] = []
        self._held: list[Amount] = []
        self._changed = threading.Condition()
        self.kept_calls = 0
        """Room for so many calls of the first account is kept for later, up to half of each cap."""

    def account(self, tariff: Tariff) -> Account:
        self._accounts.append(Account(tariff))
        return self._accounts[-1]

    def _mean_call(self) -> Amount:
        return self._accounts[0].spent / max(1, len(self._accounts[0].charged))

    def _room(self) -> Amount:
        kept = np.minimum(self._caps / 2, self.kept_calls * self._mean_call())
        room: Amount = self._caps - kept - sum(account.spent for account in self._accounts)
        return room

    def calls_left(self) -> float:
        """An estimate, for the first account."""
        with self._changed:
            room, mean = self._room() - self._accounts[0].largest_bound, self._mean_call()
        return max(0.0, min((left / one for left, one in zip(room, mean, strict=True) if one), default=math.inf))

    @contextmanager
    def admitted(self, account: Account, requests: Sequence[Request]) -> Iterator[list[Request]]:
        """The first of the requests that are sure to fit. Charge them before leaving."""
        with self._changed:
            while not (fitting := self._fitting(account, requests))[0]:
                if not self._held:
                    short = _KEYS[int(np.argmax(account.bound(requests[0]) > self._room()))]
                    raise CapReached(f"{short} is used up. Raise it to go on.")
                self._changed.wait()
            self._held.append(fitting[1])
        try:
            yield fitting[0]
        finally:
            with self._changed:
                self._held = [amount for amount in self._held if amount is not fitting[1]]
                self._changed.notify_all()

    def charge(self, account: Account, requests: Sequence[Request], results: Sequence[Result]) -> None:
        with self._changed:
            for request, result in zip(requests, results, strict=True):
                account.charge(request, result)

    def _fitting(self, account: Account, requests: Sequence[Request]) -> tuple[list[Request], Amount]:
        """A model's first image travels alone, since only its reply tells what an image counts for."""
        room, fitting, total = self._room() - sum(self._held), list[Request](), np.zeros(2)
        for request in requests:
            bound = account.bound(request) * (request.key not in account.charged)
            alone = bool(request.images) and not account.has_seen_an_image
            if (bound.any() and (total + bound > room).any()) or (alone and (fitting or self._held)):
                break
            fitting.append(request)
            total += bound
            account.largest_bound = np.maximum(account.largest_bound, bound)
            if alone:
                break
        return fitting, total
