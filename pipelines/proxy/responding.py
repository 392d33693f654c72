"""Writes a response to the client, whole or as server-sent events, with the usage of all calls and their steps."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from pydantic_core import from_json, to_json
from starlette.types import Send

from evaluate.models.protocol import Failure
from pipelines.proxy import responses
from pipelines.proxy.access import ApiError
from pipelines.proxy.applying import ANSWER, STATUS_HEADER, Handled
from pipelines.proxy.chat import Chat
from pipelines.proxy.responses import Json
from pipelines.proxy.student import Stream, Whole

HANDLING_HEADER, STEPS_HEADER, STEPS_FIELD = "x-visual-o1", "x-visual-o1-steps", "visual_o1"
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responder:
    """A response to which there is nothing to add keeps its bytes. Without a `chat`, nothing is read or added."""

    def __init__(self, chat: Chat | None, with_steps: bool, send: Send, on_id: Callable[[str], None]) -> None:
        """`on_id` is told the id of a response to /v1/responses, before the client can follow up on it."""
        self._chat = chat
        self._with_steps = with_steps
        self._send = send
        self._on_id = on_id
        self._streamed: list[str] = []
        self._has_ended = chat is None
        self.handling = ""
        """Empty until the response has begun."""
        self.reply: str | None = None
        """The reply's text, once all of it is known."""

    async def write(self, handled: Handled) -> None:
        response = handled.response
        headers = response.headers | {HANDLING_HEADER: handled.handling}
        if isinstance(response, Stream):
            try:
                await self._begin(Response(headers=headers | _STREAM_HEADERS), with_length=False)
                async with aclosing(self._relayed(handled, response)) as pieces:
                    async for piece in pieces:
                        await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            finally:
                response.close()
            await self._send({"type": "http.response.body", "body": b""})
            return
        content = response.content
        if response.body and self._chat:
            body = self._completed(handled, response, self._chat)
            if self._chat.streams:
                content, headers = _as_events(body, self._chat), headers | _STREAM_HEADERS
            elif not content or body != response.body:
                content, headers = to_json(body), headers | {"content-type": "application/json"}
        await self._begin(Response(content, response.status, headers), with_length=True)
        await self._send({"type": "http.response.body", "body": content})

    async def _begin(self, response: Response, with_length: bool) -> None:
        headers = [(name, value) for name, value in response.raw_headers if with_length or name != b"content-length"]
        self.handling = response.headers[HANDLING_HEADER]
        await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})

    def _completed(self, handled: Handled, response: Whole, chat: Chat) -> Json:
        body, usage = response.body, response.body.get("usage")
        if chat.is_responses and "output" not in body:
            body = responses.as_response(body, chat.original)
            usage = usage and responses.usage_of(usage)
        if chat.is_responses:
            self._on_id(str(body.get("id")))
        text = response.choice["message"].get("content")
        self.reply = text if isinstance(text, str) else ""
        total = self._usage(usage, handled, but=response.body.get("usage"))
        return body | ({"usage": total} if total else {}) | self._steps(handled)

    def _usage(self, own: Any, handled: Handled, but: Any = None) -> Any:
        """Of all calls. `but` is the very usage of the call that `own` stands for."""
        for body in (call.response.body for call in handled.calls if call.response):
            if isinstance(usage := body.get("usage"), dict) and usage is not but:
                is_translated = self._chat and self._chat.is_responses and "output" not in body
                usage = responses.usage_of(_with_total(usage)) if is_translated else _with_total(usage)
                own = _added(_with_total(own) if isinstance(own, dict) else own, usage)
        return own

    def _steps(self, handled: Handled) -> Json:
        if not self._with_steps:
            return {}
        steps: list[Json] = []
        for step, result in ((call.request.step, call.result) for call in handled.calls):
            if isinstance(result, Failure):
                steps.append({"name": step, "failed": result.kind})
            else:
                steps.append({"name": step, "text": result.text, "cut_off": result.finish == "length"})
        if handled.handling != "applied" and STATUS_HEADER not in handled.response.headers:
            steps.append({"name": "original", "text": self.reply})
        elif isinstance(handled.response, Stream):
            steps.append({"name": ANSWER, "text": self.reply})
        lessons = {"lessons": handled.lessons} if handled.lessons else {}
        return {STEPS_FIELD: {"handling": handled.handling, "steps": steps} | lessons}

    async def _relayed(self, handled: Handled, stream: Stream) -> AsyncGenerator[bytes, None]:
        """OpenAI's clients raise on an event that holds an error, so a stream that breaks off ends in one."""
        try:
            async with aclosing(stream.pieces) as pieces:
                async for piece in pieces:
                    yield b"\n".join(self._line(handled, line) for line in piece.split(b"\n"))
            if not self._has_ended:
                raise ApiError(502, "The endpoint broke off before the end of its reply.", "upstream_unavailable")
        except ApiError as error:
            kind = {"type": "error"} if self._chat and self._chat.is_responses else {}
            yield b"\n\n" + _event(kind | error.body())

    def _line(self, handled: Handled, line: bytes) -> bytes:
        if not (self._chat and line.startswith(b"data:")):
            return line
        try:
            event = from_json(line.removeprefix(b"data:"), cache_strings="keys")
        except ValueError:
            self._has_ended |= b"[DONE]" in line
            return line
        changed = self._with_our_fields(event, handled) if isinstance(event, dict) else event
        return line if changed == event else b"data: " + to_json(changed)

    def _with_our_fields(self, event: Json, handled: Handled) -> Json:
        match event:
            case {"choices": [{"delta": {"content": str(text)}} as choice, *_]} if not choice.get("index"):
                self._streamed.append(text)
            case {"type": "response.output_text.delta", "delta": str(text)}:
                self._streamed.append(text)
        self._has_ended |= bool(event.get("error")) or event.get("type") == "error"
        is_last = event.get("type") in _LAST_EVENTS and isinstance(event.get("response"), dict)
        body = event["response"] if is_last else event
        if is_last:
            self._on_id(str(body.get("id")))
        if is_last or any(isinstance(one, dict) and one.get("finish_reason") for one in event.get("choices") or ()):
            self._has_ended, self.reply = True, "".join(self._streamed)
            body = body | self._steps(handled)
        if body.get("usage"):
            body = body | {"usage": self._usage(body["usage"], handled)}
        return event | {"response": body} if is_last else body


