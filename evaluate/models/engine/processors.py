"""Loads a model's processor for still images, and sets how it tiles them."""

import math
from typing import Any

import transformers
from transformers.models.auto.processing_auto import processor_class_from_name

_NO_VIDEO = "none"
"""Stands in for the video processor, which needs torchvision and is never called."""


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
