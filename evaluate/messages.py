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
"""Under this key a block keeps the part that held a PDF, for a service that reads those itself."""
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
        object.__setattr__(self, "role", role)
        object.__setattr__(self, "blocks", tuple(blocks))
        object.__setattr__(self, "extra", extra or {})
        object.__setattr__(self, "is_list", is_list)
        if text is None and images is None:
            return
        # `dataclasses.replace(turn, text=...)` passes the old blocks too, which then give the part that is not named.
        if text is None:
            text = self.text
        if images is None:
            images = self.images
        in_order = [Block(image=image) for image in images]
        if text or not images:
            in_order.append(Block(text))
        object.__setattr__(self, "blocks", tuple(in_order))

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
        for block in reversed(self.blocks):
            if text := (block.text or "").strip():
                return text
        return ""

    @property
    def is_spoken(self) -> bool:
        """Whether it is a part of the exchange, unlike a system text, a call of a tool, or its result."""
        return self.role == "user" or (self.role == "assistant" and bool(self.text))

    def reworded(self, text: str) -> "Turn":
        """Returns the turn with this text in the place of `words`."""
        last = max(index for index, block in enumerate(self.blocks) if (block.text or "").strip())
        blocks = list(self.blocks)
        blocks[last] = replace(blocks[last], text=text)
        return replace(self, blocks=tuple(blocks))

    def with_images(self, change: Callable[[Picture], Picture]) -> "Turn":
        if not self.images:
            return self
        blocks = (block if block.image is None else replace(block, image=change(block.image)) for block in self.blocks)
        return replace(self, blocks=tuple(blocks))

    def with_pages(self, pages_of: Callable[[Picture], Sequence[Picture]]) -> "Turn":
        """Returns the turn with a block for each page in the place of a document's block."""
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
        """Returns what a hash takes of the turn. Stored caches have the short form, for images followed by a text."""
        if self == Turn(self.role, self.text, self.images):
            return self.role, self.text, [image.digest for image in self.images]
        return self.role, self.extra, [(one.text, one.image and one.image.digest, one.extra) for one in self.blocks]

    def message(self, url_of: Callable[[Any], Any]) -> dict[str, Any]:
        """Writes the turn as a message of OpenAI's chat completions. `url_of` gives each image's address."""
        parts = [_part(block, url_of) for block in self.blocks]
        content: Any = parts
        if not self.is_list:
            if not parts:
                content = None
            elif parts == [{"type": "text", "text": self.text}]:
                content = self.text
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
    """Reads messages as OpenAI, Anthropic, Ollama or transformers write them. Raises ValueError with the remedy.

    `picture_of` takes what an image part names, or None for a part that only marks an image's place.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(one, Mapping | Turn) for one in messages):
        raise ValueError(f"{name} is {quoted(messages)}. Write it as {_EXAMPLE}.")
    return tuple(one if isinstance(one, Turn) else _turn(one, picture_of, name) for one in messages)


def _turn(message: Mapping[str, Any], picture_of: Callable[[Any], Any], name: str) -> Turn:
    role = str(message.get("role")).strip().lower()
    if role not in _ROLES:
        raise ValueError(f"a turn of {name} has the role {quoted(role)}. Write system, user or assistant.")
    if not message.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise ValueError(f"a turn of {name} has no content. Write it as {_EXAMPLE}.")
    blocks = []
    if isinstance(message.get("images"), list):  # Ollama has them beside the content
        blocks += [Block(image=picture_of(image)) for image in message["images"]]
    content = message.get("content")
    if isinstance(content, list):
        blocks += [_block(part, picture_of) for part in content]
    elif content is not None:
        blocks.append(_block(content, picture_of))
    extra = _others(message, _NOT_SENT)
    if role == "developer":
        extra["role"] = role
        role = "system"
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
    return _image_block(part, picture_of)


def _image_block(part: Mapping[str, Any], picture_of: Callable[[Any], Any]) -> Block:
    image = next((part[key] for key in _IMAGE_KEYS if part.get(key)), None)
    settings = {"detail": part["detail"]} if part.get("detail") else {}
    match image:
        case {"url": url, **rest}:
            image = url
            settings |= _others({str(key): one for key, one in rest.items()}, ("type",))
        case {"type": "base64", "data": str(data), **rest}:
            image = f"data:{rest.get('media_type', '')};base64,{data}"
    extra = _others(part, ("type", "detail", "index", *_IMAGE_KEYS))
    if settings:
        extra["image_url"] = settings
    return Block(image=picture_of(image), extra=extra)


def _document_in(part: Mapping[str, Any]) -> str:
    """Returns the data: URL of the PDF that a part holds, or ""."""
    match part:
        case {"file": {"file_data": str(data)}} | {"file_data": str(data)} | {"source": {"data": str(data)}}:
            encoded = data.rpartition(",")[2]
            return f"data:application/pdf;base64,{encoded}" if encoded.startswith(_PDF_IN_BASE64) else ""
    return ""


def _others(content: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """Returns the keys that are not `known`, less the nulls: a table gives every part all keys, with null for none."""
    return {key: value for key, value in content.items() if key not in known and value is not None}


def responses_messages(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Converts the conversation of a request to OpenAI's Responses interface into chat messages."""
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
        """Returns None unless the conversation ends with a user's words. Without images, it is about the latest."""
        for index in reversed(range(len(turns))):
            turn = turns[index]
            if turn.role == "user" and turn.words:
                history = tuple(turns[:index])
                last_turns = tuple(turns[index:])
                return cls(turn.words, _images(history, last_turns), history=history, last_turns=last_turns)
            if turn.role not in ("user", "system"):
                return None
        return None

    def posed(self, wording: str | None = None) -> str:
        """Puts the task's own words around the instruction, or around another wording of it."""
        words = self.instruction if wording is None else wording
        return self.with_view(f"{self.before}{words}{self.after}")

    def turns(self, text: str) -> tuple[Turn, ...]:
        """Returns the turns that follow the history, with this text in the place of the user's words."""
        if self._is_as_sent:
            return self.last_turns[0].reworded(text), *self.last_turns[1:]
        new_images = () if self.images == latest_images(self.history) else self.images
        return (Turn("user", text, new_images),)

    @property
    def image_blocks(self) -> tuple[Block, ...]:
        """Its images, each with what its sender put on it."""
        earlier = [(turn,) for turn in reversed(self.history)]
        for turns in (self.last_turns, *earlier):
            blocks = tuple(block for turn in turns for block in turn.blocks if block.image)
            if tuple(block.image for block in blocks) == self.images:
                return blocks
        return tuple(Block(image=image) for image in self.images)

    @property
    def _is_as_sent(self) -> bool:
        """Whether `last_turns` still show its images. A task or a strategy may have put others in their place."""
        return bool(self.last_turns) and self.images == _images(self.history, self.last_turns)

    def without_images(self) -> "Question":
        return replace(self, images=(), history=tuple(turn.without_images() for turn in self.history))

    def with_view(self, text: str) -> str:
        return f"In view: {self.view}\n{text}" if self.view else text


def _images(history: Sequence[Turn], last: Sequence[Turn]) -> tuple[Picture, ...]:
    return tuple(image for turn in last for image in turn.images) or latest_images(history)
