"""The frozen artifact: load it, save it, answer with it."""

import json
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL.Image import Image
from pydantic import Field, PrivateAttr, ValidationError

from evaluate.data.images import ImageInput, Picture
from evaluate.data.sample import Sample
from evaluate.data.tables import read_json
from evaluate.errors import UserError, explained
from evaluate.files import write_json
from evaluate.models import LocalModel, Model, ModelInfo
from evaluate.models.lockstep import gather, run
from evaluate.results import Step
from evaluate.tasks import BUILTIN, builtin_task
from evaluate.tasks.protocol import Question, Task
from optimize.strategies.direct import Direct, Frozen
from optimize.strategies.empirical import Empirical
from optimize.strategies.guarded import Guarded
from optimize.strategies.protocol import Dialogue, require_abilities
from optimize.strategies.solver import StrategySolver

log = logging.getLogger(__name__)
FORMAT = 1
_SHIPPED = Path(__file__).parents[1] / "artifacts"

Freezable = Direct | Empirical | Guarded
Images = ImageInput | Picture | list[Any] | tuple[Any, ...] | None
"""A Pillow image, a path or bytes, or a list of them."""


class Source(Frozen):
    run_id: str = ""
    candidate: str = ""
    data_hash: str = ""
    scores: dict[str, Any] = Field(default_factory=dict)
    learned_from: tuple[str, ...] = ()
    """SHA-256 hashes of the images that learning or selection saw."""


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    """Empty when the student's reply was cut off."""
    prediction: Any
    """As in predictions.jsonl: for segmentation, the mask."""
    picture: Image | None
    """The mask on the photo, or the generated image."""
    steps: tuple[Step, ...]

    def __str__(self) -> str:
        return self.text


class Experience(Frozen):
    format: Literal[1] = 1
    task: str
    task_settings: dict[str, str | int | float | bool] = Field(default_factory=dict)
    strategy: Annotated[Freezable, Field(discriminator="name")]
    needs: tuple[str, ...]
    student: dict[str, Any]
    source: Source = Source()

    _loaded: dict[str, Any] = PrivateAttr(default_factory=dict)
    _warned: list[dict[str, Any]] = PrivateAttr(default_factory=list)

    @classmethod
    def shipped(cls, task: str = "vqa") -> "Experience":
        """The one that comes with the package, learned on the task's built-in set."""
        known = sorted(file.parent.name for file in _SHIPPED.glob("*/experience.json") if file.parent.name in BUILTIN)
        if task not in known:
            raise UserError(f"No experience ships for {task}, only for {', '.join(known)}. Set experience to a file.")
        return cls.load(_SHIPPED / task)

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

    def text(self, whole: bool = False) -> str:
        """The prompts, for a person to read. Unless `whole`, a bank of examples is cut short."""
        sections = self.strategy.sections(whole) if isinstance(self.strategy, Guarded) else self.strategy.sections()
        return "\n\n".join(f"[{name}]\n{text}" for name, text in sections.items())

    def quotes_training_rows(self) -> bool:
        general = set(builtin_task(self.task).examples) if self.task in BUILTIN else set()
        return any((one.instruction, one.clear) not in general for one in getattr(self.strategy, "examples", ()))

    def own_student(self) -> LocalModel:
        """The model that it was learned with. A file alone never causes anything to be sent to an endpoint."""
        if self.student.get("kind") != "hf":
            raise UserError(
                f"This experience was learned with {self.student.get('name')}, which is not a local model. Name the "
                "student yourself: student=openai student.name=... student.base_url=..., or in Python, "
                "student=HostedModel(name=..., base_url=...)."
            )
        settings = {key: self.student[key] for key in ("name", "revision", "precision", "image_splitting")}
        if settings["precision"] == "int8":  # which is what auto gives, on a processor that has it
            return LocalModel(**settings | {"precision": "auto", "device": "cpu"})
        return LocalModel(**settings)

    def check_student(self, info: ModelInfo) -> None:
        require_abilities("The experience", self.strategy.needs, info)
        ours, theirs = self.student, info.identity
        changed = [key for key in ours if key != "device" and ours[key] != theirs.get(key)]
        if changed and theirs not in self._warned:
            self._warned.append(theirs)
            shown = ["name"] if "name" in changed else changed
            differences = ", ".join(f"{key} {theirs.get(key)} instead of {ours[key]}" for key in shown)
            log.warning("This is not the experience's own student (%s), so its scores may not hold.", differences)

    def answer(self, image: Images, instruction: str, student: Model | None = None, task: Task | None = None) -> Answer:
        """`student` is the experience's own local model by default. A failed call raises `CallFailed`."""
        return self.answer_all([(image, instruction)], student, task)[0]

    def answer_all(
        self, requests: Iterable[tuple[Images, str]], student: Model | None = None, task: Task | None = None
    ) -> list[Answer]:
        """Answers to pairs of an image and an instruction, in batches."""
        task = task or self._kept("task", self._own_task)
        helpers = self._kept(repr(task), lambda: task.helpers(None))
        samples = [Sample("", _pictures(image, task.needs_image), instruction) for image, instruction in requests]
        student = self._checked(student)

        async def one(sample: Sample) -> Answer:
            dialogue = Dialogue(student, helpers)
            response = await task.respond(sample, StrategySolver(self.strategy, dialogue))
            return Answer(response.text, response.prediction, response.picture, tuple(dialogue.steps))

        return run(gather(map(one, samples)))

    def clarify(self, image: Images, instruction: str, student: Model | None = None) -> str:
        """The instruction in clear words, for a segmenter, an agent or a generator of your own."""
        question = Question(instruction, _pictures(image, needed=False))
        return run(self.strategy.clarify(question, Dialogue(self._checked(student))))

    def _own_task(self) -> Task:
        if self.task not in BUILTIN:
            raise UserError(f"This experience is for the task {self.task}, which is not built in. Pass it as task=.")
        return builtin_task(self.task)(**self.task_settings)

    def _checked(self, student: Model | None) -> Model:
        model: Model = student or self._kept("student", self.own_student)
        self.check_student(model.info())
        return model

    def _kept(self, name: str, make: Callable[[], Any]) -> Any:
        """Models load once."""
        if name not in self._loaded:
            self._loaded[name] = make()
        return self._loaded[name]


def _pictures(images: Images, needed: bool) -> tuple[Picture, ...]:
    listed = [] if images is None else images if isinstance(images, list | tuple) else [images]
    if needed and not listed:
        raise UserError("image is missing. Give it a value.")
    return tuple(map(Picture.of, listed))
