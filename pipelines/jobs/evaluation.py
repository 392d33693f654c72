"""An `evaluate` run: read and check, plan, score every entry on the same rows, compare, and record."""

import logging
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evaluate.agreement import judge_agreement
from evaluate.comparison import comparison
from evaluate.data.dataset import Dataset, Photos, columns_hash, fingerprint, load, require_targets, scorable
from evaluate.data.sample import Sample, target_rows
from evaluate.data.splits import held_out, with_training_rows
from evaluate.declining import Abstention
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.forms import FORM_ROWS, check_form, compares_words
from evaluate.models import LocalModel, Model
from evaluate.models.protocol import Failure, Turn
from evaluate.predictions import read_predictions
from evaluate.results import Outcome, check_failures, score_baselines, score_predictions, scoreboard
from evaluate.tasks.abstaining import with_abstention
from evaluate.tasks.protocol import Helpers, Task
from optimize.learning.abstaining import decliner_in
from optimize.learning.arms import averaged, last_experiences, over_seeds
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.scoring import score_within
from optimize.selection.coverage import Coverage
from optimize.selection.verdict import slice_rows
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.formats import write_strategy
from optimize.strategies.protocol import DISAMBIGUATOR, Strategy, require_abilities
from pipelines.cluster.gateway import Served
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.abstain import terms_for_scoring
from pipelines.config.compose import Config, listed
from pipelines.config.entries import EvaluateSettings, Sources, entry_names, strategies_of
from pipelines.config.settings import student_for, with_task_of
from pipelines.jobs.baseline import Baseline
from pipelines.jobs.comparing import Scored, verdict_on
from pipelines.jobs.result import Result
from pipelines.report.page import Report
from pipelines.report.plan import Load, show_plan
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.store import Tracker

log = logging.getLogger("pipelines")


@dataclass(frozen=True, slots=True)
class _Job:
    """All that is settled before a model loads."""

    settings: EvaluateSettings
    task: Task
    sources: Sources
    params: Hyperparameters
    strategies: dict[str, Strategy]
    given: dict[str, dict[str, Any]]
    """The predictions from files, by entry and by id."""
    models: dict[str, Model]
    read: int
    rows: list[Sample]
    train: list[Sample]
    """For the arms."""
    slices: dict[str, list[Sample]]
    baseline: Baseline | None
    hashes: dict[str, Any]
    terms: Abstention | None

    @property
    def calls(self) -> int:
        """The most that the first model gets."""
        per_row = sum(self.task.most_calls(one.max_calls) for one in self.strategies.values())
        per_row += self.settings.seeds * len(self.settings.arms) * self.task.most_calls(2)
        if "direct" in self.strategies:
            per_row += len(self.sources.experiences) * self.task.most_calls(1)
        return len(self.rows) * (per_row or len(self.given) + 1)


def run_evaluation(config: Config, rows: Iterable[Any] | None = None) -> Result:
    """`rows` take the place of data.path."""
    began = time.monotonic()
    sources = Sources.read(config.checked(EvaluateSettings), config)
    if sources.first:
        config = with_task_of(sources.first, config)
    student = _student(config, sources)
    job = _prepare(config, student, sources, rows)
    settings, task = job.settings, job.task
    folder = RunFolder("evaluate", config, settings.output_dir, job.hashes)
    _show_plan(job, folder)
    if settings.dry_run:
        return Result({}, folder.path)

    tags = {"command": "evaluate", "task": task.name, "data_hash": job.hashes["data_hash"]}
    described = replace(config, values=config.values | {"student": student}).described()
    with Tracker(settings.mlflow, folder, tags, described) as tracker:
        with ExitStack() as stack:
            served = (
                stack.enter_context(serving(settings, job.models, job.calls, folder.attempt)) if job.models else None
            )
            if served:  # any run may be the baseline of a later one
                stack.enter_context(served.afresh())
            tracker.log_data(job.rows + job.train)  # so a bad store is found before any work is paid for
            scored = _score(job, served) if served and job.strategies else Scored(job.rows)
            summary = _summary(job, scored, served.models if served else {})
            tallies = served.tallies() if served else {}
        summary |= {"cost": cost(tallies, time.monotonic() - began), "run_id": tracker.run_id}
        summary["synthetic"] = rows is None and not settings.data.path
        subject = scored.subject(task.metric)
        report = Report(summary, task, scored.rows, scored.outcomes, subject, settings.report.photos)
        if experience := sources.experiences.get(subject):
            report = replace(report, framed=scored.frames.get(subject), sections=experience.strategy.sections())
        publish(report, folder, tracker)
        if len(scored.rows) == len(job.rows):  # else the same command goes on, with a higher cap
            folder.finish()
    return Result(folder.summary(), folder.path)


