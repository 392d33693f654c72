"""An `evaluate` run: read and check, plan, score every entry on the same rows, compare, and record."""

import logging
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Dataset, Photos, columns_hash, fingerprint, load, require_targets, scorable
from evaluate.data.sample import Sample, target_rows
from evaluate.data.splits import held_out, with_training_rows
from evaluate.declining import Abstention
from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models import LocalModel, Model
from evaluate.models.protocol import Failure, Turn
from evaluate.predictions import read_predictions
from evaluate.results import (
    Outcome,
    Outcomes,
    check_failures,
    compare,
    comparison,
    described,
    judge_agreement,
    kinds,
    score_baselines,
    score_predictions,
    scoreboard,
)
from evaluate.tasks.protocol import Helpers, Task
from evaluate.tasks.rescoring import with_abstention
from optimize.advice import FILES
from optimize.learning.paper import arm_figures, averaged, last_experiences
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.scoring import FORM_ROWS, check_form, compares_words, score_within
from optimize.selection.coverage import Coverage
from optimize.selection.verdict import judge_test, slice_rows
from optimize.selection.wording import as_json, in_points
from optimize.strategies.composed import part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.formats import write_strategy
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Strategy, require_abilities
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.compose import Config, listed
from pipelines.config.entries import EvaluateSettings, Sources, entry_names, strategies_of
from pipelines.config.settings import student_for, terms_for_scoring, with_task_of
from pipelines.jobs.baseline import Baseline
from pipelines.report.ending import Result
from pipelines.report.overview import KINDS, deployment
from pipelines.report.page import Report
from pipelines.report.plan import Load, show_plan
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.store import Tracker

_ALPHA = 0.05
log = logging.getLogger("pipelines")


@dataclass(frozen=True, slots=True)
class Scored:
    rows: list[Sample]
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    frames: dict[str, Outcomes] = field(default_factory=dict)
    """Each experience's frame alone, for the verdict."""
    seeds: dict[str, Any] = field(default_factory=dict)

    def rivals(self) -> list[str]:
        """The entries that the verdict may be about: the experiences, or else all but direct."""
        others = [name for name in self.outcomes if name != "direct"]
        return [name for name in others if name.startswith("experience")] or others or ["direct"]

    def subject(self, metric: str) -> str:
        """Of several, the one that leads direct the most, and without direct, the first."""

        def lead(name: str) -> float:
            found = compare(self.outcomes[name], self.outcomes["direct"], target_rows(self.rows), metric)
            return found.value if found else 0.0

        return max(self.rivals(), key=lead) if "direct" in self.outcomes else self.rivals()[0]

    def judged(self, subject: str) -> dict[str, Outcomes]:
        """The subject, the user's prompt and the subject's frame, under the verdict's names for them."""
        found = {"selected": self.outcomes[subject], "direct": self.outcomes.get("direct")}
        return {name: one for name, one in (found | {"framed": self.frames.get(subject)}).items() if one is not None}

    def differences(self, metric: str) -> list[dict[str, Any]]:
        """Each further experience, or file of predictions, against the first, row by row."""
        found = []
        for kind in ("experience", "predictions"):
            names = [name for name in self.outcomes if name.startswith(kind)]
            for name in names[1:]:
                pair = self.outcomes[name], self.outcomes[names[0]]
                leads = {k: lead for k, rows in kinds(self.rows).items() if (lead := compare(*pair, rows, metric))}
                text = "; ".join(f"on {KINDS[rows]} rows {in_points(lead)}" for rows, lead in leads.items())
                entry = {"entry": name, "against": names[0], "text": f"{name}, against {names[0]}: {text}."}
                found.append(entry | {rows: described(lead) for rows, lead in leads.items()})
        return found


