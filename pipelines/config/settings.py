"""The keys that several commands share, checked, and the objects that they stand for."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from evaluate.data.dataset import DataSpec
from evaluate.data.sample import Sample
from evaluate.declining import Abstention
from evaluate.errors import UserError, validated
from evaluate.files import read_text
from evaluate.models import LocalModel, Model
from evaluate.tasks.comments import ByComments
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import with_metric
from optimize.baselines.lora import AdapterCard
from optimize.experience import Experience
from optimize.learning.protocol import Ablation, Hyperparameters, Teaching
from optimize.prompts import placeholders
from optimize.strategies.composed import part_in
from optimize.strategies.direct import Prompt
from optimize.strategies.parts.declining import Decliner
from pipelines.config.compose import Config, build
from pipelines.tracking.folder import builtin_version

log = logging.getLogger("pipelines")
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_OWN_PROMPT_TOKENS = 256
_EVEN_COST = 1.0


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PromptFiles(Section):
    system: Path | None
    template: Path | None
    frames: bool
    short_frames: bool
    max_tokens: int | None = Field(ge=1)

    def read(self, task: Task) -> Prompt:
        """The user's prompt of today, as far as the settings alone tell it."""
        template = task.frames[0]
        if self.template:
            template = read_text(self.template).strip()
            template = re.sub(r"\{\{ *(?:instruction|question) *\}\}|\{question\}", "{instruction}", template)
        if "instruction" not in placeholders(template):
            raise UserError(f"prompt.template: {self.template} lacks {{instruction}}, for the user's words. Add it.")
        system = read_text(self.system).strip() if self.system else ""
        return Prompt(system=system, template=template, max_tokens=self.max_tokens or task.max_tokens, noun=task.noun)

    def of_today(self, task: Task, rows: Sequence[Sample], system: str, experience: Experience | None) -> Prompt:
        """The prompt to beat. What the settings leave open comes from the rows, or from the experience's own run."""
        given, recorded = self.read(task), experience and experience.direct_prompt(task)
        system = given.system or system or (recorded.system if recorded else "")
        style = task.style(rows, bool(system))
        template, room = style.frames[0], style.max_tokens
        if self.template or system:  # a baseline that is cut off would be beaten for nothing
            room = max(room, _OWN_PROMPT_TOKENS)
        if self.template:
            template = given.template
        elif recorded:
            template, room = recorded.template, max(room, recorded.max_tokens)
        return Prompt(system=system, template=template, max_tokens=self.max_tokens or room, noun=task.noun)


class MlflowSettings(Section):
    uri: str = Field(min_length=1)
    experiment: str = Field(min_length=1)


class RaySettings(Section):
    address: str | None


class DataSettings(Section):
    task: Any
    metric: str | Callable[..., Any] | None
    seed: int = Field(ge=0)
    cache_dir: Folder
    data: DataSpec
    mlflow: MlflowSettings

    def make_task(self, *experiences: Experience | None) -> Task:
        named = {"metric": self.metric} if isinstance(self.metric, str) else {}
        if named and isinstance(self.task, Task):
            raise UserError(f"The task is an object, which has its own metric. Give it metric={self.metric!r} there.")
        task = build("task", self.task, **named)
        if not isinstance(task, Task):
            raise UserError("task._target_ must name a subclass of evaluate.tasks.protocol.Task.")
        if others := {one.task for one in experiences if one} - {task.name}:
            raise UserError(f"The experience was learned for another task. Use task={min(others)}.")
        return with_metric(task, self.metric) if callable(self.metric) else task


class Budget(Section):
    student_calls: int | None = Field(ge=1)
    teacher_calls: int | None = Field(ge=0)
    tokens: int | None = Field(ge=1)
    money: float | None = Field(gt=0)

    @property
    def caps_spending(self) -> bool:
        return bool(self.tokens or self.money)


class RunSettings(DataSettings):
    max_failed_share: float = Field(ge=0, lt=1)
    budget: Budget
    refresh: bool | None
    dry_run: bool
    output_dir: Folder | None
    ray: RaySettings

    @model_validator(mode="after")
    def _resumes_on_its_own_builtin(self) -> Self:
        version = builtin_version(self.output_dir) if self.output_dir else None
        if version == 1:
            self.data = self.data.model_copy(update={"first_builtin": True})
        if version == 2 and isinstance(self.task, dict) and "shorthand" in self.task:
            self.task = self.task | {"shorthand": False}
        return self


class AnsweringSettings(RunSettings):
    student: Any
    prompt: PromptFiles


class GateSettings(Section):
    tolerance: float = Field(ge=0, le=1)
    slices: list[str]


class ReportSettings(Section):
    photos: bool


