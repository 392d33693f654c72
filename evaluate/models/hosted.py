"""A model behind an OpenAI-compatible chat endpoint."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from evaluate.models.completions import read_completion
from evaluate.models.endpoint import OPENAI, Endpoint
from evaluate.models.protocol import Abilities, Failure, ModelInfo, Reply, Request, Result, Tariff
from evaluate.models.service_errors import NO_LOGPROBS, read_error

REASONING_TOKENS = 4096
REASONING_NAMES = r"(o\d|gpt-5)(?!.*chat)"
"""Stored caches and experiences give these names room to think. No parameter is chosen by name."""
_OLLAMA_CONTEXT = 4096
"""Ollama's default, which is assumed where the server does not tell its own."""
_OLLAMA_LEAST_CONTEXT = 2048
"""A shorter prompt fits any Ollama's context, so the server is not asked."""
_OLLAMA_IMAGE_TOKENS = 768
"""Ollama counts so many for each image when it decides what to drop."""
_BYTES_A_TOKEN = 4


class HostedModel(Endpoint):
    """Every request has a temperature and a limit on its tokens, unless the service rejects the first."""

    price_keys: ClassVar[tuple[str, ...]] = ("prompt_price", "completion_price")
    own_parameters: ClassVar[frozenset[str]] = frozenset(
        {"model", "messages", "max_tokens", "max_completion_tokens", "logprobs", "n", "stream"}
    )

    reasoning_tokens: int | None = Field(None, ge=0)
    """The tokens that it may think for, beyond those of its answer. By default 4096 if it is known to think."""
    reasoning_effort: str | None = Field(None, min_length=1)
    """How hard it thinks, as the service names it: none, low, medium, high and so on."""
    repetition_penalty: float | None = Field(None, gt=0)
    """Without this, vLLM applies the penalty in the model's repository. 1 is no penalty."""
    images: bool = True
    image_size: int = Field(1024, ge=32)
    """Images are scaled down to this many pixels on their longer side."""
    image_tokens: int = Field(1500, ge=0)
    prompt_price: float | None = Field(None, ge=0)
    completion_price: float | None = Field(None, ge=0)
    cached_price: float | None = Field(None, ge=0)
    cache_write_price: float | None = Field(None, ge=0)

    _gives_logprobs: bool = PrivateAttr(False)
    """Whether a log-probability below 0 has come. Some servers give 0 for every token."""

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        """Makes the model that an experience names as its student."""
        stored = {key: value for key, value in identity.items() if key in cls.model_fields}
        # Where the stored room for thoughts is the default one, it is left unset, so that a first call can raise it.
        by_default = cls(**stored | {"reasoning_tokens": None})
        if stored.get("reasoning_tokens") == by_default.thinking:
            return by_default
        return cls(**stored)

    @property
    def thinking(self) -> int:
        """The room for thoughts that follows from the settings alone."""
        return self._reasoning_limit(without=frozenset())

    def info(self) -> ModelInfo:
        """The identity never changes. The tariff grows if the first call shows that the model reasons."""
        answers_at_once = not self.thinking
        return ModelInfo(
            identity=self._identity(),
            abilities=Abilities(images=self.images, logprob=answers_at_once, start=answers_at_once),
            batch_size=1,
            concurrency=self.concurrency,
            tariff=self._tariff(),
            connection={"api_version": self.api_version} if self.api_version else {},
        )

    def _identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {
            "kind": "openai",
            "name": self.name,
            "base_url": self.url,
            "image_size": self.image_size,
            "reasoning_tokens": self.thinking,
        }
        for key in ("reasoning_effort", "extra_body", "repetition_penalty"):
            if value := getattr(self, key):
                identity[key] = value
        return identity

    def _tariff(self) -> Tariff:
        return Tariff(
            prompt_price=self.prompt_price or 0,
            completion_price=self.completion_price or 0,
            image_tokens=self.image_tokens,
            reasoning_tokens=self._reasoning_limit(without=self.left_out({})),
            cached_price=self.cached_price,
            cache_write_price=self.cache_write_price,
        )

    def _reasoning_limit(self, without: frozenset[str]) -> int:
        """Returns the room for thoughts in a request that leaves out the parameters in `without`."""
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
        text_tokens = sum(len(turn.text.encode()) for turn in request.turns) // _BYTES_A_TOKEN
        needed = max(reply.usage.prompt_tokens, text_tokens + _OLLAMA_IMAGE_TOKENS * len(request.images))
        if needed < _OLLAMA_LEAST_CONTEXT:
            return None
        context = self._context_in_ollama()
        if needed < context:
            return None
        cause = f"the prompt needs about {needed} tokens, and Ollama cut it to {context}; raise OLLAMA_CONTEXT_LENGTH"
        return Failure("context", cause, reply.usage)

    def _context_in_ollama(self) -> int:
        """Asks Ollama how many tokens it has loaded this model for."""
        import openai

        names = (self.name, f"{self.name}:latest")
        try:
            loaded = self.client().get(f"{self.url.removesuffix('/v1')}/api/ps", cast_to=object)["models"]
            context: int = next(one["context_length"] for one in loaded if one["name"] in names)
        except (openai.APIError, LookupError, TypeError, StopIteration):  # an older Ollama, or one behind a gateway
            return _OLLAMA_CONTEXT
        return context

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
        """Writes the JSON that is sent for the request, leaving out the parameters in `without`."""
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
        if result.logprob < 0:
            self._gives_logprobs = True
        if self._gives_logprobs:
            return result
        if request.logprob:
            return Failure("unsupported", NO_LOGPROBS, result.usage)
        return replace(result, logprob=None)

    def _parameters(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """Returns all of a request's body but the model and the messages.

        `stop` is never sent: some servers fail on it, and it would end thoughts. The reply is cut here instead.
        """
        room = self._reasoning_limit(without)
        # Ollama ignores the limit's newer name and Mistral rejects it, so it goes only where the older is not taken.
        needs_newer = "max_tokens" in without or (self.thinking and self.url == OPENAI)
        limit_name = "max_completion_tokens" if needs_newer else "max_tokens"
        parameters: dict[str, Any] = {
            limit_name: request.max_tokens + room,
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
