"""Conversations in the layout of OpenAI's chat requests: a row's `history`, and logs of whole requests."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from evaluate.data.cells import cell_value, is_listing, quoted, text_of
from evaluate.data.images import Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.records import Record, column_name, listed
from evaluate.models.protocol import Turn

log = logging.getLogger(__name__)
LOGGED_REPLY = "logged_reply"
Role = Literal["system", "user", "assistant"]
_ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TOOL_ROLES = ("tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_THOUGHT_PARTS = ("thinking", "reasoning", "redacted_thinking")
_REQUEST_KEYS = ("body", "request", "input")
_ENVELOPE = (
    "messages",
    *_REQUEST_KEYS,
    "response",
    "method",
    "url",
    "custom_id",
    "metadata",
    "tools",
    "images",
    "system",
)
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


class _UnusableError(ValueError):
    """A request that is valid, but is no instruction about a photo."""


@dataclass(frozen=True, slots=True)
class _Message:
    role: Role
    text: str
    images: tuple[Any, ...] = ()
    """As cells of the column `image`."""


def read_history(cell: Any, images: ImageFolder) -> tuple[Turn, ...]:
    """Raises ValueError with the cause and the remedy."""
    if isinstance(cell, float) and cell != cell:
        return ()
    try:
        turns = cell_value(cell, "history")
    except ValueError as error:
        raise ValueError(f"{error} If it is no conversation, rename it: data.columns.notes=history.") from None
    messages = _messages([] if turns is None else turns, "history", iter(()))
    return tuple(Turn(one.role, one.text, images.pictures(list(one.images))) for one in messages)


def written_history(turns: Sequence[Turn], path_of: Callable[[Picture], str]) -> list[dict[str, Any]]:
    return [_written(turn.role, turn.text, [path_of(image) for image in turn.images]) for turn in turns]


def _written(role: str, text: str, images: Sequence[Any]) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": image}} for image in images]
    return {"role": role, "content": [*parts, {"type": "text", "text": text}] if parts else text}


def rows_of_log(file: Path, records: Sequence[Record], needs_image: bool) -> list[Record]:
    """Each logged request as a row, and other records as they are. Requests that are left out are named."""
    rows, left_out, with_tools = [], dict[str, list[str]](), []
    for number, record in enumerate(records, 1):
        try:
            request = _request_in(record.fields)
            if request is None or record.problem:
                rows.append(record)
                continue
            rows.append(replace(record, fields=_row(record.fields, request, needs_image), number=number))
            if any(turn.get("role") in _TOOL_ROLES for turn in request["messages"] if isinstance(turn, dict)):
                with_tools.append(record.place)
        except _UnusableError as error:
            left_out.setdefault(str(error), []).append(record.place)
        except ValueError as error:
            rows.append(replace(record, problem=str(error)))
    for cause, places in left_out.items():
        log.warning(
            "%s: %d of %d requests are left out, as %s: %s.", file, len(places), len(records), cause, listed(places)
        )
    if with_tools:
        log.warning("%s: calls of tools and their results are left out of %s.", file, listed(with_tools))
    return rows


def _request_in(fields: dict[str, Any]) -> dict[str, Any] | None:
    if fields.get("instruction") not in (None, ""):
        return None
    for request in (fields, *(fields.get(key) for key in _REQUEST_KEYS)):
        if isinstance(request, str) and request.lstrip().startswith("{"):
            request = cell_value(request, "the request")
        if isinstance(request, dict) and request.get("messages") not in (None, ""):
            return request | {"messages": cell_value(request["messages"], "messages")}
    return None


def _row(fields: dict[str, Any], request: dict[str, Any], needs_image: bool) -> dict[str, Any]:
    """The last user turn is the instruction. What comes before it is the history, and what follows is the reply."""
    unplaced = iter(_images_beside(fields))
    turns = request["messages"]
    if isinstance(turns, list) and request.get("system"):
        turns = [{"role": "system", "content": request["system"]}, *turns]
    messages = _messages(turns, "messages", unplaced)
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    if not users:
        raise ValueError("messages has no user turn. Add one, or remove the row.")
    *earlier, last = messages[: users[-1] + 1]
    while not last.text and earlier and earlier[-1].role == "user":  # the words, and then the photo by itself
        before = earlier.pop()
        last = _Message("user", before.text, (*before.images, *last.images))
    images = list(last.images or unplaced)
    if not last.text:
        raise _UnusableError("their last user turn has no text")
    if needs_image and not images and not any(message.images for message in earlier):
        raise _UnusableError("they have no image")

    metadata = [one for one in (fields.get("metadata"), request.get("metadata")) if isinstance(one, dict)]
    row = {column_name(name): cell for one in metadata for name, cell in one.items()}
    row |= {name: cell for name, cell in fields.items() if name not in _ENVELOPE}
    row["id"] = text_of(fields.get("id"), "id") or text_of(fields.get("custom_id"), "custom_id") or None
    row |= {"instruction": last.text, "image": images}
    row["history"] = [_written(message.role, message.text, message.images) for message in earlier]
    replies = messages[users[-1] + 1 :] or _messages(_responded(fields.get("response")), "response", iter(()))
    if replies and turns[-1].get("weight") != 0:  # which in fine-tuning marks a reply as not to be learned
        row[LOGGED_REPLY] = replies[-1].text
    return row


def _images_beside(fields: dict[str, Any]) -> list[Any]:
    beside = fields.get("images") or fields.get("image") or []
    beside = cell_value(beside, "images") if is_listing(beside) else beside
    return beside if isinstance(beside, list) else [beside]


def images_in(fields: dict[str, Any]) -> list[Any]:
    """All that a logged request shows, also where it makes no row, and in the turns that its row leaves out."""
    if not (request := _request_in(fields)) or not isinstance(request["messages"], list):
        return []
    images = list(_images_beside(fields))
    for turn in (one for one in request["messages"] if isinstance(one, dict)):
        parts = turn["content"] if isinstance(turn.get("content"), list) else []
        images += [_named_image(part) for part in parts if isinstance(part, dict) and _kind(part) in _IMAGE_PARTS]
        images += turn["images"] if isinstance(turn.get("images"), list) else []
    return images


def _responded(response: Any) -> list[Any]:
    """The reply in a logged response, as a list of messages."""
    if isinstance(response, str):
        return [{"role": "assistant", "content": response}]
    match response:
        case {"choices": [{"message": dict(message)}, *_]} | {"body": {"choices": [{"message": dict(message)}, *_]}}:
            return [{"role": "assistant"} | message]
    return []


def _messages(turns: Any, column: str, unplaced: Iterator[Any]) -> list[_Message]:
    """Without tools' turns and empty ones, and with all system texts as one at the start."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"{column} is {quoted(turns)}. Write it as {_EXAMPLE}.")
    messages = []
    for turn in turns:
        role = text_of(turn.get("role"), "role").lower()
        if role in _TOOL_ROLES:
            continue
        if role not in _ROLES:
            raise ValueError(f"a turn of {column} has the role {quoted(role)}. Write system, user or assistant.")
        if not turn.keys() & {"content", "tool_calls", "function_call", "refusal"}:
            raise ValueError(f"a turn of {column} has no content. Write it as {_EXAMPLE}.")
        text, images = _content(turn.get("content"), unplaced)
        images += turn["images"] if isinstance(turn.get("images"), list) else []
        if text or images or role == "user":
            messages.append(_Message(_ROLES[role], text, tuple(images)))
    systems = [message for message in messages if message.role == "system"]
    others = [message for message in messages if message.role != "system"]
    if not systems:
        return others
    images = [image for message in systems for image in message.images]
    return [_Message("system", "\n\n".join(message.text for message in systems), tuple(images)), *others]


