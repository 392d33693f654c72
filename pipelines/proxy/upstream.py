"""A student behind an endpoint. `HostedModel` writes and reads each call, and this awaits it.

So a client that hangs up closes its calls.
"""

import asyncio
import urllib.request
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import urlencode, urlsplit

import aiohttp
import httpx2
import openai
from pydantic_core import from_json, to_json

from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models import HostedModel
from evaluate.models.keys import without_key
from evaluate.models.protocol import Failure, ModelInfo, Request, Result, Turn
from pipelines.proxy import responses
from pipelines.proxy.access import ApiError, passed_on
from pipelines.proxy.chat import CHAT, RESPONSES, Chat, Sent, decoding
from pipelines.proxy.student import Call, Overrides, Stream, Whole

_NO_SUCH_ROUTE = (404, 405, 501)
_IDLE_SECONDS = 2
"""Many servers close a connection after 5 idle seconds, and a request sent at that moment would be lost."""


class Upstream:
    """A `Student`. It retries nothing, since the application's client does.

    With `scales`, photos are scaled down and lose their metadata. A model that `is_second` is at another service,
    which gets nothing of the client's but texts and such photos.
    """

    def __init__(
        self, model: HostedModel, pass_keys: bool, concurrency: int = 0, scales: bool = False, is_second: bool = False
    ) -> None:
        self._model, self._info, self._key = model, model.info(), "" if pass_keys else model.key()
        self._client = model.new_client("unused")
        self._is_azure = isinstance(self._client, openai.AzureOpenAI)
        self._concurrency, self._scales, self._is_second = concurrency, scales or is_second, is_second

    def info(self) -> ModelInfo:
        return self._info

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        """Made inside the event loop. It trusts the certificates and the HTTP proxy that a run's client does.

        That client's library takes several times as long for a call. Cookies would pass from one client to the next.
        """
        address = urlsplit(self._model.url)
        proxies = {} if urllib.request.proxy_bypass(address.netloc) else urllib.request.getproxies()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=self._concurrency, keepalive_timeout=_IDLE_SECONDS, ssl=httpx2.create_ssl_context()
            ),
            timeout=aiohttp.ClientTimeout(sock_read=self._model.timeout),
            proxy=proxies.get(address.scheme) or proxies.get("all"),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def close(self) -> None:
        await self._http.close()

    async def forward(self, chat: Chat) -> Whole | Stream:
        response = await self.relay(chat.sent)
        if self._lacks_responses(response, chat):
            messages = [turn.message(lambda picture: picture.url) for turn in chat.turns]
            body = chat.parameters(for_answer=True) | {"model": chat.body.get("model"), "messages": messages}
            return await self._post(chat, CHAT, body)
        return response

    async def ask(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        if request.continuations or request.features:
            message = f"{self._model.name} takes no continuations, and gives no features"
            return Call(request, Failure("unsupported", message))
        if self._is_second and chat.is_private:
            return Call(request, Failure("unsupported", "a private request goes to no other service"))
        try:
            needs_the_stored_photo = chat.may_have_a_stored_photo and not self._is_second
            if chat.is_responses and (request.step == "answer" or needs_the_stored_photo):
                if call := await self._ask_responses(request, overrides, chat):
                    return call
                overrides = overrides | {"stream": None}
            return await self._ask_chat(request, overrides, chat)
        except ApiError as error:
            return Call(request, Failure("unavailable", str(error)))

    async def _ask_chat(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream:
        """As in a run, a parameter of ours that the endpoint rejects is left out from then on."""
        objections: dict[str, str] = {}
        while True:
            without = self._model.left_out(objections)
            scaled = await decoding(self._scaled, request, without, chat) if self._scales else None
            body = scaled or self._model.body(request, without)
            body = {name: value for name, value in (body | overrides).items() if value is not None}
            response = await self._post(chat, CHAT, body)
            call = response if isinstance(response, Stream) else self._read(request, response, without)
            if self._model.is_settled(request, getattr(call, "result", None), objections, {*without, *overrides}):
                return call

    def _scaled(self, request: Request, without: frozenset[str], chat: Chat) -> dict[str, Any]:
        turns = chat.decoded(request.turns)
        if self._is_second:
            turns = tuple(Turn(turn.role, turn.text, turn.images) for turn in turns)
        return self._model.body(replace(request, turns=turns), without)

    async def _ask_responses(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream | None:
        """None where a chat completion has to stand in."""
        question = chat.question()
        if request.step != "answer":
            body = responses.further_call(
                chat.original, request.turns, request.max_tokens + self._info.tariff.reasoning_tokens
            )
        elif question and (edited := responses.edited(chat.original, question, request.turns)):
            body = edited
        else:
            return None
        if chat.has_added_to_conversation:  # which only happens where the endpoint would not list its items
            body.pop("conversation", None)
        chat.has_added_to_conversation |= "conversation" in body
        body["model"] = self._model.name
        if body.get("stream") and not overrides.get("stream"):
            body["stream"] = False
        if not body.get("stream"):
            body.pop("stream_options", None)
        if request.logprob:
            body["include"] = [*{*(body.get("include") or ()), "message.output_text.logprobs"}]
        objections: dict[str, str] = {}
        while True:
            without = self._model.left_out(objections)
            response = await self._post(chat, RESPONSES, self._own_settings(request, without) | body)
            if isinstance(response, Stream):
                self._model.is_settled(request, None, objections, without)
                return response
            call = self._read(request, response, without)
            if self._model.is_settled(request, call.result, objections, {*without, *overrides}):
                break
        lacks_logprobs = isinstance(call.result, Failure) and call.result.kind == "unsupported" and request.logprob
        if self._lacks_responses(response, chat) or (lacks_logprobs and not responses.needs_its_service(chat.original)):
            return None
        return call

    def _own_settings(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """Those that the answer was measured under, such as temperature 0. A server that gets none samples."""
        parameters = self._model.body(replace(request, turns=()), without)
        names = {"temperature", "repetition_penalty", *(self._model.extra_body or ())}
        settings = {name: value for name, value in parameters.items() if name in names}
        if "reasoning_effort" in parameters:
            settings["reasoning"] = {"effort": parameters["reasoning_effort"]}
        return settings

    def _lacks_responses(self, response: Whole | Stream, chat: Chat) -> bool:
        is_missing = isinstance(response, Whole) and response.status in _NO_SUCH_ROUTE
        return chat.is_responses and is_missing and not responses.needs_its_service(chat.original)

    def _read(self, request: Request, response: Whole, without: frozenset[str]) -> Call:
        content = to_json(response.completion) if "output" in response.body else response.content
        result: Result
        try:
            result = self._model.read(response.status, content.decode(errors="replace"), request, without)
        except UserError as error:  # which would end a run. Here it may be one client's key.
            result = Failure("unavailable", str(error))
        return Call(request, result, response)

    async def _post(self, chat: Chat, path: str, body: dict[str, Any]) -> Whole | Stream:
        content = to_json(body)
        headers = {} if self._is_second else dict(chat.sent.headers)
        if "idempotency-key" in headers:  # under one key, a service would give every call the first one's reply
            headers["idempotency-key"] += f"-{digest(content)[:12]}"
        query = "" if self._is_second else chat.sent.query
        return await self.relay(Sent("POST", path, query, headers | {"content-type": "application/json"}, content))

    async def relay(self, sent: Sent) -> Whole | Stream:
        content = sent.content or None
        try:
            async with asyncio.timeout(self._model.timeout):
                response = await self._http.request(
                    sent.method, self._address(sent), data=content, headers=self._headers(sent), allow_redirects=False
                )
            headers = {name: without_key(one, self._key, False) for name, one in passed_on(response.headers).items()}
            if response.status == 200 and response.content_type == "text/event-stream":
                return Stream(headers, self._lines(response), response.close)
            received = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _no_response(error) from None
        received = self._without_key(received, is_error=response.status >= 400)
        is_reply = response.status == 200 and sent.path in (CHAT, RESPONSES)
        return Whole(response.status, headers, received, _reply_in(received) if is_reply else {})

    def _address(self, sent: Sent) -> str:
        by_deployment = self._is_azure and sent.path in (CHAT, "completions", "embeddings")
        deployment = f"deployments/{self._model.name}/" * by_deployment
        query = "&".join(filter(None, [urlencode(dict(self._client.default_query)), sent.query]))
        return f"{self._client.base_url}{deployment}{sent.path}" + f"?{query}" * bool(query)

    def _headers(self, sent: Sent) -> dict[str, str]:
        headers = sent.headers | ({"authorization": f"Bearer {self._key}"} if self._key else {})
        if sent.path in (CHAT, RESPONSES):
            headers["content-type"] = "application/json"
        if self._is_azure and (self._key or "api-key" in headers):
            headers["api-key"] = headers.pop("authorization").removeprefix("Bearer ")
        return headers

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
        return without_key(text, self._key, is_error).encode(errors="surrogateescape")


def _no_response(error: Exception) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, "The endpoint timed out. Raise student.timeout.", "upstream_timeout")
    cause = type(error).__name__
    return ApiError(502, f"The endpoint cannot be reached, or broke off ({cause}).", "upstream_unavailable")


def _reply_in(received: bytes) -> dict[str, Any]:
    try:
        body = from_json(received, cache_strings="keys")
    except ValueError:
        return {}
    match body:
        case {"choices": [{"message": dict()}, *_]} | {"output": list()}:
            return dict(body)
    return {}
