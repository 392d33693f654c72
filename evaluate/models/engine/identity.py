"""Settles which weights, device and precision a local model will use, without loading it."""

import json
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.engine import families
from evaluate.models.engine.devices import pick_device, pick_float
from evaluate.models.engine.int8 import has_int8, int8_arithmetic, int8_kernel
from evaluate.models.engine.products import expects_products, has_products
from evaluate.models.engine.settings import LocalSettings
from evaluate.models.protocol import Abilities, ModelInfo, Tariff

log = logging.getLogger(__name__)

ENGINE_VERSION = 2
"""Part of every cache key. Raise it with any change to the engine that can change a reply."""
_SAME_SINCE = {"idefics3": 1, "llava": 1, "llama": 1}
"""Families whose replies are still those of an earlier version, so that their cached replies stay in use."""
DEFAULT_IMAGE_SIZE = 1024


def describe(model: LocalSettings) -> ModelInfo:
    """A key joins the identity only where it has an effect, so that a new setting keeps older caches usable."""
    config_file, revision = _locate(model.name, model.revision)
    config = json.loads(config_file.read_text())
    family = config.get("model_type", "")
    sees = any(key.startswith(("vision", "image_token")) for key in config)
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
    if sees and (model.image_size or family not in families.OWN_IMAGE_SIZE):
        identity["image_size"] = model.image_size or DEFAULT_IMAGE_SIZE
    if model.thinking:
        identity |= {"thinking": True, "reasoning_tokens": model.reasoning_tokens}
    if device == "cpu":
        identity |= _arithmetic(precision)
    parts = [config, config.get("text_config") or {}, config.get("vision_config") or {}]
    if precision == "int8" and any(
        part.get(key, 0) % 64 for part in parts for key in ("hidden_size", "intermediate_size")
    ):
        identity["padded"] = True  # older caches have these widths without a rotation
    if model.adapter:
        identity["adapter"] = digest([digest(file.read_bytes()) for file in sorted(model.adapter.glob("adapter_*"))])
    return ModelInfo(
        identity,
        Abilities(images=sees, logprob=True, start=True, continuations=True),
        always_logprob=True,
        small=_is_small(config.get("text_config") or config),
        tariff=Tariff(reasoning_tokens=identity.get("reasoning_tokens", 0)),
    )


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
    return "float32" if fastest == "float16" and family in families.OVERFLOWS_FLOAT16 else fastest


def _arithmetic(precision: str) -> dict[str, Any]:
    """What changes the rounding on a CPU."""
    if precision == "int8":
        kernel, arithmetic = int8_kernel(), int8_arithmetic()
        if (kernel, arithmetic) == ("avx2", "rotation by 32"):  # the only arithmetic that `avx2` alone has stood for
            return {"kernel": kernel}
        return {"kernel": kernel, "arithmetic": arithmetic}
    if precision != "float16" and expects_products(precision) and not has_products(precision):
        return {"arithmetic": "without oneDNN"}
    return {}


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
