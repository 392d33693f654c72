"""The one form of a message, with its texts and images in order, and the question at the end of a conversation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evaluate.data.cells import quoted
from evaluate.data.images import Picture

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_IMAGE_KEYS = ("image_url", "image", "url", "path", "source")
_DOCUMENT = "document as sent"
"""Where a block keeps the part that held a PDF, for a service that reads those itself."""
_PDF_IN_BASE64 = "JVBERi"
_NOT_SENT = ("role", "content", "images", "weight", "private")
_EXAMPLE = '[{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]'


@dataclass(frozen=True, slots=True)
class Block:
    """One part of a message: a text, an image, or with neither, something that is only passed on, such as audio."""

    text: str | None = None
    image: Picture | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Its other keys, such as `cache_control`, or an image's `detail`."""


@dataclass(frozen=True, slots=True, init=False)
class Turn:
    """One message. `Turn(role, text, images)` puts the images first, and `blocks=` takes any order."""

    role: str
    blocks: tuple[Block, ...]
    extra: Mapping[str, Any] = field(hash=False)
    """Its other keys, such as `name` or `tool_calls`. A developer's turn has the role "system", and its own in here."""
    is_list: bool = field(compare=False)
    """Whether its content was written as a list of parts, even if that is one text."""

    def __init__(
        self,
        role: str,
        text: str | None = None,
        images: Sequence[Picture] | None = None,
        *,
        blocks: Sequence[Block] = (),
        extra: Mapping[str, Any] | None = None,
        is_list: bool = False,
    ) -> None:
        for name, value in (("role", role), ("blocks", tuple(blocks)), ("extra", extra or {}), ("is_list", is_list)):
            object.__setattr__(self, name, value)
        if text is not None or images is not None:
            text, images = self.text if text is None else text, self.images if images is None else images
            words = [Block(text)] if text or not images else []
            object.__setattr__(self, "blocks", (*(Block(image=image) for image in images), *words))

    @property
    def text(self) -> str:
        """All its texts, as lines."""
        return "\n".join(block.text for block in self.blocks if block.text)

    @property
    def images(self) -> tuple[Picture, ...]:
        return tuple(block.image for block in self.blocks if block.image is not None)

    @property
    def words(self) -> str:
        """Its last text, which is the one that an experience edits."""
        return next((text for block in reversed(self.blocks) if (text := (block.text or "").strip())), "")

    @property
    def is_spoken(self) -> bool:
        """Whether it is a part of the exchange, unlike a system text, a call of a tool, or its result."""
        return self.role == "user" or (self.role == "assistant" and bool(self.text))

    def reworded(self, text: str) -> "Turn":
        """With this text in the place of `words`."""
        at = max(index for index, block in enumerate(self.blocks) if (block.text or "").strip())
        return replace(self, blocks=(*self.blocks[:at], replace(self.blocks[at], text=text), *self.blocks[at + 1 :]))

    def with_images(self, change: Callable[[Picture], Picture]) -> "Turn":
        if not self.images:
            return self
        blocks = (block if block.image is None else replace(block, image=change(block.image)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def with_pages(self, pages_of: Callable[[Picture], Sequence[Picture]]) -> "Turn":
        """With a block for each page in the place of a document's."""
        blocks: list[Block] = []
        for block in self.blocks:
            if block.image is None:
                blocks.append(block)
            else:
                extra = _others(block.extra, [_DOCUMENT])
                blocks += [Block(image=page, extra=extra) for page in pages_of(block.image)]
        return replace(self, blocks=tuple(blocks))

    def without_images(self) -> "Turn":
        return Turn(self.role, self.text) if self.images else self

    def content_key(self) -> Any:
        """What a hash takes of it. Stored caches have the short form, for images followed by a text."""
        if self == Turn(self.role, self.text, self.images):
            return self.role, self.text, [image.digest for image in self.images]
        return self.role, self.extra, [(one.text, one.image and one.image.digest, one.extra) for one in self.blocks]

    def message(self, url_of: Callable[[Any], Any]) -> dict[str, Any]:
        """As a message of OpenAI's chat completions. `url_of` gives each image's address."""
        content: Any = [_part(block, url_of) for block in self.blocks]
        if not self.is_list and content in ([], [{"type": "text", "text": self.text}]):
            content = self.text if content else None
        return {"role": self.role, "content": content, **self.extra}


def _part(block: Block, url_of: Callable[[Any], Any]) -> dict[str, Any]:
    if _DOCUMENT in block.extra:
        return dict(block.extra[_DOCUMENT])
    if block.image is not None:
        address = {"url": url_of(block.image), **block.extra.get("image_url", {})}
        return {"type": "image_url", **block.extra, "image_url": address}
    return dict(block.extra) if block.text is None else {"type": "text", "text": block.text, **block.extra}


def latest_images(turns: Sequence[Turn]) -> tuple[Picture, ...]:
    return next((turn.images for turn in reversed(turns) if turn.images), ())


def read_turns(messages: Any, picture_of: Callable[[Any], Any], name: str = "messages") -> tuple[Turn, ...]:
    """Messages as OpenAI, Anthropic, Ollama or transformers write them. Raises ValueError with the remedy.

    `picture_of` takes what an image part names, or None for a part that only marks an image's place.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(one, Mapping | Turn) for one in messages):
        raise ValueError(f"{name} is {quoted(messages)}. Write it as {_EXAMPLE}.")
    return tuple(one if isinstance(one, Turn) else _turn(one, picture_of, name) for one in messages)


def _turn(message: Mapping[str, Any], picture_of: Callable[[Any], Any], name: str) -> Turn:
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if role not in _ROLES:
        raise ValueError(f"a turn of {name} has the role {quoted(role)}. Write system, user or assistant.")
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise ValueError(f"a turn of {name} has no content. Write it as {_EXAMPLE}.")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    beside = message["images"] if isinstance(message.get("images"), list) else []
    blocks = [*(Block(image=picture_of(one)) for one in beside), *(_block(part, picture_of) for part in parts)]
    extra = _others(message, _NOT_SENT)
    if role == "developer":
        role, extra = "system", extra | {"role": role}
    return Turn(role, blocks=blocks, extra=extra, is_list=isinstance(content, list))


def _block(part: Any, picture_of: Callable[[Any], Any]) -> Block:
    if not isinstance(part, Mapping):
        return Block(str(part))
    kind = part.get("type") or next((key for key in part if part[key] is not None), None)
    if kind in _TEXT_PARTS:
        return Block(str(part.get("text") or ""), extra=_others(part, ("type", "text", "annotations", "logprobs")))
    if document := _document_in(part):
        return Block(image=picture_of(document), extra={_DOCUMENT: part})
    if kind not in _IMAGE_PARTS or part.get("file_id"):
        return Block(extra=part)
    image = next((part[key] for key in _IMAGE_KEYS if part.get(key)), None)
    settings = {"detail": part["detail"]} if part.get("detail") else {}
    match image:
        case {"url": url, **rest}:
            image, settings = url, settings | _others({str(key): one for key, one in rest.items()}, ("type",))
        case {"type": "base64", "data": str(data), **rest}:
            image = f"data:{rest.get('media_type', '')};base64,{data}"
    extra = _others(part, ("type", "detail", "index", *_IMAGE_KEYS)) | ({"image_url": settings} if settings else {})
    return Block(image=picture_of(image), extra=extra)


def _document_in(part: Mapping[str, Any]) -> str:
    """The data: URL of the PDF that a part holds, or ""."""
    match part:
        case {"file": {"file_data": str(data)}} | {"file_data": str(data)} | {"source": {"data": str(data)}}:
            encoded = data.rpartition(",")[2]
            return f"data:application/pdf;base64,{encoded}" if encoded.startswith(_PDF_IN_BASE64) else ""
    return ""


def _others(content: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """A table gives every part all the keys, and null for those that it lacks."""
    return {key: value for key, value in content.items() if key not in known and value is not None}


def responses_messages(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The conversation of a request to OpenAI's Responses interface, as chat messages."""
    items = request["input"] if isinstance(request["input"], list) else [{"role": "user", "content": request["input"]}]
    messages = [{"role": "system", "content": request["instructions"]}] if request.get("instructions") else []
    for item in items:
        match item:
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                if not (messages and "tool_calls" in messages[-1]):
                    messages.append({"role": "assistant", "content": None, "tool_calls": []})
                function = {"name": name, "arguments": arguments}
                messages[-1]["tool_calls"].append({"id": call_id, "type": "function", "function": function})
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
    return messages


@dataclass(frozen=True, slots=True)
class Question:
    instruction: str
    """The user's words, which a strategy may rewrite."""
    images: tuple[Picture, ...]
    before: str = ""
    after: str = ""
    """The task's own words around them."""
    options: tuple[str, ...] = ()
    """The choices that those words offer, if any."""
    view: str = ""
    """What is to be seen, in words, where there is no image of it."""
    history: tuple[Turn, ...] = ()
    """The earlier turns of the conversation, oldest first. They may hold images, and system texts."""
    last_turns: tuple[Turn, ...] = ()
    """The turn with the user's words as it was sent, and any after it, such as a photo by itself."""

    @classmethod
    def at_end_of(cls, turns: Sequence[Turn]) -> "Question | None":
        """None unless the conversation ends with a user's words. Without images, they are about the latest ones."""
        at = len(turns) - 1
        while at >= 0 and (turns[at].role == "system" or (turns[at].role == "user" and not turns[at].words)):
            at -= 1
        if at < 0 or turns[at].role != "user":
            return None
        history, last = tuple(turns[:at]), tuple(turns[at:])
        return cls(last[0].words, _images(history, last), history=history, last_turns=last)

    def posed(self, wording: str | None = None) -> str:
        return self.with_view(f"{self.before}{self.instruction if wording is None else wording}{self.after}")

    def turns(self, text: str) -> tuple[Turn, ...]:
        """What follows the history, with this text in the place of the user's words."""
        if self._is_as_sent:
            return self.last_turns[0].reworded(text), *self.last_turns[1:]
        return (Turn("user", text, () if self.images == latest_images(self.history) else self.images),)

    @property
    def image_blocks(self) -> tuple[Block, ...]:
        """Its images, each with what its sender put on it."""
        for turns in (self.last_turns, *((turn,) for turn in reversed(self.history))):
            blocks = tuple(block for turn in turns for block in turn.blocks if block.image)
            if tuple(block.image for block in blocks) == self.images:
                return blocks
        return tuple(Block(image=image) for image in self.images)

    @property
    def _is_as_sent(self) -> bool:
        """A task or a strategy may have put other images in their place."""
        return bool(self.last_turns) and self.images == _images(self.history, self.last_turns)

    def without_images(self) -> "Question":
        return replace(self, images=(), history=tuple(turn.without_images() for turn in self.history))

    def with_view(self, text: str) -> str:
        return f"In view: {self.view}\n{text}" if self.view else text


def _images(history: Sequence[Turn], last: Sequence[Turn]) -> tuple[Picture, ...]:
    return tuple(image for turn in last for image in turn.images) or latest_images(history)
