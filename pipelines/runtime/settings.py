"""The keys that several commands share, checked, and the objects that they stand for."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from evaluate.data.dataset import DataSpec
from evaluate.data.tables import read_text
from evaluate.errors import UserError
from evaluate.models import HostedModel, LocalModel, Model
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.prompts import placeholders
from optimize.strategies.direct import Prompt
from pipelines.runtime.config import Config, build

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
        return Prompt(system=system, template=template, max_tokens=self.max_tokens or task.max_tokens)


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
        task: Task = build("task", self.task, **({"metric": self.metric} if self.metric else {}))
        return task


class RunSettings(DataSettings):
    student: dict[str, Any]
    judge: dict[str, Any]
    prompt: PromptFiles
    max_failed_share: float = Field(ge=0, lt=1)
    output_dir: Folder | None
    mlflow: MlflowSettings
    ray: RaySettings


def make_model(role: str, values: dict[str, Any], cache_dir: Path) -> Model:
    """Loads nothing and calls nothing."""
    model: Model = build(role, values)
    if isinstance(model, LocalModel):
        model.cache_dir = cache_dir
    if isinstance(model, HostedModel):
        model.key()
    return model


def student_for(experience: Experience, config: Config) -> dict[str, Any]:
    """The student that the user chose, or else the experience's own."""
    chosen: dict[str, Any] = config.values["student"]
    if config.given & {"student", "student.name"}:
        return chosen
    own = experience.own_student().model_dump(exclude_unset=True)
    if "student.device" in config.given and own["precision"] == "int8":
        own["precision"] = "auto"
    return chosen | {key: value for key, value in own.items() if f"student.{key}" not in config.given}
