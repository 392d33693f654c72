"""Habits of the C libraries under torch that slow a model, or make its results vary."""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3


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
    """A system without the function does not have the habit either."""
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
