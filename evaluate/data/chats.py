"""Reads logs and chat layouts: each request becomes a row."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.records import Record, cell_value, column_name, is_listing, listed, quoted, text_of
from evaluate.messages import Block, Question, Turn, read_turns, responses_messages

log = logging.getLogger(__name__)
LOGGED_REPLY = "logged_reply"
_PASSED_ON = ("thinking", "reasoning", "redacted_thinking", "refusal")
_REQUEST_KEYS = ("body", "request", "input", "inputs")
_ENVELOPE = (
    *("messages", "conversations", "instructions", "system", "images", "tools"),
    *("response", "method", "url", "custom_id", "metadata", *_REQUEST_KEYS),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_IMAGE_MARK = re.compile(r"\s*(<image>)\s*")


class _UnusableError(ValueError):
    """A request that is valid, but is no instruction about a photo."""


def rows_of_log(file: Path, records: Sequence[Record], needs_image: bool) -> list[Record]:
    """Each logged request as a row, and other records as they are. Requests that are left out are named."""
    rows, left_out = [], dict[str, list[str]]()
    for number, record in enumerate(records, 1):
        try:
            if not record.problem and (request := _request_in(record.fields)):
                record = replace(record, fields=_row(record.fields, request, needs_image), number=number)
            rows.append(record)
        except _UnusableError as error:
            left_out.setdefault(str(error), []).append(record.place)
        except ValueError as error:
            rows.append(replace(record, problem=str(error)))
    for cause, at in left_out.items():
        log.warning("%s: %d of %d requests are left out, as %s: %s.", file, len(at), len(records), cause, listed(at))
    return rows


def images_in(fields: dict[str, Any]) -> list[Any]:
    """All that a logged request shows, also where it makes no row."""
    images = _images_beside(fields)
    with suppress(ValueError):  # which `rows_of_log` reports
        if request := _request_in(fields):
            read_turns(request["messages"], images.append)
    return list(filter(None, images))


def _request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """The request, with its conversation as chat `messages`."""
    if fields.get("instruction") not in (None, ""):
        return None
    for request in (fields, *(fields.get(key) for key in _REQUEST_KEYS)):
        if isinstance(request, str) and request.lstrip().startswith("{"):
            request = cell_value(request, "the request")
        if not isinstance(request, dict):
            continue
        if written := request.get("messages") or request.get("conversations"):
            messages = cell_value(written, "messages")
            if isinstance(messages, list):
                messages = [_from_sharegpt(one) for one in messages]
                messages[:0] = [{"role": "system", "content": request["system"]}] if request.get("system") else []
            return request | {"messages": messages}
        items = cell_value(request["input"], "input") if is_listing(request.get("input")) else request.get("input")
        if isinstance(items, list) or (isinstance(items, str) and "model" in request):
            return request | {"messages": responses_messages(request | {"input": items})}
    return None


def _from_sharegpt(message: Any) -> Any:
    match message:
        case {"from": str(speaker), "value": text}:
            return {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker), "content": text}
    return message


def _with_marks_as_parts(message: Any) -> Any:
    """LLaVA's and LLaMA-Factory's files write <image> where a photo stands."""
    if not (isinstance(message, dict) and isinstance(text := message.get("content"), str) and "<image>" in text):
        return message
    pieces = filter(None, _IMAGE_MARK.split(text))
    return message | {"content": [{"type": "image"} if one == "<image>" else {"text": one} for one in pieces]}


def _row(fields: dict[str, Any], request: dict[str, Any], needs_image: bool) -> dict[str, Any]:
    """The user's last words are the instruction. Before them is the history, and after them the reply.

    Until the row is read, an image in these turns is the cell that names it.
    """
    beside, messages = _images_beside(fields), request["messages"]
    unplaced = iter(beside)
    if beside and isinstance(messages, list):
        messages = [_with_marks_as_parts(one) for one in messages]
    turns = read_turns(messages, lambda name: name or next_image(unplaced))
    if not (users := [index for index, turn in enumerate(turns) if turn.role == "user"]):
        raise ValueError("messages has no user turn. Add one, or remove the row.")
    end = next((at for at in range(users[-1], len(turns)) if turns[at].role not in ("user", "system")), len(turns))
    question = _question(turns[:end], list(unplaced), needs_image)

    metadata = [one for one in (fields.get("metadata"), request.get("metadata")) if isinstance(one, dict)]
    row = {column_name(name): cell for one in metadata for name, cell in one.items()}
    row |= {name: cell for name, cell in fields.items() if name not in _ENVELOPE}
    row["id"] = text_of(fields.get("id"), "id") or text_of(fields.get("custom_id"), "custom_id") or None
    row |= {"instruction": question.instruction, "image": list(question.images)}
    row |= conversation_columns(question, lambda name: name)
    replies = [turn for turn in turns[end:] or _logged_response(fields.get("response")) if turn.is_spoken]
    if replies and messages[-1].get("weight") != 0:  # which in fine-tuning marks a reply as not to be learned
        row[LOGGED_REPLY] = replies[-1].text.strip()
    return row


def _question(turns: Sequence[Turn], unplaced: list[Any], needs_image: bool) -> Question:
    for block in (block for turn in turns for block in turn.blocks if block.text is None and block.image is None):
        if (kind := block.extra.get("type")) not in _PASSED_ON:
            raise _UnusableError(f"a turn has a part of the type {quoted(kind)}, which is neither text nor an image")
    if not (question := Question.at_end_of(turns)):
        raise _UnusableError("their last user turn has no text")
    if unplaced and not any(turn.images for turn in question.last_turns):
        question = replace(question, images=tuple(unplaced), last_turns=())
    if needs_image and not question.images:
        raise _UnusableError("they have no image")
    return question


def conversation_columns(question: Question, name_of: Any) -> dict[str, Any]:
    """`history`, and `last_turns` where a row's image and instruction would not give those turns."""
    columns = {"history": [turn.message(name_of) for turn in question.history]}
    if question.turns(question.instruction) != replace(question, last_turns=()).turns(question.instruction):
        columns["last_turns"] = [turn.message(name_of) for turn in question.last_turns]
    return {name: messages for name, messages in columns.items() if messages}


def next_image(unplaced: Iterator[Any]) -> Any:
    """For a part that only marks an image's place."""
    if not (image := next(unplaced, None)):
        raise ValueError("a turn has more images than the row names. Give each, as a data: URL or a path.")
    return image


def _images_beside(fields: dict[str, Any]) -> list[Any]:
    beside = fields.get("images") or fields.get("image") or []
    beside = cell_value(beside, "images") if is_listing(beside) else beside
    return list(beside) if isinstance(beside, list) else [beside]


def _logged_response(response: Any) -> tuple[Turn, ...]:
    match response:
        case str():
            return (Turn("assistant", response),)
        case {"body": dict(body)}:
            return _logged_response(body)
        case {"choices": [{"message": dict(message)}, *_]}:
            return read_turns([{"role": "assistant"} | message], str, "response")
        case {"output": list(items)}:
            return read_turns(responses_messages({"input": items}), str, "response")
    return ()


def shared_system(histories: Sequence[Sequence[Turn]]) -> str:
    """The text with which every history starts, if that is its one system turn, and is nothing but a text."""

    def opening(history: Sequence[Turn]) -> str:
        is_only = [at for at, turn in enumerate(history) if turn.role == "system"] == [0]
        return history[0].text.strip() if is_only and history[0].blocks == (Block(history[0].text),) else ""

    texts = set(map(opening, histories))
    return texts.pop() if len(texts) == 1 else ""
