"""Reads and checks all that the user gave. No model is loaded or called."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from pydantic import Field

from evaluate.data.corrections import Corrections, by_rule
from evaluate.data.dataset import Dataset, data_hashes
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models import Model
from evaluate.tasks.comments import by_comments
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import with_abstention
from optimize.experience import Experience
from optimize.learning.protocol import Hyperparameters, Method, SearchLimits
from optimize.learning.search import Search
from optimize.lessons.drafting.glossary import read_glossary
from optimize.strategies.direct import Plain, Prompt
from optimize.strategies.parts.lessons import Lesson
from pipelines.cluster.session import make_models
from pipelines.config.compose import Config, build
from pipelines.config.entries import experience_of, named_strategies
from pipelines.config.rows import load_rows
from pipelines.config.settings import AbstainSettings, ScoringSettings, disambiguator_for, student_for, with_task_of
from pipelines.optimization.rows import deal_rows

_ONLY_FOR_SEARCH = ("abstain", "disambiguator", "lessons")


class OptimizeSettings(ScoringSettings):
    method: Any
    start: Any
    strategies: list[Any]
    lessons: Path | None
    rounds: int = Field(ge=0)
    search: SearchLimits
    abstain: AbstainSettings
    disambiguator: Any = None


@dataclass(frozen=True, slots=True)
class Inputs:
    config: Config
    settings: OptimizeSettings
    task: Task
    method: Method
    params: Hyperparameters
    start: Experience | None
    """The experience that the run continues, and has to beat."""
    strategies: dict[str, Plain]
    """The user's own strategies, which compete with what is learned."""
    data: Dataset
    is_synthetic: bool
    corrections: Corrections
    """The corrections in a log that rules alone can find, with no teacher."""
    scorers: dict[str, Model]
    """The models that see every row, by role. The teacher is not among them."""
    models: dict[str, Model]
    """All models, by role."""
    hashes: dict[str, Any]
    """Hashes of what the configuration only names, such as the rows. They tell one run from another."""

    @property
    def inherited_hashes(self) -> set[str]:
        """These are the hashes of all that the runs which this one continues have learned from."""
        return set(self.start.source.learned_from if self.start else ())


def read_inputs(config: Config, in_memory: Iterable[Any] | None) -> Inputs:
    """The rows `in_memory` take the place of data.path."""
    start = _starting_experience(config)
    config = with_task_of(start, config)
    settings = config.checked(OptimizeSettings)
    task = settings.make_task(start)
    method = _method(settings)
    lessons = read_glossary(settings.lessons) if settings.lessons else ()
    abstention = settings.abstain.terms(task, start)
    task = with_abstention(task, abstention)
    given_prompt = settings.prompt.read(task)
    strategies = _own_strategies(config, settings, given_prompt)

    data = load_rows(settings, task, in_memory=in_memory)
    if settings.metric in (None, "judge"):
        task, data = by_comments(task, data, settings.seed)
    task = task.fitted(data.samples)

    second_model = settings.disambiguator or disambiguator_for(start, None)
    student = student_for(start, config)
    judge = settings.judge_for(task, config)
    helpers = task.helpers(settings.cache_dir)
    scorers = make_models(settings, helpers, student=student, judge=judge, disambiguator=second_model)
    reflects = settings.rounds > 0 and not settings.ablation.no_reflection
    models = scorers | make_models(settings, {}, teacher=settings.teacher if reflects else None)

    corrections = by_rule(data.samples)
    rows = deal_rows(settings, task, data, corrections, start).rows
    params = settings.params(
        task,
        rows,
        data.system,
        start,
        second_model=bool(second_model),
        rounds=settings.rounds,
        search=settings.search,
        abstention=abstention,
        lessons=lessons,
        rejected=start.rejected if start else (),
    )
    hashes = data_hashes(rows, task) | {
        "prompt_hash": digest([given_prompt.model_dump(), task.fingerprint()]),
        "sources_hash": _sources_hash(data.system, start, strategies, lessons),
    }
    return Inputs(
        config=config,
        settings=settings,
        task=task,
        method=method,
        params=params,
        start=start,
        strategies=strategies,
        data=data,
        is_synthetic=in_memory is None and not settings.data.path,
        corrections=corrections,
        scorers=scorers,
        models=models,
        hashes=hashes,
    )


def _starting_experience(config: Config) -> Experience | None:
    settings = config.checked(OptimizeSettings)
    return experience_of(settings.start, settings, config, selected=True) if settings.start else None


def _method(settings: OptimizeSettings) -> Method:
    method = build("method", settings.method)
    for key in _ONLY_FOR_SEARCH:
        if getattr(settings, key) and not isinstance(method, Search):
            raise UserError(f"Only method=search learns with {key}. Use that method, or leave {key} out.")
    return cast(Method, method)


def _own_strategies(config: Config, settings: OptimizeSettings, prompt: Prompt) -> dict[str, Plain]:
    strategies = {}
    for name, strategy in named_strategies(config, settings.strategies, prompt).items():
        if not isinstance(strategy, Plain):
            raise UserError(f"strategies: {name} cannot be frozen. Derive from optimize.strategies.direct.Plain.")
        strategies[name] = strategy
    return strategies


def _sources_hash(
    system: str, start: Experience | None, strategies: dict[str, Plain], lessons: Sequence[Lesson]
) -> str:
    start_hash = start.content_hash() if start else None
    own = [repr(one) for one in (*strategies.values(), *lessons)]
    return digest([system, start_hash, own])
