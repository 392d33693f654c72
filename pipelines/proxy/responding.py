"""Writes a response to the client, whole or as server-sent events, with the usage of all calls and their steps."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Response
from pydantic_core import from_json, to_json
from starlette.types import Send

from evaluate.models.protocol import Failure
from pipelines.proxy import responses
from pipelines.proxy.access import ApiError
from pipelines.proxy.applying import ANSWER, STATUS_HEADER, Handled
from pipelines.proxy.chat import Chat
from pipelines.proxy.events import STEPS_FIELD, as_events, encoded
from pipelines.proxy.responses import Json
from pipelines.proxy.student import Call, Stream, Whole
from pipelines.proxy.usage import total_usage

HANDLING_HEADER = "x-visual-o1"
STEPS_HEADER = "x-visual-o1-steps"
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responder:
    """A response to which there is nothing to add keeps its bytes. Without a `chat`, nothing is read or added."""

    def __init__(self, chat: Chat | None, with_steps: bool, send: Send, on_id: Callable[[str], None]) -> None:
        """`on_id` is told the id of a response to /v1/responses, before the client can follow up on it."""
        self._chat = chat
        self._is_responses = chat is not None and chat.is_responses
        self._with_steps = with_steps
        self._send = send
        self._on_id = on_id
        self._streamed: list[str] = []
        self._has_ended = chat is None
        self.handling = ""
        """How the request was handled. It is empty until the response has begun."""
        self.reply: str | None = None
        """The reply's text, once all of it is known."""

    async def write(self, handled: Handled) -> None:
        headers = handled.response.headers | {HANDLING_HEADER: handled.handling}
        if isinstance(handled.response, Stream):
            await self._write_stream(handled, handled.response, headers)
        else:
            await self._write_whole(handled, handled.response, headers)

    async def _write_stream(self, handled: Handled, stream: Stream, headers: dict[str, str]) -> None:
        try:
            await self._begin(Response(headers=headers | _STREAM_HEADERS), with_length=False)
            async with aclosing(self._relayed(handled, stream)) as pieces:
                async for piece in pieces:
                    await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        finally:
            stream.close()
        await self._send({"type": "http.response.body", "body": b""})

    async def _write_whole(self, handled: Handled, response: Whole, headers: dict[str, str]) -> None:
        content = response.content
        if response.body and self._chat:
            body = self._completed(handled, response, self._chat)
            if self._chat.streams:
                content = as_events(body, self._chat)
                headers = headers | _STREAM_HEADERS
            elif not content or body != response.body:
                content = to_json(body)
                headers = headers | {"content-type": "application/json"}
        await self._begin(Response(content, response.status, headers), with_length=True)
        await self._send({"type": "http.response.body", "body": content})

    async def _begin(self, response: Response, with_length: bool) -> None:
        headers = [(name, value) for name, value in response.raw_headers if with_length or name != b"content-length"]
        self.handling = response.headers[HANDLING_HEADER]
        await self._send({"type": "http.response.start", "status": response.status_code, "headers": headers})

    def _completed(self, handled: Handled, response: Whole, chat: Chat) -> Json:
        """Returns the body in the client's interface, with the usage of all calls and any steps."""
        body = response.body
        usage = body.get("usage")
        if chat.is_responses and "output" not in body:
            body = responses.as_response(body, chat.original)
            if usage:
                usage = responses.usage_of(usage)
        if chat.is_responses:
            self._on_id(str(body.get("id")))
        text = response.choice["message"].get("content")
        self.reply = text if isinstance(text, str) else ""
        if total := total_usage(usage, handled.calls, chat.is_responses, already_in=response.body.get("usage")):
            body = body | {"usage": total}
        return body | self._steps(handled)

    def _steps(self, handled: Handled) -> Json:
        """Returns the field that lists the steps, or nothing if the client has not asked for it."""
        if not self._with_steps:
            return {}
        steps = [_step_of(call) for call in handled.calls]
        is_declined = STATUS_HEADER in handled.response.headers
        if handled.handling != "applied" and not is_declined:
            steps.append({"name": "original", "text": self.reply})
        elif isinstance(handled.response, Stream):
            steps.append({"name": ANSWER, "text": self.reply})
        field: Json = {"handling": handled.handling, "steps": steps}
        if handled.lessons:
            field["lessons"] = handled.lessons
        return {STEPS_FIELD: field}

    async def _relayed(self, handled: Handled, stream: Stream) -> AsyncGenerator[bytes, None]:
        """OpenAI's clients raise on an event that holds an error, so a stream that breaks off ends in one."""
        try:
            async with aclosing(stream.pieces) as pieces:
                async for piece in pieces:
                    yield b"\n".join(self._line(handled, line) for line in piece.split(b"\n"))
            if not self._has_ended:
                raise ApiError(502, "The endpoint broke off before the end of its reply.", "upstream_unavailable")
        except ApiError as error:
            kind = {"type": "error"} if self._is_responses else {}
            yield b"\n\n" + encoded(kind | error.body())

    def _line(self, handled: Handled, line: bytes) -> bytes:
        """Returns a line of the stream for the client. One to which there is nothing to add keeps its bytes."""
        if not (self._chat and line.startswith(b"data:")):
            return line
        try:
            event = from_json(line.removeprefix(b"data:"), cache_strings="keys")
        except ValueError:
            if b"[DONE]" in line:
                self._has_ended = True
            return line
        if not isinstance(event, dict):
            return line
        self._follow(event)
        changed = self._with_our_fields(event, handled)
        return line if changed == event else b"data: " + to_json(changed)

    def _follow(self, event: Json) -> None:
        """Collects the reply's text, and notes when the stream has ended properly."""
        match event:
            case {"choices": [{"delta": {"content": str(text)}} as choice, *_]} if not choice.get("index"):
                self._streamed.append(text)
            case {"type": "response.output_text.delta", "delta": str(text)}:
                self._streamed.append(text)
        if event.get("error") or event.get("type") == "error":
            self._has_ended = True
        if _holds_whole_response(event):
            self._on_id(str(event["response"].get("id")))
        if _ends_reply(event):
            self._has_ended = True
            self.reply = "".join(self._streamed)

    def _with_our_fields(self, event: Json, handled: Handled) -> Json:
        """Adds the steps to the event that ends the reply, and our calls' usage to any that holds a usage."""
        is_wrapped = _holds_whole_response(event)
        body = event["response"] if is_wrapped else event
        if _ends_reply(event):
            body = body | self._steps(handled)
        if body.get("usage"):
            body = body | {"usage": total_usage(body["usage"], handled.calls, self._is_responses)}
        return event | {"response": body} if is_wrapped else body


def _holds_whole_response(event: Json) -> bool:
    """Tells whether this is the last event of a stream from /v1/responses."""
    return event.get("type") in _LAST_EVENTS and isinstance(event.get("response"), dict)


def _ends_reply(event: Json) -> bool:
    if _holds_whole_response(event):
        return True
    return any(isinstance(choice, dict) and choice.get("finish_reason") for choice in event.get("choices") or ())


def _step_of(call: Call) -> Json:
    if isinstance(call.result, Failure):
        return {"name": call.request.step, "failed": call.result.kind}
    return {"name": call.request.step, "text": call.result.text, "cut_off": call.result.finish == "length"}
