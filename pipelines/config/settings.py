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
"""The least room for a reply to the user's own prompt. A baseline that is cut off would be beaten for nothing."""
_EVEN_COST = 1.0
"""Unless the user says otherwise, a wrong answer costs as much as a right one earns."""
_OTHER_PLACEHOLDERS = re.compile(r"\{\{ *(?:instruction|question) *\}\}|\{question\}")
"""How other tools' templates write {instruction}."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PromptFiles(Section):
    system: Path | None
    template: Path | None
    frames: bool
    short_frames: bool
    max_tokens: int | None = Field(ge=1)

    def read(self, task: Task) -> Prompt:
        """Returns the user's current prompt, as far as the settings alone tell it."""
        template = task.frames[0]
        if self.template:
            template = _OTHER_PLACEHOLDERS.sub("{instruction}", read_text(self.template).strip())
        if "instruction" not in placeholders(template):
            raise UserError(f"prompt.template: {self.template} lacks {{instruction}}, for the user's words. Add it.")
        system = read_text(self.system).strip() if self.system else ""
        return Prompt(system=system, template=template, max_tokens=self.max_tokens or task.max_tokens, noun=task.noun)

    def of_today(self, task: Task, rows: Sequence[Sample], system: str, experience: Experience | None) -> Prompt:
        """Returns the prompt to beat. What the settings leave open comes from the rows, or the experience's run."""
        given = self.read(task)
        recorded = experience.direct_prompt(task) if experience else None
        system = given.system or system or (recorded.system if recorded else "")
        style = task.style(rows, bool(system))
        room = style.max_tokens
        if self.template or system:
            room = max(room, _OWN_PROMPT_TOKENS)
        if self.template:
            template = given.template
        elif recorded:
            template = recorded.template
            room = max(room, recorded.max_tokens)
        else:
            template = style.frames[0]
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
        """Makes the task, and checks that the experiences were learned for it."""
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
        """A run that an earlier release began on a built-in set goes on with that release's set."""
        version = builtin_version(self.output_dir) if self.output_dir else None
        if version == 1:
            self.data = self.data.model_copy(update={"first_builtin": True})
        if version == 2 and isinstance(self.task, dict) and "shorthand" in self.task:  # no set had it yet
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
        """Returns None unless the task needs a judge. Comments are judged by the teacher, unless a judge is named."""
        if not task.needs_judge:
            return None
        is_named = any(key.partition(".")[0] == "judge" for key in config.given)
        return self.teacher if isinstance(task, ByComments) and not is_named else self.judge

    def params(
        self, task: Task, rows: Sequence[Sample], system: str, experience: Experience | None, **more: Any
    ) -> Hyperparameters:
        """`system` is the text that the rows share, and `experience` the one that is scored or continued."""
        prompt = self.prompt.of_today(task, rows, system, experience)
        styled_frames = task.style(rows, bool(prompt.system)).frames
        return Hyperparameters(
            prompt=prompt,
            frames=self._frames_to_try(task, prompt, styled_frames, experience),
            keep_style=styled_frames != task.frames and not self.prompt.short_frames,
            seeds=self.seeds,
            seed=self.seed,
            ablation=self.ablation,
            teaching=self.reflection,
            has_fields=task.has_fields,
            **more,
        )

    def _frames_to_try(
        self, task: Task, own: Prompt, styled_frames: Sequence[str], experience: Experience | None
    ) -> tuple[str, ...]:
        """`styled_frames` are those that suit the style of the rows' answers. The user's own template is left out."""
        if not self.prompt.frames:
            return ()
        frames = list(styled_frames)
        if self.prompt.short_frames:
            frames += task.frames
        if experience:
            frames.append(experience.strategy.prompt.template)
        return tuple(frame for frame in dict.fromkeys(frames) if frame != own.template)


def make_model(role: str, values: Any, cache_dir: Path) -> Model:
    """`values` are a model's settings, or the user's own object, which is left unchanged. Nothing is loaded."""
    model = build(role, values)
    if not (hasattr(model, "info") and hasattr(model, "complete")):
        raise UserError(f"{role} is a {type(model).__name__}. Give a model, such as a LocalModel or a HostedModel.")
    if isinstance(model, LocalModel) and not model.cache_dir:
        return model.model_copy(update={"cache_dir": cache_dir})
    return cast(Model, model)


def student_for(made: Experience | AdapterCard | None, config: Config) -> Any:
    """Returns the student that the user chose, or else the one that an experience or an adapter was made with."""
    chosen = config.values["student"]
    if made is None or config.given & {"student", "student.name"}:
        return chosen
    kept = made.own_model().model_dump(exclude_unset=True)
    return chosen | {key: value for key, value in kept.items() if f"student.{key}" not in config.given}


def disambiguator_for(experience: Experience | None, chosen: Any) -> Any:
    """Returns the second model that the user chose, or else the experience's own. It is None if that has none."""
    if experience is None or experience.disambiguator is None:
        if chosen:
            log.warning("disambiguator has no effect, since there is no experience with a second model.")
        return None
    return chosen or experience.own_model("disambiguator")


def with_task_of(experience: Experience | None, config: Config) -> Config:
    """Returns the config with the experience's task and its settings, wherever the user gave none."""
    if experience is None:
        return config
    if "task" not in config.given:
        config = config.choosing("task", experience.task)
    task = config.values["task"]
    if not isinstance(task, dict):  # it is the user's own object
        return config
    open_keys = [key for key in task if f"task.{key}" not in config.given]
    kept = {key: value for key, value in experience.task_settings.items() if key in open_keys}
    return replace(config, values=config.values | {"task": task | kept})


class AbstainSettings(Section):
    reply: str | None = Field(None, pattern=r"\S")
    wrong_cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_error: float | None = Field(None, gt=0, lt=1)

    def __bool__(self) -> bool:
        return bool(self.model_dump(exclude_none=True))

    def terms(self, task: Task, experience: Experience | None) -> Abstention | None:
        """Returns None where declining is off. What the keys leave open comes from the experience, if it declines."""
        inherited = part_in(experience.strategy, Decliner) if experience else None
        may_refuse = getattr(task, "unanswerable", False)
        if not (self or inherited or may_refuse):
            return None
        terms: dict[str, Any] = {}
        if inherited:
            terms = dict(inherited.terms)
        elif not may_refuse:
            terms["wrong_cost"] = _EVEN_COST
        if self.wrong_cost is not None or self.max_error is not None:  # either key replaces both
            terms["wrong_cost"] = self.wrong_cost
            terms["max_error"] = self.max_error
        terms["answer_field"] = getattr(task, "answer_field", None)
        if self.reply:
            terms["reply"] = self.reply
        return validated(Abstention, terms, "abstain")


def terms_for_scoring(task: Task, experiences: Mapping[str, Experience]) -> Abstention | None:
    """Experiences that decline are scored on the terms that they learned under, and so is all that they are beside."""
    decliners = {name: part_in(experience.strategy, Decliner) for name, experience in experiences.items()}
    declining = {name: decliner.terms for name, decliner in decliners.items() if decliner}
    if len(set(declining.values())) > 1:
        each = "; ".join(f"{name} says {terms.in_words()}" for name, terms in declining.items())
        raise UserError(f"The experiences decline on different terms, so no one score suits them ({each}). Give one.")
    return next(iter(declining.values()), None) or AbstainSettings().terms(task, None)
