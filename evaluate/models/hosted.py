"""A model behind an OpenAI-compatible chat endpoint."""

import functools
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field

from evaluate.data.images import Picture
from evaluate.data.portable import data_url
from evaluate.models.completions import read_completion
from evaluate.models.endpoint import OPENAI, Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Request, Result, Tariff, Turn

REASONING_NAMES = r"(o\d|gpt-5)(?!.*chat)"
REASONING_TOKENS = 4096


class HostedModel(Endpoint):
    """Sends one request at a time."""

    price_keys: ClassVar[tuple[str, ...]] = ("prompt_price", "completion_price")

    reasoning_tokens: int | None = Field(None, ge=0)
    """Above 0 for a reasoning model: the tokens that it may think for. By default, OpenAI's are known by name."""
    images: bool = True
    image_size: int = Field(1024, ge=32)
    """Images are scaled down to this many pixels on their longer side."""
    image_tokens: int = Field(1500, ge=0)
    prompt_price: float | None = Field(None, ge=0)
    completion_price: float | None = Field(None, ge=0)

    @property
    def thinking(self) -> int:
        known = REASONING_TOKENS if re.match(REASONING_NAMES, self.name) else 0
        return known if self.reasoning_tokens is None else self.reasoning_tokens

    def info(self) -> ModelInfo:
        identity: dict[str, Any] = {"kind": "openai", "name": self.name, "base_url": self.url}
        identity |= {"image_size": self.image_size, "reasoning_tokens": self.thinking}
        abilities = Abilities(self.images, logprob=not self.thinking, start=not self.thinking)
        tariff = Tariff(self.prompt_price or 0, self.completion_price or 0, 0, self.image_tokens, self.thinking)
        return ModelInfo(identity, abilities, batch_size=1, concurrency=self.concurrency, tariff=tariff)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return [self._complete(request) for request in requests]

    def _complete(self, request: Request) -> Result:
        if request.continuations or (request.images and not self.images):
            return Failure("unsupported", f"{self.name} takes no {'continuations' if self.images else 'images'}")
        body = self._body(request)
        return self.send(
            lambda client: client.chat.completions.with_raw_response.create(**body),
            lambda text: read_completion(text, request),
        )

    def _body(self, request: Request) -> dict[str, Any]:
        """Without `stop`, on which some servers fail. The reply is cut here instead."""
        body: dict[str, Any] = {"model": self.name, "messages": [self._message(turn) for turn in request.turns]}
        newer = self.thinking or self.url == OPENAI  # some servers ignore the newer name
        body["max_completion_tokens" if newer else "max_tokens"] = request.max_tokens + self.thinking
        if not self.thinking:
            body["temperature"] = request.temperature
        if request.temperature:
            body["seed"] = request.seed
        if request.logprob:
            body["logprobs"] = True
        if request.start:
            body["messages"].append({"role": "assistant", "content": request.start})
            body["extra_body"] = {"continue_final_message": True, "add_generation_prompt": False}
        return body

    def _message(self, turn: Turn) -> dict[str, Any]:
        if not turn.images:
            return {"role": turn.role, "content": turn.text}
        images = [{"type": "image_url", "image_url": {"url": _data_url(one, self.image_size)}} for one in turn.images]
        return {"role": turn.role, "content": [*images, {"type": "text", "text": turn.text}]}


@functools.lru_cache(maxsize=64)
def _data_url(picture: Picture, size: int) -> str:
    return data_url(picture.read(), size)
