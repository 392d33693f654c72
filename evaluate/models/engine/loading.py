"""Loads a local model's weights and processor."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from transformers.models.auto.processing_auto import processor_class_from_name

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.engine.decoder import token_bytes
from evaluate.models.engine.engine import Engine
from evaluate.models.engine.identity import pick_device
from evaluate.models.engine.kernels import speed_up
from evaluate.models.engine.runtime import keep_freed_memory, start_vector_math
from evaluate.models.engine.settings import LocalSettings
from evaluate.models.protocol import ModelInfo

_NO_VIDEO = "none"
"""Stands in for the video processor, which needs torchvision and is never called."""
_LEAST_TOKENS = 4096
"""By default there is memory for at least so many tokens, so that a rewriter's examples and a few images fit."""
_LEAST_BYTES = int(1.5 * 2**30)


def load_processor(name: str, config: Any, **options: Any) -> Any:
    """Loads a processor that reads images with Pillow, so that installing torchvision changes no reply."""
    stated = transformers.ProcessorMixin.get_processor_dict(name, **options)[0].get("processor_class")
    kind = processor_class_from_name(stated) if stated else transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is not None and kind.__name__ == "SmolVLMProcessor":
        # It is Idefics3's with prompts for videos added, and does not start without num2words for those.
        return transformers.Idefics3Processor.from_pretrained(name, backend="pil", **options)
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(name, backend="pil", **options)
    return _for_stills(kind).from_pretrained(name, backend="pil", video_processor=_NO_VIDEO, **options)


def _for_stills(kind: Any) -> Any:
    """Makes a subclass of a processor that accepts anything as its video processor."""

    def check(self: Any, argument_name: str, argument: Any) -> None:
        if argument_name != "video_processor":
            kind.check_argument_for_proper_class(self, argument_name, argument)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})


def set_tiling(processor: Any, config: Any, splitting: bool, image_size: int | None) -> None:
    """Tells the processor how to cut images into tiles.

    Some processors scale an image up to fill their tiles, so scaling it down beforehand would save nothing.
    """
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):
        images.do_image_splitting = splitting
    if config.model_type in ("idefics3", "smolvlm") and image_size:
        images.size = {"longest_edge": min(images.size["longest_edge"], image_size)}
    if config.model_type == "internvl":
        if not splitting:
            images.max_patches = 1
        elif image_size:
            images.max_patches = min(images.max_patches, math.ceil(image_size / images.size["height"]) ** 2)
    if config.model_type == "llava_onevision" and not splitting:
        smallest_grid = [min(images.image_grid_pinpoints)]
        images.image_grid_pinpoints = smallest_grid
        config.image_grid_pinpoints = smallest_grid


def load_weights(spec: LocalSettings, info: ModelInfo, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """Returns the plain transformers model, on its device, and its processor or tokenizer."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    disable_progress_bars()
    start_vector_math()
    options = _loading_options(spec.name, info)
    processor: Any
    try:
        if info.abilities.images:
            config = transformers.AutoConfig.from_pretrained(spec.name, **options)
            processor = load_processor(spec.name, config, **options)
            model = transformers.AutoModelForImageTextToText.from_pretrained(spec.name, dtype=dtype, **options)
            set_tiling(processor, model.config, spec.image_splitting, info.identity.get("image_size"))
        else:
            processor = transformers.AutoTokenizer.from_pretrained(spec.name, **options)
            model = transformers.AutoModelForCausalLM.from_pretrained(spec.name, dtype=dtype, **options)
    except (OSError, ValueError, ImportError) as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{spec.name} needs code from its repository, which Visual-O1 does not run. Choose its version for "
                "transformers, whose name often ends in -hf, or serve it and use student=vllm."
            ) from None
        raise UserError(f"transformers cannot load {spec.name} as a chat model: {str(error).strip()}") from None
    if not processor.chat_template:
        raise UserError(f"{spec.name} has no chat template. Choose the model's instruction-tuned version.")
    return model.to(pick_device(spec.device)).eval(), processor


def _loading_options(name: str, info: ModelInfo) -> dict[str, Any]:
    """Returns the options for `from_pretrained`. They pin the revision, and let no repository's own code run."""
    if Path(name).is_dir():
        return {"trust_remote_code": False}
    revision = info.identity["revision"]
    # The weights are fetched last, so with them here the hub need not be asked about each file.
    is_fetched = isinstance(try_to_load_from_cache(name, "model.safetensors", revision=revision), str)
    return {"trust_remote_code": False, "revision": revision, "local_files_only": is_fetched}


def _with_adapter(model: Any, spec: LocalSettings) -> tuple[Any, bool]:
    """Merges the adapter into the model. Returns the result, and whether it encodes images as the plain model does."""
    from peft import PeftModel

    try:
        adapted = PeftModel.from_pretrained(model, str(spec.adapter))
        leaves_images_alone = _leaves_images_alone(adapted)
        return adapted.merge_and_unload(), leaves_images_alone
    except (RuntimeError, ValueError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"The adapter does not fit {spec.name} ({cause}). Use the student it was trained on.") from None


def _leaves_images_alone(adapted: Any) -> bool:
    """Tells whether all of an adapter's weights are in the language model."""
    from peft import get_peft_model_state_dict

    decoder = adapted.get_base_model().get_decoder()
    prefix = next(name for name, module in adapted.named_modules() if module is decoder)
    return all(name.startswith(f"{prefix}.") for name in get_peft_model_state_dict(adapted))


def _loaded_type(precision: str, has_adapter: bool) -> str:
    """int8 starts from the stored type, so that no float32 copy of the whole model is held, unless to merge into."""
    if precision != "int8":
        return precision
    return "float32" if has_adapter else "auto"


def _memory_bytes(model: Any, memory_gb: float | None) -> int:
    """Says how much memory the keys and values get."""
    if memory_gb:
        return int(memory_gb * 2**30)
    if model.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(model.device)
        return free_bytes // 2
    try:
        return max(_LEAST_BYTES, _LEAST_TOKENS * token_bytes(model))
    except AttributeError:  # an architecture without these sizes does not take the fast path
        return _LEAST_BYTES


def load_engine(spec: LocalSettings, info: ModelInfo) -> Engine:
    identity = info.identity
    precision = identity["precision"]
    model, processor = load_weights(spec, info, _loaded_type(precision, has_adapter=bool(spec.adapter)))
    encoder_identity = dict(identity)
    if spec.adapter:
        model, leaves_images_alone = _with_adapter(model, spec)
        if leaves_images_alone:  # so it shares the plain model's encoded images
            encoder_identity.pop("adapter", None)
    if model.device.type == "cpu":
        speed_up(model, precision)
        keep_freed_memory()
    feature_folder = spec.cache_dir / "images" / digest(encoder_identity)[:24] if spec.cache_dir else None
    return Engine(
        model,
        processor,
        _memory_bytes(model, spec.memory_gb),
        feature_folder,
        exact=precision == "float32",
        image_size=identity.get("image_size"),
        reasoning_tokens=identity.get("reasoning_tokens", 0),
    )
