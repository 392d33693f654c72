"""OpenAI's Responses interface, in terms of chat completions."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from evaluate.messages import Question, Turn, responses_messages

Json = dict[str, Any]
_KEPT_BY_THE_SERVICE = ("previous_response_id", "conversation", "prompt")
_ITS_OWN = (
    *("input", "instructions", "max_output_tokens", "text", "reasoning", "tools", "tool_choice", "max_tool_calls"),
    *("include", "truncation", "background", "context_management", "stream_options", *_KEPT_BY_THE_SERVICE),
    "metadata",  # which OpenAI takes in a chat completion only if that is stored
)
_ON_EVERY_CALL = ("previous_response_id", "user", "safety_identifier", "service_tier")
_FEWEST_TOKENS = 16
"""OpenAI refuses a lower limit."""
_EMPTY: dict[str, Json] = {"message": {"content": []}, "function_call": {"arguments": ""}}
_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_USAGE = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "total_tokens": "total_tokens"}


def chat_request(request: Json) -> Json:
    """As much of it as a chat completion can hold."""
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
        chat["tools"], chat["tool_choice"] = list(map(_nested, request["tools"])), _nested(request.get("tool_choice"))
    return {name: value for name, value in chat.items() if value is not None}


def _nested(tool: Any) -> Any:
    match tool:
        case {"type": "function", **function}:
            return {"type": "function", "function": function}
    return tool


def needs_its_service(request: Json) -> bool:
    """Whether it rests on what the service has stored, so that no chat completion can stand in for it."""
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
    """A response that is made in the background cannot be read, nor weighed."""
    items = input_items(request)
    return bool(items) and _is_message(items[-1]) and not request.get("background")


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item and "content" in item


def edited(request: Json, question: Question, turns: Sequence[Turn]) -> Json | None:
    """The request with the texts that a strategy has put in. None if its turns are not that conversation."""
    own_system = int(turns[0].role == "system" and turns[0] not in question.history)
    at = own_system + len(question.history)
    end = at + len(question.last_turns)
    if tuple(turns[own_system:at]) != question.history or len(turns) < end or any(one.images for one in turns[end:]):
        return None
    items = input_items(request)
    place = [index for index, item in enumerate(items) if _is_message(item)][-len(question.last_turns)]
    items[place] = items[place] | {"content": _content(turns[at])}
    return request | {"input": [*map(_as_item, turns[:own_system]), *items, *map(_as_item, turns[end:])]}


def further_call(request: Json, turns: Sequence[Turn], max_tokens: int) -> Json:
    """One of our own calls, which sees what the service has stored for the request, and is not stored itself."""
    items = [_as_item(turn) for turn in turns if turn.is_spoken or turn.role == "system"]
    call = {"input": items, "max_output_tokens": max(_FEWEST_TOKENS, max_tokens), "store": False}
    return call | {name: request[name] for name in _ON_EVERY_CALL if request.get(name)}


def _as_item(turn: Turn) -> Json:
    return {"role": turn.role, "content": _content(turn) if turn.role == "user" else turn.text}


def _content(turn: Turn) -> str | list[Json]:
    """A user's turn, with the parts of a chat message under the names that they have here."""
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
    """Whatever it holds besides messages and thoughts counts as a call of a tool."""
    items = [item for item in response["output"] if isinstance(item, dict)]
    parts = [part for item in items if item.get("type") == "message" for part in item.get("content") or ()]
    message: Json = {
        "role": "assistant",
        "content": "".join(part.get("text") or "" for part in parts),
        "refusal": "".join(part.get("refusal") or "" for part in parts) or None,
        "tool_calls": [] if items and items[-1].get("type") == "message" else _calls(items),
    }
    message["tool_calls"] += [item for item in items if item.get("type") == "function_call"]
    reason = (response.get("incomplete_details") or {}).get("reason")
    finish = next((ours for ours, theirs in _REASONS.items() if theirs == reason), "stop")
    logprobs = {"content": [token for part in parts for token in part.get("logprobs") or ()]}
    usage = {ours: (response.get("usage") or {}).get(theirs) or 0 for ours, theirs in _USAGE.items()}
    about = {"id": response.get("id"), "created": response.get("created_at"), "model": response.get("model")}
    choice = {"index": 0, "message": message, "logprobs": logprobs, "finish_reason": finish}
    return about | {"choices": [choice], "usage": usage, "error": response.get("error")}


def _calls(items: list[Json]) -> list[Json]:
    return [item for item in items if item.get("type") not in ("message", "reasoning")]


def as_response(completion: Json, request: Json) -> Json:
    choice = completion["choices"][0]
    message, output = choice["message"], list[Json]()
    if message.get("refusal") or not message.get("tool_calls") or message.get("content"):
        text: Json = {"type": "output_text", "text": message.get("content") or "", "annotations": [], "logprobs": []}
        part = {"type": "refusal", "refusal": message["refusal"]} if message.get("refusal") else text
        output.append({"type": "message", "role": "assistant", "content": [part]})
    for call in message.get("tool_calls") or ():
        output.append({"type": "function_call", "call_id": call.get("id"), **call.get("function", {})})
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


def usage_of(counts: Json) -> Json:
    details = {
        "input_tokens_details": {"cached_tokens": 0} | (counts.get("prompt_tokens_details") or {}),
        "output_tokens_details": {"reasoning_tokens": 0} | (counts.get("completion_tokens_details") or {}),
    }
    return {theirs: counts.get(ours, 0) for ours, theirs in _USAGE.items()} | details


def events(response: Json) -> Iterator[Json]:
    """Those in which a response that is already whole would have been streamed."""
    opening: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": opening}
    yield {"type": "response.in_progress", "response": opening}
    for index, item in enumerate(response["output"]):
        empty = _EMPTY.get(item.get("type"), {})
        place = {"item_id": item.get("id"), "output_index": index}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | empty}
        if "arguments" in empty:
            yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **place}
            yield {"type": "response.function_call_arguments.done", "arguments": item["arguments"], **place}
        for number, part in enumerate(item["content"] if "content" in empty else ()):
            key, at = "refusal" if part["type"] == "refusal" else "text", place | {"content_index": number}
            yield {"type": "response.content_part.added", "part": part | {key: ""}, **at}
            yield {"type": f"response.{part['type']}.delta", "delta": part[key], "logprobs": [], **at}
            yield {"type": f"response.{part['type']}.done", key: part[key], "logprobs": [], **at}
            yield {"type": "response.content_part.done", "part": part, **at}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{response.get('status', 'completed')}", "response": response}
