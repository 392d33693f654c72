"""What a task puts to a strategy."""

from dataclasses import dataclass, replace

from evaluate.data.images import Picture
from evaluate.models.protocol import Turn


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
    """The earlier turns of the conversation, oldest first. They may hold images, and the first may be a system text."""

    def posed(self, wording: str | None = None) -> str:
        return self.with_view(f"{self.before}{self.instruction if wording is None else wording}{self.after}")

    def turn(self, text: str) -> Turn:
        """The user's next turn, with the images, unless the earlier turns have shown them."""
        shown = {image.digest for turn in self.history for image in turn.images}
        return Turn("user", text, () if all(image.digest in shown for image in self.images) else self.images)

    def without_images(self) -> "Question":
        return replace(self, images=(), history=tuple(replace(turn, images=()) for turn in self.history))

    def with_view(self, text: str) -> str:
        return f"In view: {self.view}\n{text}" if self.view else text
