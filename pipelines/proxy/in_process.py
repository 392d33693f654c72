"""A student in this process, which answers the waiting calls of all clients as one batch."""

import asyncio
import logging
import math
import random
from dataclasses import replace
from itertools import accumulate

from evaluate.data.images import MAX_PIXELS, Picture
from evaluate.errors import UserError
from evaluate.models.protocol import Failure, Model, Request, Result, Turn
from pipelines.proxy.chat import Chat
from pipelines.proxy.decoding import decoding
from pipelines.proxy.errors import ApiError, without_message
from pipelines.proxy.student import NO_LIMIT, Call, Overrides, Stream, Whole, new_completion

log = logging.getLogger("pipelines")
_GATHERING_SECONDS = 0.003
"""Calls that arrive this close together start in one batch."""
_SEEDS = 2**63


class InProcess:
    """A `Student` for any `Model`. Of a client's parameters it applies the token limit, temperature, seed and stop."""

    def __init__(self, model: Model, reply_tokens: int) -> None:
        self.info, self.model, self._reply_tokens = model.info(), model, reply_tokens
        self._waiting: dict[asyncio.Future[Result], Request] = {}
        self._worker: asyncio.Task[None] | None = None

    def admit(self, chat: Chat) -> None:
        parameter = chat.beyond_chat()
        if chat.has_format:
            parameter = "response_format"
        elif chat.body.get("logprobs"):
            parameter = "logprobs"
        if parameter:
            message = f"A local student does not support {parameter}. Leave it out, or serve an endpoint that does."
            raise ApiError(400, message, "unsupported_parameter", parameter)

    async def forward(self, chat: Chat) -> Whole:
        try:
            turns = await asyncio.to_thread(chat.turns)
        except ValueError as error:
            raise ApiError(400, f"messages: {error}", "invalid_value", "messages") from None
        start = ""
        if turns and turns[-1].role == "assistant":
            turns, start = turns[:-1], turns[-1].text
        if not any(turn.role == "user" for turn in turns):
            raise ApiError(400, "messages has no user turn. Add one.", "invalid_value", "messages")
        call = await self.ask(Request(turns, start=start), NO_LIMIT | chat.parameters, chat)
        if isinstance(call.result, Failure):
            code = "context_length_exceeded" if call.result.kind == "context" else call.result.kind
            raise ApiError(503 if call.result.retryable else 400, call.result.message, code)
        assert call.response is not None
        return call.response

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call:
        try:
            turns = await decoding(chat.pixels, _with_checked_images, request.turns)
        except UserError:
            return Call(Failure("rejected", "An image is unreadable. Send the whole file."))
        result = await self._in_next_batch(self._overridden(replace(request, turns=turns), overrides))
        if isinstance(result, Failure):
            return Call(result)
        prompt, reply = result.usage.prompt_tokens, result.usage.completion_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}
        completion = new_completion(self.info.identity["name"], result.text, result.finish)
        return Call(result, Whole(completion=completion | {"usage": usage}))

    async def stream(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        return await self.ask(request, overrides, chat)

    async def close(self) -> None:
        if self._worker:
            await self._worker

    def _overridden(self, request: Request, overrides: Overrides) -> Request:
        if "max_tokens" in overrides:
            limit = overrides.get("max_completion_tokens") or overrides["max_tokens"] or self._reply_tokens
            request = replace(request, max_tokens=limit)
        if "temperature" in overrides:
            seed = overrides["seed"] % _SEEDS if "seed" in overrides else random.randrange(_SEEDS)
            # Dividing the log-probabilities by a temperature next to 0 would overflow.
            request = replace(request, temperature=round(overrides["temperature"], 3), seed=seed)
        stop = overrides.get("stop", [])
        stops = [stop] if isinstance(stop, str) else stop
        return replace(request, stop=(*request.stop, *filter(None, stops)))

    async def _in_next_batch(self, request: Request) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[result] = request
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await result
        finally:
            self._waiting.pop(result, None)

    async def _work(self) -> None:
        while self._waiting:
            await asyncio.sleep(_GATHERING_SECONDS)
            pixels = accumulate(sum(math.prod(one.size) for one in r.images) for r in self._waiting.values())
            fitting = max(1, sum(total <= MAX_PIXELS for total in pixels))  # a model may open a batch's photos at once
            futures = list(self._waiting)[: min(fitting, self.info.batch_size)]
            requests = [self._waiting.pop(future) for future in futures]
            if not requests:
                return
            for future, result in zip(futures, await asyncio.to_thread(self._complete, requests), strict=True):
                if not future.done():
                    future.set_result(result)

    def _complete(self, requests: list[Request]) -> list[Result]:
        """A request on which the model raises fails alone."""
        try:
            return [result for _, result in zip(requests, self.model.complete(requests), strict=True)]
        except Exception as error:
            if len(requests) > 1:
                return [result for request in requests for result in self._complete([request])]
            log.warning("The student failed on a request: %s.", without_message(error))
            return [Failure("unavailable", f"The student failed on this request ({type(error).__name__}).")]


def _with_checked_images(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    return tuple(replace(turn, images=tuple(map(Picture.of, turn.images))) for turn in turns)
