"""An `optimize` run: read and check, plan, learn, test once, freeze, and record."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from evaluate.data.corrections import CORRECTION
from evaluate.data.dataset import columns_hash, fingerprint, load, scorable
from evaluate.data.sample import Sample, target_rows
from evaluate.data.splits import held_out, with_training_rows
from evaluate.errors import CapReached, UserError
from evaluate.files import digest, json_lines, set_aside, write_atomically
from evaluate.models import Model
from evaluate.models.endpoint import Endpoint
from evaluate.results import Outcomes, comparison, judge_agreement, score_baselines, scoreboard, summarise
from evaluate.statistics import MIN_GROUPS
from evaluate.tasks.protocol import Task
from evaluate.tasks.rescoring import with_abstention
from optimize.advice import FILES, advised_entry
from optimize.experience import Experience, as_one_prompt, is_edited
from optimize.learning.freezing import Freezer, learning_summary, marked_reflections
from optimize.learning.lessons import MOST_SHOWN
from optimize.learning.protocol import Findings, Hyperparameters, Method, Plan, Problem, SearchLimits, make_plan
from optimize.learning.rows import (
    hashes_of,
    labelled_by_agreement,
    labelling_calls,
    with_corrected_requests,
    with_unseen_test,
)
from optimize.learning.search import Search
from optimize.lessons.glossary import read_glossary
from optimize.scoring import FORM_ROWS, Evaluator, check_form, compares_words, score_within
from optimize.selection import wording
from optimize.selection.coverage import Coverage
from optimize.selection.leaderboard import Leaderboard
from optimize.selection.racing import FIRST_ROWS
from optimize.selection.verdict import judge_test, slice_rows
from optimize.strategies.composed import part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.protocol import DISAMBIGUATOR, Strategy, require_abilities
from optimize.teacher.checks import token_count
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.compose import Config, build
from pipelines.config.entries import experience_of, named_strategies
from pipelines.config.settings import AbstainSettings, ScoringSettings, disambiguator_for, student_for, with_task_of
from pipelines.report.ending import Result, show_optimization
from pipelines.report.overview import deployment
from pipelines.report.page import Report
from pipelines.report.plan import Load, show_plan
from pipelines.tracking.candidates import CandidateRuns
from pipelines.tracking.champion import register
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.store import Tracker

log = logging.getLogger("pipelines")
_ADDED_TOKENS, _TEACHER_TOKENS = 30, 700
"""What lessons and examples add to the student's usual prompt, and the teacher's instructions."""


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
class _Optimization:
    """All that is settled before a model loads."""

    settings: OptimizeSettings
    task: Task
    method: Method
    params: Hyperparameters
    models: dict[str, Model]
    start: Experience | None
    strategies: dict[str, Plain]
    rows: list[Sample]
    plan: Plan
    slices: dict[str, list[Sample]]
    hashes: dict[str, str]
    by_agreement: frozenset[str]
    """The rows from a log's corrections that get the student's own answer as their reference."""
    leaked: int
    """How many test rows are left out, since their photos are in another split too."""

    @property
    def capped(self) -> bool:
        return bool(self.settings.budget.tokens or self.settings.budget.money)

    @property
    def seen(self) -> set[str]:
        """The hashes of all that this run, and those that it continues, may learn from."""
        inherited = self.start.source.learned_from if self.start else ()
        return {*inherited, *(one for row in self.rows if row.split != "test" for one in hashes_of(row))}


def run_optimization(config: Config, rows: Iterable[Any] | None = None, ending: bool = False) -> Result:
    """`rows` take the place of data.path. With `ending`, the terminal is told the verdict and what to do next."""
    began = time.monotonic()
    settings = config.checked(OptimizeSettings)
    start = experience_of(settings.start, settings, config, selected=True) if settings.start else None
    if start:
        config = with_task_of(start, config)
    job = _prepare(config, start, rows)
    settings, task = job.settings, job.task
    folder = RunFolder("optimize", config, settings.output_dir, job.hashes)
    _show_plan(job, folder)
    if settings.dry_run:
        return Result({}, folder.path)

    tags = {"command": "optimize", "task": task.name, "data_hash": job.hashes["data_hash"]}
    with Tracker(settings.mlflow, folder, tags, config.described() | job.hashes) as tracker:
        candidate_runs = CandidateRuns(tracker)
        with serving(settings, job.models, job.plan.student_calls, folder.attempt) as pool:
            tracker.log_data(job.rows)  # so a bad store is found before any work is paid for
            evaluator = evaluator_of(settings, task, pool)
            if second := pool.models.get(DISAMBIGUATOR):
                evaluator = evaluator.with_second_model(second)
            job = _checked_and_labelled(job, evaluator, pool)
            findings = _learn(job, evaluator, pool, candidate_runs.update)
            cap = _cap(job, pool, findings.leaderboard.ran_short)
            with pool.afresh():  # a judge scores the baselines too
                outcomes, test = _test(job, evaluator, pool, findings)
                pasteable = _pasteable(task, findings, outcomes.pop("pasteable"), test)
                summary = learning_summary(findings) | _summary(job, pool, evaluator, findings, outcomes, test, cap)
            summary["pasteable"] = pasteable
            summary["models"] = {role: model.info().identity["name"] for role, model in pool.models.items()}
            student, second_info = evaluator.student.info(), second.info() if second else None
            tallies = pool.tallies()
        summary |= {"cost": cost(tallies, time.monotonic() - began), "run_id": tracker.run_id}
        summary["synthetic"] = rows is None and not settings.data.path

        freeze = Freezer(task, findings, summary, student, job.hashes["data_hash"], job.seen, second_info)
        experience, frame = freeze(findings.selected), freeze(findings.leaderboard.framed)
        reflections = marked_reflections(findings)
        advised = _save(folder.path, summary, experience, frame, start)
        file = folder.path / FILES.get(advised_entry(summary), FILES["selected"])
        summary["deployment"] = deployment(job.params.prompt, advised, file, job.models)
        write_atomically(folder.path / "reflections.jsonl", json_lines(map(asdict, reflections)))
        report = Report(summary, task, test, outcomes, "selected", settings.report.photos, framed=outcomes["framed"])
        learned = [row for row in job.rows if row.split != "test"]
        report = replace(report, reflections=reflections, experience=experience, learned_from=learned)
        publish(report, folder, tracker)
        candidate_runs.finish(findings, freeze, summary)
        alias = register(tracker, summary, experience, frame, start)
        if len(test) == len(job.plan.splits["test"]):  # else the same command goes on, with a higher cap
            folder.finish()
    if ending:
        show_optimization(summary, folder.path, settings.mlflow.uri, tracker.link, alias)
    else:
        log.info("%s", alias)
    return Result(folder.summary(), folder.path, advised, frame, experience)


def _save(
    folder: Path, summary: dict[str, Any], selected: Experience, frame: Experience, start: Experience | None
) -> Experience:
    """Writes the selected experience and the one that the verdict advises, and returns that."""
    entry = advised_entry(summary)
    others = {"framed": frame, "incumbent": start, "selected": selected}
    for name, file in FILES.items():
        if is_edited(folder / file):
            log.warning("%s was edited, and is kept as %s.", folder / file, set_aside(folder / file).name)
        if name in ("selected", entry) and (experience := others[name]):
            experience.save(folder / file)
        else:  # of an earlier verdict
            (folder / file).unlink(missing_ok=True)
    return others.get(entry) or selected.own_prompt(summary)


def _prepare(config: Config, start: Experience | None, in_memory: Iterable[Any] | None) -> _Optimization:
    settings = config.checked(OptimizeSettings)
    task, method = settings.make_task(), build("method", settings.method)
    if start and start.task != task.name:
        raise UserError(f"start was learned for another task. Use task={start.task}.")
    terms = settings.abstain.terms(task, start)
    if not isinstance(method, Search) and settings.abstain.is_given:
        raise UserError("Only method=search learns when to decline. Use that method, or leave abstain out.")
    if not isinstance(method, Search) and settings.disambiguator:
        raise UserError(
            "Only method=search learns with a disambiguator. For the paper's cross variant, use evaluate with "
            "experiment=cross."
        )
    if not isinstance(method, Search) and settings.lessons:
        raise UserError("Only method=search takes lessons. Use that method, or leave lessons out.")
    lessons = read_glossary(settings.lessons) if settings.lessons else ()
    task = with_abstention(task, terms)
    given_prompt = settings.prompt.read(task)
    named = named_strategies(config, settings.strategies, given_prompt)
    strategies = {name: strategy for name, strategy in named.items() if isinstance(strategy, Plain)}
    if unfit := [name for name in named if name not in strategies]:
        raise UserError(f"strategies: {unfit[0]} cannot be frozen. Derive it from optimize.strategies.direct.Plain.")
    student = student_for(start.own_student, config) if start else settings.student
    judge = settings.judge if task.needs_judge else None
    second = settings.disambiguator or disambiguator_for(start, None)
    helpers = task.helpers(settings.cache_dir)
    scorers = make_models(settings, helpers, student=student, judge=judge, disambiguator=second)
    models = scorers | make_models(settings, {}, teacher=settings.teacher)

    data = load(task, settings.data, settings.seed, settings.cache_dir, rows=in_memory)
    rows, by_agreement = with_corrected_requests(task, data.samples)
    if not by_agreement:
        scorable(data, task)
    rows = with_training_rows(rows, settings.seed)
    if start:
        fixed = {row.group for row in data.samples if data.as_read[row.id].split}
        rows = with_unseen_test(rows, start.source.learned_from, fixed, settings.seed)
    rows = without_private(rows, scorers)
    scored = [row for row in rows if task.can_score(row) or row.id in by_agreement]
    test = [row for row in scored if row.split == "test"]
    leaked = {row.id for row in test} - {row.id for row in held_out(test, [r for r in rows if r.split != "test"])}
    scored, task = [row for row in scored if row.id not in leaked], task.fitted(rows)

    learning = {"rounds": settings.rounds, "search": settings.search, "abstention": terms, "lessons": lessons}
    learning["second_model"] = DISAMBIGUATOR in models
    params = settings.params(task, rows, data.system, start, **learning)
    rivals, incumbent = list(strategies.values()), start.strategy if start else None
    labelling = labelling_calls(params, [row for row in rows if row.id in by_agreement])
    plan = make_plan(method, params, task, scored, settings.budget.student_calls, rivals, incumbent, labelling)
    hashes = {
        "data_hash": fingerprint(rows, task),
        "columns_hash": columns_hash(rows),
        "prompt_hash": digest([given_prompt.model_dump(), task.fingerprint()]),
    }
    given = [repr(one) for one in (*rivals, *lessons)]
    hashes["sources_hash"] = digest([data.system, start and start.content_hash(), given])
    slices = slice_rows(scored, settings.gate.slices)
    about = (settings, task, method, params, models, start, strategies)
    return _Optimization(*about, rows, plan, slices, hashes, by_agreement, len(leaked))


def _show_plan(job: _Optimization, folder: RunFolder) -> None:
    plan, facts = job.plan, {}
    for name, rows in plan.splits.items():
        vague, groups = sum(row.ambiguous for row in rows), len({row.group for row in rows})
        facts[name] = f"{len(rows)} rows, {vague} vague, in {groups} groups"
    facts["test"] += f"; {plan.test_calls:,} student calls are kept for them"
    if corrected := sum(CORRECTION in row.extra for row in job.rows):
        facts["corrections"] = f"{corrected} requests that a user corrected are rows of their own"
    if job.params.lessons:
        facts["lessons"] = f"{len(job.params.lessons)} of your own, to be tested"
    if unscored := sum(not (job.task.can_score(row) or row.id in job.by_agreement) for row in job.rows):
        facts["no answer"] = f"{unscored} more rows, which are not scored; learning uses them where it needs none"
    if job.start:
        facts["to beat"] = f"{job.start.source.candidate or 'the experience'}; nothing that it learned from is tested"
    if terms := job.params.abstention:
        facts["declining"] = terms.in_words()
    taught = [row for row in target_rows(plan.splits["train"]) if not row.private]
    teacher_calls = min(n for n in (plan.needs.teacher, job.settings.budget.teacher_calls) if n is not None)
    text = token_count(job.params.prompt.system + job.params.prompt.template) + _ADDED_TOKENS
    loads = {"others": Load(plan.student_calls, job.rows, likely=plan.likely_calls, text_tokens=text)}
    shown = MOST_SHOWN if isinstance(job.method, Search) else 1
    writes_edits = isinstance(job.models.get("teacher"), Endpoint) and job.params.teaching.form != "guided"
    likely = plan.needs.likely_teacher if writes_edits else None  # a guided teacher gets many more, short calls
    loads["teacher"] = Load(teacher_calls, taught, 600, likely, text + _TEACHER_TOKENS, shown)
    if DISAMBIGUATOR in job.models:  # it rewrites a row once, and the first few with two sets of examples
        rows = [row for split in plan.splits.values() for row in split]
        loads[DISAMBIGUATOR] = Load(sum(len(job.task.wordings(row)) for row in rows + rows[:FIRST_ROWS]), rows)
    if job.task.needs_judge:
        loads["judge"] = Load(plan.student_calls, job.rows, 8, plan.likely_calls // 2)
    show_plan(job.settings, job.task, facts | {"output": str(folder.path)}, job.models, loads)
    if (groups := len({row.group for row in target_rows(plan.splits["test"])})) < MIN_GROUPS:
        log.warning(
            "A verdict needs %d test photos or groups, and there are %d. %s", MIN_GROUPS, groups, job.task.more_groups
        )


def _checked_and_labelled(job: _Optimization, evaluator: Evaluator, pool: ModelPool) -> _Optimization:
    """Checks the models and the form of the first replies. Then the rows to score by agreement get references."""
    teacher, direct, student = pool.models["teacher"], Direct(prompt=job.params.prompt), evaluator.student.info()
    for name, strategy in {f"task={job.task.name}": direct, **job.strategies}.items():
        require_abilities(name, strategy.needs, student)
    if job.start:
        job.start.check_student(student)
        if job.start.disambiguator:
            job.start.check_disambiguator(pool.models[DISAMBIGUATOR].info())
    if job.params.teaching.form == "guided" and not teacher.info().abilities.start:
        raise UserError("reflection.form=guided needs a teacher whose reply can be started. Use form=free.")
    pool.call("limit_student", job.plan.learning_calls, job.plan.test_calls)
    validation = job.plan.splits["validation"]
    if job.capped:  # one row tells what a call costs
        evaluator.score([direct], validation[:1])
    if compares_words(job.task):
        first = [row for row in validation if not row.private][: int(min(FORM_ROWS, pool.calls_left() // 8))]
        check_form(job.task, first, evaluator.score([direct], first)[0], job.params.keep_style)
    if not job.by_agreement:
        return job
    unlabelled = [row for row in job.rows if row.id in job.by_agreement]
    pool.progress.stage = "Answering the corrected requests"
    labelled = labelled_by_agreement(evaluator, job.params, [row for row in unlabelled if row.split != "test"])
    with pool.afresh():
        labelled += labelled_by_agreement(evaluator, job.params, [row for row in unlabelled if row.split == "test"])
    new = {row.id: row for row in labelled}
    if len(new) < len(unlabelled):
        log.warning(
            "%d rows are left out, since the student gives them no answer to agree with.", len(unlabelled) - len(new)
        )
    splits = {
        name: [new.get(row.id, row) for row in rows if row.id in new or row.id not in job.by_agreement]
        for name, rows in job.plan.splits.items()
    }
    return replace(job, rows=[new.get(row.id, row) for row in job.rows], plan=replace(job.plan, splits=splits))


def _learn(
    job: _Optimization, evaluator: Evaluator, pool: ModelPool, on_scored: Callable[[Leaderboard], None]
) -> Findings:
    inherited = set(job.start.source.learned_from if job.start else ())
    problem = Problem(
        *(job.params, evaluator, pool.models["teacher"], job.plan.splits["train"], job.plan.splits["validation"]),
        calls_left=lambda: int(pool.calls_left()),
        # In a log, a request that nobody corrected may be vague all the same.
        unscored=[row for row in job.rows if row.split != "test" and not (job.task.can_score(row) or job.by_agreement)],
        start=job.start.strategy if job.start else None,
        strategies=job.strategies,
        on_scored=on_scored,
        on_stage=lambda stage: setattr(pool.progress, "stage", stage),
        known=frozenset(row.id for row in job.rows if not inherited.isdisjoint(hashes_of(row))),
    )
    return job.method.learn(problem)


def _test(
    job: _Optimization, evaluator: Evaluator, pool: ModelPool, findings: Findings
) -> tuple[dict[str, Outcomes], list[Sample]]:
    """The one look at the test rows: the outcomes, and the rows that the caps left room for."""
    leaderboard = findings.leaderboard
    tested: dict[str, Strategy] = {"direct": leaderboard.direct.scored, "framed": leaderboard.framed.scored}
    if job.start:
        tested["incumbent"] = job.start.strategy
    tested["selected"] = findings.selected.strategy
    tested["pasteable"] = (findings.pasteable or leaderboard.framed).scored
    pool.call("limit_student", job.plan.student_calls)
    pool.progress.stage = "Testing"
    entries = [(evaluator, strategy) for strategy in tested.values()]
    calls_left = pool.calls_left if job.capped else None
    outcomes, rows = score_within(entries, job.plan.splits["test"], calls_left, judged=True)
    return dict(zip(tested, outcomes, strict=True)), rows


def _pasteable(task: Task, findings: Findings, outcomes: Outcomes, test: list[Sample]) -> dict[str, Any]:
    """For summary.json: the best candidate that is one prompt."""
    candidate = findings.pasteable or findings.leaderboard.framed
    scores = {kind: one["score"] for kind, one in summarise(outcomes, test, task).items()}
    prompt = as_one_prompt(candidate.strategy) or candidate.strategy.prompt
    return {"candidate": candidate.name, "prompt": prompt.model_dump(), "test": scores}


def _cap(job: _Optimization, pool: ModelPool, ran_short: bool) -> str:
    """The key of the user's cap that has cut the work short, or ""."""
    key: str = pool.call("tightest_cap", ran_short)
    return "" if key == "budget.student_calls" and not job.plan.is_capped else key


