"""Writes an outcome to the client, whole or as server-sent events, with the usage of all calls and their steps."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Response
from pydantic_core import from_json, to_json
from starlette.types import Send

from evaluate.models.protocol import Failure
from pipelines.proxy.applying import STATUS_HEADER, MadeCall, Outcome
from pipelines.proxy.chat import Chat
from pipelines.proxy.errors import ApiError
from pipelines.proxy.stepping import ANSWER
from pipelines.proxy.student import Stream, Whole

HANDLING_HEADER, STEPS_HEADER, STEPS_FIELD = "x-visual-o1", "x-visual-o1-steps", "visual_o1"
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_DONE = b"data: [DONE]\n\n"


class Responder:
    """A response to which there is nothing to add keeps its bytes."""

    def __init__(self, chat: Chat, with_steps: bool, send: Send) -> None:
        self._chat, self._with_steps, self._send = chat, with_steps, send
        self._streamed: list[str] = []
        self.has_begun = False
        self.reply: str | None = None
        """The reply's text, once all of it is known."""

    async def write(self, outcome: Outcome) -> None:
        response = outcome.response
        headers = response.headers | {HANDLING_HEADER: outcome.handling}
        if isinstance(response, Stream):
            try:
                await self._begin(Response(headers=headers | _STREAM_HEADERS), with_length=False)
                async with aclosing(self._relayed(outcome, response)) as pieces:
                    async for piece in pieces:
                        await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            finally:
                response.close()
            await self._send({"type": "http.response.body", "body": b""})
            return
        content = response.content
        if response.completion:
            completion = self._completed(outcome, response)
            if self._chat.streams:
                content, headers = self._as_events(completion), headers | _STREAM_HEADERS
            elif not content or completion != response.completion:
                content, headers = to_json(completion), headers | {"content-type": "application/json"}
        await self._begin(Response(content, response.status, headers), with_length=True)
        await self._send({"type": "http.response.body", "body": content})

    async def _begin(self, response: Response, with_length: bool) -> None:
        headers = [(name, value) for name, value in response.raw_headers if with_length or name != b"content-length"]
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})

    def _completed(self, outcome: Outcome, response: Whole) -> dict[str, Any]:
        completion = dict(response.completion)
        text = completion["choices"][0]["message"].get("content")
        self.reply = text if isinstance(text, str) else ""
        if outcome.calls:
            completion["usage"] = _usage_with(completion.get("usage"), outcome.calls)
        if self._with_steps:
            completion[STEPS_FIELD] = self._steps(outcome)
        return completion

    def _steps(self, outcome: Outcome) -> dict[str, Any]:
        steps: list[dict[str, Any]] = []
        for made in outcome.calls:
            if isinstance(made.call.result, Failure):
                steps.append({"name": made.step, "failed": made.call.result.kind})
            else:
                steps.append({"name": made.step, "text": made.text, "cut_off": made.is_cut_off})
        if outcome.handling != "applied" and STATUS_HEADER not in outcome.response.headers:
            steps.append({"name": "original", "text": self.reply})
        elif isinstance(outcome.response, Stream):
            steps.append({"name": ANSWER, "text": self.reply})
        return {"handling": outcome.handling, "steps": steps} | (
            {"lessons": outcome.lessons} if outcome.lessons else {}
        )

    def _as_events(self, completion: dict[str, Any]) -> bytes:
        """Only a client that asks for the usage gets a chunk without choices, on which many would trip."""
        shared = {name: value for name, value in completion.items() if name not in ("choices", "usage", STEPS_FIELD)}
        shared["object"] = "chat.completion.chunk"
        chunks = []
        for index, choice in enumerate(completion["choices"]):
            delta = {name: value for name, value in choice["message"].items() if value is not None}
            opening = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
            ending = {"index": index, "delta": {}, "logprobs": None, "finish_reason": choice.get("finish_reason")}
            chunks += [shared | {"choices": [opening]}, shared | {"choices": [ending]}]
        if STEPS_FIELD in completion:
            chunks[-1][STEPS_FIELD] = completion[STEPS_FIELD]
        if (self._chat.body.get("stream_options") or {}).get("include_usage"):
            chunks.append(shared | {"choices": [], "usage": completion.get("usage")})
        return b"".join(map(_event, chunks)) + _DONE

    async def _relayed(self, outcome: Outcome, stream: Stream) -> AsyncGenerator[bytes, None]:
        """OpenAI's clients raise on an event that holds an error, so a stream that breaks off ends in one."""
        try:
            async with aclosing(stream.pieces) as pieces:
                async for piece in pieces:
                    yield b"\n".join(self._line(outcome, line) for line in piece.split(b"\n"))
        except ApiError as error:
            yield b"\n" + _event(error.body())

    def _line(self, outcome: Outcome, line: bytes) -> bytes:
        if not line.startswith(b"data:"):
            return line
        try:
            chunk = from_json(line.removeprefix(b"data:"), cache_strings="keys")
        except ValueError:  # [DONE]
            return line
        if not isinstance(chunk, dict):
            return line
        changes: dict[str, Any] = {}
        match chunk:
            case {"choices": [{"delta": {"content": str(text)} as delta} as choice]} if text:
                if outcome.handling == "applied" and not self._streamed:  # as an answer that is not streamed starts
                    text = text.lstrip()
                    changes["choices"] = [choice | {"delta": delta | {"content": text}}]
                if text:
                    self._streamed.append(text)
        match chunk:
            case {"choices": [{"finish_reason": str(reason)}]} if reason:
                self.reply = "".join(self._streamed)
                if self._with_steps:
                    changes[STEPS_FIELD] = self._steps(outcome)
        if chunk.get("usage") and outcome.calls:
            changes["usage"] = _usage_with(chunk["usage"], outcome.calls)
        return b"data: " + to_json(chunk | changes) if changes else line


def _event(content: dict[str, Any]) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _usage_with(usage: Any, calls: list[MadeCall]) -> dict[str, Any] | None:
    counted = [one for one in (usage, *(made.completion.get("usage") for made in calls)) if isinstance(one, dict)]
    total: dict[str, Any] = {}
    for one in counted:
        tokens = (one.get("prompt_tokens") or 0) + (one.get("completion_tokens") or 0)
        total = _added(total, one | {"total_tokens": one.get("total_tokens") or tokens})
    return total or None


def _added(first: Any, second: Any) -> Any:
    """Counts are summed at any depth, so that details such as cached_tokens cover all calls too."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _added(first.get(name), second.get(name)) for name in first | second}
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return second if first is None else first
