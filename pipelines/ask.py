"""The `ask` command."""

import logging
from itertools import count
from pathlib import Path
from typing import Any

from PIL.Image import Image
from pydantic import Field

from evaluate.data.images import file_bytes
from evaluate.errors import UserError
from evaluate.files import write_atomically
from evaluate.models.lockstep import CallFailed
from optimize.experience import Answer, Experience
from pipelines.config.command import command
from pipelines.config.compose import Config, build, listed
from pipelines.config.entries import experience_of
from pipelines.config.settings import (
    Folder,
    MlflowSettings,
    Section,
    disambiguator_for,
    make_model,
    student_for,
    with_task_of,
)
from pipelines.report.terminal import say

log = logging.getLogger("pipelines")


class AskSettings(Section):
    experience: str | None
    image: str | None
    instruction: str = Field(pattern=r"\S")
    to: Path | None
    task: dict[str, Any]
    student: dict[str, Any]
    disambiguator: Any = None
    cache_dir: Folder
    mlflow: MlflowSettings


def ask(config: Config) -> None:
    """Put an image and an instruction through an experience. The answer goes to stdout, the steps to stderr.

    visual-o1 ask image=photo.jpg instruction="the far one, what shade?"
    visual-o1 ask experience=champion image=photo.jpg instruction="the far one, what shade?"
    visual-o1 ask task=ris image=photo.jpg instruction="the pup" to=mask.png
    visual-o1 ask task=matching image=[a.jpg,b.jpg] instruction="pup on top | kitty on top"
    """
    settings = config.checked(AskSettings)
    if settings.to and settings.to.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"to={settings.to} is no picture's name. End it in .png or .jpg.")
    if settings.experience:
        experience = experience_of(settings.experience, settings, config)
    else:
        experience = Experience.shipped(build("task", settings.task).name)
    task = build("task", with_task_of(experience, config).values["task"])
    if task.name != experience.task:
        raise UserError(f"{settings.experience} was learned for another task. Use task={experience.task}.")
    student = make_model("student", student_for(experience, config), settings.cache_dir)
    second_model = None
    if chosen := disambiguator_for(experience, settings.disambiguator):
        second_model = make_model("disambiguator", chosen, settings.cache_dir)

    images = listed(settings.image)
    try:
        answer = experience.answer(images, settings.instruction.strip(), student, task, disambiguator=second_model)
    except CallFailed as error:
        raise UserError(f"A model gave no reply ({error}).") from None
    _log_steps(answer)
    if answer.status == "cut off":
        raise UserError("The student's answer was cut off. Raise max_tokens in the experience's prompt.")
    if not answer.text:
        raise UserError("The student's answer was empty. Try other words, or another student.")
    say(answer.text)
    if answer.picture:
        _save_picture(answer.picture, settings.to or _unused_name(task.name))


def _log_steps(answer: Answer) -> None:
    for lesson in answer.lessons:
        log.info("lesson: %s", lesson.text)
    is_just_the_reply = len(answer.steps) <= 1 and answer.status == "answered" and not answer.picture
    if not is_just_the_reply:
        for step in answer.steps:
            if step.text:
                log.info("%s: %s", step.name, step.text)
    if answer.confidence is not None:
        log.info("%s, at a confidence of %.0f%%", answer.status, 100 * answer.confidence)


def _unused_name(task: str) -> Path:
    paths = (Path(f"{task}-{number}.png") for number in count(1))
    return next(path for path in paths if not path.exists())


def _save_picture(picture: Image, path: Path) -> None:
    write_atomically(path, file_bytes(picture, "PNG" if path.suffix.lower() == ".png" else "JPEG"))
    say(f"The picture is in {path}")


main = command("ask", ask)
if __name__ == "__main__":
    main()
