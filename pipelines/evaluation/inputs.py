"""Reads and checks all that the user gave. No model is loaded or called."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Dataset, Photos, data_hashes, scorable
from evaluate.data.records import refuse
from evaluate.data.sample import Sample, held_out, target_rows, with_training_rows
from evaluate.declining import Abstention
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models import LocalModel, Model
from evaluate.models.protocol import Turn
from evaluate.predictions import read_predictions
from evaluate.tasks.comments import by_comments
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import with_abstention
from optimize.learning.protocol import Hyperparameters
from optimize.selection.verdict import slice_rows
from optimize.strategies.composed import Composed
from optimize.strategies.formats import write_strategy
from optimize.strategies.protocol import DISAMBIGUATOR, Strategy
from pipelines.cluster.session import make_models, without_private
from pipelines.config.compose import Config, listed
from pipelines.config.entries import EvaluateSettings, Sources, entry_names, strategies_of
from pipelines.config.rows import load_rows
from pipelines.config.settings import make_model, student_for, terms_for_scoring, with_task_of
from pipelines.evaluation.baseline import Baseline

log = logging.getLogger("pipelines")
Predictions = dict[str, Any]
"""One entry's predictions, by row id."""


@dataclass(frozen=True, slots=True)
class Inputs:
    config: Config
    """The configuration, with the task of the first experience where the user named none."""
    settings: EvaluateSettings
    sources: Sources
    task: Task
    params: Hyperparameters
    abstention: Abstention | None
    student: Any
    """The student's settings, or the user's own object."""
    models: dict[str, Model]
    """All models, by role. Each adapter is a role of its own."""
    data: Dataset
    is_synthetic: bool
    rows: list[Sample]
    """The rows to score."""
    train: list[Sample]
    """The rows that the arms learn from."""
    slices: dict[str, list[Sample]]
    strategies: dict[str, Strategy]
    predictions: dict[str, Predictions]
    """The predictions from files, by entry."""
    baseline: Baseline | None
    hashes: dict[str, Any]
    """Hashes of what the configuration only names, such as the rows. They tell one run from another."""


@dataclass(frozen=True, slots=True)
class _Split:
    scored: list[Sample]
    train: list[Sample]


def read_inputs(config: Config, in_memory: Iterable[Any] | None) -> Inputs:
    """The rows `in_memory` take the place of data.path."""
    sources = Sources(config.checked(EvaluateSettings), config)
    config = with_task_of(sources.first, config)
    settings = config.checked(EvaluateSettings)
    student = student_for(sources.first or sources.first_card, config)
    task = settings.make_task(*sources.experiences.values())
    abstention = terms_for_scoring(task, sources.experiences)
    task = with_abstention(task, abstention)
    # The rows may change the prompt, so these strategies only say what is asked for. They are made again below.
    as_given = strategies_of(config, settings, settings.prompt.read(task), sources)
    if sources.first and not sources.text and any(name.startswith("empirical") for name in as_given):
        log.info("The experience holds no teacher's advice, so empirical uses the starting experience.")

    data = load_rows(settings, task, "needed" if as_given else _photos_for_predictions(settings, task), in_memory)
    if as_given and settings.metric in (None, "judge"):
        task, data = by_comments(task, data, settings.seed)
    models = _models(settings, config, task, sources, student, entries=set(as_given))
    split = _split(settings, task, data, sources)
    rows = without_private(split.scored, {role: model for role, model in models.items() if role != "teacher"})
    task = task.fitted(rows + split.train)

    params = settings.params(task, rows, data.system, sources.first)
    strategies = strategies_of(config, settings, params.prompt, sources)
    predictions = _predictions(listed(settings.predictions), task, rows, data.is_numbered, taken=as_given)
    slices = slice_rows(rows, settings.gate.slices)
    baseline = Baseline(settings.baseline, settings.mlflow, task, data, rows) if settings.baseline else None
    hashes = data_hashes(rows, task) | {
        "scored_hash": digest([[_content(one) for one in as_given.values()], task.fingerprint(), predictions]),
        "sources_hash": digest(data.system),
        "adapter_runs": [adapter.card.run_id for adapter in sources.adapters.values()],
    }
    return Inputs(
        config=config,
        settings=settings,
        sources=sources,
        task=task,
        params=params,
        abstention=abstention,
        student=student,
        models=models,
        data=data,
        is_synthetic=in_memory is None and not settings.data.path,
        rows=rows,
        train=split.train,
        slices=slices,
        strategies=strategies,
        predictions=predictions,
        baseline=baseline,
        hashes=hashes,
    )