class ScoringSettings(AnsweringSettings):
    teacher: Any
    judge: Any
    seeds: int = Field(ge=1)
    reflection: Teaching
    ablation: Ablation
    gate: GateSettings
    report: ReportSettings

    def judge_for(self, task: Task, config: Config) -> Any:
        """None unless the task needs one. Comments are judged by the teacher, unless a judge is named."""
        if not task.needs_judge:
            return None
        is_named = any(key.partition(".")[0] == "judge" for key in config.given)
        return self.teacher if isinstance(task, ByComments) and not is_named else self.judge

    def params(
        self, task: Task, rows: Sequence[Sample], system: str, experience: Experience | None, **more: Any
    ) -> Hyperparameters:
        """`system` is the text that the rows share, and `experience` the one that is scored or continued."""
        prompt = self.prompt.of_today(task, rows, system, experience)
        frames = task.style(rows, bool(prompt.system)).frames
        keep_style = frames != task.frames and not self.prompt.short_frames
        if self.prompt.short_frames:
            frames += task.frames
        if experience:
            frames += (experience.strategy.prompt.template,)
        others = tuple(frame for frame in dict.fromkeys(frames) if self.prompt.frames and frame != prompt.template)
        shared = self.model_dump(include={"seeds", "seed", "ablation"})
        shared |= {"keep_style": keep_style, "teaching": self.reflection, "has_fields": task.has_fields}
        return Hyperparameters(prompt=prompt, frames=others, **shared, **more)


def make_model(role: str, values: Any, cache_dir: Path) -> Model:
    """From its settings, or the user's own object, which is left unchanged. Loads nothing and calls nothing."""
    model = build(role, values)
    if not (hasattr(model, "info") and hasattr(model, "complete")):
        raise UserError(f"{role} is a {type(model).__name__}. Give a model, such as a LocalModel or a HostedModel.")
    if isinstance(model, LocalModel) and not model.cache_dir:
        return model.model_copy(update={"cache_dir": cache_dir})
    return cast(Model, model)


def student_for(made: Experience | AdapterCard | None, config: Config) -> Any:
    """The student that the user chose, or else the one that an experience or an adapter was made with."""
    chosen = config.values["student"]
    if made is None or config.given & {"student", "student.name"}:
        return chosen
    kept = made.own_model().model_dump(exclude_unset=True)
    return chosen | {key: value for key, value in kept.items() if f"student.{key}" not in config.given}


def disambiguator_for(experience: Experience | None, chosen: Any) -> Any:
    """The second model that the user chose, or else the experience's own. None for an experience without one."""
    if experience is None or experience.disambiguator is None:
        if chosen:
            log.warning("disambiguator has no effect, since there is no experience with a second model.")
        return None
    return chosen or experience.own_model("disambiguator")


def with_task_of(experience: Experience | None, config: Config) -> Config:
    """The config with the experience's task and its settings, wherever the user gave none."""
    if experience and "task" not in config.given:
        config = config.choosing("task", experience.task)
    if not (experience and isinstance(task := config.values["task"], dict)):
        return config
    kept = {key: v for key, v in experience.task_settings.items() if key in task and f"task.{key}" not in config.given}
    return replace(config, values=config.values | {"task": task | kept})


class AbstainSettings(Section):
    reply: str | None = Field(None, pattern=r"\S")
    wrong_cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_error: float | None = Field(None, gt=0, lt=1)

    def __bool__(self) -> bool:
        return bool(self.model_dump(exclude_none=True))

    def terms(self, task: Task, experience: Experience | None) -> Abstention | None:
        """None where declining is off. What the keys leave open comes from the experience, if that declines."""
        inherited = part_in(experience.strategy, Decliner) if experience else None
        may_refuse = getattr(task, "unanswerable", False)
        if not (self or inherited or may_refuse):
            return None
        terms = dict(inherited.terms) if inherited else {} if may_refuse else {"wrong_cost": _EVEN_COST}
        if self.wrong_cost is not None or self.max_error is not None:
            terms |= self.model_dump(exclude={"reply"})
        terms |= {"answer_field": getattr(task, "answer_field", None)} | ({"reply": self.reply} if self.reply else {})
        return validated(Abstention, terms, "abstain")


def terms_for_scoring(task: Task, experiences: Mapping[str, Experience]) -> Abstention | None:
    """Experiences that decline are scored on the terms that they learned under, and so is all that they are beside."""
    declining = {name: part.terms for name, one in experiences.items() if (part := part_in(one.strategy, Decliner))}
    if len(set(declining.values())) > 1:
        each = "; ".join(f"{name} says {terms.in_words()}" for name, terms in declining.items())
        raise UserError(f"The experiences decline on different terms, so no one score suits them ({each}). Give one.")
    return next(iter(declining.values()), None) or AbstainSettings().terms(task, None)
