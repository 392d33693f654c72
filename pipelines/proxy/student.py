"""What the proxy needs of a student, and a student that runs in this process."""

import asyncio
import logging
import random
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field, ValidationError

from evaluate.models.batching import Batcher
from evaluate.models.protocol import Failure, Model, ModelInfo, Request, Result
from pipelines.proxy import responses
from pipelines.proxy.access import ApiError, without_message
from pipelines.proxy.chat import Chat, Sent
from pipelines.proxy.photos import decoding

log = logging.getLogger("pipelines")
Overrides = dict[str, Any]
"""Parameters of OpenAI's chat completions, which replace a request's own. None takes one away."""
NO_LIMIT: Overrides = {"max_tokens": None, "max_completion_tokens": None}
_GATHERING_SECONDS = 0.003
"""A batch waits so long for the calls that a strategy makes side by side. No client notices it."""
_SEEDS = 2**63


@dataclass(frozen=True, slots=True)
class Whole:
    """A response that has arrived in full."""

    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    content: bytes = b""
    """The bytes that the endpoint sent. They are empty where the proxy has made or changed the body."""
    body: dict[str, Any] = field(default_factory=dict)
    """The JSON of a model's reply, in either of OpenAI's interfaces. It is empty for any other response."""

    @property
    def completion(self) -> dict[str, Any]:
        return responses.as_completion(self.body) if "output" in self.body else self.body

    @property
    def choice(self) -> dict[str, Any]:
        return dict(self.completion["choices"][0]) if self.body else {"message": {}}


@dataclass(frozen=True, slots=True)
class Stream:
    """Server-sent events that are still arriving. Whoever gets one closes it."""

    headers: dict[str, str]
    pieces: AsyncGenerator[bytes, None]
    """Each piece holds whole lines. Reading them raises `ApiError` if the endpoint breaks off."""
    close: Callable[[], None]


@dataclass(frozen=True, slots=True)
class Call:
    """A call of ours: what the strategy is told, and the response that this was read from."""

    request: Request
    result: Result
    response: Whole | None = None


class Student(Protocol):
    """Cancelling a coroutine withdraws its call. Each raises `ApiError` where the client is to get one."""

    def info(self) -> ModelInfo: ...

    async def relay(self, sent: Sent) -> Whole | Stream:
        """Passes on a request to a route that the proxy does not read."""

    async def forward(self, chat: Chat) -> Whole | Stream:
        """Returns the response to the client's own request."""

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        """Makes one of a strategy's calls for that client. It may be a stream only where `overrides` ask for one."""

    async def close(self) -> None: ...


def new_completion(model: str, text: str, finish: str = "stop") -> dict[str, Any]:
    message = {"role": "assistant", "content": text, "refusal": None}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
    }


class _Parameters(BaseModel):
    """The parameters that a model in this process applies, and those that it cannot ignore without harm."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = Field(None, ge=0)
    seed: int | None = None
    stop: list[str] | str = Field([], union_mode="left_to_right")
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    tool_choice: Literal["auto", "none"] = "auto"
    response_format: dict[Literal["type"], Literal["text"]] = {}
    audio: None = None


def _checked_parameters(chat: Chat, overrides: Overrides) -> _Parameters:
    """Reads those of the client's parameters that `overrides` name. Raises `ApiError` for one that cannot be kept."""
    asked_for = {name: value for name, value in chat.parameters(for_answer=True).items() if name in overrides}
    try:
        return _Parameters.model_validate(asked_for)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        message = f"A local student cannot take this {name} ({first['msg']}). Leave it out, or serve an endpoint."
        raise ApiError(400, message, "unsupported_parameter", name) from None


class InProcess:
    """A `Student` for any `Model`. The waiting calls of all clients run as one batch. It calls no tools."""

    def __init__(self, model: Model, reply_tokens: int) -> None:
        self.model = model
        self._info = model.info()
        self._reply_tokens = reply_tokens
        self._batcher = Batcher(self._complete, self._info, _GATHERING_SECONDS)

    def info(self) -> ModelInfo:
        return self._info

    async def relay(self, sent: Sent) -> Whole:
        message = "With a local student, the proxy takes POST /v1/chat/completions and /v1/responses."
        raise ApiError(404, message, "unknown_url")

    async def forward(self, chat: Chat) -> Whole:
        try:
            turns = await asyncio.to_thread(lambda: chat.turns)
        except ValueError as error:
            raise ApiError(400, f"messages: {error}", "invalid_value", "messages") from None
        start = ""
        if turns and turns[-1].role == "assistant":
            start = turns[-1].text
            turns = turns[:-1]
        if not any(turn.role == "user" for turn in turns):
            raise ApiError(400, "messages has no user turn. Add one.", "invalid_value", "messages")
        call = await self.ask(Request(turns, start=start), NO_LIMIT | chat.parameters(for_answer=True), chat)
        if isinstance(call.result, Failure):
            code = "context_length_exceeded" if call.result.kind == "context" else call.result.kind
            raise ApiError(503 if call.result.retryable else 400, call.result.message, code)
        assert call.response is not None
        return call.response

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call:
        try:
            blocks = (block for turn in request.turns if turn.role == "user" for block in turn.blocks)
            if any(block.text is None and not block.image for block in blocks):
                raise ValueError("a local student takes texts and images, and no other parts.")
            sent = replace(request, turns=await decoding(chat.decoded, request.turns))
        except ValueError as error:
            raise ApiError(400, f"messages: {error}", "invalid_value", "messages") from None
        (future,) = self._batcher.submit([self._overridden(sent, overrides, chat)])
        result = await asyncio.wrap_future(future)
        if isinstance(result, Failure):
            return Call(request, result)
        completion = new_completion(self._info.name, result.text, result.finish)
        completion["usage"] = {
            "prompt_tokens": result.usage.prompt_tokens,
            "completion_tokens": result.usage.completion_tokens,
            "total_tokens": result.usage.tokens,
        }
        return Call(request, result, Whole(body=completion))

    async def close(self) -> None:
        self._batcher.close()

    def _overridden(self, request: Request, overrides: Overrides, chat: Chat) -> Request:
        """Applies the client's limit, sampling and stops. Without overrides, as for a second model, none apply."""
        if not overrides:
            return request
        if chat.is_responses and responses.needs_its_service(chat.original):
            raise ApiError(400, "A local student stores no conversation. Send all of it as input.", "invalid_value")
        given = _checked_parameters(chat, overrides)
        if overrides.keys() & NO_LIMIT.keys():
            limit = given.max_completion_tokens or given.max_tokens or 0
            request = replace(request, max_tokens=limit if limit > 0 else self._reply_tokens)
        if "temperature" in overrides:
            seed = random.randrange(_SEEDS) if given.seed is None else given.seed % _SEEDS
            # Dividing the log-probabilities by a temperature next to 0 would overflow.
            request = replace(request, temperature=round(given.temperature or 0, 3), seed=seed)
        stops = [given.stop] if isinstance(given.stop, str) else given.stop
        return replace(request, stop=request.stop + tuple(stop for stop in stops if stop))

    def _complete(self, requests: list[Request]) -> list[Result]:
        """A request on which the model raises fails alone."""
        try:
            results = list(self.model.complete(requests))
            if len(results) != len(requests):
                raise ValueError("a model must return one result for each request")
            return results
        except Exception as error:
            if len(requests) > 1:
                return [result for request in requests for result in self._complete([request])]
            log.warning("The student failed on a request: %s.", without_message(error))
            return [Failure("unavailable", f"The student failed on this request ({type(error).__name__}).")]