def _photos_for_predictions(settings: EvaluateSettings, task: Task) -> Photos:
    """With no model to answer, the photos may still serve to score the rows or to deal them into splits."""
    if task.needs_judge or task.uses_photos_to_score or settings.data.split != "all":
        return "if there"
    return "unused"


def _models(
    settings: EvaluateSettings, config: Config, task: Task, sources: Sources, student: Any, entries: set[str]
) -> dict[str, Model]:
    """`entries` are the names of those that a model answers, which files of predictions are not."""
    judge = settings.judge_for(task, config)
    if not entries:
        return make_models(settings, {}, judge=judge)
    needs_plain_student = bool(entries - set(sources.adapters))
    roles = {"student": student if needs_plain_student else None}
    for name, adapter in sources.adapters.items():
        roles[name] = _with_adapter(make_model("student", student, settings.cache_dir), adapter.folder)
    roles["disambiguator"] = settings.disambiguator
    roles["decider"] = settings.decider
    roles["judge"] = judge
    roles["teacher"] = settings.teacher if settings.arms else None
    for name, experience in sources.experiences.items():
        if experience.disambiguator and not settings.disambiguator:
            roles[own_disambiguator(name)] = experience.own_model(DISAMBIGUATOR)
    return make_models(settings, task.helpers(settings.cache_dir), **roles)


def own_disambiguator(entry: str) -> str:
    """Returns the role of the second model that an experience brings along."""
    return f"{DISAMBIGUATOR} of {entry}"


def _with_adapter(student: Model, folder: Path) -> LocalModel:
    if not isinstance(student, LocalModel):
        raise UserError("adapter needs a local student: the one that it was trained on. Leave student out.")
    return student.model_copy(update={"adapter": folder})


def _split(settings: EvaluateSettings, task: Task, data: Dataset, sources: Sources) -> _Split:
    _check_references(settings, task, data)
    rows = data.samples
    if data.system and sources.first and not settings.prompt.system:  # as the application would send it
        rows = [replace(row, history=(Turn("system", data.system), *row.history)) for row in rows]
    train = []
    if settings.arms:
        rows = with_training_rows(rows, settings.seed)
        train = [row for row in rows if row.split == "train"]
        rows = held_out([row for row in rows if row.split != "train"], train)
        for_the_teacher = sum(not row.private for row in target_rows(train))
        if for_the_teacher < max(arm.rounds for arm in settings.arms.values()):
            raise UserError("arms need a training row for each round. Add rows, or use data.split=all.")
    if not settings.keep_seen:
        rows = sources.unseen(rows)
    return _Split(rows, train)


def _check_references(settings: EvaluateSettings, task: Task, data: Dataset) -> None:
    if settings.predictions or settings.arms or settings.baseline:
        scorable(data, task)  # raises if no row can be scored
    if not task.answers_in_text and any(row.target is not None for row in data.samples):
        fault = f"{task.target_columns[0]} is missing, and scoring needs it."
        refuse(data.file, [f"row {row.id}: {fault}" for row in data.samples if not task.can_score(row)])


def _predictions(
    files: list[str], task: Task, rows: list[Sample], is_numbered: bool, taken: Collection[str]
) -> dict[str, Predictions]:
    """A file may hold several named entries. Such a name stands alone, unless it could be mistaken for another."""
    found = {}
    for entry, file in zip(entry_names("predictions", files), files, strict=True):
        for name, predictions in read_predictions(Path(file), task, rows, is_numbered).items():
            if name == "predictions":
                found[entry] = predictions
            elif name in taken or len(files) > 1:
                found[f"{entry}: {name}"] = predictions
            else:
                found[name] = predictions
    return found


def _content(strategy: Any) -> dict[str, Any]:
    """Returns a strategy's settings as JSON, as far as it can tell them."""
    if isinstance(strategy, Composed):
        return write_strategy(strategy)
    return strategy.model_dump(mode="json") if hasattr(strategy, "model_dump") else {}
