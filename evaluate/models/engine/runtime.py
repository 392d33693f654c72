"""Loading once, and the habits of the C libraries under torch that slow a model or make its results vary."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_OMP_PAUSE_SOFT = 1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
T = TypeVar("T")

_LOADING = threading.RLock()
"""The process loads one thing at a time: transformers imports lazily, and changes torch's defaults while it loads."""


def release_threads() -> None:
    """End the OpenMP threads that the calling thread started. Its next operation starts new ones.

    Each thread that calls torch keeps a team of them. Once all teams together outnumber the cores, idle ones included,
    GNU OpenMP sleeps between any two operations, and a request takes up to twice as long.
    """
    _call("omp_pause_resource_all", _OMP_PAUSE_SOFT)


def keep_freed_memory() -> None:
    """Have glibc keep 128 MB for reuse. Else each layer of an image encoder gets its memory anew from the system."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 * 2**20)
    _call("mallopt", _M_TOP_PAD, 128 * 2**20)


def start_vector_math() -> None:
    """Make the process's first call of MKL's vector math, such as `cos` or `exp`, on one thread.

    If several threads make it at once, one may get a kernel of low accuracy (github.com/pytorch/pytorch/issues/188792).
    The engine would keep that error in a shared prefix, and pass it on to every later reply.
    """
    import torch

    torch.ones(1, dtype=torch.float32, device="cpu").cos()


def _call(name: str, *arguments: int) -> None:
    """Calls a C function if this process has it. A system without the function does not have the habit either."""
    if sys.platform != "linux":
        return
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)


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
    """Pauses the collector, which would often walk the million lasting objects that torch and transformers make."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        return make()
    finally:
        if enabled:
            gc.enable()
