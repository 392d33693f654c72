"""What every model takes and returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from evaluate.data.images import Picture
from evaluate.files import digest
from evaluate.messages import Turn as Turn

PROBE = "probe"
"""The step of a request that only finds out what a model can do. If it fails, that is its answer."""
_CACHE_WRITE_SURCHARGE = 1.25
"""OpenAI and Anthropic charge a quarter more for a prompt that they write to their cache."""
_TOKENS_A_PRICE = 1e6


@dataclass(frozen=True)
class Request:
    turns: tuple[Turn, ...]
    max_tokens: int = 32
    temperature: float = 0.0
    seed: int = 0
    """The seed matters only above temperature 0. Another attempt at the same prompt takes another seed."""
    stop: tuple[str, ...] = ()
    """The reply ends before the first of these."""
    start: str = ""
    """The first words of the reply, given. `Reply.text` holds only what follows them."""
    continuations: tuple[str, ...] = ()
    """When given, nothing is generated: `Reply.scores` holds the log-probability of each after `start`."""
    logprob: bool = False
    """Whether the caller needs `Reply.logprob`."""
    step: str = field(default="", compare=False)
    """The step of a strategy that makes it, such as "rewrite" or "answer". It changes no reply."""
    features: bool = False
    """When set, nothing is generated: `Reply.features` holds what the model's image encoder makes of the photos."""

    def __post_init__(self) -> None:
        if not all(image.digest for image in self.images):  # or else all unchecked files would share one key
            object.__setattr__(self, "turns", tuple(turn.with_images(Picture.of) for turn in self.turns))

    @property
    def images(self) -> tuple[Picture, ...]:
        return tuple(image for turn in self.turns for image in turn.images)

    @cached_property
    def key(self) -> str:
        """A hash of everything in the request that can change the reply."""
        turns = [turn.content_key() for turn in self.turns]
        sampling = (self.temperature, self.seed) if self.temperature else None
        content = [turns, self.max_tokens, sampling, self.stop, self.start, self.continuations, self.logprob]
        if self.features:
            content.append("features")
        return digest(content)

    def with_images(self, change: Callable[[Picture], Picture]) -> "Request":
        return replace(self, turns=tuple(turn.with_images(change) for turn in self.turns))


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    """This request's share of the time that its batch took."""
    cached_tokens: int = 0
    """How many of the prompt's tokens the service read from its cache."""
    cache_write_tokens: int = 0
    """How many of the prompt's tokens the service wrote to its cache."""

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Reply:
    text: str = ""
    finish: Literal["stop", "length"] = "stop"
    usage: Usage = Usage()
    logprob: float | None = None
    """The log-probability of the generated tokens together: the reply's confidence."""
    scores: tuple[float, ...] = ()
    cached: bool = False
    served_by: str = ""
    """What an endpoint's response says of the model behind it: its `model`, then its `system_fingerprint`."""
    field_logprobs: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a reply in JSON, the log-probability of each field's value by itself."""
    features: tuple[float, ...] = ()
    """The mean of the embeddings of all the request's image tokens."""

    @property
    def is_finite(self) -> bool:
        """Whether the reply's numbers are sound. Where the model's arithmetic has overflowed, the text is noise."""
        return not any(map(math.isnan, (self.logprob or 0, *self.scores, *self.features)))


@dataclass(frozen=True, slots=True)
class Failure:
    """A request that gave no reply."""

    kind: Literal["context", "memory", "refused", "rejected", "malformed", "unavailable", "unsupported", "capped"]
    message: str
    """The cause, in the service's own words where it gave any, and the remedy."""
    usage: Usage = Usage()
    """What was billed for it all the same."""
    cached: bool = False

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed a moment later."""
        return self.kind in ("unavailable", "memory")

    @property
    def final(self) -> bool:
        """Whether it is cached. Only a refusal is the input's own doing: a setting or the server can heal the rest."""
        return self.kind == "refused"


Result = Reply | Failure


@dataclass(frozen=True, slots=True)
class Abilities:
    """What a model can do beyond plain text chat."""

    images: bool = True
    logprob: bool = False
    start: bool = False
    continuations: bool = False
    features: bool = False

    def names(self) -> frozenset[str]:
        return frozenset(name for name in self.__slots__ if getattr(self, name))


@dataclass(frozen=True, slots=True)
class Tariff:
    """What calls cost. Prices are for a million tokens."""

    prompt_price: float = 0.0
    completion_price: float = 0.0
    call_price: float = 0.0
    image_tokens: int = 1500
    """The most that an image is expected to count for."""
    reasoning_tokens: int = 0
    cached_price: float | None = None
    """The price of a prompt that the service reads from its cache. By default it is `prompt_price`."""
    cache_write_price: float | None = None
    """The price of a prompt that the service writes to its cache. By default it is a quarter above `prompt_price`."""

    def money(self, usage: Usage) -> float:
        cached_price = self.cached_price
        if cached_price is None:
            cached_price = self.prompt_price
        write_price = self.cache_write_price
        if write_price is None:
            write_price = _CACHE_WRITE_SURCHARGE * self.prompt_price
        plain_tokens = max(0, usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens)
        for_tokens = (
            plain_tokens * self.prompt_price
            + usage.cached_tokens * cached_price
            + usage.cache_write_tokens * write_price
            + usage.completion_tokens * self.completion_price
        )
        return self.call_price + for_tokens / _TOKENS_A_PRICE

    def most_money(self, usage: Usage) -> float:
        """Returns the most that a call can cost, when any of its prompt may still be written to the service's cache."""
        return max(self.money(usage), self.money(replace(usage, cache_write_tokens=usage.prompt_tokens)))


@dataclass(frozen=True, slots=True)
class ModelInfo:
    identity: dict[str, Any]
    """All that can change a reply, apart from the request. It keys the cache, and holds at least `name`."""
    abilities: Abilities = field(default_factory=Abilities)
    batch_size: int = 256
    """How many requests to pass at a time. Replies are saved after each such call."""
    concurrency: int = 1
    """How many such calls may run at once."""
    always_logprob: bool = False
    """Whether every reply has its `logprob`, so that asking for it makes no other request."""
    small: bool = False
    """Whether it is known to have too few parameters to follow a long prompt."""
    tariff: Tariff = Tariff()
    connection: dict[str, Any] = field(default_factory=dict)
    """What an export needs beyond `identity` to reach the model. It changes no reply, and holds no secret."""

    @property
    def name(self) -> str:
        return str(self.identity["name"])


class Model(Protocol):
    """A model returns one result for each request, in order.

    What goes wrong with one request is a `Failure`. What would go wrong with all, such as a bad key, raises
    `UserError`. A model is pickled on its way to a worker, so it loads its weights on first use.
    """

    def info(self) -> ModelInfo: ...

    def complete(self, requests: Sequence[Request]) -> list[Result]: ...


def under_way(model: Model) -> float:
    """Says how many requests' worth of its present call a model has done, if it has a method of this name."""
    return float(model.under_way()) if hasattr(model, "under_way") else 0.0
