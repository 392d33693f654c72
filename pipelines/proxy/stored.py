"""Conversations that the endpoint stores for a client of /v1/responses.

They must hold what the user asked and what the user was told, and neither our further calls nor a withheld answer.
"""

import logging
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote, urlencode

from pydantic_core import from_json, to_json

from pipelines.proxy import responses
from pipelines.proxy.chat import Chat, Sent
from pipelines.proxy.responses import Json
from pipelines.proxy.student import Student, Whole

log = logging.getLogger("pipelines")
_MOST_BYTES = 64_000_000
_MOST_ITEMS = 2000
_ITEMS_A_CALL = 20
"""OpenAI adds no more than that to a conversation at a time."""


@dataclass(frozen=True, slots=True)
class _OwnResponse:
    """One that the proxy has made, so that the endpoint does not know its id."""

    previous_id: str | None
    items: list[Json]
    size: int


class StoredConversations:
    """It remembers the latest responses, in memory alone."""

    def __init__(self) -> None:
        self._own: OrderedDict[str, _OwnResponse] = OrderedDict()
        self._without_photos: OrderedDict[str, None] = OrderedDict()

    def resolved(self, chat: Chat) -> Chat:
        """A follow-up on one of the proxy's own responses, as one on the last that the endpoint knows."""
        previous_id = str(chat.original.get("previous_response_id"))
        if own := self._own.get(previous_id):
            items = [*own.items, *responses.input_items(chat.original)]
            chat = chat.with_body({"previous_response_id": own.previous_id, "input": items})
        chat.follows_only_text = previous_id in self._without_photos
        return chat

    def note_without_photos(self, response_id: str) -> None:
        """Follow-ups on it get no experience, unless they bring a photo."""
        self._without_photos[response_id] = None
        if len(self._without_photos) > _MOST_ITEMS * 50:
            self._without_photos.popitem(last=False)

    def note_own(self, chat: Chat, response: Json) -> None:
        if chat.original.get("store") is False:
            return
        items = [*responses.input_items(chat.original), *_said_in(response)]
        self._own[response["id"]] = _OwnResponse(
            chat.original.get("previous_response_id"), items, len(chat.sent.content)
        )
        while len(self._own) > _MOST_ITEMS or sum(one.size for one in self._own.values()) > _MOST_BYTES:
            self._own.popitem(last=False)


async def with_its_items(chat: Chat, student: Student) -> Chat | None:
    """The request with its conversation's items as input, so that its calls add nothing to that conversation.

    None if the endpoint does not list them.
    """
    items: list[Json] = []
    query: dict[str, Any] = {"order": "asc", "limit": 100, "include[]": "message.input_image.image_url"}
    while len(items) < _MOST_ITEMS:
        page = await _call(student, chat, "GET", urlencode(query), b"")
        if not (page and isinstance(page.get("data"), list)):
            return None
        items += [_as_input(item) for item in page["data"] if item.get("type") != "reasoning"]
        if not page.get("has_more"):
            return chat.with_body({"conversation": None, "input": [*items, *responses.input_items(chat.original)]})
        query["after"] = page.get("last_id")
    return None


async def add_to_conversation(chat: Chat, response: Json, student: Student) -> None:
    """The user's own words, and the reply that the user gets."""
    items = [*responses.input_items(chat.original), *_said_in(response)]
    for first in range(0, len(items), _ITEMS_A_CALL):
        if await _call(student, chat, "POST", "", to_json({"items": items[first : first + _ITEMS_A_CALL]})) is None:
            log.warning("The endpoint did not add a turn to its conversation, so follow-ups will lack that turn.")
            return


async def _call(student: Student, chat: Chat, method: str, query: str, content: bytes) -> Json | None:
    conversation = chat.original["conversation"]
    name = conversation.get("id") if isinstance(conversation, dict) else conversation
    headers = {key: value for key, value in chat.sent.headers.items() if key != "idempotency-key"}
    sent = Sent(method, f"conversations/{quote(str(name), safe='')}/items", query, headers, content)
    response = await student.relay(replace(sent, headers=headers | {"content-type": "application/json"}))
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
    """Without its id, which names it in one place of the endpoint's store."""
    if item.get("role") == "assistant":
        texts = [part.get("text") or part.get("refusal") or "" for part in item["content"]]
        return {"role": "assistant", "content": "".join(texts)}
    return {key: value for key, value in item.items() if key not in ("id", "status")}
