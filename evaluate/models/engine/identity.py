"""Settles which weights, device and precision a local model will use, without loading it."""

import functools
import json
import logging
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.engine.int8 import expects_products, has_int8, has_products, int8_arithmetic, int8_kernel
from evaluate.models.engine.settings import LocalSettings, Precision
from evaluate.models.protocol import Abilities, ModelInfo, Tariff

TESTED = {
    "gemma3": {"gemma3_text"},
    "idefics3": {"llama"},
    "internvl": {"qwen2", "qwen3"},
    "llama": {"llama"},
    "llava": {"llama"},
    "llava_onevision": {"qwen2"},
    "qwen2_5_vl": {"qwen2_5_vl_text"},
    "qwen2_vl": {"qwen2_vl_text"},
    "qwen3_vl": {"qwen3_vl_text"},
    "smolvlm": {"llama"},
}
"""The tests hold these families, with these decoders, to `generate`. Any other is examined when it loads."""

OWN_IMAGE_SIZE = {"gemma3", "idefics3", "llava", "smolvlm"}
"""These scale every image to a size of their own, so a large photo costs no more than a small one."""

TWO_WAY_IMAGES = {"gemma3"}
"""The tokens of an image attend to the later tokens of that image too."""

TILES_SINGLE_IMAGES = {"llava_onevision"}
"""An image is encoded in one way when it is alone in its prompt, and in another among several."""

OVERFLOWS_FLOAT16 = {"gemma3", "gemma3_text", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"}
"""Their activations can pass the largest float16."""
log = logging.getLogger(__name__)
_REMEDY = "Install the build of torch that pytorch.org gives for your GPU and driver"
ENGINE_VERSION = 2
"""Part of every cache key. Raise it with any change to the engine that can change a reply."""
_SAME_SINCE = {"idefics3": 1, "llava": 1, "llama": 1}
"""Families whose replies are still those of an earlier version, so that their cached replies stay in use."""
DEFAULT_IMAGE_SIZE = 1024
_ROTATION_WIDTH = 64
"""int8 pads a layer whose width is no multiple of this."""
_SMALL_PARAMETERS = 2.5e9
"""A decoder with fewer parameters does not follow a long prompt."""


def pick_device(wanted: str) -> str:
    """Returns the device for a `device` setting. One that is named and cannot be used raises `UserError`."""
    kind, _, number = wanted.partition(":")
    if kind == "auto":
        return _best_device()
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("device=mps: torch finds no such device here. Use device=auto.")
    if kind == "cuda":
        index = int(number or 0)
        count = torch.cuda.device_count()
        if torch.cuda.is_available() and index >= count:
            known = ", ".join(f"cuda:{one}" for one in range(count))
            raise UserError(f"device={wanted}: torch finds only {known} here. Use one of those, or device=auto.")
        if obstacle := _cuda_obstacle(index):
            raise UserError(f"device={wanted}: {obstacle}. {_REMEDY}, or use device=auto.")
    return wanted


def pick_float(device: str) -> Precision:
    """Returns the fastest floating-point type. Without hardware support, bfloat16 is slower than float32."""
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
    """Says why torch cannot compute on this GPU, or returns None if it can."""
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"{build} was built without CUDA"
        return f"{build} finds no GPU with a driver for its CUDA {torch.version.cuda}"
    if torch.version.cuda is None:  # ROCm, whose architectures have no order
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not built:
        return None
    for kind, built_major, built_minor in built:
        is_old_enough = (int(built_major), int(built_minor)) <= (major, minor)
        # Machine code (sm) runs within its generation. PTX (compute) runs on every later GPU too.
        if is_old_enough and (kind == "compute" or int(built_major) == major):
            return None
    return f"{build} has no kernels for a GPU of compute capability {major}.{minor}"


def _has_nvidia_gpu() -> bool:
    """Tells whether the driver lists a GPU, and the user has not hidden it."""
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
        obstacle,
        _REMEDY,
    )