def verdict_on(
    subject: str,
    scored: Scored,
    task: Task,
    summary: dict[str, Any],
    baselines: dict[str, Outcomes],
    slices: dict[str, list[Sample]],
    tolerance: float,
    caveats: Sequence[str],
    learned_from: set[str],
    coverage: Coverage | None = None,
) -> dict[str, Any]:
    """For summary.json, or nothing without direct. The best of several is proven only by its corrected p-value."""
    if subject == "direct" or not summary["results"].get("direct"):
        return {}
    outcomes = scored.judged(subject)
    outcomes |= {name: found for name, found in baselines.items() if name not in task.ceilings}
    verdict = judge_test(
        *(outcomes, scored.rows, slices, task.metric, tolerance),
        caveats=caveats,
        seen_groups=learned_from,
        test_share=1,
        subject="the experience" if subject == "experience" else subject,
    )
    if coverage:
        verdict = coverage.applied_to(verdict)
    kind = "ambiguous" if any(row.ambiguous for row in scored.rows) else "general"
    corrected = summary["comparison"][subject].get(kind, {}).get("p_corrected") or 0
    if len(scored.rivals()) > 1 and verdict.champion and corrected > _ALPHA:
        doubt = f"It is the best of {len(scored.rivals())} entries, and corrected for that, p is {corrected:.2f}."
        verdict = replace(verdict, gain="unproven", doubt=doubt)
    return {"verdict": as_json(verdict) | {"subject": subject}}


@dataclass(frozen=True, slots=True)
class _Evaluation:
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
            pool = stack.enter_context(serving(settings, job.models, job.calls, folder.attempt)) if job.models else None
            if pool:  # any run may be the baseline of a later one
                stack.enter_context(pool.afresh())
            tracker.log_data(job.rows + job.train)  # so a bad store is found before any work is paid for
            scored = _score(job, pool) if pool and job.strategies else Scored(job.rows)
            cap = pool.call("tightest_cap", True) if pool and len(scored.rows) < len(job.rows) else ""
            summary = _summary(job, scored, pool.models if pool else {}, cap)
            tallies = pool.tallies() if pool else {}
        summary |= {"cost": cost(tallies, time.monotonic() - began), "run_id": tracker.run_id}
        summary["synthetic"] = rows is None and not settings.data.path
        subject = scored.subject(task.metric)
        report = Report(summary, task, scored.rows, scored.outcomes, subject, settings.report.photos)
        if experience := sources.experiences.get(subject):
            report = replace(report, framed=scored.frames.get(subject), experience=experience)
            file = sources.references[subject]
            if summary.get("verdict", {}).get("action") == "deploy frame":
                experience = experience.model_copy(update={"strategy": Direct(prompt=experience.strategy.prompt)})
                file = folder.path / FILES["framed"]
                experience.save(file)
            summary["deployment"] = deployment(job.params.prompt, experience, file, job.models)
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


