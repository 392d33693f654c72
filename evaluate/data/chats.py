"""Reads logs and chat layouts: each request becomes a row."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evaluate.data.cells import cell_value, is_listing, quoted, text_of
from evaluate.data.records import Record, column_name, listed
from evaluate.messages import Question, Turn, read_turns, responses_messages

log = logging.getLogger(__name__)
LOGGED_REPLY = "logged_reply"
_PASSED_ON = ("thinking", "reasoning", "redacted_thinking", "refusal")
"""Parts of these types are neither text nor image, and yet leave a request usable."""
_REQUEST_KEYS = ("body", "request", "input", "inputs")
_ENVELOPE = frozenset(
    "messages conversations instructions system images tools response method url custom_id metadata".split()
).union(_REQUEST_KEYS)
"""These keys carry the request and its reply. All others become columns of the row."""
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_IMAGE_MARK = re.compile(r"\s*(<image>)\s*")


class _UnusableError(ValueError):
    """A request that is valid, but is no instruction about a photo."""


def rows_of_log(file: Path, records: Sequence[Record], needs_image: bool) -> list[Record]:
    """Turns each logged request into a row, and keeps other records. A warning names the requests that are left out."""
    rows = []
    left_out: dict[str, list[str]] = {}
    for number, record in enumerate(records, 1):
        try:
            request = None if record.problem else _request_in(record.fields)
            if request:
                record = replace(record, fields=_row(record.fields, request, needs_image), number=number)
            rows.append(record)
        except _UnusableError as error:
            left_out.setdefault(str(error), []).append(record.place)
        except ValueError as error:
            rows.append(replace(record, problem=str(error)))
    for cause, places in left_out.items():
        message = "%s: %d of %d requests are left out, as %s: %s."
        log.warning(message, file, len(places), len(records), cause, listed(places))
    return rows


def images_in(fields: dict[str, Any]) -> list[Any]:
    """Returns the cells that name the images of a logged request, even of one that makes no row."""
    images = _images_beside(fields)
    with suppress(ValueError):  # which `rows_of_log` reports
        if request := _request_in(fields):
            read_turns(request["messages"], images.append)
    return list(filter(None, images))


def _request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Finds the request in a record, and gives it its conversation as chat `messages`. A plain row has none."""
    if fields.get("instruction") not in (None, ""):
        return None
    for request in (fields, *(fields.get(key) for key in _REQUEST_KEYS)):
        if isinstance(request, str) and request.lstrip().startswith("{"):
            request = cell_value(request, "the request")
        if not isinstance(request, dict):
            continue
        if found := _as_chat_request(request) or _as_responses_request(request):
            return found
    return None


def _as_chat_request(request: dict[str, Any]) -> dict[str, Any] | None:
    written = request.get("messages") or request.get("conversations")
    if not written:
        return None
    messages = cell_value(written, "messages")
    if isinstance(messages, list):  # anything else is refused when the turns are read
        messages = [_from_sharegpt(message) for message in messages]
        if request.get("system"):
            messages.insert(0, {"role": "system", "content": request["system"]})
    return request | {"messages": messages}


def _as_responses_request(request: dict[str, Any]) -> dict[str, Any] | None:
    """A bare text in `input` counts only beside a `model`, since a plain table may have a column of that name."""
    items = request.get("input")
    if is_listing(items):
        items = cell_value(items, "input")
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
    text = message.get("content") if isinstance(message, dict) else None
    if not isinstance(text, str) or "<image>" not in text:
        return message
    pieces = filter(None, _IMAGE_MARK.split(text))
    return message | {"content": [{"type": "image"} if one == "<image>" else {"text": one} for one in pieces]}


def _row(fields: dict[str, Any], request: dict[str, Any], needs_image: bool) -> dict[str, Any]:
    """The user's last words are the instruction. Before them is the history, and after them the reply.

    Until the row is read, an image in these turns is the cell that names it.
    """
    beside = _images_beside(fields)
    messages = request["messages"]
    if beside and isinstance(messages, list):
        messages = [_with_marks_as_parts(message) for message in messages]
    unplaced = iter(beside)
    turns = read_turns(messages, lambda name: name or next_image(unplaced))
    reply_at = _start_of_reply(turns)
    question = _question(turns[:reply_at], list(unplaced), needs_image)

    row = _own_columns(fields, request)
    row["instruction"] = question.instruction
    row["image"] = list(question.images)
    row |= conversation_columns(question, lambda name: name)

    later_turns = turns[reply_at:] or _logged_response(fields.get("response"))
    replies = [turn for turn in later_turns if turn.is_spoken]
    if replies and messages[-1].get("weight") != 0:  # which in fine-tuning marks a reply as not to be learned
        row[LOGGED_REPLY] = replies[-1].text.strip()
    return row


def _start_of_reply(turns: Sequence[Turn]) -> int:
    """Returns the index of the first turn that answers the last user turn, or the number of turns if none does."""
    users = [index for index, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        raise ValueError("messages has no user turn. Add one, or remove the row.")
    for index in range(users[-1], len(turns)):
        if turns[index].role not in ("user", "system"):
            return index
    return len(turns)


def _own_columns(fields: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """Collects what the log says about a request: its metadata, the record's other keys, and its id."""
    columns: dict[str, Any] = {}
    for metadata in (fields.get("metadata"), request.get("metadata")):
        if isinstance(metadata, dict):
            columns |= {column_name(name): cell for name, cell in metadata.items()}
    columns |= {name: cell for name, cell in fields.items() if name not in _ENVELOPE}
    columns["id"] = text_of(fields.get("id"), "id") or text_of(fields.get("custom_id"), "custom_id") or None
    return columns


def _question(turns: Sequence[Turn], unplaced: list[Any], needs_image: bool) -> Question:
    """`unplaced` are the images beside the conversation for which no turn has marked a place."""
    _check_parts(turns)
    question = Question.at_end_of(turns)
    if not question:
        raise _UnusableError("their last user turn has no text")
    if unplaced and not any(turn.images for turn in question.last_turns):
        question = replace(question, images=tuple(unplaced), last_turns=())
    if needs_image and not question.images:
        raise _UnusableError("they have no image")
    return question


def _check_parts(turns: Sequence[Turn]) -> None:
    for turn in turns:
        for block in turn.blocks:
            kind = block.extra.get("type")
            if block.text is None and block.image is None and kind not in _PASSED_ON:
                cause = f"a turn has a part of the type {quoted(kind)}, which is neither text nor an image"
                raise _UnusableError(cause)


def conversation_columns(question: Question, name_of: Callable[[Any], Any]) -> dict[str, Any]:
    """Writes the columns `history` and `last_turns`, where they are needed. `name_of` gives each image's cell."""
    columns = {}
    if question.history:
        columns["history"] = [turn.message(name_of) for turn in question.history]
    as_sent = question.turns(question.instruction)
    from_image_and_instruction = replace(question, last_turns=()).turns(question.instruction)
    if as_sent != from_image_and_instruction:
        columns["last_turns"] = [turn.message(name_of) for turn in question.last_turns]
    return columns


def next_image(unplaced: Iterator[Any]) -> Any:
    """Takes the image for a part that only marks an image's place."""
    image = next(unplaced, None)
    if not image:
        raise ValueError("a turn has more images than the row names. Give each, as a data: URL or a path.")
    return image


def _images_beside(fields: dict[str, Any]) -> list[Any]:
    beside = fields.get("images") or fields.get("image") or []
    if is_listing(beside):
        beside = cell_value(beside, "images")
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
