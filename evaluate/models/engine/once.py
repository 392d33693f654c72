"""What a model loads on first use."""

import gc
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from evaluate.models.engine.runtime import release_threads

T = TypeVar("T")

_LOADING = threading.RLock()
"""One for the process: transformers imports lazily, and changes torch's defaults while it loads weights."""


class Once(Generic[T]):
    """A value that is made once, however many threads ask for it first. After an error, the next call tries again.

    It is no part of its owner's value: all compare equal, and a pickled or deep-copied one is empty.
    """

    def __init__(self) -> None:
        self._value: T | None = None

    def get(self, make: Callable[[], T]) -> T:
        if self._value is None:
            with _LOADING:
                if self._value is None:
                    self._value = _without_collection(make)
                    release_threads()  # another thread may be the one to use it
        return self._value

    def if_made(self) -> T | None:
        return self._value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Once)

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()


def _without_collection(make: Callable[[], T]) -> T:
    """torch and transformers make a million lasting objects on import, and the collector would walk them often."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        return make()
    finally:
        if enabled:
            gc.enable()
