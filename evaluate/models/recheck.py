"""Finds out whether the model behind a name is still the one that gave the stored replies.

Before the replies of an earlier run are used, a few of the greedy requests among them are asked again. Where a fresh
reply differs, the request is asked a third time. If the service only varies, the odd one of the three is as often the
first fresh reply as the stored one. If the model has changed, it is the stored one.
"""

import logging
import math
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Literal

from evaluate.errors import UserError
from evaluate.models.cache import CachedModel
from evaluate.models.health import is_probe
from evaluate.models.protocol import Failure, Reply, Request, Result

log = logging.getLogger(__name__)
_ROUND, _MOST = 8, 32
"""So many replies are compared, and while some differ more of them, up to the second number."""
_SIGNIFICANT = 0.02

Hit = tuple[Request, Result]


@dataclass(slots=True)
class _Evidence:
    """About the replies of one earlier run."""

    tried: set[str] = field(default_factory=set)
    compared: int = 0
    stored_odd: set[str] = field(default_factory=set)
    fresh_odd: int = 0
    names: set[str] = field(default_factory=set)
    settled: bool = False

    def verdict(self) -> Literal["changed", "same", "doubtful"] | None:
        """None while more replies have to be compared."""
        odd, trials = len(self.stored_odd), len(self.stored_odd) + self.fresh_odd
        by_chance = sum(math.comb(trials, count) for count in range(odd, trials + 1)) / 2**trials
        if by_chance < _SIGNIFICANT:
            return "changed"
        if (self.compared >= _ROUND and not odd) or (self.compared >= 2 * _ROUND and odd <= self.fresh_odd):
            return "same"
        return "doubtful" if self.compared >= _MOST else None


class Recheck:
    """`ask` gives fresh results. Only the run's own requests are sent, so no row goes anywhere new."""

    def __init__(self, cache: CachedModel, ask: Callable[[Sequence[Request]], list[Result]], role: str) -> None:
        self._cache, self._ask, self._role = cache, ask, role
        self._lock = threading.Lock()
        self._evidence: dict[str, _Evidence] = defaultdict(_Evidence)
        self._names_now: set[str] = set()
        self._said: set[str] = set()

    def note(self, fresh: Result) -> None:
        """Learns what the endpoint calls its model today."""
        self._names_now |= _names([fresh])

    def before(self, requests: Sequence[Request]) -> None:
        """Retires those stored replies that must not answer the requests."""
        with self._lock:
            by_run: dict[str, list[Hit]] = defaultdict(list)
            for _, request in sorted({request.key: request for request in requests}.items()):  # a hash, so at random
                stored = self._cache.stored(request)
                if stored and stored.run != self._cache.store.run and not self._evidence[stored.run].settled:
                    by_run[stored.run].append((request, stored.result))
            for run, hits in by_run.items():
                self._check(run, hits)

    def _check(self, run: str, hits: list[Hit]) -> None:
        evidence = self._evidence[run]
        evidence.names |= _names([result for _, result in hits])
        greedy = [
            (request, result) for request, result in hits if not request.temperature and isinstance(result, Reply)
        ]
        while not evidence.settled and (untried := [hit for hit in greedy if hit[0].key not in evidence.tried]):
            self._compare(untried[: _ROUND - evidence.compared % _ROUND], evidence)
            self._settle(run, evidence)
        if evidence.settled:
            return
        # Too few could be compared to judge the rest by, so each stands or falls alone.
        stale = [
            request
            for request, result in hits
            if request.key in evidence.stored_odd or self._are_others(_names([result]))
        ]
        self._cache.store.retire(self._cache.prefix + request.key for request in stale)
        if stale:
            self._say_once(logging.WARNING, "Some cached replies are not the %s's of today, and are asked again.")
        elif any(request.key not in evidence.tried for request, _ in hits):
            self._say_once(
                logging.INFO,
                "Some cached replies of the %s are used unchecked, since they were sampled or refused. If its weights "
                "have changed, add refresh=true.",
            )

    def _compare(self, hits: Sequence[Hit], evidence: _Evidence) -> None:
        first = self._ask([request for request, _ in hits])
        evidence.tried |= {request.key for request, _ in hits}
        answered = [(*hit, fresh) for hit, fresh in zip(hits, first, strict=True) if not _is_outage(fresh)]
        if not answered and isinstance(first[0], Failure):
            raise UserError(
                f"The {self._role}'s cached replies cannot be checked ({first[0].message}). Put that right; the same "
                "command resumes the run."
            )
        evidence.compared += sum(not is_probe(request) for request, _, _ in answered)
        self._names_now |= _names(first)
        differing = [(request, stored, fresh) for request, stored, fresh in answered if _distance(stored, fresh)]
        second = self._ask([request for request, _, _ in differing])
        for (request, stored, fresh), again in zip(differing, second, strict=True):
            if _distance(fresh, again) < min(_distance(stored, fresh), _distance(stored, again)):
                evidence.stored_odd.add(request.key)
            elif _distance(stored, again) < min(_distance(stored, fresh), _distance(fresh, again)):
                evidence.fresh_odd += 1

    def _settle(self, run: str, evidence: _Evidence) -> None:
        store, verdict = self._cache.store, evidence.verdict()
        found = f"{len(evidence.stored_odd)} of {evidence.compared} cached replies differ from fresh ones"
        if evidence.compared >= _ROUND and self._are_others(evidence.names):
            verdict, found = "changed", f"it was {min(evidence.names)}, and is {min(self._names_now)}"
        if verdict is None:
            return
        evidence.settled, keys = True, store.keys_of(self._cache.prefix, run)
        if verdict == "changed":
            store.retire(keys)
            log.warning("The %s has changed: %s. Its %d old replies are not used.", self._role, found, len(keys))
        elif verdict == "same":
            store.vouch_for(keys)
            self._say_once(logging.INFO, "Fresh calls show no change in the %s, so its cached replies are used.")
        else:
            log.warning(
                "The %s may have changed: %s, which a service that varies can cause too. The cache is used; to ask "
                "everything again, add refresh=true.",
                *(self._role, found),
            )

    def _are_others(self, names: set[str]) -> bool:
        """A name that varies from call to call, as behind a router, shows nothing."""
        return len(names) == len(self._names_now) == 1 and names != self._names_now

    def _say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message, self._role)


def _names(results: Sequence[Result]) -> set[str]:
    """Without the fingerprints, which change while the weights stay."""
    names = {result.served_by.partition(" ")[0] for result in results if isinstance(result, Reply)}
    return {name for name in names if name and not name.startswith("fp")}


def _is_outage(result: Result) -> bool:
    return isinstance(result, Failure) and result.retryable


def _distance(one: Result, other: Result) -> float:
    """From 0, for the same words, to 1."""
    first, second = sorted([_words(one), _words(other)])
    return 1 - SequenceMatcher(None, first, second, autojunk=False).ratio()


def _words(result: Result) -> list[str]:
    if isinstance(result, Failure):
        return [f"<{result.kind}>"]
    if result.scores:
        return [f"<option {result.scores.index(max(result.scores))}>"]
    return re.findall(r"\w+", result.text.casefold())[:400]
