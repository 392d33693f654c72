"""What a task puts to a strategy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.data.images import Picture
from evaluate.messages import Block, Turn, latest_images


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
