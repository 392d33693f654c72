"""One request from a user's program: how its images, words and history are read, and the answer that it gets."""

import binascii
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from PIL.Image import Image

from evaluate.data.images import ImageInput, Picture, bytes_of
from evaluate.data.pages import pictures_of
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.messages import Question, Turn, latest_images, read_turns
from evaluate.models import Failure
from evaluate.models.lockstep import CallFailed
from evaluate.results import Status, Step, status_of
from evaluate.tasks.protocol import Task
from optimize.strategies.composed import lessons_of
from optimize.strategies.direct import Plain, StrategySolver
from optimize.strategies.parts.lessons import Lesson
from optimize.strategies.protocol import Dialogue

Images = ImageInput | Picture | list[Any] | tuple[Any, ...] | None
"""A Pillow image, a path or bytes, or a list of them."""
History = Sequence[Mapping[str, Any] | Turn] | None
Instruction = str | Sequence[Mapping[str, Any]]
"""A text, or the content of one of OpenAI's messages: texts and images in any order."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """The answer, or the reply of `abstain.reply` where the status is "declined". Otherwise it is empty."""
    prediction: Any
    """The prediction as predictions.jsonl has it. For segmentation, it is the mask."""
    picture: Image | None
    """The mask on the photo, or the generated image."""
    steps: tuple[Step, ...]
    status: Status | Literal["failed"] = "answered"
    confidence: float | None = None
    """The chance that the student's answer is right, from an experience that has learned when to decline."""
    lessons: tuple[Lesson, ...] = ()
    """The lessons that applied."""
    failure: Failure | None = None
    """Why a call gave no reply, where the status is "failed"."""

    def __str__(self) -> str:
        return self.text


async def answer_to(question: Question, strategy: Plain, task: Task, dialogue: Dialogue) -> Answer:
    """A failed call does not raise, but gives the status "failed"."""
    sample = Sample("", question.images, question.instruction, history=question.history, last_turns=question.last_turns)
    try:
        response = await task.respond(sample, StrategySolver(strategy, dialogue))
    except CallFailed as error:
        return Answer("", None, None, tuple(dialogue.steps), "failed", failure=error.failure)
    return Answer(
        response.text,
        response.prediction,
        response.picture,
        steps=tuple(dialogue.steps),
        status=status_of(response.text, dialogue.steps, dialogue.decision),
        confidence=dialogue.decision.confidence if dialogue.decision else None,
        lessons=tuple(lesson for lesson in lessons_of(strategy) if lesson.id in dialogue.lessons),
    )


def question_of(image: Images, instruction: Instruction, history: History = ()) -> Question:
    """Without an image of its own, the question is about the latest ones in its history."""
    given = image if isinstance(image, list | tuple) else [image]
    images = tuple(page for one in given if one is not None for page in pictures_of(one))
    try:
        turns = tuple(turn.with_pages(pictures_of) for turn in read_turns(history or (), _embedded, "history"))
        if isinstance(instruction, str):
            return Question(instruction, images or latest_images(turns), history=turns)
        (last,) = read_turns([{"role": "user", "content": list(instruction), "images": list(images)}], _embedded)
    except ValueError as error:
        raise UserError(str(error)) from None
    question = Question.at_end_of((*turns, last.with_pages(pictures_of))) if last.words else None
    if not question:
        raise UserError("instruction has no text. Add a part with the user's words.")
    return question


def _embedded(image: Any) -> Picture:
    """Reads an image of a message. It opens no file and fetches no address, since messages may be a stranger's."""
    if not isinstance(image, str | os.PathLike | None):
        return image if isinstance(image, Picture) else Picture(bytes_of(image))
    if ";base64," not in str(image):
        raise ValueError(f"a turn names the image {image!r:.80}, which is not opened. Give it as a data: URL.")
    return Picture(binascii.a2b_base64(str(image).partition(";base64,")[2]))
