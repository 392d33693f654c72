"""OpenAI's Responses interface, in terms of chat completions."""

import uuid
from collections.abc import Sequence
from typing import Any

from evaluate.messages import Question, Turn, responses_messages

Json = dict[str, Any]
_KEPT_BY_THE_SERVICE = ("previous_response_id", "conversation", "prompt")
_ITS_OWN = (
    *_KEPT_BY_THE_SERVICE,
    "input",
    "instructions",
    "max_output_tokens",
    "text",
    "reasoning",
    "tools",
    "tool_choice",
    "max_tool_calls",
    "include",
    "truncation",
    "background",
    "context_management",
    "stream_options",
    "metadata",  # which OpenAI takes in a chat completion only if that is stored
)
"""A chat completion lacks these parameters, or has them in another form."""
_ON_EVERY_CALL = ("previous_response_id", "user", "safety_identifier", "service_tier")
_FEWEST_TOKENS = 16
"""OpenAI refuses a lower limit."""
_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
"""Maps a chat completion's `finish_reason` to the reason why a response is incomplete."""
_USAGE = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "total_tokens": "total_tokens"}
"""Maps the names of a chat completion's counts to those of a response's."""


def chat_request(request: Json) -> Json:
    """Translates a request into one for a chat completion, as far as that can hold it."""
    chat = {name: value for name, value in request.items() if name not in _ITS_OWN}
    chat["messages"] = responses_messages(request) if request.get("input") else []
    chat["max_tokens"] = request.get("max_output_tokens")
    match request:
        case {"text": {"format": {"type": "json_schema", **schema}}}:
            chat["response_format"] = {"type": "json_schema", "json_schema": schema}
        case {"text": {"format": dict(form)}}:
            chat["response_format"] = form
    match request:
        case {"reasoning": {"effort": effort}}:
            chat["reasoning_effort"] = effort
    if isinstance(request.get("tools"), list) and request["tools"]:
        chat["tools"] = [_nested(tool) for tool in request["tools"]]
        chat["tool_choice"] = _nested(request.get("tool_choice"))
    return {name: value for name, value in chat.items() if value is not None}


def _nested(tool: Any) -> Any:
    """Moves a function's fields under the key "function", where a chat completion has them."""
    match tool:
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
    return tool


def needs_its_service(request: Json) -> bool:
    """Tells whether a request rests on what the service has stored, so that no chat completion can stand in."""
    return any(request.get(name) for name in _KEPT_BY_THE_SERVICE) or has_stored_photo(request)


def is_follow_up(request: Json) -> bool:
    return bool(request.get("previous_response_id") or request.get("conversation"))


