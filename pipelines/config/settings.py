"""The keys that several commands share, checked, and the objects that they stand for."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from evaluate.data.dataset import DataSpec
from evaluate.data.tables import read_text
from evaluate.errors import UserError
from evaluate.models import LocalModel, Model
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.learning.protocol import Ablation, Hyperparameters, Teaching
from optimize.prompts import placeholders
from optimize.strategies.direct import Prompt
from pipelines.config.compose import Config, build

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PromptFiles(Section):
    system: Path | None
    template: Path | None
    frames: bool
    max_tokens: int | None = Field(ge=1)

    def read(self, task: Task) -> Prompt:
        """The user's prompt of today."""
        template = task.frames[0]
        if self.template:
            template = read_text(self.template).strip().replace("{question}", "{instruction}")
        if "instruction" not in placeholders(template):
            raise UserError(
                f"prompt.template: {self.template} lacks {{instruction}}. Put it where the user's words go."
            )
        system = read_text(self.system).strip() if self.system else ""
        return Prompt(system=system, template=template, max_tokens=self.max_tokens or task.max_tokens, noun=task.noun)


class MlflowSettings(Section):
    uri: str = Field(min_length=1)
    experiment: str = Field(min_length=1)


class RaySettings(Section):
    address: str | None


class DataSettings(Section):
    task: dict[str, Any]
    metric: str | None
    seed: int = Field(ge=0)
    cache_dir: Folder
    data: DataSpec

    def make_task(self) -> Task:
        task = build("task", self.task, **({"metric": self.metric} if self.metric else {}))
        if not isinstance(task, Task):
            raise UserError("task._target_ must name a subclass of evaluate.tasks.protocol.Task.")
        return task


class Budget(Section):
    student_calls: int | None = Field(ge=1)
    teacher_calls: int | None = Field(ge=0)
    tokens: int | None = Field(ge=1)
    money: float | None = Field(gt=0)


class RunSettings(DataSettings):
    max_failed_share: float = Field(ge=0, lt=1)
    budget: Budget
    refresh: bool
    dry_run: bool
    output_dir: Folder | None
    mlflow: MlflowSettings
    ray: RaySettings


class AnsweringSettings(RunSettings):
    student: dict[str, Any]
    prompt: PromptFiles


class Gate(Section):
    tolerance: float = Field(ge=0, le=1)
    slices: list[str]


class ReportSettings(Section):
    photos: bool


class ScoringSettings(AnsweringSettings):
    teacher: dict[str, Any]
    judge: dict[str, Any]
    seeds: int = Field(ge=1)
    reflection: Teaching
    ablation: Ablation
    gate: Gate
    report: ReportSettings

    def params(self, task: Task, **more: Any) -> Hyperparameters:
        prompt = self.prompt.read(task)
        frames = tuple(frame for frame in task.frames if self.prompt.frames and frame != prompt.template)
        shared = self.model_dump(include={"seeds", "seed", "ablation"})
        return Hyperparameters(prompt=prompt, frames=frames, teaching=self.reflection, **shared, **more)


def make_model(role: str, values: dict[str, Any], cache_dir: Path) -> Model:
    """Loads nothing and calls nothing."""
    model: Model = build(role, values)
    if isinstance(model, LocalModel):
        model.cache_dir = cache_dir
    return model


def student_for(own: Callable[[], LocalModel], config: Config) -> dict[str, Any]:
    """The student that the user chose, or else the one that an experience or an adapter was made with."""
    chosen: dict[str, Any] = config.values["student"]
    if config.given & {"student", "student.name"}:
        return chosen
    kept = own().model_dump(exclude_unset=True)
    return chosen | {key: value for key, value in kept.items() if f"student.{key}" not in config.given}


def with_task_of(experience: Experience, config: Config) -> Config:
    """The config with the experience's task and its settings, wherever the user gave none."""
    if "task" not in config.given:
        config = config.choosing("task", experience.task)
    task = config.values["task"]
    kept = {key: v for key, v in experience.task_settings.items() if key in task and f"task.{key}" not in config.given}
    return replace(config, values=config.values | {"task": task | kept})
