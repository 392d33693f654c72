"""A student behind an endpoint. Its calls are awaited, so that a client that hangs up closes them."""

import asyncio
import logging
import urllib.request
from collections.abc import AsyncGenerator
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai
from pydantic_core import from_json, to_json

from evaluate.errors import UserError
from evaluate.models import HostedModel
from evaluate.models.completions import read_completion
from evaluate.models.protocol import Failure, Request, Result
from evaluate.models.service_errors import read_error, rejected_parameter, without_key
from pipelines.proxy.chat import Chat
from pipelines.proxy.decoding import decoding
from pipelines.proxy.errors import ApiError
from pipelines.proxy.student import Call, Overrides, Stream, Whole

log = logging.getLogger("pipelines")
_RELAYED_HEADERS = ("content-type", "retry-after", "x-request-id", "x-ratelimit-", "x-should-retry")
_IDLE_SECONDS = 2
"""Many servers close a connection after 5 idle seconds, and a request sent at that moment would be lost."""


class _Wire(HostedModel):
    """What `HostedModel` would send, and how it would read the response, with the sending left to the caller."""

    def key(self) -> str:
        return "unused"

    def body(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        messages = [self._message(turn) for turn in request.turns]
        if request.start:
            messages.append({"role": "assistant", "content": request.start})
        return {"model": self.name, "messages": messages} | self._parameters(request, without)

    def optional(self, request: Request) -> set[str]:
        return {*self._optional_parameters(request), *(self.extra_body or ())}

    def read(self, response: Whole, request: Request, without: frozenset[str]) -> Result:
        text = response.content.decode(errors="replace")
        try:
            if response.status == 200:
                return read_completion(text, request, self.label, self._room(without))
            return read_error(response.status, text, self.label)
        except UserError as error:  # which would end a run. Here it may be one client's key.
            return Failure("unavailable", str(error))


class Upstream:
    """A `Student`. It retries nothing, since the application's client does."""

    def __init__(self, model: HostedModel, pass_keys: bool, concurrency: int | None = None) -> None:
        self.info, self._model = model.info(), _Wire(**model.model_dump())
        self._key = "" if pass_keys else model.key()
        client = self._model.client()
        self._is_azure = isinstance(client, openai.AzureOpenAI)
        path = f"deployments/{model.name}/chat/completions" if self._is_azure else "chat/completions"
        self._address = str(httpx2.URL(f"{client.base_url}{path}", params=client.default_query))
        self._rejected, self._concurrency = frozenset[str](), concurrency

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        """Made inside the event loop. It trusts the certificates and the HTTP proxy that a run's client does.

        That client's library takes several times as long for a call. Cookies would pass from one client to the next.
        """
        address = urlsplit(self._address)
        proxies = {} if urllib.request.proxy_bypass(address.netloc) else urllib.request.getproxies()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=self._concurrency or 0, keepalive_timeout=_IDLE_SECONDS, ssl=httpx2.create_ssl_context()
            ),
            timeout=aiohttp.ClientTimeout(sock_read=self._model.timeout),
            proxy=proxies.get(address.scheme) or proxies.get("all"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def admit(self, chat: Chat) -> None:
        """The endpoint judges."""

    async def forward(self, chat: Chat) -> Whole | Stream:
        return await self._post(chat.sent, chat, chat.streams)

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call:
        call = await self._call(request, overrides, chat)
        assert isinstance(call, Call)
        return call

    async def stream(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        streaming = {"stream": True, "stream_options": chat.body.get("stream_options")}
        return await self._call(request, overrides | streaming, chat)

    async def close(self) -> None:
        await self._http.close()

    async def _call(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        """As in a run, a parameter of ours that the endpoint rejects is left out from then on."""
        if request.continuations:
            return Call(Failure("unsupported", f"{self._model.name} takes no continuations"))
        optional, without = self._model.optional(request) - overrides.keys(), self._rejected
        while True:
            content = await decoding(chat.pixels, self._content, request, without, overrides, chat.image_detail)
            try:
                response = await self._post(content, chat, bool(overrides.get("stream")))
            except ApiError as error:
                return Call(Failure("unavailable", str(error)))
            if isinstance(response, Stream):
                self._remember(without)
                return response
            result = self._model.read(response, request, without)
            if not isinstance(result, Failure):
                self._remember(without)
            elif parameter := rejected_parameter(result, optional - without):
                without |= {parameter}
                continue
            return Call(result, response)

    def _remember(self, rejected: frozenset[str]) -> None:
        for parameter in rejected - self._rejected:
            log.warning("%s rejects %s. Going on without it.", self._model.name, parameter)
        self._rejected |= rejected

    def _content(self, request: Request, without: frozenset[str], overrides: Overrides, detail: str | None) -> bytes:
        """Scaling a photo takes long enough to hold up other clients, so this runs in a thread."""
        body = self._model.body(request, without)
        for name, value in overrides.items():
            if value is None:
                body.pop(name, None)
            else:
                body[name] = value
        if detail:
            parts = [part for one in body["messages"] if isinstance(one["content"], list) for part in one["content"]]
            for part in parts:
                if "image_url" in part:
                    part["image_url"]["detail"] = detail
        return to_json(body)

    async def _post(self, content: bytes, chat: Chat, may_stream: bool) -> Whole | Stream:
        try:
            async with asyncio.timeout(self._model.timeout):
                response = await self._http.post(
                    self._address, data=content, headers=self._headers(chat), allow_redirects=False
                )
            lowered = {name.lower(): value for name, value in response.headers.items()}
            relayed = {name: value for name, value in lowered.items() if name.startswith(_RELAYED_HEADERS)}
            headers = {name: without_key(value, self._key, is_error=False) for name, value in relayed.items()}
            if may_stream and response.status == 200 and response.content_type == "text/event-stream":
                return Stream(headers, self._lines(response), response.close)
            received = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _no_response(error) from None
        received = self._without_key(received, is_error=response.status != 200)
        completion = _completion_in(received) if response.status == 200 else {}
        return Whole(response.status, headers, received, completion)

    def _headers(self, chat: Chat) -> dict[str, str]:
        credentials = {"authorization": f"Bearer {self._key}"} if self._key else dict(chat.credentials)
        if self._is_azure and (self._key or "api-key" in credentials):
            credentials["api-key"] = credentials.pop("authorization").removeprefix("Bearer ")
        return {"content-type": "application/json", **credentials}

    async def _lines(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
        """Whole lines as they come, since a key may lie across two pieces."""
        unfinished = b""
        try:
            async for piece in response.content.iter_any():
                *lines, unfinished = (unfinished + piece).split(b"\n")
                yield b"".join(self._without_key(line) + b"\n" for line in lines)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _no_response(error) from None
        yield self._without_key(unfinished)

    def _without_key(self, received: bytes, is_error: bool = False) -> bytes:
        """The endpoint may quote the proxy's key, which its clients must not learn."""
        text = received.decode(errors="surrogateescape")
        return without_key(text, self._key, is_error or '"choices"' not in text).encode(errors="surrogateescape")


def _no_response(error: Exception) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, "The endpoint timed out. Raise student.timeout.", "upstream_timeout")
    cause = type(error).__name__
    return ApiError(502, f"The endpoint cannot be reached, or broke off ({cause}).", "upstream_unavailable")


def _completion_in(received: bytes) -> dict[str, Any]:
    try:
        body = from_json(received, cache_strings="keys")
    except ValueError:
        return {}
    match body:
        case {"choices": [{"message": dict()}, *_]}:
            return dict(body)
    return {}
