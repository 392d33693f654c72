"""A question from what an application holds: images in any form, and the earlier turns as OpenAI's messages."""

import base64
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evaluate.data.images import Picture, file_bytes
from evaluate.errors import UserError
from evaluate.models.protocol import Turn
from evaluate.tasks.question import Question

History = Sequence[Mapping[str, Any] | Turn] | None
_ROLES: dict[Any, Any] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def question_of(image: Any, instruction: str, history: History = ()) -> Question:
    """Without an image of its own, the question is about the latest ones in its history."""
    turns = tuple(one if isinstance(one, Turn) else _turn(one) for one in history or ())
    if image is None:
        image = ()
    images = tuple(map(_picture, image if isinstance(image, list | tuple) else [image]))
    latest = next((turn.images for turn in reversed(turns) if turn.images), ())
    return Question(instruction, images or latest, history=turns)


def _picture(image: Any) -> Picture:
    """The Python export may run without Pillow, which leaves the image unchecked."""
    if find_spec("PIL"):
        return Picture.of(image)
    if isinstance(image, str | os.PathLike):
        return Picture(Picture(Path(image)).read())
    return Picture(image if isinstance(image, bytes) else file_bytes(image))


def _turn(message: Mapping[str, Any]) -> Turn:
    """It opens no file and fetches no address, since the messages may be a stranger's."""
    try:
        content = message["content"]
        parts: Any = [{"type": "text", "text": content}] if isinstance(content, str) else content
        urls = [part["image_url"]["url"] for part in parts if part["type"] != "text"]
        text = "\n".join(part["text"] for part in parts if part["type"] == "text")
        images = [base64.b64decode(url.split(";base64,")[1]) for url in urls]
        return Turn(_ROLES[message["role"]], text, tuple(map(_picture, images)))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(
            f'history holds {message!r:.80}. Write each turn as {{"role": "user" or "assistant", "content": TEXT}}, '
            "with any image as an image_url part with a data: URL."
        ) from None
