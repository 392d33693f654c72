"""The frozen artifact: load it, save it, answer with it."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from evaluate.data.images import ImageInput, Picture
from evaluate.data.tables import read_json
from evaluate.errors import UserError, explained
from evaluate.files import write_json
from evaluate.models import LocalModel, Model, ModelInfo
from evaluate.models.lockstep import gather, run
from evaluate.results import Step
from evaluate.tasks.protocol import Question
from optimize.strategies.direct import Direct, Frozen
from optimize.strategies.empirical import Empirical
from optimize.strategies.guarded import Guarded
from optimize.strategies.protocol import Dialogue, require_abilities

log = logging.getLogger(__name__)
FORMAT = 1

Freezable = Direct | Empirical | Guarded


class Source(Frozen):
    run_id: str = ""
    candidate: str = ""
    data_hash: str = ""
    scores: dict[str, Any] = Field(default_factory=dict)
    learned_from: tuple[str, ...] = ()
    """SHA-256 hashes of the images that learning or selection saw."""


class Answer(Frozen):
    text: str
    """Empty when the student's reply was cut off."""
    steps: tuple[Step, ...]


class Experience(Frozen):
    format: Literal[1] = 1
    task: str
    strategy: Annotated[Freezable, Field(discriminator="name")]
    needs: tuple[str, ...]
    student: dict[str, Any]
    source: Source = Source()

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> "Experience":
        """`file` is an experience.json, or the folder of a run."""
        path = Path(file, "experience.json") if Path(file).is_dir() else Path(file)
        content = read_json(path)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise UserError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade Visual-O1.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise UserError(f"{path} is not an experience.json as optimize writes it:\n{explained(error)}") from None

    def save(self, file: str | os.PathLike[str]) -> None:
        write_json(Path(file), json.loads(self.model_dump_json()))

    def text(self) -> str:
        """The prompts, for a person to read."""
        return "\n\n".join(f"[{name}]\n{text}" for name, text in self.strategy.sections().items())

    def own_student(self) -> LocalModel:
        """The model that it was learned with. A file alone never causes anything to be sent to an endpoint."""
        if self.student.get("kind") != "hf":
            raise UserError(
                f"This experience was learned with {self.student.get('name')}, which is not a local model. Name the "
                "student yourself: student=openai student.name=... student.base_url=..."
            )
        settings = {key: self.student[key] for key in ("name", "revision", "precision", "image_splitting")}
        return LocalModel(**settings, device="cpu" if settings["precision"] == "int8" else "auto")

    def check_student(self, info: ModelInfo) -> None:
        require_abilities("The experience", self.strategy, info)
        ours, theirs = self.student, info.identity
        if changed := [key for key in ours if key != "device" and ours[key] != theirs.get(key)]:
            differences = ", ".join(f"{key} {theirs.get(key)} instead of {ours[key]}" for key in changed)
            log.warning("This is not the experience's own student (%s), so its scores may not hold.", differences)

    def answer(self, student: Model, questions: Sequence[tuple[ImageInput | Picture, str]]) -> list[Answer]:
        """Answers to pairs of an image and an instruction. A failed call raises `CallFailed`."""

        async def one(question: Question) -> Answer:
            dialogue = Dialogue(student)
            return Answer(text=await self.strategy.answer(question, dialogue), steps=tuple(dialogue.steps))

        asked = [Question(instruction, (Picture.of(image),)) for image, instruction in questions]
        self.check_student(student.info())
        return run(gather(map(one, asked)))
