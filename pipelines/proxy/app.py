"""The routes, and what stands around a request: its admission, its limits, and its end when the client hangs up."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from evaluate.errors import UserError
from evaluate.messages import Question
from optimize.strategies.direct import Plain
from pipelines.proxy import responses
from pipelines.proxy.access import Access, ApiError, without_message
from pipelines.proxy.applying import Handled, answer
from pipelines.proxy.capture import Capture
from pipelines.proxy.chat import CHAT, RESPONSES, Chat, Sent
from pipelines.proxy.photos import decoding
from pipelines.proxy.responding import STEPS_HEADER, Responder
from pipelines.proxy.stored import StoredConversations, add_to_conversation, with_its_items
from pipelines.proxy.student import Student, Whole
from pipelines.proxy.upstream import Upstream

log = logging.getLogger("pipelines")
SILENT_SECONDS = 30
"""How long a client may pause within its body. It holds a place among the open requests meanwhile."""
_SMALL_BODY = 400_000
"""Fewer bytes are read in a few milliseconds, which is not worth the hand-over to a thread."""
_KEEP_ALIVE_SECONDS = 75
"""This is longer than clients and load balancers keep an idle connection, so they are the ones to close it."""


@dataclass
class Proxy:
    """The routes under /v1/, as an ASGI application, since it outlives its handler while it streams."""

    student: Student
    strategy: Plain | None
    access: Access
    capture: Capture | None
    body_bytes: int
    requests: int
    """The most that may be open at once."""
    disambiguator: Student | None = None
    _stored: StoredConversations = field(default_factory=StoredConversations, init=False)
    _open: int = field(default=0, init=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = self.access.admit(request.headers)
        if self._open >= self.requests:
            message = f"The proxy has {self.requests} open requests. Try again, or raise limits.requests."
            raise ApiError(429, message, "rate_limit_exceeded")
        self._open += 1
        try:
            await self._serve(request, headers, send)
        except ClientDisconnect:
            return
        finally:
            self._open -= 1

    async def _serve(self, request: Request, headers: dict[str, str], send: Send) -> None:
        path = quote(request.path_params["path"])
        if ".." in path.split("/"):
            raise ApiError(404, "The path leads out of /v1/.", "unknown_url")
        sent = Sent(request.method, path, request.url.query, headers, await self._body(request))
        with_steps = request.headers.get(STEPS_HEADER, "").lower() in ("1", "true")
        if sent.method == "POST" and sent.path in (CHAT, RESPONSES):
            await self._serve_chat(sent, with_steps, request.receive, send)
        else:
            responder = Responder(None, with_steps, send, on_id=lambda _: None)
            await _respond(partial(self._relay, sent), responder, request.receive)

    async def _serve_chat(self, sent: Sent, with_steps: bool, receive: Receive, send: Send) -> None:
        if len(sent.content) < _SMALL_BODY:
            chat, question = self._read(sent)
        else:
            chat, question = await asyncio.to_thread(self._read, sent)
        responder = Responder(chat, with_steps, send, on_id=partial(self._note_response, chat, question))
        await _respond(partial(self._answer, chat, question), responder, receive)
        if self.capture and question and question.images and responder.reply is not None:
            await decoding(self.capture.add, chat, question, responder.reply, responder.handling)

    def _note_response(self, chat: Chat, question: Question | None, response_id: str) -> None:
        may_have_a_photo = question or chat.may_have_a_stored_photo or b"input_image" in chat.sent.content
        if not may_have_a_photo:
            self._stored.note_without_photos(response_id)

    async def _relay(self, sent: Sent) -> Handled:
        return Handled("passed", await self.student.relay(sent))

    async def _answer(self, chat: Chat, question: Question | None) -> Handled:
        is_stored = chat.is_responses and isinstance(self.student, Upstream)
        if is_stored and question and self.strategy and not self.strategy.answers_once:
            return await self._answer_outside_the_store(chat, question)
        return await answer(chat, question, self.strategy, self.student, self.disambiguator)

    async def _answer_outside_the_store(self, chat: Chat, question: Question) -> Handled:
        """Runs a strategy that makes several calls, or reads the answer, so that only what the user is told is kept."""
        detached = await with_its_items(chat, self.student) if chat.original.get("conversation") else None
        asked = detached.question() if detached else question
        if not asked:  # the conversation has no photo
            return await answer(chat, None, self.strategy, self.student)
        handled = await answer(detached or chat, asked, self.strategy, self.student, self.disambiguator)
        response = handled.response
        if not (isinstance(response, Whole) and response.body):
            return handled
        is_our_own = "output" not in response.body
        told = responses.as_response(response.body, chat.original) if is_our_own else response.body
        if detached:
            await add_to_conversation(chat, told, self.student)
        elif is_our_own:
            self._stored.note_own(chat, told)
        return handled

    def _read(self, sent: Sent) -> tuple[Chat, Question | None]:
        chat = Chat(sent)
        if chat.is_responses:
            chat = self._stored.resolved(chat)
        question = chat.question() if self.strategy or self.capture else None
        return chat, question

    async def _body(self, request: Request) -> bytes:
        message = f"The body is over {self.body_bytes:,} bytes. Scale the images down, or raise limits.body_mb."
        if int(request.headers.get("content-length", 0)) > self.body_bytes:
            raise ApiError(413, message, "request_too_large")
        body = bytearray()
        try:
            async with asyncio.timeout(SILENT_SECONDS) as silence:
                async for piece in request.stream():
                    body += piece
                    if len(body) > self.body_bytes:
                        raise ApiError(413, message, "request_too_large")
                    silence.reschedule(asyncio.get_running_loop().time() + SILENT_SECONDS)
        except TimeoutError:
            raise ApiError(408, f"The body stopped for {SILENT_SECONDS} seconds. Send it again.", "timeout") from None
        return bytes(body)


async def _respond(handle: Callable[[], Awaitable[Handled]], responder: Responder, receive: Receive) -> None:
    """Handles a request and writes its response, unless the client hangs up first."""

    async def handle_and_write() -> None:
        await responder.write(await handle())

    try:
        await _until_hang_up(handle_and_write(), receive)
    except ApiError:
        raise
    except Exception as error:  # the server would log its message, which may quote the request
        log.warning("A request failed: %s.", without_message(error))
        if not responder.handling:
            raise ApiError(500, "The proxy failed on this request. Its log names the place.") from None


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels the work when the client goes. Once the body is read, the server's next message says just that."""
    working = asyncio.create_task(work)
    listening = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()


