"""Builds the fast path's prompts from images that are encoded once, and kept in memory and in files."""

import logging
import os
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from evaluate.data.images import Picture
from evaluate.files import digest, write_atomically
from evaluate.models.engine import identity
from evaluate.models.engine.chat import ChatTemplate, RejectedInput
from evaluate.models.protocol import Request

log = logging.getLogger(__name__)
DISK_BYTES = 8 * 2**30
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
    """One vector for all the images of a prompt, or an empty one if it has none."""
    if not image_features:
        return ()
    mean = torch.cat(list(image_features)).double().mean(dim=0)
    return tuple(mean.round(decimals=_FEATURE_DECIMALS).tolist())


class ImageEncoder:
    def __init__(
        self, model: Any, template: ChatTemplate, folder: Path | None, memory_bytes: int = 256 * 2**20
    ) -> None:
        self._model, self._template, self._folder, self._limit = model, template, folder, memory_bytes
        self._recent: OrderedDict[str, EncodedImage] = OrderedDict()
        self._bytes = self._room_on_disk = 0
        self.encoded = 0
        # Gemma 3 sets an image between blank lines, which make one token with the white space beside them.
        around = getattr(template.processor, "full_image_sequence", "")
        self._margin = around.removesuffix(around.lstrip())

    def with_margins(self, text: str) -> str:
        """A prompt's text, with the white space that the processor puts around each image."""
        if not self._margin:
            return text
        placeholder = str(self._template.processor.image_token)
        return text.replace(placeholder, f"{self._margin}{placeholder}{self._margin}")

    def __call__(self, picture: Picture, alone: bool = True) -> EncodedImage:
        """`alone` says that its prompt has no other image."""
        in_company = not alone and self._model.config.model_type in identity.TILES_SINGLE_IMAGES
        name = digest([picture.digest, "among several"]) if in_company else picture.digest
        if name in self._recent:
            self._recent.move_to_end(name)
            return self._recent[name]
        tensors = self._read(name)
        if tensors is None:
            tensors = self._encode(picture, copies=2 if in_company else 1)
            self._write(name, tensors)
        image = EncodedImage(tensors["tokens"].tolist(), tensors["features"], tensors.get("grid"), -1 - int(name, 16))
        self._recent[name] = image
        self._bytes += image.features.nbytes
        while self._bytes > self._limit:
            self._bytes -= self._recent.popitem(last=False)[1].features.nbytes
        return image

    def _encode(self, picture: Picture, copies: int) -> dict[str, Tensor]:
        """The first of so many copies of the picture in one prompt."""
        model, template = self._model, self._template
        inputs = template.process(
            text=[str(template.processor.image_token) * copies],
            images=[[template.pixels(picture)] * copies],
            add_special_tokens=False,
        ).to(device=model.device, dtype=model.dtype)
        pixels = {name: value for name, value in inputs.items() if name not in _TEXT_INPUTS}
        output = model.base_model.get_image_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.cat([torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels], 1)
        tokens = inputs["input_ids"][0].chunk(copies)[0]
        if self._margin:
            margin_tokens = len(template.tokenizer.tokenize(self._margin))
            tokens = tokens[margin_tokens:-margin_tokens]
        tensors = {"tokens": tokens.cpu(), "features": features.chunk(copies)[0].to("cpu", copy=True)}
        if "image_grid_thw" in inputs:
            tensors["grid"] = inputs["image_grid_thw"].cpu()
        self.encoded += 1
        return tensors

    def _write(self, name: str, tensors: dict[str, Tensor]) -> None:
        """Past the limit, the files that were used longest ago go, those of other models too."""
        if not (self._folder and tensors["features"].isfinite().all()):
            return
        data = save(tensors)
        write_atomically(self._folder / name, digest(data).encode() + data)
        self._room_on_disk -= len(data)
        if self._room_on_disk < 0:
            with suppress(FileNotFoundError):  # another run is doing the same
                files = sorted(
                    ((file.stat(), file) for file in self._folder.parent.glob("*/*")), key=lambda one: -one[0].st_mtime
                )
                for (_, file), total in zip(files, accumulate(stat.st_size for stat, _ in files), strict=True):
                    if total > 0.9 * DISK_BYTES:
                        file.unlink()
            self._room_on_disk = DISK_BYTES // 10

    def _read(self, name: str) -> dict[str, Tensor] | None:
        if not self._folder:
            return None
        try:
            stored = (self._folder / name).read_bytes()
            os.utime(self._folder / name)
            if stored[:64] != digest(stored[64:]).encode():
                raise SafetensorError("wrong checksum")
            return load(stored[64:])
        except FileNotFoundError:
            return None
        except SafetensorError as error:
            log.warning("Encoding an image again: its cache entry %s is damaged (%s).", self._folder / name, error)
            return None


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    tokens: list[int]
    keys: list[int]
    """The tokens, with an image's tokens replaced by a negative number that stands for that image."""
    features: list[tuple[list[int], Tensor]]
    """For each image, the indices of its tokens and their embeddings."""
    positions: Tensor
    """One row of position ids, or three for multimodal rotary positions."""
    two_way: tuple[range, ...] = ()
    """Runs of tokens that all attend to each other."""


class Prompter:
    def __init__(self, model: Any, template: ChatTemplate, encode: ImageEncoder) -> None:
        self._template, self._encode = template, encode
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        placeholder = getattr(template.processor, "image_token", None)
        self._placeholder = template.tokenizer.convert_tokens_to_ids(str(placeholder)) if placeholder else None
        self._image_token = getattr(model.config, "image_token_id", None)
        self._two_way = model.config.model_type in identity.TWO_WAY_IMAGES

    def __call__(self, request: Request, reply: str) -> TokenizedPrompt:
        tokens: list[int] = []
        keys: list[int] = []
        features: list[tuple[list[int], Tensor]] = []
        images: list[EncodedImage] = []
        text = self._encode.with_margins(self._template.render(request, reply))
        rendered = self._template.tokens(text)
        if sum(token == self._placeholder for token in rendered) != len(request.images):
            raise RejectedInput("the model's chat template has no place for one of the images")
        pictures = iter(request.images)
        for token in rendered:
            if token != self._placeholder:
                tokens.append(token)
                keys.append(token)
                continue
            image = self._encode(next(pictures), alone=len(request.images) == 1)
            indices = [index for index, one in enumerate(image.tokens, len(tokens)) if one == self._image_token]
            features.append((indices, image.features))
            images.append(image)
            tokens += image.tokens
            keys += [image.key if one == self._image_token else one for one in image.tokens]
        two_way = tuple(range(indices[0], indices[-1] + 1) for indices, _ in features) if self._two_way else ()
        return TokenizedPrompt(tokens, keys, features, self._positions(tokens, images), two_way)

    def _positions(self, tokens: list[int], images: list[EncodedImage]) -> Tensor:
        if self._rope_index is None:
            return torch.arange(len(tokens))[None]
        ids = torch.tensor([tokens])
        grids = [image.grid for image in images if image.grid is not None]
        positions: Tensor = self._rope_index(
            ids,
            mm_token_type_ids=ids.eq(self._image_token or -1).int(),
            image_grid_thw=torch.cat(grids) if grids else None,
        )[0]
        return positions[:, 0]
