"""A client's request to /v1/chat/completions, and the question in it."""

import binascii
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from evaluate.data.chats import read_history
from evaluate.data.images import MAX_PIXELS, Picture
from evaluate.data.paths import ImageFolder
from evaluate.data.private import is_private
from evaluate.data.rows import MAX_INSTRUCTION
from evaluate.models.protocol import Turn
from evaluate.tasks.question import Question
from pipelines.proxy.decoding import pixels_of
from pipelines.proxy.errors import ApiError

_NOT_PARAMETERS = ("model", "messages", "stream", "stream_options")
_MOST_IMAGES, _PIXELS_IN_ALL = 500, 4 * MAX_PIXELS
T = TypeVar("T")
_List = Annotated[list[T], Field(fail_fast=True)]
"""Otherwise an error is built for each bad item."""


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: _List[dict[str, Any]] | str | None = None


class _Shape(BaseModel):
    """The fields that the proxy reads. The others are the endpoint's to judge."""

    model_config = ConfigDict(strict=True)

    messages: _List[_Message] = Field(min_length=1)
    model: str | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    seed: int | None = None
    n: int | None = Field(None, ge=1)
    stop: _List[str] | str | None = None
    response_format: dict[str, Any] | None = None
    modalities: _List[str] | None = None


@dataclass(frozen=True, slots=True)
class Chat:
    sent: bytes = field(repr=False)
    body: dict[str, Any] = field(repr=False)
    credentials: dict[str, str] = field(repr=False)
    """The client's headers that go upstream."""
    _photos: "_InsideRequest" = field(default_factory=lambda: _InsideRequest(), repr=False)

    @classmethod
    def read(cls, sent: bytes, credentials: dict[str, str]) -> "Chat":
        """Raises `ApiError` for what is no chat request."""
        try:
            body = from_json(sent, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None
        if not isinstance(body, dict):
            raise ApiError(400, 'The body must be a JSON object with "messages".', "invalid_type")
        try:
            _Shape.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            parameter = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
            raise ApiError(400, f"{parameter}: {problem['msg']}.", code, parameter) from None
        return cls(sent, body, credentials)

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def parameters(self) -> dict[str, Any]:
        """What the application asks of the answer, such as max_tokens, temperature and stop."""
        return {name: value for name, value in self.body.items() if name not in _NOT_PARAMETERS and value is not None}

    @property
    def limits_tokens(self) -> bool:
        return bool(self.body.get("max_tokens") or self.body.get("max_completion_tokens"))

    @property
    def has_format(self) -> bool:
        return (self.body.get("response_format") or {}).get("type", "text") != "text"

    @property
    def image_detail(self) -> str | None:
        """The `detail` of its last image that asks for one."""
        listed = [message["content"] for message in self.body["messages"] if isinstance(message.get("content"), list)]
        images = [part.get("image_url") for parts in listed for part in parts]
        details = [image.get("detail") for image in images if isinstance(image, dict)]
        return next((detail for detail in reversed(details) if detail not in (None, "auto")), None)

    def beyond_chat(self) -> str | None:
        """The parameter with which it asks for more than one reply in words, if any."""
        for name in ("tools", "functions", "audio", "web_search_options"):
            if self.body.get(name) not in (None, []):
                return name
        if (self.body.get("n") or 1) > 1:
            return "n"
        if (self.body.get("modalities") or ["text"]) != ["text"]:
            return "modalities"
        for message in self.body["messages"]:
            if message["role"] in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
                return "tools"
        return None

    @property
    def pixels(self) -> int:
        """Of its largest image, once `turns` has read them."""
        return max(self._photos.pixels, default=0)

    @property
    def is_private(self) -> bool:
        """As in a log. A mark that is unclear counts as one."""
        try:
            return is_private(self.body)
        except ValueError:
            return True

    def turns(self) -> tuple[Turn, ...]:
        """As a chat log's are read. Raises ValueError for what is neither text nor a photo inside the request."""
        self._photos.pixels.clear()
        return read_history(self.body["messages"], self._photos)

    def question(self) -> Question | None:
        """What a chat log's reader makes of it. None unless it ends in a user's words about a photo."""
        if self.beyond_chat() or self.body["messages"][-1]["role"] == "assistant":
            return None
        try:
            earlier = list(self.turns())
        except ValueError:  # the student takes it or says why not
            return None
        if not earlier or (last := earlier.pop()).role != "user":
            return None
        while not last.text and earlier and earlier[-1].role == "user":  # the words, and then the photo by itself
            before = earlier.pop()
            last = Turn("user", before.text, (*before.images, *last.images))
        images = last.images or next((turn.images for turn in reversed(earlier) if turn.images), ())
        if not images or not 0 < len(last.text) <= MAX_INSTRUCTION:
            return None
        return Question(last.text, images, history=tuple(earlier))


class _InsideRequest(ImageFolder):
    """Takes data: URLs alone and keeps them in memory, so that a request has nothing opened, fetched or stored."""

    def __init__(self) -> None:
        """It has no folder, and so none of the base class's settings."""
        self.pixels: list[int] = []

    def picture(self, name: str) -> Picture:
        if name[:5].lower() != "data:":
            raise ValueError(
                "an image is named by an address or a path, which the proxy never opens. Send a data: URL."
            )
        _, _, encoded = name.partition(";base64,")
        try:
            data = binascii.a2b_base64(encoded, strict_mode=True)
        except ValueError:  # the reader of chat logs also takes looser spellings, in twice the time
            return super().picture(name)
        return self.unpacked(data, None) if data else super().picture(name)

    def unpacked(self, data: bytes, name: Any) -> Picture:
        """Reads the header alone: a photo that needs no scaling is never decoded."""
        self.pixels.append(pixels_of(data))
        if len(self.pixels) > _MOST_IMAGES or sum(self.pixels) > _PIXELS_IN_ALL:
            raise ValueError(
                f"there are over {_MOST_IMAGES} images, or over {_PIXELS_IN_ALL:,} pixels together. Send fewer, or "
                "scale them down."
            )
        return Picture(data)
