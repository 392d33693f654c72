"""Runs DETR and SAM."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub.utils import disable_progress_bars
from PIL import Image

from evaluate.errors import UserError
from evaluate.models.engine.identity import pick_device
from evaluate.models.engine.runtime import start_vector_math
from evaluate.tasks.ris.masks import Mask

_MOST_BOXES = 24
_SAME = 0.85
"""Masks that overlap more than this are one region."""
_WORKING_SIDE = 1024


class DetrAndSam:
    def __init__(self, detector: str, refiner: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        disable_progress_bars()
        start_vector_math()
        self._device = pick_device(device)
        try:
            self._detector = _load_detector(detector).to(self._device).eval()
            self._detector_images = transformers.AutoImageProcessor.from_pretrained(detector, backend="pil")
            self._sam = transformers.SamModel.from_pretrained(refiner).to(self._device).eval()
            self._sam_images = transformers.SamProcessor.from_pretrained(refiner, backend="pil")
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"task.proposer: {detector} or {refiner} cannot be loaded ({error}). Check both.") from None

    @torch.inference_mode()
    def masks(self, photo: Image.Image, threshold: float) -> list[Mask]:
        image = photo.copy()
        image.thumbnail((_WORKING_SIDE, _WORKING_SIDE))
        boxes = self._boxes(image, threshold)
        if not boxes:
            return []
        kept: list[Mask] = []
        for mask in self._refined(image, boxes):
            if mask.any() and not any(_are_the_same(mask, other) for other in kept):
                kept.append(mask)
        return [np.asarray(Image.fromarray(mask).resize(photo.size, Image.Resampling.NEAREST)) for mask in kept]

    def _boxes(self, image: Image.Image, threshold: float) -> Any:
        """Returns the detector's boxes as lists, the surest first."""
        outputs = self._detector(**self._detector_images(image, return_tensors="pt").to(self._device))
        (found,) = self._detector_images.post_process_object_detection(outputs, threshold, [image.size[::-1]])
        surest = found["scores"].argsort(descending=True)[:_MOST_BOXES]
        return found["boxes"][surest].tolist()

    def _refined(self, image: Image.Image, boxes: list[list[float]]) -> list[Mask]:
        inputs = self._sam_images(image, input_boxes=[boxes], return_tensors="pt")
        pixels = inputs["pixel_values"].float().to(self._device)
        prompts = inputs["input_boxes"].float().to(self._device)
        coarse = self._sam(pixel_values=pixels, input_boxes=prompts, multimask_output=False).pred_masks.cpu()
        (fine,) = self._sam_images.post_process_masks(coarse, inputs["original_sizes"], inputs["reshaped_input_sizes"])
        return list(fine[:, 0].numpy())


def _are_the_same(one: Mask, other: Mask) -> bool:
    return bool((one & other).sum() > _SAME * (one | other).sum())


def _load_detector(name: str) -> Any:
    """DETR's checkpoint names timm's ResNet-50, and timm needs torchvision. It fits transformers' own ResNet too."""
    settings = json.loads(Path(transformers.utils.cached_file(name, "config.json")).read_text())
    if (settings["model_type"], settings.get("backbone"), settings.get("dilation")) != ("detr", "resnet50", False):
        return transformers.AutoModelForObjectDetection.from_pretrained(name)
    from safetensors.torch import load_file

    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig(**{k: v for k, v in settings.items() if k != "backbone"}, backbone_config=backbone)
    weights = load_file(transformers.utils.cached_file(name, "model.safetensors"))
    model, report = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict={_own_name(k): v for k, v in weights.items()}, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {min(report['missing_keys'])}")
    return model


def _own_name(key: str) -> str:
    """Translates timm's name for a ResNet's weight into the name that transformers has for it."""
    head, found, rest = key.partition("conv_encoder.model.")
    if not found:
        return key
    *path, last = rest.split(".")
    if len(path) == 1:
        place = "embedder.embedder"
        convolves = path[0] == "conv1"
    else:
        stage, block, layer = path[:3]  # such as layer1, 0 and conv2, where timm counts from 1
        part = "shortcut" if layer == "downsample" else f"layer.{int(layer[-1]) - 1}"
        place = f"encoder.stages.{int(stage[-1]) - 1}.layers.{block}.{part}"
        convolves = path[-1] == "0" or path[-1].startswith("conv")
    return f"{head}{found}{place}.{'convolution' if convolves else 'normalization'}.{last}"
