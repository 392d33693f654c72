"""The `ask` command."""

import logging
from pathlib import Path
from typing import Any

from pydantic import Field

from evaluate.errors import UserError
from evaluate.models.lockstep import CallFailed
from optimize.experience import Experience
from pipelines.runtime.command import command
from pipelines.runtime.config import Config
from pipelines.runtime.settings import Folder, Section, make_model, student_for
from pipelines.runtime.terminal import say


class Settings(Section):
    experience: Path
    image: Path
    instruction: str = Field(pattern=r"\S")
    student: dict[str, Any]
    cache_dir: Folder


def ask(config: Config) -> None:
    """Put one image and one instruction through an experience. The answer goes to stdout, the steps to stderr.

    visual-o1 ask experience=experience.json image=photo.jpg instruction="the far one, what shade?"
    """
    settings = config.checked(Settings)
    experience = Experience.load(settings.experience)
    student = make_model("student", student_for(experience, config), settings.cache_dir)
    try:
        (answer,) = experience.answer(student, [(settings.image, settings.instruction.strip())])
    except CallFailed as error:
        raise UserError(f"The student gave no reply ({error}).") from None
    if len(answer.steps) > 1 or not answer.text:
        for step in answer.steps:
            logging.getLogger("pipelines").info("%s: %s", step.name, step.text)
    if not answer.text:
        raise UserError("The student's answer was empty or cut off. Raise max_tokens in the experience's prompt.")
    say(answer.text)


main = command("ask", ask)
if __name__ == "__main__":
    main()
