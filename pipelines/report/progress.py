"""Shows a run's stage, how far it has come, and how long it is likely to go on."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from evaluate.errors import UserError
from pipelines.report.terminal import status_line

_LEAST_TIMED = 150
"""So many must have been computed, or a tenth of all, before their pace is worth telling."""
_OVERRUN = 0.03
"""What is taken to be left, as a share of what is done, once a run has passed its estimate."""


@dataclass(frozen=True, slots=True)
class Count:
    done: float
    """A request in the middle of its batch counts in part."""
    cached: int = 0
    """How many of those took no time."""
    waiting_for: str = ""
    """The role of another model, while that one alone is at work."""
    done_by_other: float = 0.0


@dataclass(slots=True)
class Progress:
    count: Callable[[], Count]
    likely: float
    """What the count will probably come to."""
    unit: str
    stage: str
    _done: float = 0.0
    _last_seen: float | None = None
    _taught: float = 0.0
    """The seconds spent waiting for the teacher. It gets few calls, so they say nothing of the pace to come."""
    _history: list[tuple[float, float]] = field(default_factory=list)
    """From when something was first computed: times, and how much had been computed by each."""

    def enter(self, stage: str, likely_left: float) -> None:
        """`likely_left` is for this stage and all later ones."""
        self.stage, self.likely = stage, self.count().done + likely_left

    def advance(self, now: float) -> tuple[str, float]:
        """The line to show, and the share that is done."""
        count = self.count()
        self._done = max(self._done, count.done)
        if count.waiting_for == "teacher" and self._last_seen is not None:
            self._taught += now - self._last_seen
        self._last_seen = now
        if (computed := self._done - count.cached) and count.waiting_for != "teacher":
            self._history.append((now - self._taught, computed))
        total = max(self.likely, (1 + _OVERRUN) * self._done, 1)
        line = f"{self.stage}: {int(self._done):,} of about {round(total):,} {self.unit}"
        if computed >= min(_LEAST_TIMED, total / 10) and (pace := self._seconds_for_each()):
            line += f", {_duration((total - self._done) * pace)} left"
        if count.waiting_for:
            line += f"; waiting for the {count.waiting_for}, at its call {int(count.done_by_other) + 1:,}"
        elif not self._done:
            line += "; waiting for the model to start"
        return line, self._done / total

    def _seconds_for_each(self) -> float | None:
        """Over the later half of the time. The start is slow, since models load and every photo is new."""
        if not self._history:
            return None
        (then, before), (now, computed) = self._history[(len(self._history) - 1) // 2], self._history[-1]
        return (now - then) / (computed - before) if computed > before else None


def _duration(seconds: float) -> str:
    """No more exact than the estimate is."""
    if seconds <= 90:
        return f"about {10 * max(1, math.ceil(seconds / 10))} s"
    if seconds <= 5400:
        return f"about {round(seconds / 60)} min"
    return f"about {seconds / 3600:.1f} h"


@contextmanager
def showing_progress(count: Callable[[], Count], likely: int, unit: str, stage: str) -> Iterator[Progress]:
    """`count` is called every second, from another thread, and once more at the end."""
    progress, finished = Progress(count, likely, unit, stage), threading.Event()

    def follow(show: Callable[[str, float], None]) -> None:
        with suppress(UserError):  # a worker has died, which the run itself reports
            while not finished.wait(1):
                show(*progress.advance(time.monotonic()))
            count()

    with status_line() as show:
        follower = threading.Thread(target=follow, args=[show], daemon=True)
        follower.start()
        try:
            yield progress
        finally:
            finished.set()
            follower.join(5)
