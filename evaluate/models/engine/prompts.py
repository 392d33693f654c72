"""Builds the fast path's prompts from a request's text and its encoded images."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evaluate.models.engine import identity
from evaluate.models.engine.chat import ChatTemplate, RejectedInput
from evaluate.models.engine.images import EncodedImage, ImageEncoder
from evaluate.models.protocol import Request


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """An image within a prompt."""

    indices: list[int]
    """Where its tokens stand in the prompt."""
    features: Tensor
    """One row for each of those tokens."""


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    tokens: list[int]
    keys: list[int]
    """The tokens, with an image's tokens replaced by a negative number that stands for that image."""
    images: list[PlacedImage]
    positions: Tensor
    """One row of position ids, or three for multimodal rotary positions."""
    two_way: tuple[range, ...] = ()
    """Runs of tokens that all attend to each other."""

    def cut_at_or_after(self, end: int) -> int:
        """Returns the first place from `end` on where a pass may stop, since it must hold a two-way run whole."""
        for run in self.two_way:
            if end - 1 in run:
                return run.stop
        return end


class Prompter:
    def __init__(self, model: Any, template: ChatTemplate, encode: ImageEncoder) -> None:
        self._template = template
        self._encode = encode
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        placeholder = getattr(template.processor, "image_token", None)
        self._placeholder = template.tokenizer.convert_tokens_to_ids(str(placeholder)) if placeholder else None
        self._image_token = getattr(model.config, "image_token_id", None)
        self._two_way = model.config.model_type in identity.TWO_WAY_IMAGES

    def __call__(self, request: Request, reply: str) -> TokenizedPrompt:
        """Tokenizes the request and the beginning of its `reply`, with each image in its placeholder's place."""
        text = self._encode.with_margins(self._template.render(request, reply))
        rendered = self._template.tokens(text)
        if sum(token == self._placeholder for token in rendered) != len(request.images):
            raise RejectedInput("the model's chat template has no place for one of the images")
        is_alone = len(request.images) == 1
        encoded = [self._encode(picture, alone=is_alone) for picture in request.images]

        tokens: list[int] = []
        keys: list[int] = []
        placed: list[PlacedImage] = []
        for token in rendered:
            if token != self._placeholder:
                tokens.append(token)
                keys.append(token)
                continue
            image = encoded[len(placed)]
            indices = [index for index, one in enumerate(image.tokens, len(tokens)) if one == self._image_token]
            placed.append(PlacedImage(indices, image.features))
            tokens += image.tokens
            keys += [image.key if one == self._image_token else one for one in image.tokens]
        two_way = tuple(range(one.indices[0], one.indices[-1] + 1) for one in placed) if self._two_way else ()
        return TokenizedPrompt(tokens, keys, placed, self._positions(tokens, encoded), two_way)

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