def _content(content: Any, unplaced: Iterator[Any]) -> tuple[str, list[Any]]:
    texts, images = [], []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(text_of(part, "a turn's content"))
            continue
        kind = _kind(part)
        if kind in _TEXT_PARTS:
            texts.append(text_of(part.get("text", part.get("refusal")), "a turn's text"))
        elif kind in _IMAGE_PARTS:
            images.append(_image_in(part, unplaced))
        elif kind not in _THOUGHT_PARTS:
            raise _UnusableError(f"a turn has a part of the type {quoted(kind)}, which is neither text nor an image")
    return "\n".join(filter(None, texts)), images


def _kind(part: dict[str, Any]) -> Any:
    return part.get("type") or next((name for name in part if part[name] is not None), None)


def _named_image(part: dict[str, Any]) -> Any:
    image = next((part[key] for key in ("image_url", "image", "url", "path", "source") if part.get(key)), None)
    match image:
        case {"url": url}:
            return url
        case {"type": "base64", "data": str(data)}:
            return f"data:;base64,{data}"
    return image


def _image_in(part: dict[str, Any], unplaced: Iterator[Any]) -> Any:
    """A part that names no image stands for the next one of the row's `images`, as in Hugging Face's chat sets."""
    if not (image := _named_image(part) or next(unplaced, None)):
        raise ValueError("an image part names no image. Give its image_url, as a data: URL or a path.")
    return image


def shared_system(histories: Sequence[Sequence[Turn]]) -> Turn | None:
    """The system turn with which every history starts, if there is one, and it has no image."""
    firsts = {history[0] if history else None for history in histories}
    turn = firsts.pop() if len(firsts) == 1 else None
    return turn if turn and turn.role == "system" and not turn.images else None
