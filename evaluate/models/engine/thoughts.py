"""How a model marks the thoughts that come before its answer."""

from dataclasses import dataclass
from typing import Any

_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_SPARE_TOKENS = 12
"""For the opening mark, and white space around the thoughts."""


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
