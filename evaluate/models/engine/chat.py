"""Turns a request into the text and tokens that the model's own chat template gives."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evaluate.models.engine.vision import EncodedImage, ImageEncoder
from evaluate.models.protocol import Request


class ChatTemplate:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        control = {*self.tokenizer.all_special_tokens, *(text for text in added if re.fullmatch(r"[<\[].+[>\]]", text))}
        self._control = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))))

    def render(self, request: Request, reply: str = "", ended: bool = False) -> str:
        """The prompt, ending in the given beginning of the reply, or in the whole reply and its end token."""
        messages = [self._message(turn.role, turn.text, len(turn.images)) for turn in request.turns]
        if reply:
            messages.append(self._message("assistant", reply, 0))
        text: str = self.processor.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=not reply, continue_final_message=bool(reply) and not ended
        )
        return text.rstrip() if ended else text

    def needs_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer is to add its own, as `apply_chat_template` decides it."""
        bos = self.tokenizer.bos_token
        return self.processor is not self.tokenizer and not (bos and text.startswith(bos))

    def tokens(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer(text, add_special_tokens=self.needs_special_tokens(text))["input_ids"]
        return tokens

    def _message(self, role: str, text: str, images: int) -> dict[str, Any]:
        # A zero-width space inside a control token makes it ordinary text.
        text = self._control.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
        if self.processor is self.tokenizer:
            return {"role": role, "content": text}
        return {"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    keys: list[int]
    """The tokens, with an image's tokens replaced by a negative number that stands for that image."""
    features: list[tuple[list[int], Tensor]]
    """For each image, the indices of its tokens and their embeddings."""
    positions: Tensor
    """One row of position ids, or three for multimodal rotary positions."""


class Prompter:
    """Builds prompts from cached images, so that the processor never sees an image twice."""

    def __init__(self, model: Any, template: ChatTemplate, encode: ImageEncoder) -> None:
        self._template, self._encode = template, encode
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        placeholder = getattr(template.processor, "image_token", None)
        self._placeholder = template.tokenizer.convert_tokens_to_ids(str(placeholder)) if placeholder else None
        self._image_token = getattr(model.config, "image_token_id", None)

    def __call__(self, request: Request, reply: str) -> Prompt:
        tokens: list[int] = []
        keys: list[int] = []
        features: list[tuple[list[int], Tensor]] = []
        images: list[EncodedImage] = []
        pictures = iter(request.images)
        for token in self._template.tokens(self._template.render(request, reply)):
            if token != self._placeholder:
                tokens.append(token)
                keys.append(token)
                continue
            picture = next(pictures)
            image, key = self._encode(picture), -1 - int(picture.digest, 16)
            indices = [index for index, one in enumerate(image.tokens, len(tokens)) if one == self._image_token]
            features.append((indices, image.features))
            images.append(image)
            tokens += image.tokens
            keys += [key if one == self._image_token else one for one in image.tokens]
        return Prompt(tokens, keys, features, self._positions(tokens, images))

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
