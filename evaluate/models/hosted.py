"""A model behind an OpenAI-compatible chat endpoint."""

import re
import threading
from collections.abc import Collection
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

from pydantic import Field

from evaluate.data.images import Picture
from evaluate.models.completions import read_completion
from evaluate.models.endpoint import OPENAI, Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Reply, Request, Result, Tariff, Turn

REASONING_TOKENS = 4096
REASONING_NAMES = r"(o\d|gpt-5)(?!.*chat)"
"""Stored caches and experiences give these names room to think. No parameter is chosen by name."""
_OLLAMA_CONTEXT, _OLLAMA_IMAGE_TOKENS = 4096, 768
_SCALING = [threading.Lock() for _ in range(32)]
"""Requests about one photo leave together, and each would otherwise scale it."""
_ADDRESSES: WeakKeyDictionary[Picture, dict[int, str]] = WeakKeyDictionary()
"""Of photos that have no copies on disk, for as long as their caller holds them."""


class HostedModel(Endpoint):
    """Every request has a temperature and a limit on its tokens, unless the service rejects the first."""

    price_keys: ClassVar[tuple[str, ...]] = ("prompt_price", "completion_price")
    own_parameters: ClassVar[frozenset[str]] = frozenset(
        {"model", "messages", "max_tokens", "max_completion_tokens", "logprobs", "n", "stream"}
    )

    reasoning_tokens: int | None = Field(None, ge=0)
    """The tokens that it may think for, beyond those of its answer. By default 4096 if it is known to think."""
    reasoning_effort: str | None = Field(None, min_length=1)
    """As the service names it: none, low, medium, high and so on."""
    images: bool = True
    image_size: int = Field(1024, ge=32)
    """Images are scaled down to this many pixels on their longer side."""
    image_tokens: int = Field(1500, ge=0)
    prompt_price: float | None = Field(None, ge=0)
    completion_price: float | None = Field(None, ge=0)

    @classmethod
    def from_identity(cls, identity: dict[str, Any], **settings: Any) -> Self:
        """The model that an experience names as its student. `settings` take precedence."""
        stored = {key: value for key, value in identity.items() if key in cls.model_fields}
        by_default = cls(**stored | {"reasoning_tokens": None})
        if stored.get("reasoning_tokens") == by_default.thinking:  # then it may have found its room only on calling
            del stored["reasoning_tokens"]
        return cls(**stored | settings)

    @property
    def thinking(self) -> int:
        """The room for thoughts that follows from the settings alone."""
        return self._room(without=frozenset())

    def info(self) -> ModelInfo:
        """The identity never changes. The tariff grows if the first call shows that the model reasons."""
        identity: dict[str, Any] = {"kind": "openai", "name": self.name, "base_url": self.url}
        identity |= {"image_size": self.image_size, "reasoning_tokens": self.thinking}
        if self.reasoning_effort:
            identity["reasoning_effort"] = self.reasoning_effort
        if self.extra_body:
            identity["extra_body"] = self.extra_body
        prices = self.prompt_price or 0, self.completion_price or 0
        return ModelInfo(
            identity,
            Abilities(self.images, logprob=not self.thinking, start=not self.thinking),
            batch_size=1,
            concurrency=self.concurrency,
            tariff=Tariff(*prices, image_tokens=self.image_tokens, reasoning_tokens=self._room(self._rejected)),
            connection={"api_version": self.api_version} if self.api_version else {},
        )

    def _room(self, without: frozenset[str]) -> int:
        if self.reasoning_tokens is not None:
            return self.reasoning_tokens
        if self.reasoning_effort and "reasoning_effort" not in without:
            return 0 if self.reasoning_effort == "none" else REASONING_TOKENS
        rejects_max_tokens = "max_tokens" in without  # as OpenAI's reasoning models do, under any name
        if rejects_max_tokens or re.match(REASONING_NAMES, self.name):
            return REASONING_TOKENS
        return 0

    def _optional_parameters(self, request: Request) -> Collection[str]:
        return self._parameters(request, frozenset()).keys() & {"max_tokens", "temperature", "seed", "reasoning_effort"}

    def _going_on_without(self, parameter: str) -> str:
        if parameter == "max_tokens":
            return f"Going on with max_completion_tokens, and reasoning_tokens={self._room(self._rejected)}."
        if parameter == "temperature":
            return "Going on without it, so its replies may vary from call to call."
        return super()._going_on_without(parameter)

    def _complete(self, request: Request) -> Result:
        result = super()._complete(request)
        if len(request.images) > 1 and isinstance(result, Failure) and result.kind in ("unsupported", "rejected"):
            # A task may go on without this reply, and then no failed row shows the cause.
            self._say_once("several images", f"turned down a request with several images ({result.message}).")
        if isinstance(result, Reply) and "fp_ollama" in result.served_by and _may_overflow_ollama(request):
            self._say_once(
                "overflow",
                f"got a prompt of over {_OLLAMA_CONTEXT} tokens. Ollama drops the start of a prompt that overflows, "
                "images included, without an error. Make sure that OLLAMA_CONTEXT_LENGTH is large enough.",
            )
        return result

    def _attempt(self, request: Request, without: frozenset[str]) -> Result:
        if request.continuations:
            return Failure("unsupported", f"{self.name} takes no continuations")
        if request.images and not self.images:
            return Failure("unsupported", f"{self.name} takes no images, since it has images=false")
        messages = [self._message(turn) for turn in request.turns]
        if request.start:
            messages.append({"role": "assistant", "content": request.start})
        body = {"model": self.name, "messages": messages, "extra_body": self._parameters(request, without)}
        return self.send(
            lambda client: client.chat.completions.with_raw_response.create(**body),
            lambda text: read_completion(text, request, self.label, self._room(without)),
        )

    def _parameters(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """Without `stop`, on which some servers fail and which would end thoughts. The reply is cut here instead."""
        room = self._room(without)
        # Ollama ignores the newer name and Mistral rejects it, so it goes only where the older is not taken.
        needs_newer = "max_tokens" in without or (self.thinking and self.url == OPENAI)
        parameters: dict[str, Any] = {
            "max_completion_tokens" if needs_newer else "max_tokens": request.max_tokens + room,
            "temperature": request.temperature,
        }
        if request.temperature:
            parameters["seed"] = request.seed
        if self.reasoning_effort:
            parameters["reasoning_effort"] = self.reasoning_effort
        if request.logprob:
            parameters["logprobs"] = True
        if request.start:
            parameters |= {"continue_final_message": True, "add_generation_prompt": False}
        parameters |= self.extra_body or {}
        return {name: value for name, value in parameters.items() if name not in without}

    def _message(self, turn: Turn) -> dict[str, Any]:
        if not turn.images:
            return {"role": turn.role, "content": turn.text}
        parts: list[dict[str, Any]] = [
            {"type": "image_url", "image_url": {"url": _data_url(one, self.image_size)}} for one in turn.images
        ]
        return {"role": turn.role, "content": [*parts, {"type": "text", "text": turn.text}]}


def _may_overflow_ollama(request: Request) -> bool:
    """By its default context, its own reckoning for an image, and four bytes of text to a token."""
    text_tokens = sum(len(turn.text.encode()) for turn in request.turns) / 4
    return text_tokens + _OLLAMA_IMAGE_TOKENS * len(request.images) > _OLLAMA_CONTEXT


def _data_url(picture: Picture, size: int) -> str:
    with _SCALING[hash(picture) % len(_SCALING)]:
        known = {} if picture.copies else _ADDRESSES.setdefault(picture, {})
        if size not in known:
            known[size] = picture.address(size)
        return known[size]