def _student(config: Config, sources: Sources) -> Any:
    if sources.first:
        return student_for(sources.first.own_student, config)
    if sources.adapters:
        return student_for(next(iter(sources.adapters.values()))[1].own_student, config)
    return config.values["student"]


def _prepare(config: Config, student: Any, sources: Sources, in_memory: Iterable[Any] | None) -> _Job:
    settings = config.checked(EvaluateSettings)
    task = settings.make_task()
    for name, experience in sources.experiences.items():
        if experience.task != task.name:
            raise UserError(f"{name} was learned for another task. Add task={experience.task}.")
    terms = terms_for_scoring(task, sources.experiences)
    task = with_abstention(task, terms)
    as_given = strategies_of(config, settings, settings.prompt.read(task), sources)
    if sources.first and not sources.text and any(name.startswith("empirical") for name in as_given):
        log.info("The experience holds no teacher's advice, so empirical uses the starting experience.")
    models = _models(settings, task, student, sources, set(as_given))

    photos: Photos = "unused"
    if as_given or task.needs_judge:
        photos = "needed" if as_given else "if there"
    elif task.uses_photos_to_score or settings.data.split != "all":
        photos = "if there"
    data = load(task, settings.data, settings.seed, settings.cache_dir, photos, in_memory)
    rows, train = _rows(settings, task, data, sources)
    rows = without_private(rows, {role: model for role, model in models.items() if role != "teacher"})
    task = task.fitted(rows + train)
    params = settings.params(task, rows, data.system, sources.first)

    given = {}
    files = listed(settings.predictions)
    for entry, file in zip(entry_names("predictions", files), files, strict=True):
        for name, predictions in read_predictions(Path(file), task, rows, data.is_numbered).items():
            if name != "predictions":  # the file holds several strategies
                name = f"{entry}: {name}" if name in as_given or len(files) > 1 else name
            given[entry if name == "predictions" else name] = predictions
    hashes = {
        "data_hash": fingerprint(rows, task),
        "columns_hash": columns_hash(rows),
        "scored_hash": digest([[_content(one) for one in as_given.values()], task.fingerprint(), given]),
        "sources_hash": digest(data.system),
        "adapter_runs": [card.run_id for _, card in sources.adapters.values()],
    }
    return _Job(
        *(settings, task, sources, params, strategies_of(config, settings, params.prompt, sources), given, models),
        *(len(data.samples), rows, train, slice_rows(rows, settings.gate.slices)),
        baseline=Baseline.read(settings.baseline, settings.mlflow, task, data, rows) if settings.baseline else None,
        hashes=hashes,
        terms=terms,
    )


def _content(strategy: Any) -> dict[str, Any]:
    if getattr(strategy, "name", "") == "composed" and isinstance(strategy, Plain):
        return write_strategy(strategy)
    return strategy.model_dump(mode="json") if hasattr(strategy, "model_dump") else {}


