"""Builds and calls `fused.c`, which computes an int8 layer in one call.

In torch a layer is a dozen operations, and on a few tokens they take longer to start than the weights take to read.
"""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

_OPTIONS = (
    "-O3",
    "-mavx2",
    "-mfma",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",  # so that it rounds where the source says
    "-fopenmp",  # so that it runs on torch's threads
    "-nodefaultlibs",  # so that it brings no OpenMP of its own
)


@dataclass(frozen=True, slots=True)
class Build:
    """One of the ways to compile the kernel. A layer's inputs must be a multiple of `block`, its outputs of `panel`."""

    options: tuple[str, ...]
    block: int
    panel: int


AVX2 = Build((), block=32, panel=16)
AVX512 = Build(("-mavx512bw", "-mavx512vl"), block=32, panel=32)
VNNI = Build((*AVX512.options, "-mavx512vnni"), block=32, panel=32)
VNNI_BFLOAT16 = Build((*VNNI.options, "-mavx512bf16"), block=64, panel=32)


def can_build() -> bool:
    return sys.platform == "linux" and bool(torch.cpu.get_capabilities().get("avx2") and shutil.which("gcc"))


@functools.cache
def _compiled(build: Build) -> Callable[..., None]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "fused.so")
        command = ["gcc", *_OPTIONS, *build.options, str(Path(__file__).with_suffix(".c")), "-o", str(library)]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise OSError(f"gcc fails: {built.stderr}")
        product = ctypes.CDLL(str(library)).product
    # The arguments are the layer, its input, its output, the number of rows and the number of threads.
    product.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    product.restype = None
    return product


class _Layer(ctypes.Structure):
    """A layer as `fused.c` declares it."""

    _fields_ = (
        ("inputs", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("rounds_half_up", ctypes.c_int64),
        ("balance", ctypes.c_void_p),
        ("rotation", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("offsets", ctypes.c_void_p),
    )


class FusedProduct:
    """`weights` are int8, and all else is float32. Without VNNI, oneDNN rounds `half_up` and FBGEMM to even."""

    def __init__(
        self,
        build: Build,
        weights: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        balance: Tensor,
        rotation: Tensor,
        half_up: bool,
    ) -> None:
        self._outputs, self._inputs = weights.shape
        if build == VNNI_BFLOAT16:
            rotation = rotation.bfloat16().unflatten(0, (-1, 2)).transpose(1, 2)
        in_fours = weights.contiguous().view(torch.int32)  # the kernel multiplies four channels at a time
        tensors = {
            "balance": balance,
            "rotation": rotation,
            "scales": scales,
            "weights": in_fours.unflatten(0, (-1, build.panel)).transpose(1, 2),
            "offsets": 128 * weights.int().sum(1, dtype=torch.int32),  # its inputs are bytes, with 128 for zero
        }
        if bias is not None:
            tensors["bias"] = bias
        self._kept_alive = {name: tensor.contiguous() for name, tensor in tensors.items()}
        addresses = {name: tensor.data_ptr() for name, tensor in self._kept_alive.items()}
        self._layer = ctypes.pointer(_Layer(self._inputs, self._outputs, half_up, **addresses))
        self._product = _compiled(build)

    def __call__(self, x: Tensor) -> Tensor:
        *rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"The layer takes {self._inputs} channels, and got {inputs}.")
        x = x.float().contiguous()
        y = x.new_empty(*rows, self._outputs)
        self._product(self._layer, x.data_ptr(), y.data_ptr(), x.numel() // inputs, torch.get_num_threads())
        return y
