"""A client's request for a reply, the question in it, and its photos."""

import asyncio
import binascii
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from PIL import Image
from pydantic_core import from_json, to_json

from evaluate.data.images import MAX_PIXELS, Picture, opened
from evaluate.data.pages import MAX_PAGES, TooManyPages, is_pdf, pictures_of
from evaluate.data.rows import MAX_INSTRUCTION, is_private
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.messages import Question, Turn, read_turns
from pipelines.proxy import responses
from pipelines.proxy.access import ApiError

T = TypeVar("T")
CHAT, RESPONSES = "chat/completions", "responses"
_SHAPE_THE_ANSWER = frozenset(
    """max_tokens max_completion_tokens min_tokens n_predict ignore_eos stop stop_token_ids include_stop_str_in_output
    response_format structured_outputs grammar json_schema regex ebnf guided_json guided_regex guided_choice
    guided_grammar modalities audio prediction verbosity logprobs top_logprobs echo stream stream_options
    continue_final_message add_generation_prompt
    tools tool_choice parallel_tool_calls functions function_call web_search_options
    temperature top_p top_k top_a min_p typical_p seed random_seed n best_of use_beam_search length_penalty logit_bias
    frequency_penalty presence_penalty repetition_penalty repeat_penalty mirostat bad_words allowed_token_ids""".split()
)
_PHOTO_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "GIF", "HEIF", "AVIF", "BMP", "TIFF")
"""Pillow knows many more, and for some it starts another program."""
_MOST_IMAGES, _PIXELS_IN_ALL = 500, 4 * MAX_PIXELS
_HEADER_PARTS, _JPEG_SCANS = 1000, 100
"""Pillow joins some parts of a header in quadratic time, and each scan is a pass over all the pixels."""
_DECODERS = ThreadPoolExecutor(1)
"""A small file can hold a huge image, so only one is decoded at a time."""


@dataclass(frozen=True)
class Sent:
    """Any request, as it came."""

    method: str
    path: str
    """After /v1/."""
    query: str
    headers: dict[str, str] = field(repr=False)
    """Those that go upstream."""
    content: bytes = field(repr=False)