def _models(
    settings: EvaluateSettings, task: Task, student: Any, sources: Sources, entries: set[str]
) -> dict[str, Model]:
    """By role. Each adapter is a role of its own."""
    judge = settings.judge if task.needs_judge else None
    if not entries:
        return make_models(settings, {}, judge=judge)
    roles = {"student": student if entries - set(sources.adapters) else None}
    for name, (folder, _) in sources.adapters.items():
        base = make_models(settings, {}, student=student)["student"]
        if not isinstance(base, LocalModel):
            raise UserError("adapter needs a local student: the one that it was trained on. Leave student out.")
        roles[name] = base.model_copy(update={"adapter": folder})
    roles |= {"disambiguator": settings.disambiguator, "decider": settings.decider, "judge": judge}
    roles |= {"teacher": settings.teacher if settings.arms else None}
    for name, experience in sources.experiences.items():
        if experience.disambiguator and not settings.disambiguator:
            roles[f"{DISAMBIGUATOR} of {name}"] = experience.own_disambiguator()
    return make_models(settings, task.helpers(settings.cache_dir), **roles)


def _rows(settings: EvaluateSettings, task: Task, data: Dataset, sources: Sources) -> tuple[list[Sample], list[Sample]]:
    """Those to score, and those that the arms learn from."""
    if settings.predictions or settings.arms or settings.baseline:
        scorable(data, task)
    if not task.answers_in_text and any(row.target is not None for row in data.samples):
        require_targets(data, task)
    rows, train = data.samples, list[Sample]()
    if data.system and sources.experiences and not settings.prompt.system:  # as the application would send it
        rows = [replace(row, history=(Turn("system", data.system), *row.history)) for row in rows]
    if settings.arms:
        rows = with_training_rows(rows, settings.seed)
        train = [row for row in rows if row.split == "train"]
        rows = held_out([row for row in rows if row.split != "train"], train)
        if sum(not row.private for row in target_rows(train)) < max(arm.rounds for arm in settings.arms.values()):
            raise UserError("arms need a training row for each round. Add rows, or use data.split=all.")
    return rows if settings.keep_seen else sources.unseen(rows), train


def _show_plan(job: _Job, folder: RunFolder) -> None:
    settings = job.settings
    rounds = settings.seeds * sum(arm.rounds for arm in settings.arms.values())
    loads = {
        "others": Load(job.calls, job.rows, 64),
        "teacher": Load(settings.reflection.most_calls(rounds), job.train, 300),
    }
    if job.task.needs_judge:  # each entry, the constant answer, and the check against the labels
        loads["judge"] = Load(max(job.calls, len(job.rows) * len(job.given)) + 2 * len(job.rows), job.rows, 8)
    facts = {"rows": str(len(job.rows)), "output": str(folder.path)}
    if unscored := sum(not job.task.can_score(row) for row in job.rows):
        facts["rows"] += f", of which {unscored} have no answer and get no score"
    if job.models or settings.dry_run:
        show_plan(settings, job.task, facts, job.models, loads)


