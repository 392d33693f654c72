"""Settles which weights, device and precision a local model will use, without loading it."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.engine.int8 import int8_kernel
from evaluate.models.local import LocalModel, Precision
from evaluate.models.protocol import Abilities, ModelInfo

ENGINE_VERSION = 1
"""Part of every cache key. Raise it with any change to the engine that can change a reply."""


def pick_device(wanted: str) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(kind for kind, found in present.items() if found)
    if not present[wanted.partition(":")[0]]:
        raise UserError(f"device={wanted}: torch finds no such device here. Use device=auto.")
    return wanted


def pick_float(device: str) -> Precision:
    """The fastest floating-point type. Without hardware support, bfloat16 is slower than float32."""
    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "mps":
        return "float16"
    cpu = torch.cpu.get_capabilities()
    return "bfloat16" if cpu.get("avx512_bf16") or cpu.get("amx_bf16") else "float32"


def pick_precision(wanted: str, device: str) -> str:
    if wanted == "int8" and device != "cpu":
        raise UserError(f"precision=int8 runs on the CPU only, not on {device}. Use precision=auto or device=cpu.")
    if wanted != "auto":
        return wanted
    return "int8" if device == "cpu" and int8_kernel() else pick_float(device)


def describe(model: LocalModel) -> ModelInfo:
    config_file, revision = _locate(model.name, model.revision)
    device = pick_device(model.device)
    identity: dict[str, Any] = {
        "kind": "hf",
        "name": model.name,
        "revision": revision,
        "precision": pick_precision(model.precision, device),
        "device": device.partition(":")[0],
        "image_splitting": model.image_splitting,
        "engine": ENGINE_VERSION,
    }
    if identity["precision"] == "int8":
        identity["kernel"] = int8_kernel()
    if model.adapter:
        identity["adapter"] = digest([digest(file.read_bytes()) for file in sorted(model.adapter.glob("adapter_*"))])
    config = json.loads(config_file.read_text())
    sees = any(key.startswith(("vision", "image_token")) for key in config)
    abilities = Abilities(images=sees, logprob=True, start=True, continuations=True)
    return ModelInfo(identity, abilities, always_logprob=True, small=_is_small(config.get("text_config") or config))


def _is_small(text: dict[str, Any]) -> bool:
    """A decoder layer has about 12 matrices of its width squared. Configs leave out the sizes of a 7B model."""
    return bool(12 * text.get("num_hidden_layers", 32) * text.get("hidden_size", 4096) ** 2 < 2.5e9)


def _locate(name: str, revision: str | None) -> tuple[Path, str]:
    """The model's config file, and a value that changes whenever its weights do."""
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise UserError(f"{name} has no config.json. Give a folder that save_pretrained wrote.")
        files = sorted(file for file in Path(name).iterdir() if file.is_file())
        return Path(name) / "config.json", digest([(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        file = Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json", revision=revision))
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"Model {name} is neither a folder nor to be had from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check its name and revision, your network and HF_TOKEN."
        ) from None
    return file, file.parent.name