def _prepare(config: Config, student: Any, sources: Sources, in_memory: Iterable[Any] | None) -> _Evaluation:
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
    return _Evaluation(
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


def _show_plan(job: _Evaluation, folder: RunFolder) -> None:
    settings = job.settings
    rounds = settings.seeds * sum(arm.rounds for arm in settings.arms.values())
    loads = {
        "others": Load(job.calls, job.rows, 64, (len(job.rows) * len(job.strategies) + job.calls) // 2),
        "teacher": Load(settings.reflection.most_calls(rounds), job.train, 300),
    }
    if job.task.needs_judge:  # each entry, the constant answer, and the check against the labels
        loads["judge"] = Load(max(job.calls, len(job.rows) * len(job.given)) + 2 * len(job.rows), job.rows, 8)
    facts = {"rows": str(len(job.rows)), "output": str(folder.path)}
    if unscored := sum(not job.task.can_score(row) for row in job.rows):
        facts["rows"] += f", of which {unscored} have no answer and get no score"
    if job.models or settings.dry_run:
        show_plan(settings, job.task, facts, job.models, loads)


def _score(job: _Evaluation, pool: ModelPool) -> Scored:
    settings, sources = job.settings, job.sources
    evaluators = {role: evaluator_of(settings, job.task, pool, role) for role in pool.models}
    entries: dict[tuple[str, str], Any] = {}
    for name, strategy in job.strategies.items():
        evaluator = evaluators[name if name in sources.adapters else "student"]
        require_abilities(name, strategy.needs, evaluator.student.info())
        if (experience := sources.experiences.get(name)) and experience.disambiguator:
            second = pool.models.get(DISAMBIGUATOR) or pool.models[f"{DISAMBIGUATOR} of {name}"]
            experience.check_disambiguator(second.info())
            evaluator = evaluator.with_second_model(second)
        elif DISAMBIGUATOR in pool.models and (settings.arms or not isinstance(strategy, Direct)):
            require_abilities(name, frozenset({"images"}), pool.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
        entries[name, "entry"] = evaluator, strategy
    for name, experience in sources.experiences.items():
        experience.check_student(pool.models["student"].info())
        if "direct" in job.strategies:
            entries[name, "frame"] = evaluators["student"], Direct(prompt=experience.strategy.prompt)
    for name, arm in settings.arms.items():
        learner = replace(evaluators["student"], student=pool.models.get(DISAMBIGUATOR, pool.models["student"]))
        problem = Problem(job.params, learner, pool.models["teacher"], job.train, [], lambda: sys.maxsize)
        for number, strategy in enumerate(last_experiences(problem, arm)):
            entries[name, f"seed {number}"] = evaluators["student"], strategy

    first = [row for row in job.rows if row.target is not None and not row.private][:FORM_ROWS]
    capped = settings.budget.student_calls or settings.budget.tokens or settings.budget.money
    if compares_words(job.task):
        evaluator, strategy = next(iter(entries.values()))
        room = pool.calls_left() / (8 * evaluator.most_calls([strategy])) if capped else FORM_ROWS
        first = first[: int(min(FORM_ROWS, room))]
        check_form(job.task, first, evaluator.score([strategy], first)[0])

    judged = bool(job.baseline) or ("direct" in job.strategies and len(entries) > 1)
    found, rows = score_within(list(entries.values()), job.rows, pool.calls_left if capped else None, judged)
    if not job.baseline and not any(outcome.failure is None for one in found for outcome in one.values()):
        check_failures([o.failure for o in found[0].values() if o.failure], len(rows), settings.max_failed_share)
    by_key, scored = dict(zip(entries, found, strict=True)), Scored(rows)
    scored.outcomes.update({name: one for (name, part), one in by_key.items() if part == "entry"})
    scored.frames.update({name: one for (name, part), one in by_key.items() if part == "frame"})
    for arm_name in settings.arms:
        seeds = [one for (name, part), one in by_key.items() if name == arm_name and part.startswith("seed")]
        scored.outcomes[arm_name] = averaged(seeds)
        scored.seeds[arm_name] = arm_figures(seeds, scored.outcomes["direct"], rows, job.task.metric)
    return scored


def _summary(job: _Evaluation, scored: Scored, models: Helpers, cap: str) -> dict[str, Any]:
    """It first scores the predictions from files, into `scored`."""
    task, rows, tolerance = job.task, scored.rows, job.settings.gate.tolerance
    missing = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))
    for name, predictions in job.given.items():
        have = [row for row in rows if row.id in predictions]
        found = score_predictions(task, have, [predictions[row.id] for row in have], models)
        scored.outcomes[name] = {row.id: missing for row in rows} | found
    baselines, subject = score_baselines(task, rows, models), scored.subject(task.metric)
    tariffed = {**models, SECOND_MODEL: models[DISAMBIGUATOR]} if DISAMBIGUATOR in models else models
    summary = {
        **scoreboard(task, rows, scored.outcomes, baselines),
        **judge_agreement(task, rows, scored.outcomes[subject], models),
        "models": {role: model.info().identity["name"] for role, model in models.items()},
        "comparison": comparison(scored.outcomes, rows, task.metric, tariffed),
        "differences": scored.differences(task.metric),
        "left_out": job.read - len(rows),
    }
    if scored.seeds:
        summary["seeds"] = scored.seeds
    caveats = [f"The cap {cap} left room for only {len(rows)} of the {len(job.rows)} rows."] if cap else []
    summary |= {"stopped": str(CapReached(cap))} if cap else {}
    coverage, experience = None, job.sources.experiences.get(subject)
    if job.terms and experience and summary["results"][subject]:
        coverage = Coverage.of(
            job.terms, part_in(experience.strategy, Decliner), scored.judged(subject), rows, task, models
        )
        summary["abstention"] = coverage.as_json()
    summary |= verdict_on(
        subject, scored, task, summary, baselines, job.slices, tolerance, caveats, job.sources.learned_from, coverage
    )
    if job.baseline:
        summary["regression"] = job.baseline.regression(
            scored.outcomes, subject, rows, job.slices, task.metric, tolerance
        )
    return summary