def make_app(proxy: Proxy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await proxy.student.close()
        if proxy.disambiguator:
            await proxy.disambiguator.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    name = proxy.student.info().name
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "visual-o1"}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    @app.get("/v1/models/{wanted:path}")
    async def models(request: Request, wanted: str | None = None) -> dict[str, Any]:
        proxy.access.admit(request.headers)
        if wanted not in (None, name):
            raise ApiError(404, f"The proxy serves {name}.", "model_not_found", "model")
        return model if wanted else {"object": "list", "data": [model]}

    app.router.add_route("/v1/{path:path}", proxy)  # type: ignore[arg-type]

    @app.exception_handler(ApiError)
    async def refused(_: Request, error: ApiError) -> Response:
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. The proxy takes GET /health and the routes under /v1/, so end base_url in /v1."
        return ApiError(error.status_code, message, "unknown_url").response()

    return app


def listen(host: str, port: int) -> socket.socket:
    """Opens the port. Clients that connect before `run` wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change host or port.") from None
    # asyncio sets this only on sockets that it made. Without it, a response's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def make_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
    )
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """SIGTERM or Ctrl-C closes the port and lets the open requests finish. A second Ctrl-C does not wait."""
    server = make_server(app)
    # uvicorn raises the signal again once it has shut down, which would make a clean stop look like a crash.
    before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        server.run([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
