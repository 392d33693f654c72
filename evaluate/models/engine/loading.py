"""Loads a local model's weights and processor."""

import math
from contextlib import suppress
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
"""A rewriter's examples and a few images fit."""


def load_processor(name: str, config: Any, **options: Any) -> Any:
    """Images always go through Pillow, so that installing torchvision changes no reply."""
    stated = transformers.ProcessorMixin.get_processor_dict(name, **options)[0].get("processor_class")
    kind = processor_class_from_name(stated) if stated else transformers.PROCESSOR_MAPPING.get(type(config), None)
    if kind is not None and kind.__name__ == "SmolVLMProcessor":
        # It is Idefics3's with prompts for videos added, and does not start without num2words for those.
        return transformers.Idefics3Processor.from_pretrained(name, backend="pil", **options)
    if kind is None or "video_processor" not in kind.get_attributes():
        return transformers.AutoProcessor.from_pretrained(name, backend="pil", **options)

    def check(self: Any, argument_name: str, argument: Any) -> None:
        if argument_name != "video_processor":
            kind.check_argument_for_proper_class(self, argument_name, argument)

    for_stills: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check})
    return for_stills.from_pretrained(name, backend="pil", video_processor=_NO_VIDEO, **options)


def set_tiling(processor: Any, config: Any, splitting: bool, image_size: int | None) -> None:
    """Some processors scale an image up to fill their tiles, so scaling it down beforehand would save nothing."""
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
        images.image_grid_pinpoints = config.image_grid_pinpoints = [min(images.image_grid_pinpoints)]


def load_weights(spec: LocalSettings, info: ModelInfo, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The plain transformers model, on its device, and its processor or tokenizer. No repository's own code runs."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    disable_progress_bars()
    start_vector_math()
    options: dict[str, Any] = {"trust_remote_code": False}
    if not Path(spec.name).is_dir():
        revision = info.identity["revision"]
        # The weights are fetched last, so with them here the hub need not be asked about each file.
        fetched = isinstance(try_to_load_from_cache(spec.name, "model.safetensors", revision=revision), str)
        options |= {"revision": revision, "local_files_only": fetched}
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


def _leaves_images_alone(adapted: Any) -> bool:
    """Whether all of an adapter's weights are in the language model."""
    from peft import get_peft_model_state_dict

    decoder = adapted.get_base_model().get_decoder()
    prefix = next(name for name, module in adapted.named_modules() if module is decoder)
    return all(name.startswith(f"{prefix}.") for name in get_peft_model_state_dict(adapted))


def load_engine(spec: LocalSettings, info: ModelInfo) -> Engine:
    identity = info.identity
    precision = identity["precision"]
    # int8 starts from the stored type, so that no float32 copy of the whole model is ever held.
    stored = "float32" if spec.adapter else "auto"
    model, processor = load_weights(spec, info, stored if precision == "int8" else precision)
    encoder = identity
    if spec.adapter:
        from peft import PeftModel

        try:
            adapted = PeftModel.from_pretrained(model, str(spec.adapter))
            if _leaves_images_alone(adapted):  # so it shares the plain model's encoded images
                encoder = {key: value for key, value in identity.items() if key != "adapter"}
            model = adapted.merge_and_unload()
        except (RuntimeError, ValueError, OSError) as error:
            cause = str(error).strip().splitlines()[0]
            raise UserError(
                f"The adapter does not fit {spec.name} ({cause}). Use the student it was trained on."
            ) from None
    if model.device.type == "cpu":
        speed_up(model, precision)
        keep_freed_memory()
    memory = 1.5 * 2**30
    with suppress(AttributeError):  # an architecture without these sizes does not take the fast path
        memory = max(memory, _LEAST_TOKENS * token_bytes(model))
    if spec.memory_gb:
        memory = spec.memory_gb * 2**30
    elif model.device.type == "cuda":
        memory = torch.cuda.mem_get_info(model.device)[0] / 2
    features = spec.cache_dir / "images" / digest(encoder)[:24] if spec.cache_dir else None
    return Engine(
        model,
        processor,
        int(memory),
        features,
        exact=precision == "float32",
        image_size=identity.get("image_size"),
        reasoning_tokens=identity.get("reasoning_tokens", 0),
    )
