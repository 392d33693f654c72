"""Encodes each image once: a bounded cache in memory, backed by files."""

import logging
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from evaluate.data.images import Picture
from evaluate.files import digest, write_atomically

log = logging.getLogger(__name__)
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class EncodedImage:
    tokens: list[int]
    """What the processor puts in the place of the image in a prompt."""
    features: Tensor
    """One row for each image token among them."""
    grid: Tensor | None
    """The patch grid, for models with multimodal rotary positions."""


class ImageEncoder:
    def __init__(self, model: Any, processor: Any, folder: Path | None, memory_bytes: int = 256 * 2**20) -> None:
        self._model, self._processor, self._folder, self._limit = model, processor, folder, memory_bytes
        self._recent: OrderedDict[str, EncodedImage] = OrderedDict()
        self._bytes = 0
        self.encoded = 0

    def __call__(self, picture: Picture) -> EncodedImage:
        if picture.digest in self._recent:
            self._recent.move_to_end(picture.digest)
            return self._recent[picture.digest]
        tensors = self._read(picture.digest) or self._encode(picture)
        image = EncodedImage(tensors["tokens"].tolist(), tensors["features"], tensors.get("grid"))
        self._recent[picture.digest] = image
        self._bytes += image.features.nbytes
        while self._bytes > self._limit:
            self._bytes -= self._recent.popitem(last=False)[1].features.nbytes
        return image

    def _encode(self, picture: Picture) -> dict[str, Tensor]:
        model, processor = self._model, self._processor
        inputs = processor(
            text=[str(processor.image_token)], images=[[picture.open()]], add_special_tokens=False, return_tensors="pt"
        ).to(device=model.device, dtype=model.dtype)
        pixels = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
        features = model.base_model.get_image_features(**pixels, return_dict=True).pooler_output
        tensors = {
            "tokens": inputs["input_ids"][0].cpu(),
            "features": torch.cat([part.reshape(-1, part.shape[-1]) for part in features]).cpu(),
        }
        if "image_grid_thw" in inputs:
            tensors["grid"] = inputs["image_grid_thw"].cpu()
        self.encoded += 1
        if self._folder:
            data = save(tensors)
            write_atomically(self._folder / picture.digest, digest(data).encode() + data)
        return tensors

    def _read(self, name: str) -> dict[str, Tensor] | None:
        if not self._folder or not (self._folder / name).exists():
            return None
        stored = (self._folder / name).read_bytes()
        try:
            if stored[:64] != digest(stored[64:]).encode():
                raise SafetensorError("wrong checksum")
            return load(stored[64:])
        except SafetensorError as error:
            log.warning("Encoding an image again: its cache entry %s is damaged (%s).", self._folder / name, error)
            return None
