"""Turns a request into the text, tokens and pixels that the model is to see."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from jinja2 import TemplateError
from PIL import Image

from evaluate.data.images import Picture
from evaluate.models.protocol import Failure, Request, Turn

_OPENING_OF = {"</think>": "<think>", "[/THINK]": "[THINK]", "<channel|>": "<|channel>thought"}
"""The marks around thoughts. A model is known by the closing one, and the first pair is the default."""
_SPARE_TOKENS = 12
"""These leave room for the opening mark, and for white space around the thoughts."""


class RejectedInput(ValueError):
    """The model's own chat template or image processor does not take a request."""


def context_overflow(model: Any, tokens: int) -> Failure | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or tokens <= limit:
        return None
    return Failure("context", f"the prompt and its reply need {tokens} tokens, and the model takes {limit}")


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether memory ran out. Only CUDA has an exception type for that, so the message counts too."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in phrases)


@dataclass(frozen=True, slots=True)
class Thoughts:
    opening: str
    closing: str
    ending: tuple[int, ...]
    """The tokens that end the thoughts of a model that does not end them itself."""
    budget: int
    """How many tokens it may think for. 0 when thinking is off."""
    room: int
    """How many tokens a reply may take before its answer starts."""

    @classmethod
    def of(cls, tokenizer: Any, chat_template: str, budget: int) -> "Thoughts":
        added = tokenizer.get_added_vocab()
        known = [mark for mark in _OPENING_OF if mark in added or mark in chat_template]
        closing = known[0] if known else "</think>"
        ending = tuple(tokenizer(f"\n{closing}\n\n", add_special_tokens=False)["input_ids"])
        room = budget + len(ending) + _SPARE_TOKENS if known or budget else 0
        return cls(opening=_OPENING_OF[closing], closing=closing, ending=ending, budget=budget, room=room)

    def are_open(self, text: str) -> bool:
        return text.rstrip().endswith(self.opening)

    def closed(self, prompt: str) -> str:
        """Closes any thoughts that a prompt ends in. Some templates open them, whatever they are told."""
        return f"{prompt.rstrip()}\n\n{self.closing}\n\n" if self.are_open(prompt) else prompt


def _control_tokens(tokenizer: Any) -> re.Pattern[str]:
    """Returns a pattern for the tokens that the model would obey in a user's text. The longest match first."""
    added = [token.content for token in tokenizer.added_tokens_decoder.values()]
    in_brackets = [text for text in added if re.fullmatch(r"[<\[].+[>\]]", text)]
    longest_first = sorted({*tokenizer.all_special_tokens, *in_brackets}, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)))


class ChatTemplate:
    def __init__(self, processor: Any, image_size: int | None = None, reasoning_tokens: int = 0) -> None:
        self.processor = processor
        self._image_size = image_size
        self.tokenizer = getattr(processor, "tokenizer", processor)
        source = str(processor.chat_template)
        self.thoughts = Thoughts.of(self.tokenizer, source, reasoning_tokens)
        self._has_switch = "enable_thinking" in source
        self._has_tools = "tool" in source
        self._control = _control_tokens(self.tokenizer)

    def render(self, request: Request, reply: str = "", ended: bool = False) -> str:
        """Writes the prompt. It ends in the beginning of the `reply`, or if `ended`, in all of it and its end token.

        A reply that is started or scored comes without thoughts.
        """
        turns = [turn for turn in request.turns if turn.blocks and (turn.role != "tool" or self._has_tools)]
        messages = [self._message(turn) for turn in turns]
        if self.thoughts.budget and not (reply or request.continuations):
            return self._apply(messages, thinking=True, add_generation_prompt=True)
        prompt = self.thoughts.closed(self._apply(messages, add_generation_prompt=True))
        if not reply:
            return prompt
        messages.append(self._message(Turn("assistant", reply)))
        text = self._apply(messages, continue_final_message=True)
        if not text.startswith(prompt):  # the template heads a past reply in another way than one that it asks for
            text = prompt + self._plain(reply)
        return text.rstrip() + self._end_of_reply(messages) if ended else text

    def longest_reply(self, request: Request) -> int:
        """Returns the most tokens that can be generated for the request."""
        return request.max_tokens if request.start else request.max_tokens + self.thoughts.room

    def pixels(self, picture: Picture) -> Image.Image:
        image = picture.open()
        if self._image_size:
            image.thumbnail((self._image_size, self._image_size), Image.Resampling.LANCZOS)
        return image

    def process(self, **inputs: Any) -> Any:
        """Returns what the model's own processor makes of texts and images."""
        try:
            return self.processor(**inputs, return_tensors="pt")
        except ValueError as error:
            raise RejectedInput(f"the model's processor does not take the input: {error}") from error

    def needs_special_tokens(self, text: str) -> bool:
        """Tells whether the tokenizer is to add special tokens of its own, as `apply_chat_template` decides it."""
        bos = self.tokenizer.bos_token
        return self.processor is not self.tokenizer and not (bos and text.startswith(bos))

    def tokens(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer(text, add_special_tokens=self.needs_special_tokens(text))["input_ids"]
        return tokens

    def _apply(self, messages: list[dict[str, Any]], thinking: bool = False, **options: bool) -> str:
        if self._has_switch:
            options["enable_thinking"] = thinking
        try:
            text: str = self.processor.apply_chat_template(messages, tokenize=False, **options)
        except TemplateError as error:
            raise RejectedInput(f"the model's chat template does not take the turns: {error}") from error
        return text

    def _end_of_reply(self, messages: list[dict[str, Any]]) -> str:
        """Returns what the template puts after the last reply.

        Where that holds no control token, as in LLaVA-1.5, the token for the end of text is added.
        """
        marked = self._apply([*messages[:-1], self._message(Turn("assistant", "REPLY"))])
        ending = marked.rpartition("REPLY")[2].rstrip()
        return ending if self._control.search(ending) else ending + str(self.tokenizer.eos_token)

    def _plain(self, text: str) -> str:
        """Makes control tokens ordinary text, by putting a zero-width space inside each."""
        return self._control.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _message(self, turn: Turn) -> dict[str, Any]:
        """Writes a turn for the template. Neighbouring texts are one part, or it would join them without a gap."""
        if self.processor is self.tokenizer:
            return {"role": turn.role, "content": self._plain(turn.text)}
        parts: list[dict[str, str]] = []
        for is_image, blocks in groupby(turn.blocks, lambda block: block.image is not None):
            if is_image:
                parts += [{"type": "image"} for _ in blocks]
            else:
                parts.append({"type": "text", "text": self._plain(Turn(turn.role, blocks=list(blocks)).text)})
        return {"role": turn.role, "content": parts}
