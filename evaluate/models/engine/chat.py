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

_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_SPARE_TOKENS = 12
"""For the opening mark, and white space around the thoughts."""


class RejectedInput(ValueError):
    """The model's own chat template or image processor does not take a request."""


def context_overflow(model: Any, tokens: int) -> Failure | None:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or tokens <= limit:
        return None
    return Failure("context", f"the prompt and its reply need {tokens} tokens, and the model takes {limit}")


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it."""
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
        known = [marks for marks in _MARKS if marks[1] in added or marks[1] in chat_template]
        opening, closing = known[0] if known else _MARKS[0]
        ending = tuple(tokenizer(f"\n{closing}\n\n", add_special_tokens=False)["input_ids"])
        room = budget + len(ending) + _SPARE_TOKENS if known or budget else 0
        return cls(opening, closing, ending, budget, room)

    def are_open(self, text: str) -> bool:
        return text.rstrip().endswith(self.opening)

    def closed(self, prompt: str) -> str:
        """Some templates open the thoughts themselves, whatever they are told."""
        return f"{prompt.rstrip()}\n\n{self.closing}\n\n" if self.are_open(prompt) else prompt


class ChatTemplate:
    def __init__(self, processor: Any, image_size: int | None = None, reasoning_tokens: int = 0) -> None:
        self.processor, self._image_size = processor, image_size
        self.tokenizer = getattr(processor, "tokenizer", processor)
        source = str(processor.chat_template)
        self.thoughts = Thoughts.of(self.tokenizer, source, reasoning_tokens)
        self._has_switch, self._has_tools = "enable_thinking" in source, "tool" in source
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        control = {*self.tokenizer.all_special_tokens, *(text for text in added if re.fullmatch(r"[<\[].+[>\]]", text))}
        self._control = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))))

    def render(self, request: Request, reply: str = "", ended: bool = False) -> str:
        """The prompt, ending in the given beginning of the reply, or in the whole reply and its end token.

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
        """The most tokens that can be generated for the request."""
        return request.max_tokens if request.start else request.max_tokens + self.thoughts.room

    def pixels(self, picture: Picture) -> Image.Image:
        image = picture.open()
        if self._image_size:
            image.thumbnail((self._image_size, self._image_size), Image.Resampling.LANCZOS)
        return image

    def process(self, **inputs: Any) -> Any:
        """What the model's own processor makes of texts and images."""
        try:
            return self.processor(**inputs, return_tensors="pt")
        except ValueError as error:
            raise RejectedInput(f"the model's processor does not take the input: {error}") from error

    def needs_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer is to add its own, as `apply_chat_template` decides it."""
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
        """What the template puts after the last reply. Where that is no token, as in LLaVA-1.5, the end of text."""
        marked = self._apply([*messages[:-1], self._message(Turn("assistant", "REPLY"))])
        ending = marked.rpartition("REPLY")[2].rstrip()
        return ending if self._control.search(ending) else ending + str(self.tokenizer.eos_token)

    def _plain(self, text: str) -> str:
        """A zero-width space inside a control token makes it ordinary text."""
        return self._control.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _message(self, turn: Turn) -> dict[str, Any]:
        """Texts that follow each other are one part, since a template would join them with nothing between."""
        if self.processor is self.tokenizer:
            return {"role": turn.role, "content": self._plain(turn.text)}
        parts: list[dict[str, str]] = []
        for is_image, blocks in groupby(turn.blocks, lambda block: block.image is not None):
            if is_image:
                parts += [{"type": "image"} for _ in blocks]
            else:
                parts.append({"type": "text", "text": self._plain(Turn(turn.role, blocks=list(blocks)).text)})
        return {"role": turn.role, "content": parts}
