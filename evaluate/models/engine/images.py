"""Encodes each image once, and keeps its features in memory and in files."""

import logging
import os
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from evaluate.data.images import Picture
from evaluate.files import digest, write_atomically
from evaluate.models.engine import identity
from evaluate.models.engine.chat import ChatTemplate

log = logging.getLogger(__name__)
DISK_BYTES = 8 * 2**30
"""The most that the files of all models may take together."""
_CHECKSUM_BYTES = 64
_FEATURE_DECIMALS = 5
"""Further digits are rounding noise, and would double the size of a cached reply."""
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True, slots=True)
class EncodedImage:
    tokens: list[int]
    """What the processor puts in the place of the image in a prompt."""
    features: Tensor
    """One row for each image token among them: its embedding, then what DeepStack adds after each early layer."""
    grid: Tensor | None
    """The patch grid, for models with multimodal rotary positions."""
    key: int
    """A negative number that stands for these features."""


def mean_of(image_features: Sequence[Tensor]) -> tuple[float, ...]:
    """Returns one vector for all the images of a prompt, or an empty one if it has none."""
    if not image_features:
        return ()
    mean = torch.cat(list(image_features)).double().mean(dim=0)
    return tuple(mean.round(decimals=_FEATURE_DECIMALS).tolist())


class ImageEncoder:
    def __init__(
        self, model: Any, template: ChatTemplate, folder: Path | None, memory_bytes: int = 256 * 2**20
    ) -> None:
        self._model = model
        self._template = template
        self._folder = folder
        self._most_bytes = memory_bytes
        self._recent: OrderedDict[str, EncodedImage] = OrderedDict()
        self._recent_bytes = 0
        self._room_on_disk = 0
        """How many bytes may be written before the files are counted again."""
        self.encoded = 0
        # Gemma 3 sets an image between blank lines, which make one token with the white space beside them.
        around = getattr(template.processor, "full_image_sequence", "")
        self._margin = around.removesuffix(around.lstrip())

    def with_margins(self, text: str) -> str:
        """Adds to a prompt's text the white space that the processor puts around each image."""
        if not self._margin:
            return text
        placeholder = str(self._template.processor.image_token)
        return text.replace(placeholder, f"{self._margin}{placeholder}{self._margin}")

    def __call__(self, picture: Picture, alone: bool = True) -> EncodedImage:
        """Takes the image from memory or from its file, or else encodes it. `alone` says its prompt has no other."""
        in_company = not alone and self._model.config.model_type in identity.TILES_SINGLE_IMAGES
        name = digest([picture.digest, "among several"]) if in_company else picture.digest
        if name in self._recent:
            self._recent.move_to_end(name)
            return self._recent[name]
        tensors = self._read(name)
        if tensors is None:
            tensors = self._encode(picture, copies=2 if in_company else 1)
            self._write(name, tensors)
        image = EncodedImage(
            tokens=tensors["tokens"].tolist(),
            features=tensors["features"],
            grid=tensors.get("grid"),
            key=-1 - int(name, 16),
        )
        self._remember(name, image)
        return image

    def _remember(self, name: str, image: EncodedImage) -> None:
        self._recent[name] = image
        self._recent_bytes += image.features.nbytes
        while self._recent_bytes > self._most_bytes:
            _, oldest = self._recent.popitem(last=False)
            self._recent_bytes -= oldest.features.nbytes

    def _encode(self, picture: Picture, copies: int) -> dict[str, Tensor]:
        """Encodes a prompt with so many copies of the picture, and returns the tensors of the first copy."""
        template = self._template
        inputs = template.process(
            text=[str(template.processor.image_token) * copies],
            images=[[template.pixels(picture)] * copies],
            add_special_tokens=False,
        ).to(device=self._model.device, dtype=self._model.dtype)
        features = self._features(inputs).chunk(copies)[0]
        tokens = inputs["input_ids"][0].chunk(copies)[0]
        if self._margin:
            margin_tokens = len(template.tokenizer.tokenize(self._margin))
            tokens = tokens[margin_tokens:-margin_tokens]
        tensors = {"tokens": tokens.cpu(), "features": features.to("cpu", copy=True)}
        if "image_grid_thw" in inputs:
            tensors["grid"] = inputs["image_grid_thw"].cpu()
        self.encoded += 1
        return tensors

    def _features(self, inputs: Any) -> Tensor:
        """Returns a row for each image token, in which the levels of DeepStack stand beside the embedding."""
        pixels = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
        output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        deepstack = getattr(output, "deepstack_features", None) or ()
        columns = []
        for level in (output.pooler_output, *deepstack):
            columns.append(torch.cat([part.reshape(-1, part.shape[-1]) for part in level]))
        return torch.cat(columns, dim=1)

    def _write(self, name: str, tensors: dict[str, Tensor]) -> None:
        if not (self._folder and tensors["features"].isfinite().all()):
            return
        data = save(tensors)
        write_atomically(self._folder / name, digest(data).encode() + data)
        self._room_on_disk -= len(data)
        if self._room_on_disk < 0:
            # Freeing a tenth at a time spares listing all the files for every image.
            self._room_on_disk = DISK_BYTES // 10
            _delete_oldest(self._folder.parent, kept_bytes=DISK_BYTES - self._room_on_disk)

    def _read(self, name: str) -> dict[str, Tensor] | None:
        if not self._folder:
            return None
        file = self._folder / name
        try:
            stored = file.read_bytes()
            os.utime(file)  # so that it counts as just used
            checksum = stored[:_CHECKSUM_BYTES]
            data = stored[_CHECKSUM_BYTES:]
            if checksum != digest(data).encode():
                raise SafetensorError("wrong checksum")
            return load(data)
        except FileNotFoundError:
            return None
        except SafetensorError as error:
            log.warning("Encoding an image again: its cache entry %s is damaged (%s).", file, error)
            return None


def _delete_oldest(folder: Path, kept_bytes: int) -> None:
    """Deletes the files that were used longest ago, of whichever model, until the rest fit in `kept_bytes`."""
    with suppress(FileNotFoundError):  # another run is doing the same
        stats = {file: file.stat() for file in folder.glob("*/*")}
        total = 0
        for file in sorted(stats, key=lambda file: stats[file].st_mtime, reverse=True):
            total += stats[file].st_size
            if total > kept_bytes:
                file.unlink()