def _summary(
    job: _Optimization,
    pool: ModelPool,
    evaluator: Evaluator,
    findings: Findings,
    outcomes: dict[str, Outcomes],
    test: list[Sample],
    cap: str,
) -> dict[str, Any]:
    """`cap` is the one that ended learning."""
    task, planned = job.task, len(job.plan.splits["test"])
    baselines = score_baselines(task, test, evaluator.helpers)
    rivals = {name: found for name, found in baselines.items() if name not in task.ceilings}
    caveats, more = [], dict[str, Any]({"stopped": str(CapReached(cap))} if cap else {})
    if len(test) < planned:
        more["stopped"] = str(CapReached(last_cap := _cap(job, pool, True)))
        caveats.append(f"The cap {last_cap} left room for only {len(test)} of the {planned} test rows.")
    if agreed := sum(row.id in job.by_agreement for row in test):
        more["by_agreement"] = agreed
        caveats.append(
            f"{agreed} of {len(test)} test rows have no reference, and are scored by agreement with the student's own "
            "answer to the request as the user corrected or accepted it. That measures whether it understands at once, "
            "not whether it is right."
        )
    if job.leaked:
        shown = f"{job.leaked} of {planned + job.leaked} test rows show a photo that was also used for learning."
        caveats.append(f"{shown} The scores and the verdict leave them out.")
    verdict = judge_test(outcomes | rivals, test, job.slices, task.metric, job.settings.gate.tolerance, caveats=caveats)
    if terms := job.params.abstention:
        decliner = part_in(findings.selected.strategy, Decliner)
        coverage = Coverage.of(terms, decliner, outcomes, test, task, evaluator.helpers)
        verdict, more["abstention"] = coverage.applied_to(verdict), coverage.as_json()
    return {
        **more,
        **scoreboard(task, test, outcomes, baselines),
        "unlabelled": sum(row.target is None for row in job.rows),
        **judge_agreement(task, test, outcomes["selected"], evaluator.helpers),
        "verdict": wording.as_json(replace(verdict, cap=cap)),
        "comparison": comparison(outcomes, test, task.metric, evaluator.helpers),
    }