def has_stored_photo(request: Json) -> bool:
    contents = [item["content"] for item in input_items(request) if _is_message(item)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return any(isinstance(part, dict) and part.get("file_id") for part in parts)


def input_items(request: Json) -> list[Any]:
    given = request.get("input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return list(given) if isinstance(given, list) else []


def can_be_edited(request: Json) -> bool:
    """Tells whether a request ends in a message and is answered at once, not in the background."""
    items = input_items(request)
    return bool(items) and _is_message(items[-1]) and not request.get("background")


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def edited(request: Json, question: Question, turns: Sequence[Turn]) -> Json | None:
    """Returns the request with the texts that a strategy has put in, or None if its turns are another conversation.

    The turns may be a system turn of the strategy's own, the history, the question's turns, and then more text.
    """
    has_own_system_turn = turns[0].role == "system" and turns[0] not in question.history
    history_start = 1 if has_own_system_turn else 0
    question_start = history_start + len(question.history)
    question_end = question_start + len(question.last_turns)
    if tuple(turns[history_start:question_start]) != question.history or len(turns) < question_end:
        return None
    if any(turn.images for turn in turns[question_end:]):
        return None

    items = input_items(request)
    message_places = [index for index, item in enumerate(items) if _is_message(item)]
    place = message_places[-len(question.last_turns)]
    items[place] = items[place] | {"content": _content(turns[question_start])}
    before = [_as_item(turn) for turn in turns[:history_start]]
    after = [_as_item(turn) for turn in turns[question_end:]]
    return request | {"input": before + items + after}


def further_call(request: Json, turns: Sequence[Turn], max_tokens: int) -> Json:
    """Writes one of our own calls. It sees what the service has stored for the request, and is not stored itself."""
    items = [_as_item(turn) for turn in turns if turn.is_spoken or turn.role == "system"]
    call = {"input": items, "max_output_tokens": max(_FEWEST_TOKENS, max_tokens), "store": False}
    return call | {name: request[name] for name in _ON_EVERY_CALL if request.get(name)}


def _as_item(turn: Turn) -> Json:
    return {"role": turn.role, "content": _content(turn) if turn.role == "user" else turn.text}


def _content(turn: Turn) -> str | list[Json]:
    """Returns the content of a user's turn, with the parts of a chat message under the names that they have here."""
    parts = turn.message(lambda picture: picture.url)["content"]
    if not isinstance(parts, list):
        return turn.text
    renamed = []
    for part in parts:
        match part:
            case {"type": "text"}:
                renamed.append(part | {"type": "input_text"})
            case {"type": "image_url", "image_url": {"url": url, **settings}}:
                renamed.append(part | {"type": "input_image", "image_url": url, **settings})
            case _:
                renamed.append(part)
    return renamed


def as_completion(response: Json) -> Json:
    """Translates a response into a chat completion."""
    items = [item for item in response["output"] if isinstance(item, dict)]
    parts = [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]
    message = {
        "role": "assistant",
        "content": "".join(part.get("text") or "" for part in parts),
        "refusal": "".join(part.get("refusal") or "" for part in parts) or None,
        "tool_calls": _open_calls(items),
    }
    logprobs = {"content": [token for part in parts for token in part.get("logprobs") or ()]}
    counts = response.get("usage") or {}
    return {
        "id": response.get("id"),
        "created": response.get("created_at"),
        "model": response.get("model"),
        "choices": [{"index": 0, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(response)}],
        "usage": {in_chat: counts.get(in_response) or 0 for in_chat, in_response in _USAGE.items()},
        "error": response.get("error"),
    }


def _finish_reason(response: Json) -> str:
    reason = (response.get("incomplete_details") or {}).get("reason")
    for in_chat, in_response in _REASONS.items():
        if reason == in_response:
            return in_chat
    return "stop"


def _open_calls(items: list[Json]) -> list[Json]:
    """Lists the calls of tools that are left to the client.

    A function is always the client's to call. Any other item but a message or a thought counts unless a message ends
    the response, which shows that the service has run that tool itself.
    """
    ends_in_words = bool(items) and items[-1].get("type") == "message"
    if ends_in_words:
        return [item for item in items if item.get("type") == "function_call"]
    return [item for item in items if item.get("type") not in ("message", "reasoning")]


def as_response(completion: Json, request: Json) -> Json:
    """Translates a chat completion into a response to the request."""
    choice = completion["choices"][0]
    output = _output_items(choice["message"])
    reason = _REASONS.get(choice.get("finish_reason"))
    return {
        "id": completion.get("id") or f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": completion.get("created"),
        "model": completion.get("model"),
        "status": "incomplete" if reason else "completed",
        "incomplete_details": {"reason": reason} if reason else None,
        "error": None,
        "output": [{"id": f"msg_{uuid.uuid4().hex}", "status": "completed"} | item for item in output],
        "usage": None,
        "parallel_tool_calls": request.get("parallel_tool_calls", True),
        "tool_choice": request.get("tool_choice", "auto"),
        "tools": request.get("tools", []),
    }


def _output_items(message: Json) -> list[Json]:
    calls = message.get("tool_calls") or ()
    items: list[Json] = []
    if message.get("refusal"):
        refusal = {"type": "refusal", "refusal": message["refusal"]}
        items.append({"type": "message", "role": "assistant", "content": [refusal]})
    elif message.get("content") or not calls:
        text: Json = {"type": "output_text", "text": message.get("content") or "", "annotations": [], "logprobs": []}
        items.append({"type": "message", "role": "assistant", "content": [text]})
    for call in calls:
        items.append({"type": "function_call", "call_id": call.get("id"), **call.get("function", {})})
    return items


def usage_of(counts: Json) -> Json:
    """Translates a chat completion's usage into a response's."""
    details = {
        "input_tokens_details": {"cached_tokens": 0} | (counts.get("prompt_tokens_details") or {}),
        "output_tokens_details": {"reasoning_tokens": 0} | (counts.get("completion_tokens_details") or {}),
    }
    return {in_response: counts.get(in_chat, 0) for in_chat, in_response in _USAGE.items()} | details