def _as_events(body: Json, chat: Chat) -> bytes:
    """Only a client that asks for the usage gets a chunk without choices, on which many would trip."""
    if chat.is_responses:
        return b"".join(_event(one | {"sequence_number": number}) for number, one in enumerate(responses.events(body)))
    shared = {name: value for name, value in body.items() if name not in ("choices", "usage", STEPS_FIELD)}
    shared["object"] = "chat.completion.chunk"
    chunks = []
    for index, choice in enumerate(body["choices"]):
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
        opening: Json = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        ending: Json = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        chunks += [shared | {"choices": [opening]}, shared | {"choices": [ending]}]
    if STEPS_FIELD in body:
        chunks[-1][STEPS_FIELD] = body[STEPS_FIELD]
    match chat.body:
        case {"stream_options": {"include_usage": True}}:
            chunks.append(shared | {"choices": [], "usage": body.get("usage")})
    return b"".join(map(_event, chunks)) + b"data: [DONE]\n\n"


def _event(content: Json) -> bytes:
    name = f"event: {content['type']}\n".encode() if "type" in content else b""
    return name + b"data: " + to_json(content) + b"\n\n"


def _added(first: Any, second: Any) -> Any:
    """Counts are summed at any depth, so that details such as cached_tokens cover all calls too."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _added(first.get(name), second.get(name)) for name in first | second}
    if type(first) in (int, float) and type(second) in (int, float):
        return first + second
    return second if first is None else first


def _with_total(usage: Json) -> Json:
    tokens = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    return usage | {"total_tokens": usage.get("total_tokens") or tokens}
