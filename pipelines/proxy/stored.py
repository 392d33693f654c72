"""Conversations that the endpoint stores for a client of /v1/responses.

They must hold what the user asked and what the user was told, and neither our further calls nor a withheld answer.
"""

import logging
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from pydantic_core import from_json, to_json

from pipelines.proxy import responses
from pipelines.proxy.chat import Chat, Sent
from pipelines.proxy.responses import Json
from pipelines.proxy.student import Student, Whole

log = logging.getLogger("pipelines")
_MOST_BYTES = 64_000_000
"""The proxy's own responses are remembered with their requests' photos, so their size is limited."""
_MOST_OWN_RESPONSES = 2000
_MOST_IDS = 100_000
"""A response without photos is remembered by its id alone, so many more of those fit."""
_MOST_ITEMS = 2000
"""A longer conversation is not read to its end, since each page of it takes a call."""
_ITEMS_A_CALL = 20
"""OpenAI adds no more than that to a conversation at a time."""


@dataclass(frozen=True, slots=True)
class _OwnResponse:
    """A response that the proxy has made, so that the endpoint does not know its id."""

    previous_id: str | None
    items: list[Json]
    size: int


class StoredConversations:
    """Remembers what the endpoint cannot know of the latest responses, in memory alone."""

    def __init__(self) -> None:
        self._own: OrderedDict[str, _OwnResponse] = OrderedDict()
        self._without_photos: OrderedDict[str, None] = OrderedDict()

    def resolved(self, chat: Chat) -> Chat:
        """Turns a follow-up on one of the proxy's own responses into one on the last that the endpoint knows."""
        previous_id = str(chat.original.get("previous_response_id"))
        if own := self._own.get(previous_id):
            items = [*own.items, *responses.input_items(chat.original)]
            chat = chat.with_body({"previous_response_id": own.previous_id, "input": items})
        chat.follows_only_text = previous_id in self._without_photos
        return chat

    def note_without_photos(self, response_id: str) -> None:
        """Notes a response whose follow-ups get no experience, unless they bring a photo."""
        self._without_photos[response_id] = None
        if len(self._without_photos) > _MOST_IDS:
            self._without_photos.popitem(last=False)

    def note_own(self, chat: Chat, response: Json) -> None:
        if chat.original.get("store") is False:
            return
        items = [*responses.input_items(chat.original), *_said_in(response)]
        self._own[response["id"]] = _OwnResponse(
            previous_id=chat.original.get("previous_response_id"), items=items, size=len(chat.sent.content)
        )
        while len(self._own) > _MOST_OWN_RESPONSES or sum(one.size for one in self._own.values()) > _MOST_BYTES:
            self._own.popitem(last=False)


async def with_its_items(chat: Chat, student: Student) -> Chat | None:
    """Returns the request with its conversation's items as input, so that its calls add nothing to that conversation.

    The result is None if the endpoint does not list them.
    """
    items: list[Json] = []
    query: dict[str, Any] = {"order": "asc", "limit": 100, "include[]": "message.input_image.image_url"}
    while len(items) < _MOST_ITEMS:
        page = await _call(student, chat, "GET", query=urlencode(query), content=b"")
        if not (page and isinstance(page.get("data"), list)):
            return None
        items += [_as_input(item) for item in page["data"] if item.get("type") != "reasoning"]
        if not page.get("has_more"):
            return chat.with_body({"conversation": None, "input": [*items, *responses.input_items(chat.original)]})
        query["after"] = page.get("last_id")
    return None


async def add_to_conversation(chat: Chat, response: Json, student: Student) -> None:
    """Adds the user's own words, and the reply that the user gets, to the endpoint's conversation."""
    items = [*responses.input_items(chat.original), *_said_in(response)]
    for first in range(0, len(items), _ITEMS_A_CALL):
        content = to_json({"items": items[first : first + _ITEMS_A_CALL]})
        if await _call(student, chat, "POST", query="", content=content) is None:
            log.warning("The endpoint did not add a turn to its conversation, so follow-ups will lack that turn.")
            return


async def _call(student: Student, chat: Chat, method: str, query: str, content: bytes) -> Json | None:
    """Calls the endpoint's route for the items of the chat's conversation. Returns its JSON, or None if it fails."""
    conversation = chat.original["conversation"]
    name = conversation.get("id") if isinstance(conversation, dict) else conversation
    headers = {key: value for key, value in chat.sent.headers.items() if key != "idempotency-key"}
    headers["content-type"] = "application/json"
    path = f"conversations/{quote(str(name), safe='')}/items"
    response = await student.relay(Sent(method, path, query, headers, content))
    if not isinstance(response, Whole) or response.status != 200:
        return None
    try:
        body = from_json(response.content)
    except ValueError:
        return None
    return body if isinstance(body, dict) else None


def _said_in(response: Json) -> list[Json]:
    return [_as_input(item) for item in response["output"] if item.get("type") != "reasoning"]


def _as_input(item: Json) -> Json:
    """Makes an item fit to be sent again. It loses its id, which names it in one place of the endpoint's store."""
    if item.get("role") == "assistant":
        texts = [part.get("text") or part.get("refusal") or "" for part in item["content"]]
        return {"role": "assistant", "content": "".join(texts)}
    return {key: value for key, value in item.items() if key not in ("id", "status")}
