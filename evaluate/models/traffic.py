"""The requests on their way to one endpoint: how many at once, and how long one waits before it tries again."""

import email.utils
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_LONGEST_WAIT = 300
_SECONDS_BETWEEN_NOTICES = 30


class Traffic:
    """What an endpoint's threads share within one process. A copy or a pickle starts afresh, without the client."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.client: Any = None
        self.client_is_given = False
        self._in_flight = 0
        self._next_notice = 0.0

    @contextmanager
    def slot(self, limit: int) -> Iterator[None]:
        """Blocks while `limit` requests are in flight."""
        with self.lock:
            self.lock.wait_for(lambda: self._in_flight < limit)
            self._in_flight += 1
        try:
            yield
        finally:
            with self.lock:
                self._in_flight -= 1
                self.lock.notify()

    def may_show_wait(self) -> bool:
        """A rate limit holds up many requests at once, and one notice stands for them all."""
        with self.lock:
            if time.monotonic() < self._next_notice:
                return False
            self._next_notice = time.monotonic() + _SECONDS_BETWEEN_NOTICES
            return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Traffic, ()


def seconds_to_wait(attempt: int, headers: Mapping[str, str], message: str) -> float:
    """What the service asks for, in a header or in its message. Otherwise a back-off that doubles."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if headers.get(name, "").replace(".", "", 1).isdecimal():
            return min(float(headers[name]) * unit, _LONGEST_WAIT)
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        return min(max(0, email.utils.mktime_tz(date) - time.time()), _LONGEST_WAIT)
    if asked := re.search(r"(?:retryDelay\W+|(?:retry|try again) (?:in|after) )(\d+(?:\.\d+)?) ?s", message):
        return min(float(asked[1]), _LONGEST_WAIT)
    return min(30.0, 2.0**attempt) * random.uniform(0.25, 0.75)