def describe(model: LocalSettings) -> ModelInfo:
    config_file, revision = _locate(model.name, model.revision)
    config = json.loads(config_file.read_text())
    sees = any(key.startswith(("vision", "image_token")) for key in config)
    identity = _identity(model, config, revision, sees)
    return ModelInfo(
        identity,
        Abilities(images=sees, logprob=True, start=True, continuations=True, features=sees),
        always_logprob=True,
        small=_is_small(config.get("text_config") or config),
        tariff=Tariff(reasoning_tokens=identity.get("reasoning_tokens", 0)),
    )


def _identity(model: LocalSettings, config: dict[str, Any], revision: str, sees: bool) -> dict[str, Any]:
    """A key joins the identity only where it has an effect, so that a new setting keeps older caches usable."""
    family = config.get("model_type", "")
    device = pick_device(model.device)
    precision = _pick_precision(model.precision, device, family)
    identity: dict[str, Any] = {
        "kind": "hf",
        "name": model.name,
        "revision": revision,
        "precision": precision,
        "device": device.partition(":")[0],
        "image_splitting": model.image_splitting,
        "engine": _SAME_SINCE.get(family, ENGINE_VERSION),
    }
    if sees and (model.image_size or family not in OWN_IMAGE_SIZE):
        identity["image_size"] = model.image_size or DEFAULT_IMAGE_SIZE
    if model.thinking:
        identity |= {"thinking": True, "reasoning_tokens": model.reasoning_tokens}
    if device == "cpu":
        identity |= _arithmetic(precision)
    if precision == "int8" and _has_odd_widths(config):
        identity["padded"] = True  # older caches have these widths without a rotation
    if model.adapter:
        files = sorted(model.adapter.glob("adapter_*"))
        identity["adapter"] = digest([digest(file.read_bytes()) for file in files])
    return identity


def _has_odd_widths(config: dict[str, Any]) -> bool:
    parts = [config, config.get("text_config") or {}, config.get("vision_config") or {}]
    widths = [part.get(key, 0) for part in parts for key in ("hidden_size", "intermediate_size")]
    return any(width % _ROTATION_WIDTH != 0 for width in widths)


def _pick_precision(wanted: str, device: str, family: str) -> str:
    if wanted == "int8" and device != "cpu":
        raise UserError(f"precision=int8 runs on the CPU only, not on {device}. Use precision=auto or device=cpu.")
    if wanted == "int8" and not has_int8():
        log.warning("precision=int8: no int8 kernel works in this torch. Using %s.", pick_float(device))
        return pick_float(device)
    if wanted != "auto":
        return wanted
    if device == "cpu" and int8_kernel():
        return "int8"
    fastest = pick_float(device)
    return "float32" if fastest == "float16" and family in OVERFLOWS_FLOAT16 else fastest


def _arithmetic(precision: str) -> dict[str, Any]:
    """Returns the keys of the identity for all that changes the rounding on a CPU."""
    if precision == "int8":
        kernel = int8_kernel()
        arithmetic = int8_arithmetic()
        if kernel == "avx2" and arithmetic == "rotation by 32":  # the only arithmetic that `avx2` alone has stood for
            return {"kernel": kernel}
        return {"kernel": kernel, "arithmetic": arithmetic}
    if precision != "float16" and expects_products(precision) and not has_products(precision):
        return {"arithmetic": "without oneDNN"}
    return {}


def _is_small(text_config: dict[str, Any]) -> bool:
    """A decoder layer has about 12 matrices of its width squared. Configs leave out the sizes of a 7B model."""
    layers = text_config.get("num_hidden_layers", 32)
    width = text_config.get("hidden_size", 4096)
    return bool(12 * layers * width**2 < _SMALL_PARAMETERS)


def _locate(name: str, revision: str | None) -> tuple[Path, str]:
    """Returns the model's config file, and a value that changes whenever its weights do."""
    folder = Path(name)
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise UserError(f"{name} has no config.json. Give a folder that save_pretrained wrote.")
        files = sorted(file for file in folder.iterdir() if file.is_file())
        listing = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return folder / "config.json", digest(listing)
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        file = Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json", revision=revision))
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"Model {name} is neither a folder nor to be had from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check its name and revision, your network and HF_TOKEN."
        ) from None
    return file, file.parent.name  # the hub's cache names the folder after the commit
