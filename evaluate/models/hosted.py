"""A model behind an OpenAI-compatible chat endpoint."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from evaluate.models.completions import NO_LOGPROBS, read_completion, read_error
from evaluate.models.endpoint import OPENAI, Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Reply, Request, Result, Tariff

REASONING_TOKENS = 4096
REASONING_NAMES = r"(o\d|gpt-5)(?!.*chat)"
"""Stored caches and experiences give these names room to think. No parameter is chosen by name."""
_OLLAMA_CONTEXT, _OLLAMA_LEAST_CONTEXT, _OLLAMA_IMAGE_TOKENS = 4096, 2048, 768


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
    repetition_penalty: float | None = Field(None, gt=0)
    """For vLLM, which otherwise applies the one in the model's repository. 1 is none."""
    images: bool = True
    image_size: int = Field(1024, ge=32)
    """Images are scaled down to this many pixels on their longer side."""
    image_tokens: int = Field(1500, ge=0)
    prompt_price: float | None = Field(None, ge=0)
    completion_price: float | None = Field(None, ge=0)
    cached_price: float | None = Field(None, ge=0)
    cache_write_price: float | None = Field(None, ge=0)

    _gives_logprobs: bool = PrivateAttr(False)
    """Whether one below 0 has come. Some servers give 0 for every token."""

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        """The model that an experience names as its student."""
        stored = {key: value for key, value in identity.items() if key in cls.model_fields}
        by_default = cls(**stored | {"reasoning_tokens": None})  # which may find its room only on calling
        return by_default if stored.get("reasoning_tokens") == by_default.thinking else cls(**stored)

    @property
    def thinking(self) -> int:
        """The room for thoughts that follows from the settings alone."""
        return self._reasoning_limit(without=frozenset())

    def info(self) -> ModelInfo:
        """The identity never changes. The tariff grows if the first call shows that the model reasons."""
        identity: dict[str, Any] = {"kind": "openai", "name": self.name, "base_url": self.url}
        identity |= {"image_size": self.image_size, "reasoning_tokens": self.thinking}
        optional = ("reasoning_effort", "extra_body", "repetition_penalty")
        identity |= {key: getattr(self, key) for key in optional if getattr(self, key)}
        abilities = Abilities(self.images, logprob=not self.thinking, start=not self.thinking)
        prices, room = (self.prompt_price or 0, self.completion_price or 0), self._reasoning_limit(self.left_out({}))
        tariff = Tariff(*prices, image_tokens=self.image_tokens, reasoning_tokens=room)
        tariff = replace(tariff, cached_price=self.cached_price, cache_write_price=self.cache_write_price)
        connection = {"api_version": self.api_version} if self.api_version else {}
        return ModelInfo(identity, abilities, 1, self.concurrency, tariff=tariff, connection=connection)

    def _reasoning_limit(self, without: frozenset[str]) -> int:
        if self.reasoning_tokens is not None:
            return self.reasoning_tokens
        if self.reasoning_effort and "reasoning_effort" not in without:
            return 0 if self.reasoning_effort == "none" else REASONING_TOKENS
        rejects_max_tokens = "max_tokens" in without  # as OpenAI's reasoning models do, under any name
        return REASONING_TOKENS if rejects_max_tokens or re.match(REASONING_NAMES, self.name) else 0

    def _optional_parameters(self, request: Request) -> Collection[str]:
        optional = {"max_tokens", "temperature", "seed", "reasoning_effort", "repetition_penalty"}
        return self._parameters(request, frozenset()).keys() & optional

    def _complete(self, request: Request) -> Result:
        result = super()._complete(request)
        if len(request.images) > 1 and isinstance(result, Failure) and result.kind in ("unsupported", "rejected"):
            # A task may go on without this reply, and then no failed row shows the cause.
            self._say_once("several images", f"turned down a request with several images ({result.message}).")
        if isinstance(result, Reply) and "fp_ollama" in result.served_by:
            return self._overflow_in_ollama(request, result) or result
        return result

    def _overflow_in_ollama(self, request: Request, reply: Reply) -> Failure | None:
        """Ollama drops the start of a prompt that overflows, images included, and reports no error."""
        import openai

        text_tokens = sum(len(turn.text.encode()) for turn in request.turns) // 4
        needed = max(reply.usage.prompt_tokens, text_tokens + _OLLAMA_IMAGE_TOKENS * len(request.images))
        if needed < _OLLAMA_LEAST_CONTEXT:
            return None
        try:
            loaded = self.client().get(f"{self.url.removesuffix('/v1')}/api/ps", cast_to=object)["models"]
            context = next(one["context_length"] for one in loaded if one["name"] in (self.name, f"{self.name}:latest"))
        except (openai.APIError, LookupError, TypeError, StopIteration):  # an older Ollama, or one behind a gateway
            context = _OLLAMA_CONTEXT
        if needed < context:
            return None
        cause = f"the prompt needs about {needed} tokens, and Ollama cut it to {context}; raise OLLAMA_CONTEXT_LENGTH"
        return Failure("context", cause, reply.usage)

    def _attempt(self, request: Request, without: frozenset[str]) -> Result:
        if request.continuations or request.features:
            return Failure("unsupported", f"{self.name} takes no continuations, and gives no features")
        if request.images and not self.images:
            return Failure("unsupported", f"{self.name} takes no images, since it has images=false")
        body = self.body(request, without)
        # The client's own checks of the messages would take longer than a fast model's reply.
        arguments = {"model": self.name, "messages": [], "extra_body": body}
        return self.send(lambda client: client.chat.completions.with_raw_response.create(**arguments), request, without)

    def body(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """What is sent for the request, less these parameters."""
        messages = [turn.message(lambda picture: picture.address(self.image_size)) for turn in request.turns]
        if request.start:
            messages.append({"role": "assistant", "content": request.start})
        return {"model": self.name, "messages": messages} | self._parameters(request, without)

    def read(self, status: int, body: str, request: Request, without: frozenset[str]) -> Result:
        if status != 200:
            return read_error(status, body, self.label)
        result = read_completion(body, request, self.label, self._reasoning_limit(without))
        if not isinstance(result, Reply) or result.logprob is None:
            return result
        self._gives_logprobs |= result.logprob < 0
        if self._gives_logprobs:
            return result
        return Failure("unsupported", NO_LOGPROBS, result.usage) if request.logprob else replace(result, logprob=None)

    def _parameters(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """Without `stop`, on which some servers fail and which would end thoughts. The reply is cut here instead."""
        room = self._reasoning_limit(without)
        # Ollama ignores the newer name and Mistral rejects it, so it goes only where the older is not taken.
        needs_newer = "max_tokens" in without or (self.thinking and self.url == OPENAI)
        parameters: dict[str, Any] = {
            "max_completion_tokens" if needs_newer else "max_tokens": request.max_tokens + room,
            "temperature": request.temperature,
            "seed": request.seed if request.temperature else None,
            "reasoning_effort": self.reasoning_effort,
            "repetition_penalty": self.repetition_penalty,
            "logprobs": request.logprob or None,
        }
        parameters = {name: value for name, value in parameters.items() if value is not None}
        if request.start:
            parameters |= {"continue_final_message": True, "add_generation_prompt": False}
        parameters |= self.extra_body or {}
        return {name: value for name, value in parameters.items() if name not in without}
