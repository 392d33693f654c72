"""Builds the fast path's prompts from cached images, so that the processor never sees an image twice."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evaluate.models.engine import families
from evaluate.models.engine.chat import ChatTemplate
from evaluate.models.engine.limits import RejectedInput
from evaluate.models.engine.vision import EncodedImage, ImageEncoder
from evaluate.models.protocol import Request


@dataclass(frozen=True, slots=True)
class Prompt:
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
        self._two_way = model.config.model_type in families.TWO_WAY_IMAGES

    def __call__(self, request: Request, reply: str) -> Prompt:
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
        return Prompt(tokens, keys, features, self._positions(tokens, images), two_way)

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