class Chat:
    """A request to /v1/chat/completions or /v1/responses. All but its conversation is the student's to judge."""

    def __init__(self, sent: Sent) -> None:
        """Raises `ApiError` for what holds no conversation."""
        try:
            body = from_json(sent.content, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None
        if not isinstance(body, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_type")
        self.sent, self.original, self.is_responses = sent, body, sent.path == RESPONSES
        self.body = responses.chat_request(body) if self.is_responses else body
        """As a request for a chat completion."""
        messages: Any = self.body.get("messages")
        if not (self.is_responses or (messages and isinstance(messages, list))):
            raise ApiError(400, "messages must be a list of messages.", "invalid_value", "messages")
        if bad := next((f"messages.{at}" for at, one in enumerate(messages) if not isinstance(one, dict)), None):
            raise ApiError(400, f"{bad} must be an object with a role and content.", "invalid_value", bad)
        self._decoded: dict[Picture, tuple[Picture, ...]] = {}
        self.follows_only_text = False
        """Whether the stored conversation that it goes on with is known to have no photo."""
        self.has_added_to_conversation = False

    def with_body(self, changes: dict[str, Any]) -> "Chat":
        """None takes a key away."""
        body = {name: value for name, value in (self.original | changes).items() if value is not None}
        return Chat(replace(self.sent, content=to_json(body)))

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    def parameters(self, for_answer: bool) -> dict[str, Any]:
        """Every call has those that say how to treat a request. What shapes the answer is for its call alone."""
        left_out = {"model", "messages", "stream", "stream_options", *(() if for_answer else _SHAPE_THE_ANSWER)}
        return {name: value for name, value in self.body.items() if name not in left_out and value is not None}

    @property
    def has_format(self) -> bool:
        form = self.body.get("response_format")
        return isinstance(form, dict) and form.get("type", "text") != "text"

    @property
    def sets_length(self) -> bool:
        """Whether the answer's length is the application's matter, and not the experience's."""
        names = ("max_tokens", "max_completion_tokens", "n_predict", "tools", "functions", "audio")
        return self.has_format or any(self.body.get(name) for name in names)

    @property
    def is_private(self) -> bool:
        """As in a log. A mark that is unclear counts as one."""
        try:
            return is_private(self.original)
        except ValueError:
            return True

    @cached_property
    def turns(self) -> tuple[Turn, ...]:
        """Each image is only the address that it was sent under. Raises ValueError for what is no conversation."""
        return read_turns(self.body["messages"], _as_sent)

    def question(self) -> Question | None:
        """None unless the request ends in a user's words about a photo."""
        if self.is_responses and not responses.can_be_edited(self.original):
            return None
        try:
            question = Question.at_end_of(self.turns)
        except ValueError:  # the student takes it, or says why not
            return None
        if not question or len(question.instruction) > MAX_INSTRUCTION:
            return None
        return question if question.images or self.may_have_a_stored_photo else None

    @property
    def may_have_a_stored_photo(self) -> bool:
        if not self.is_responses:
            return False
        follows_a_photo = responses.is_follow_up(self.original) and not self.follows_only_text
        return follows_a_photo or responses.has_stored_photo(self.original)

    def decoded(self, turns: Sequence[Turn]) -> tuple[Turn, ...]:
        """With the photos' own bytes, checked. Raises ValueError for one that is not inside the request."""
        pictures = dict.fromkeys(image for turn in turns for image in turn.images if image.url)
        pages: list[Picture] = []
        for picture in pictures:
            self._decoded[picture] = self._decoded.get(picture) or _checked(picture.url)
            pages += self._decoded[picture]
            if len(pages) > _MOST_IMAGES or sum(math.prod(page.size) for page in pages) > _PIXELS_IN_ALL:
                limits = f"over {_MOST_IMAGES} images, or over {_PIXELS_IN_ALL:,} pixels together"
                raise ValueError(f"there are {limits}. Send fewer, or scale them down.")
        return tuple(turn.with_pages(lambda image: self._decoded.get(image, [image])) for turn in turns)


async def decoding(work: Callable[..., T], *arguments: Any) -> T:
    """Runs work that decodes images. Cancelling withdraws it, if it waits."""
    return await asyncio.get_running_loop().run_in_executor(_DECODERS, work, *arguments)


def _as_sent(url: Any) -> Picture:
    if not isinstance(url, str):
        raise ValueError("an image part names no image. Give its image_url.")
    return Picture(b"", digest(url.encode()), url=url)


class _Header(io.BytesIO):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._parts, self._framing = 0, 2 if data.startswith(b"\xff\xd8") else 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self._parts += len(data) > self._framing  # a JPEG's markers and lengths are not joined
        if self._parts > _HEADER_PARTS:
            raise ValueError("too many parts")
        return data


def _is_a_photo(data: bytes) -> bool:
    with opened(data, _Header) as image:
        scans = data.count(b"\xff\xda") if image.info.get("progressive") else 1
        return image.format in _PHOTO_FORMATS and scans <= _JPEG_SCANS


def _checked(url: str) -> tuple[Picture, ...]:
    if url[:5].lower() != "data:":
        raise ValueError("an image is named by an address or a path, which the proxy never opens. Send a data: URL.")
    try:
        data = binascii.a2b_base64(url.partition(";base64,")[2])
        if is_pdf(data) or _is_a_photo(data):
            return pictures_of(data)
    except TooManyPages as error:
        raise ValueError(f"a document has more than {MAX_PAGES} pages. Send only those that matter.") from error
    except (OSError, SyntaxError, ValueError, EOFError, UserError, Image.DecompressionBombError):
        pass  # which the message below covers
    raise ValueError(
        f"an image is unreadable, or has over {MAX_PIXELS:,} pixels, {_HEADER_PARTS:,} parts in its header or "
        f"{_JPEG_SCANS} scans. Send a JPEG, PNG, WebP or PDF as a camera or an editor saves it."
    )
