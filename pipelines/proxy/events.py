"""Writes a response that is already whole as the server-sent events in which it would have been streamed."""

from collections.abc import Iterator

from pydantic_core import to_json

from pipelines.proxy.chat import Chat
from pipelines.proxy.responses import Json

STEPS_FIELD = "visual_o1"
"""The proxy's own field in a response, which lists the steps behind the answer."""


def as_events(body: Json, chat: Chat) -> bytes:
    """Returns the whole stream, in the interface that the client has used."""
    if chat.is_responses:
        events = enumerate(_response_events(body))
        return b"".join(encoded(event | {"sequence_number": number}) for number, event in events)
    chunks = _completion_chunks(body, with_usage=chat.wants_usage_in_stream)
    return b"".join(map(encoded, chunks)) + b"data: [DONE]\n\n"


def encoded(event: Json) -> bytes:
    name = f"event: {event['type']}\n".encode() if "type" in event else b""
    return name + b"data: " + to_json(event) + b"\n\n"


def _completion_chunks(completion: Json, with_usage: bool) -> list[Json]:
    """Only a client that asks for the usage gets a chunk without choices, on which many would trip."""
    shared = {name: value for name, value in completion.items() if name not in ("choices", "usage", STEPS_FIELD)}
    shared["object"] = "chat.completion.chunk"
    chunks = []
    for index, choice in enumerate(completion["choices"]):
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        if delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
        opening: Json = {"index": index, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}
        ending: Json = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        chunks.append(shared | {"choices": [opening]})
        chunks.append(shared | {"choices": [ending]})
    if STEPS_FIELD in completion:
        chunks[-1][STEPS_FIELD] = completion[STEPS_FIELD]
    if with_usage:
        chunks.append(shared | {"choices": [], "usage": completion.get("usage")})
    return chunks


def _response_events(response: Json) -> Iterator[Json]:
    opening: Json = response | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": opening}
    yield {"type": "response.in_progress", "response": opening}
    for index, item in enumerate(response["output"]):
        yield from _item_events(item, index)
    yield {"type": f"response.{response.get('status', 'completed')}", "response": response}


def _item_events(item: Json, index: int) -> Iterator[Json]:
    """A message or a call of a function is added empty, and then filled. Any other item is added whole."""
    place = {"item_id": item.get("id"), "output_index": index}
    added = {"type": "response.output_item.added", "output_index": index}
    if item.get("type") == "message":
        yield added | {"item": item | {"content": []}}
        for number, part in enumerate(item["content"]):
            yield from _part_events(part, place | {"content_index": number})
    elif item.get("type") == "function_call":
        yield added | {"item": item | {"arguments": ""}}
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **place}
        yield {"type": "response.function_call_arguments.done", "arguments": item["arguments"], **place}
    else:
        yield added | {"item": item}
    yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _part_events(part: Json, place: Json) -> Iterator[Json]:
    key = "refusal" if part["type"] == "refusal" else "text"
    yield {"type": "response.content_part.added", "part": part | {key: ""}, **place}
    yield {"type": f"response.{part['type']}.delta", "delta": part[key], "logprobs": [], **place}
    yield {"type": f"response.{part['type']}.done", key: part[key], "logprobs": [], **place}
    yield {"type": "response.content_part.done", "part": part, **place}