def _score(job: _Job, served: Served) -> Scored:
    settings, sources = job.settings, job.sources
    evaluators = {role: evaluator_of(settings, job.task, served, role) for role in served.models}
    entries: dict[tuple[str, str], Any] = {}
    for name, strategy in job.strategies.items():
        evaluator = evaluators[name if name in sources.adapters else "student"]
        require_abilities(name, strategy.needs, evaluator.student.info())
        if (experience := sources.experiences.get(name)) and experience.disambiguator:
            second = served.models.get(DISAMBIGUATOR) or served.models[f"{DISAMBIGUATOR} of {name}"]
            experience.check_disambiguator(second.info())
            evaluator = evaluator.with_second_model(second)
        elif DISAMBIGUATOR in served.models and (settings.arms or not isinstance(strategy, Direct)):
            require_abilities(name, frozenset({"images"}), served.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
        entries[name, "entry"] = evaluator, strategy
    for name, experience in sources.experiences.items():
        experience.check_student(served.models["student"].info())
        if "direct" in job.strategies:
            entries[name, "frame"] = evaluators["student"], Direct(prompt=experience.strategy.prompt)
    for name, arm in settings.arms.items():
        learner = replace(evaluators["student"], student=served.models.get(DISAMBIGUATOR, served.models["student"]))
        problem = Problem(job.params, learner, served.models["teacher"], job.train, [], lambda: sys.maxsize)
        for number, strategy in enumerate(last_experiences(problem, arm)):
            entries[name, f"seed {number}"] = evaluators["student"], strategy

    first = [row for row in job.rows if row.target is not None and not row.private][:FORM_ROWS]
    capped = settings.budget.student_calls or settings.budget.tokens or settings.budget.money
    if compares_words(job.task):
        evaluator, strategy = next(iter(entries.values()))
        first = (
            first[: int(min(FORM_ROWS, served.calls_left() // (8 * evaluator.most_calls([strategy]))))]
            if capped
            else first
        )
        check_form(job.task, first, evaluator.score([strategy], first)[0])

    # A strategy mostly ends about halfway between one call and its most.
    served.progress.enter("Answering", (len(job.rows) * len(entries) + job.calls) / 2)
    judged = bool(job.baseline) or ("direct" in job.strategies and len(entries) > 1)
    found, rows = score_within(list(entries.values()), job.rows, served.calls_left if capped else None, judged)
    if not job.baseline and not any(outcome.failure is None for one in found for outcome in one.values()):
        check_failures([o.failure for o in found[0].values() if o.failure], len(rows), settings.max_failed_share)
    by_key, scored = dict(zip(entries, found, strict=True)), Scored(rows)
    scored.outcomes.update({name: one for (name, part), one in by_key.items() if part == "entry"})
    scored.frames.update({name: one for (name, part), one in by_key.items() if part == "frame"})
    for arm_name in settings.arms:
        seeds = [one for (name, part), one in by_key.items() if name == arm_name and part.startswith("seed")]
        scored.outcomes[arm_name] = averaged(seeds)
        scored.seeds[arm_name] = over_seeds(seeds, scored.outcomes["direct"], rows, job.task.metric)
    return scored


def _summary(job: _Job, scored: Scored, models: Helpers) -> dict[str, Any]:
    """It first scores the predictions from files, into `scored`."""
    task, rows, tolerance = job.task, scored.rows, job.settings.gate.tolerance
    missing = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))
    for name, predictions in job.given.items():
        have = [row for row in rows if row.id in predictions]
        found = score_predictions(task, have, [predictions[row.id] for row in have], models)
        scored.outcomes[name] = {row.id: missing for row in rows} | found
    baselines, subject = score_baselines(task, rows, models), scored.subject(task.metric)
    summary = {
        **scoreboard(task, rows, scored.outcomes, baselines),
        **judge_agreement(task, rows, scored.outcomes[subject], models),
        "models": {role: model.info().identity["name"] for role, model in models.items()},
        "comparison": comparison(scored.outcomes, rows, task.metric),
        "differences": scored.differences(task.metric),
        "left_out": job.read - len(rows),
    }
    if scored.seeds:
        summary["seeds"] = scored.seeds
    caveats = (
        [f"A cap left room for only {len(rows)} of the {len(job.rows)} rows."] if len(rows) < len(job.rows) else []
    )
    coverage, experience = None, job.sources.experiences.get(subject)
    if job.terms and experience and summary["results"][subject]:
        coverage = Coverage.of(job.terms, decliner_in(experience.strategy), scored.judged(subject), rows, task, models)
        summary["abstention"] = coverage.as_json()
    summary |= verdict_on(
        subject, scored, task, summary, baselines, job.slices, tolerance, caveats, job.sources.learned_from, coverage
    )
    if job.baseline:
        summary["regression"] = job.baseline.regression(
            scored.outcomes, subject, rows, job.slices, task.metric, tolerance
        )
    return summary
