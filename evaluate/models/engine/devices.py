"""Chooses the device, and never passes over a GPU in silence."""

import functools
import logging
import os
import re
import shutil
import subprocess

import torch

from evaluate.errors import UserError
from evaluate.models.engine.settings import Precision

log = logging.getLogger(__name__)
_REMEDY = "Install the build of torch that pytorch.org gives for your GPU and driver"


def pick_device(wanted: str) -> str:
    """The device for a `device` setting. One that is named and cannot be used raises `UserError`."""
    kind, _, number = wanted.partition(":")
    if kind == "auto":
        return _best_device()
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("device=mps: torch finds no such device here. Use device=auto.")
    if kind == "cuda":
        index, count = int(number or 0), torch.cuda.device_count()
        if torch.cuda.is_available() and index >= count:
            known = ", ".join(f"cuda:{one}" for one in range(count))
            raise UserError(f"device={wanted}: torch finds only {known} here. Use one of those, or device=auto.")
        if obstacle := _cuda_obstacle(index):
            raise UserError(f"device={wanted}: {obstacle}. {_REMEDY}, or use device=auto.")
    return wanted


def pick_float(device: str) -> Precision:
    """The fastest floating-point type. Without hardware support, bfloat16 is slower than float32."""
    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "mps":
        return "float16"
    cpu = torch.cpu.get_capabilities()
    return "bfloat16" if cpu.get("avx512_bf16") or cpu.get("amx_bf16") else "float32"


def _best_device() -> str:
    obstacle = _cuda_obstacle(0)
    if not obstacle:
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    if torch.cuda.is_available() or _has_nvidia_gpu():
        _warn_of_unused_gpu(obstacle)
    return "cpu"


def _cuda_obstacle(index: int) -> str | None:
    """Why torch cannot compute on this GPU, if it cannot."""
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"{build} was built without CUDA"
        return f"{build} finds no GPU with a driver for its CUDA {torch.version.cuda}"
    if torch.version.cuda is None:  # ROCm, whose architectures have no order
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, built_major, built_minor in built:
        # Machine code (sm) runs within its generation. PTX (compute) runs on every later GPU too.
        if (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major):
            return None
    return f"{build} has no kernels for a GPU of compute capability {major}.{minor}" if built else None


def _has_nvidia_gpu() -> bool:
    """Whether the driver lists a GPU, and the user has not hidden it."""
    program = shutil.which("nvidia-smi")
    if not program or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        listed = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=20, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        log.warning("nvidia-smi could not say whether this machine has a GPU (%s).", error)
        return False
    return "GPU 0" in listed or "version mismatch" in listed


@functools.cache
def _warn_of_unused_gpu(obstacle: str) -> None:
    log.warning(
        "This machine has a GPU, but the model runs on the CPU, many times slower: %s. %s, or set device=cpu.",
        *(obstacle, _REMEDY),
    )
