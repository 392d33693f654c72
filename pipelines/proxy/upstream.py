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
from pipelines.proxy.chat import CHAT, RESPONSES, Chat, Sent
from pipelines.proxy.photos import decoding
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
        self._model = model
        self._info = model.info()
        self._key = "" if pass_keys else model.key()
        self._client = model.new_client("unused")
        self._is_azure = isinstance(self._client, openai.AzureOpenAI)
        self._concurrency = concurrency
        self._scales = scales or is_second
        self._is_second = is_second

    def info(self) -> ModelInfo:
        return self._info

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        """The HTTP client, which is made on first use, inside the event loop.

        It trusts the certificates and the HTTP proxy that a run's client does, whose library takes several times as
        long for a call. It keeps no cookies, which would pass from one client to the next.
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
        """Asks for a chat completion. As in a run, a parameter of ours that is rejected is left out from then on."""
        objections: dict[str, str] = {}
        while True:
            without = self._model.left_out(objections)
            if self._scales:
                body = await decoding(self._scaled, request, without, chat)
            else:
                body = self._model.body(request, without)
            body = {name: value for name, value in (body | overrides).items() if value is not None}
            response = await self._post(chat, CHAT, body)
            call = self._outcome(request, response, without)
            if self._is_settled(request, call, objections, fixed={*without, *overrides}):
                return call

    def _outcome(self, request: Request, response: Whole | Stream, without: frozenset[str]) -> Call | Stream:
        return response if isinstance(response, Stream) else self._read(request, response, without)

    def _is_settled(self, request: Request, call: Call | Stream, objections: dict[str, str], fixed: set[str]) -> bool:
        result = None if isinstance(call, Stream) else call.result
        return self._model.is_settled(request, result, objections, fixed)

    def _scaled(self, request: Request, without: frozenset[str], chat: Chat) -> dict[str, Any]:
        turns = chat.decoded(request.turns)
        if self._is_second:
            turns = tuple(Turn(turn.role, turn.text, turn.images) for turn in turns)
        return self._model.body(replace(request, turns=turns), without)

    async def _ask_responses(self, request: Request, overrides: Overrides, chat: Chat) -> Call | Stream | None:
        """Asks through /v1/responses. Returns None where a chat completion has to stand in."""
        body = self._responses_body(request, chat)
        if body is None:
            return None
        self._adjust_for_this_call(body, request, overrides, chat)
        objections: dict[str, str] = {}
        while True:
            without = self._model.left_out(objections)
            response = await self._post(chat, RESPONSES, self._own_settings(request, without) | body)
            call = self._outcome(request, response, without)
            if self._is_settled(request, call, objections, fixed={*without, *overrides}):
                break
        if self._lacks_responses(response, chat):
            return None
        if _lacks_logprobs(call) and not responses.needs_its_service(chat.original):
            return None
        return call

    def _responses_body(self, request: Request, chat: Chat) -> dict[str, Any] | None:
        """The answer's call is the client's own request, edited. It is None where that cannot hold the turns."""
        if request.step != "answer":
            max_tokens = request.max_tokens + self._info.tariff.reasoning_tokens
            return responses.further_call(chat.original, request.turns, max_tokens)
        question = chat.question()
        return responses.edited(chat.original, question, request.turns) if question else None

    def _adjust_for_this_call(self, body: dict[str, Any], request: Request, overrides: Overrides, chat: Chat) -> None:
        """Sets the model, the streaming and the log-probabilities, and lets only one call add to a conversation."""
        if chat.has_added_to_conversation:  # which only happens where the endpoint would not list its items
            body.pop("conversation", None)
        if "conversation" in body:
            chat.has_added_to_conversation = True
        body["model"] = self._model.name
        if body.get("stream") and not overrides.get("stream"):
            body["stream"] = False
        if not body.get("stream"):
            body.pop("stream_options", None)
        if request.logprob:
            included = set(body.get("include") or ())
            included.add("message.output_text.logprobs")
            body["include"] = list(included)

    def _own_settings(self, request: Request, without: frozenset[str]) -> dict[str, Any]:
        """Returns the settings that the answer was measured under. A server that gets no temperature samples."""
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
        try:
            async with asyncio.timeout(self._model.timeout):
                response = await self._http.request(
                    sent.method,
                    self._address(sent),
                    data=sent.content or None,
                    headers=self._headers(sent),
                    allow_redirects=False,
                )
            headers = {
                name: without_key(value, self._key, is_error=False)
                for name, value in passed_on(response.headers).items()
            }
            if response.status == 200 and response.content_type == "text/event-stream":
                return Stream(headers, self._lines(response), response.close)
            received = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _no_response(error) from None
        received = self._without_key(received, is_error=response.status >= 400)
        is_reply = response.status == 200 and sent.path in (CHAT, RESPONSES)
        return Whole(response.status, headers, received, _reply_in(received) if is_reply else {})

    def _address(self, sent: Sent) -> str:
        path = sent.path
        if self._is_azure and path in (CHAT, "completions", "embeddings"):
            path = f"deployments/{self._model.name}/{path}"
        address = f"{self._client.base_url}{path}"
        queries = [query for query in (urlencode(dict(self._client.default_query)), sent.query) if query]
        return f"{address}?{'&'.join(queries)}" if queries else address

    def _headers(self, sent: Sent) -> dict[str, str]:
        headers = dict(sent.headers)
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        if sent.path in (CHAT, RESPONSES):
            headers["content-type"] = "application/json"
        if self._is_azure and (self._key or "api-key" in headers):
            headers["api-key"] = headers.pop("authorization").removeprefix("Bearer ")
        return headers

    async def _lines(self, response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
        """Yields whole lines as they come, since a key may lie across two pieces."""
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


def _lacks_logprobs(call: Call | Stream) -> bool:
    if isinstance(call, Stream) or not call.request.logprob:
        return False
    return isinstance(call.result, Failure) and call.result.kind == "unsupported"


def _no_response(error: Exception) -> ApiError:
    if isinstance(error, TimeoutError):
        return ApiError(504, "The endpoint timed out. Raise student.timeout.", "upstream_timeout")
    cause = type(error).__name__
    return ApiError(502, f"The endpoint cannot be reached, or broke off ({cause}).", "upstream_unavailable")


def _reply_in(received: bytes) -> dict[str, Any]:
    """Returns the JSON of a model's reply, or nothing if the bytes hold something else."""
    try:
        body = from_json(received, cache_strings="keys")
    except ValueError:
        return {}
    match body:
        case {"choices": [{"message": dict()}, *_]} | {"output": list()}:
            return dict(body)
    return {}
