"""A client's request for a reply, and the question in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_core import from_json, to_json

from evaluate.data.images import Picture
from evaluate.data.privacy import is_private
from evaluate.data.rows import MAX_INSTRUCTION
from evaluate.messages import Question, Turn, read_turns
from pipelines.proxy import photos, responses
from pipelines.proxy.access import ApiError

CHAT = "chat/completions"
RESPONSES = "responses"
_SET_FOR_EACH_CALL = frozenset({"model", "messages", "stream", "stream_options"})
_SHAPE_THE_ANSWER = frozenset(
    """max_tokens max_completion_tokens min_tokens n_predict ignore_eos stop stop_token_ids include_stop_str_in_output
    response_format structured_outputs grammar json_schema regex ebnf guided_json guided_regex guided_choice
    guided_grammar modalities audio prediction verbosity logprobs top_logprobs echo stream stream_options
    continue_final_message add_generation_prompt
    tools tool_choice parallel_tool_calls functions function_call web_search_options
    temperature top_p top_k top_a min_p typical_p seed random_seed n best_of use_beam_search length_penalty logit_bias
    frequency_penalty presence_penalty repetition_penalty repeat_penalty mirostat bad_words allowed_token_ids""".split()
)


@dataclass(frozen=True)
class Sent:
    """Any request, as it came."""

    method: str
    path: str
    """What follows /v1/ in the address."""
    query: str
    headers: dict[str, str] = field(repr=False)
    """The headers that go upstream."""
    content: bytes = field(repr=False)


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        body = from_json(content, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", "invalid_type")
    return body


class Chat:
    """A request to /v1/chat/completions or /v1/responses. All but its conversation is the student's to judge."""

    def __init__(self, sent: Sent) -> None:
        """Raises `ApiError` for what holds no conversation."""
        self.sent = sent
        self.original = _json_object(sent.content)
        self.is_responses = sent.path == RESPONSES
        self.body = responses.chat_request(self.original) if self.is_responses else self.original
        """The request as one for a chat completion."""
        self._check_messages()
        self._decoded: dict[Picture, tuple[Picture, ...]] = {}
        self.follows_only_text = False
        """Whether the stored conversation that it goes on with is known to have no photo."""
        self.has_added_to_conversation = False

    def _check_messages(self) -> None:
        messages: Any = self.body.get("messages")
        if not self.is_responses and not (messages and isinstance(messages, list)):
            raise ApiError(400, "messages must be a list of messages.", "invalid_value", "messages")
        for index, message in enumerate(messages):
            if not isinstance(message, dict):
                place = f"messages.{index}"
                raise ApiError(400, f"{place} must be an object with a role and content.", "invalid_value", place)

    def with_body(self, changes: dict[str, Any]) -> "Chat":
        """Returns the request with these keys changed. A value of None takes its key away."""
        body = {name: value for name, value in (self.original | changes).items() if value is not None}
        return Chat(replace(self.sent, content=to_json(body)))

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    @property
    def wants_usage_in_stream(self) -> bool:
        options = self.body.get("stream_options")
        return isinstance(options, dict) and options.get("include_usage") is True

    def parameters(self, for_answer: bool) -> dict[str, Any]:
        """Returns the client's parameters for one of our calls.

        Every call has those that say how to treat a request. What shapes the answer is for the answer's call alone.
        """
        left_out = _SET_FOR_EACH_CALL if for_answer else _SET_FOR_EACH_CALL | _SHAPE_THE_ANSWER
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
        """Whether the request is marked private, as a row of a log can be. A mark that is unclear counts."""
        try:
            return is_private(self.original)
        except ValueError:
            return True

    @cached_property
    def turns(self) -> tuple[Turn, ...]:
        """The conversation, in which each image is only its address. Raises ValueError if it cannot be read."""
        return read_turns(self.body["messages"], photos.as_sent)

    def question(self) -> Question | None:
        """Returns the question if the request ends in a user's words about a photo, and else None."""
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
        """Returns the turns with their photos' own bytes. Raises ValueError for a photo that fails its checks."""
        pictures = dict.fromkeys(image for turn in turns for image in turn.images if image.url)
        pages: list[Picture] = []
        for picture in pictures:
            if not self._decoded.get(picture):
                self._decoded[picture] = photos.checked_pages(picture.url)
            pages += self._decoded[picture]
            photos.check_together(pages)  # after each one, so that no more are decoded
        return tuple(turn.with_pages(lambda image: self._decoded.get(image, [image])) for turn in turns)
