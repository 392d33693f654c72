"""The `evaluate` command: read and check, plan, score every entry on the same rows, compare, and record."""

import logging
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Photos, data_hashes, scorable
from evaluate.data.records import refuse
from evaluate.data.sample import Sample, held_out, target_rows, with_training_rows
from evaluate.errors import CapReached, UserError
from evaluate.files import digest, read_json
from evaluate.mistakes import kinds_by_row
from evaluate.models import LocalModel, Model
from evaluate.models.protocol import Failure, Turn
from evaluate.predictions import read_predictions
from evaluate.results import Outcome, Outcomes, check_failures, compare, described, kinds, score_predictions, scoreboard
from evaluate.tasks.comments import ByComments, agreement_with_ratings, by_comments
from evaluate.tasks.protocol import Helpers
from evaluate.tasks.rescoring import with_abstention
from optimize.experience import FILES
from optimize.learning.paper import arm_figures, averaged, last_experiences
from optimize.learning.protocol import Problem
from optimize.scoring import Evaluator, check_form, score_within
from optimize.selection.caveats import as_judged
from optimize.selection.coverage import coverage
from optimize.selection.diagnosis import Tried, what_goes_wrong
from optimize.selection.verdict import Verdict, judge_test, slice_rows
from optimize.selection.wording import as_json, in_points
from optimize.strategies.composed import Composed, part_in
from optimize.strategies.direct import Direct
from optimize.strategies.formats import write_strategy
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Strategy, require_abilities
from pipelines.baseline import Baseline
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.command import command
from pipelines.config.compose import Config, listed
from pipelines.config.entries import EvaluateSettings, Sources, entry_names, strategies_of
from pipelines.config.rows import load_rows
from pipelines.config.settings import make_model, student_for, terms_for_scoring, with_task_of
from pipelines.report.deployment import deployment
from pipelines.report.ending import RunResult, show_evaluation
from pipelines.report.names import KINDS
from pipelines.report.plan import Load, show_plan
from pipelines.report.record import Report
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import publish
from pipelines.tracking.tracker import Tracker

_ALPHA = 0.05
log = logging.getLogger("pipelines")
REGRESSED = 3


class Evaluation:
    def __init__(self, config: Config, in_memory: Iterable[Any] | None = None) -> None:
        """Settles all that takes no model. The rows `in_memory` take the place of data.path."""
        self.began = time.monotonic()
        self.sources = sources = Sources(config.checked(EvaluateSettings), config)
        self.config = config = with_task_of(sources.first, config)
        self.settings = settings = config.checked(EvaluateSettings)
        self.student = student_for(sources.first or next((card for _, card in sources.adapters.values()), None), config)
        task = settings.make_task(*sources.experiences.values())
        self.terms = terms_for_scoring(task, sources.experiences)
        self.task = task = with_abstention(task, self.terms)
        as_given = strategies_of(config, settings, settings.prompt.read(task), sources)
        if sources.first and not sources.text and any(name.startswith("empirical") for name in as_given):
            log.info("The experience holds no teacher's advice, so empirical uses the starting experience.")

        may_use_photos = task.needs_judge or task.uses_photos_to_score or settings.data.split != "all"
        photos: Photos = "needed" if as_given else "if there" if may_use_photos else "unused"
        data = load_rows(settings, task, photos, in_memory)
        if as_given and settings.metric in (None, "judge"):
            task, data = by_comments(task, data, settings.seed)
        self.task = task
        self.data = data
        self.models = self._models(set(as_given))
        self.is_synthetic = in_memory is None and not settings.data.path
        rows, self.train = self._rows()
        self.rows = rows = without_private(rows, {role: one for role, one in self.models.items() if role != "teacher"})
        self.task = task = task.fitted(rows + self.train)
        self.params = settings.params(task, rows, data.system, sources.first)
        self.strategies = strategies_of(config, settings, self.params.prompt, sources)
        self.given: dict[str, dict[str, Any]] = {}
        """The predictions from files, by entry and by id."""
        files = listed(settings.predictions)
        for entry, file in zip(entry_names("predictions", files), files, strict=True):
            for name, predictions in read_predictions(Path(file), task, rows, data.is_numbered).items():
                own = f"{entry}: {name}" if name in as_given or len(files) > 1 else name  # of several in one file
                self.given[entry if name == "predictions" else own] = predictions
        self.slices = slice_rows(rows, settings.gate.slices)
        self.baseline = settings.baseline and Baseline(settings.baseline, settings.mlflow, task, data, rows)
        hashes = data_hashes(rows, task) | {
            "scored_hash": digest([[_content(one) for one in as_given.values()], task.fingerprint(), self.given]),
            "sources_hash": digest(data.system),
            "adapter_runs": [card.run_id for _, card in sources.adapters.values()],
        }
        self.folder = RunFolder(config, settings.output_dir, hashes)
        self.outcomes: dict[str, Outcomes] = {}
        self.frames: dict[str, Outcomes] = {}
        """Of each experience's frame alone, for the verdict."""

    def _models(self, entries: set[str]) -> dict[str, Model]:
        """By role. Each adapter is a role of its own."""
        settings = self.settings
        judge = settings.judge_for(self.task, self.config)
        if not entries:
            return make_models(settings, {}, judge=judge)
        roles = {"student": self.student if entries - set(self.sources.adapters) else None}
        for name, (folder, _) in self.sources.adapters.items():
            if not isinstance(base := make_model("student", self.student, settings.cache_dir), LocalModel):
                raise UserError("adapter needs a local student: the one that it was trained on. Leave student out.")
            roles[name] = base.model_copy(update={"adapter": folder})
        roles |= {"disambiguator": settings.disambiguator, "decider": settings.decider, "judge": judge}
        roles |= {"teacher": settings.teacher if settings.arms else None}
        for name, experience in self.sources.experiences.items():
            if experience.disambiguator and not settings.disambiguator:
                roles[f"{DISAMBIGUATOR} of {name}"] = experience.own_model(DISAMBIGUATOR)
        return make_models(settings, self.task.helpers(settings.cache_dir), **roles)

    def _rows(self) -> tuple[list[Sample], list[Sample]]:
        """Those to score, and those that the arms learn from."""
        settings, task, data, rows, train = self.settings, self.task, self.data, self.data.samples, list[Sample]()
        if settings.predictions or settings.arms or settings.baseline:
            scorable(data, task)
        if not task.answers_in_text and any(row.target is not None for row in rows):
            fault = f"{task.target_columns[0]} is missing, and scoring needs it."
            refuse(data.file, [f"row {row.id}: {fault}" for row in rows if not task.can_score(row)])
        if data.system and self.sources.first and not settings.prompt.system:  # as the application would send it
            rows = [replace(row, history=(Turn("system", data.system), *row.history)) for row in rows]
        if settings.arms:
            rows = with_training_rows(rows, settings.seed)
            train = [row for row in rows if row.split == "train"]
            rows = held_out([row for row in rows if row.split != "train"], train)
            if sum(not row.private for row in target_rows(train)) < max(arm.rounds for arm in settings.arms.values()):
                raise UserError("arms need a training row for each round. Add rows, or use data.split=all.")
        return rows if settings.keep_seen else self.sources.unseen(rows), train

    def run(self) -> RunResult:
        settings, task, folder, calls = self.settings, self.task, self.folder, self._show_plan()
        if settings.dry_run:
            return RunResult({}, folder.path)
        described = replace(self.config, values=self.config.values | {"student": self.student}).described()
        with Tracker(settings.mlflow, folder, task.name, described) as tracker:
            with ExitStack() as stack:
                pool = None
                if self.models:  # any run may be the baseline of a later one, so it asks afresh
                    pool = stack.enter_context(serving(settings, self.models, calls, folder.attempt))
                    stack.enter_context(pool.afresh())
                tracker.log_data(self.rows + self.train)  # so a bad store is found before any work is paid for
                rows, seeds = self._score(pool) if pool and self.strategies else (self.rows, {})
                cap = pool.gateway.tightest_cap(True) if pool and len(rows) < len(self.rows) else ""
                summary, subject = self._summary(rows, pool.models if pool else {}, cap)
                summary |= {"cost": cost(pool.gateway.tallies() if pool else {}, self.began), "run_id": tracker.run.id}
            summary |= {"seeds": seeds} if seeds else {}
            report = Report(summary, task, rows, self.outcomes, subject, settings.report.photos, kinds=self._kinds)
            if experience := self.sources.experiences.get(subject):
                report = replace(report, framed=self.frames.get(subject), experience=experience)
                file = self.sources.references[subject]
                if summary.get("verdict", {}).get("action") == "deploy frame":
                    experience = experience.changed(strategy=Direct(prompt=experience.strategy.prompt))
                    experience.save(file := folder.path / FILES["framed"])
                    outcomes = self.outcomes | {"framed": self.frames[subject]}
                    report = replace(report, outcomes=outcomes, subject="framed", experience=experience)
                summary["deployment"] = deployment(self.params.prompt, experience, file, self.models)
            publish(report, tracker)
            if not cap:  # else the same command goes on, with a higher cap
                folder.finish()
        return RunResult(read_json(folder.path / "summary.json"), folder.path)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return kinds_by_row(self.task, self.rows)

    def _show_plan(self) -> int:
        """Returns the most calls that the first model gets."""
        settings, task, rows = self.settings, self.task, self.rows
        per_row = sum(task.most_calls(one.max_calls) for one in self.strategies.values())
        per_row += settings.seeds * len(settings.arms) * task.most_calls(2)
        per_row += len(self.sources.experiences) * task.most_calls(1) if "direct" in self.strategies else 0
        calls = len(rows) * (per_row or len(self.given) + 1)
        rounds = settings.seeds * sum(arm.rounds for arm in settings.arms.values())
        loads = {"others": Load(calls, rows, 64, (len(rows) * len(self.strategies) + calls) // 2)}
        loads["teacher"] = Load(settings.reflection.most_calls(rounds), self.train, 300)
        if task.needs_judge:  # each entry, the commonest answer, and the check against the labels
            loads["judge"] = Load(max(calls, len(rows) * len(self.given)) + 2 * len(rows), rows, 8)
        facts = {"rows": str(len(rows)), "output": str(self.folder.path)}
        if unscored := sum(not task.can_score(row) for row in rows):
            facts["rows"] += f", of which {unscored} have no answer and get no score"
        if self.models or settings.dry_run:
            show_plan(settings, task, facts, self.models, loads)
        return calls

    def _entries(self, pool: ModelPool) -> dict[tuple[str, str], tuple[Evaluator, Strategy]]:
        """By the name, and by "entry", "frame" or the seed of an arm, which this has learned."""
        sources, models, entries = self.sources, pool.models, dict[tuple[str, str], tuple[Evaluator, Strategy]]()
        evaluators = {role: evaluator_of(self.settings, self.task, pool, role) for role in models}
        for name, strategy in self.strategies.items():
            evaluator = evaluators[name if name in sources.adapters else "student"]
            require_abilities(name, strategy.needs, evaluator.student.info())
            if (experience := sources.experiences.get(name)) and experience.disambiguator:
                second = models.get(DISAMBIGUATOR) or models[f"{DISAMBIGUATOR} of {name}"]
                experience.check(second.info(), DISAMBIGUATOR)
                evaluator = evaluator.with_second_model(second)
            elif DISAMBIGUATOR in models and (self.settings.arms or not isinstance(strategy, Direct)):
                require_abilities(name, frozenset({"images"}), models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
            entries[name, "entry"] = evaluator, strategy
        for name, experience in sources.experiences.items():
            experience.check(models["student"].info())
            if "direct" in self.strategies:
                entries[name, "frame"] = evaluators["student"], Direct(prompt=experience.strategy.prompt)
        for name, arm in self.settings.arms.items():
            learner = replace(evaluators["student"], student=models.get(DISAMBIGUATOR, models["student"]))
            problem = Problem(self.params, learner, models["teacher"], self.train, [], lambda: sys.maxsize)
            for number, strategy in enumerate(last_experiences(problem, arm)):
                entries[name, f"seed {number}"] = evaluators["student"], strategy
        return entries

    def _score(self, pool: ModelPool) -> tuple[list[Sample], dict[str, Any]]:
        """Returns the rows that the caps left room for, and each arm's figures."""
        settings, entries, figures = self.settings, self._entries(pool), {}
        evaluator, strategy = next(iter(entries.values()))
        labelled = [row for row in self.rows if row.target is not None and not row.private]
        check_form(evaluator, strategy, labelled[: pool.gateway.calls_left() // (8 * evaluator.most_calls([strategy]))])
        calls_left = pool.gateway.calls_left if settings.budget.student_calls or settings.budget.caps_spending else None
        judged = bool(self.baseline) or ("direct" in self.strategies and len(entries) > 1)
        found, rows = score_within(entries, self.rows, calls_left, judged)
        failures = [outcome.failure for one in found.values() for outcome in one.values()]
        if not self.baseline and all(failures):
            check_failures(list(filter(None, failures[: len(rows)])), len(rows), settings.max_failed_share)
        self.outcomes |= {name: one for (name, part), one in found.items() if part == "entry"}
        self.frames |= {name: one for (name, part), one in found.items() if part == "frame"}
        for arm in settings.arms:
            seeds = [one for (name, part), one in found.items() if name == arm and part.startswith("seed")]
            self.outcomes[arm] = averaged(seeds)
            figures[arm] = arm_figures(seeds, self.outcomes["direct"], rows, self.task.metric)
        return rows, figures

    def _summary(self, rows: list[Sample], models: Helpers, cap: str) -> tuple[dict[str, Any], str]:
        """And the entry that it is about: of the experiences, or else of all but direct, the one that leads most."""
        task, outcomes, tolerance = self.task, self.outcomes, self.settings.gate.tolerance
        missing = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))
        for name, predictions in self.given.items():
            have = [row for row in rows if row.id in predictions]
            found = score_predictions(task, have, [predictions[row.id] for row in have], models)
            outcomes[name] = {row.id: missing for row in rows} | found
        others, direct = [name for name in outcomes if name != "direct"], outcomes.get("direct", {})
        rivals = [name for name in others if name.startswith("experience")] or others or ["direct"]
        leads = {name: compare(outcomes[name], direct, target_rows(rows), task.metric) for name in rivals}
        subject = max(rivals, key=lambda name: getattr(leads[name], "value", 0.0))
        tariffed = {**models, SECOND_MODEL: models[DISAMBIGUATOR]} if DISAMBIGUATOR in models else models
        summary, baselines = scoreboard(task, rows, outcomes, subject, tariffed)
        summary["models"] = {role: model.info().name for role, model in models.items()}
        summary |= {"differences": _differences(outcomes, rows, task.metric), "synthetic": self.is_synthetic}
        summary |= {"left_out": len(self.data.samples) - len(rows)} | ({"stopped": str(CapReached(cap))} if cap else {})
        judged = {"selected": outcomes[subject], "direct": direct, "framed": self.frames.get(subject, {})}
        judged, amend = {name: one for name, one in judged.items() if one}, None
        if self.terms and (experience := self.sources.experiences.get(subject)) and summary["results"][subject]:
            decliner = part_in(experience.strategy, Decliner) or Decliner(terms=self.terms)
            amend, summary["abstention"] = coverage(decliner, judged, rows, task, models)
        summary["subject"] = subject
        summary |= what_goes_wrong(task, rows, outcomes[subject], direct, self._kinds, self._tried(subject))
        if subject != "direct" and summary["results"].get("direct"):
            verdict = self._verdict(judged | baselines, rows, subject, cap)
            verdict = amend(verdict) if amend else verdict
            if isinstance(task, ByComments):
                summary["judge_against_ratings"] = agreement_with_ratings(models["judge"], rows)
                verdict = as_judged(verdict, summary["judge_against_ratings"])
            corrected = summary["comparison"][subject].get(next(iter(kinds(rows))), {}).get("p_corrected") or 0
            if len(rivals) > 1 and verdict.champion and corrected > _ALPHA:
                doubt = f"It is the best of {len(rivals)} entries, and corrected for that, p is {corrected:.2f}."
                verdict = replace(verdict, gain="unproven", doubt=doubt)
            if verdict.action == "deploy frame":
                summary |= what_goes_wrong(task, rows, judged["framed"], direct, self._kinds, Tried())
            summary["verdict"] = as_json(verdict, summary["diagnosis"]) | {"subject": subject, "best_of": len(rivals)}
        if self.baseline:
            summary["regression"] = self.baseline.regression(outcomes, subject, rows, self.slices, tolerance)
        return summary, subject

    def _tried(self, subject: str) -> Tried:
        """As far as an experience shows what its run tried."""
        if (experience := self.sources.experiences.get(subject)) is None:
            return Tried()
        return Tried(bool(experience.lessons), "continuations" in experience.needs, teacher=True, capable_teacher=True)

    def _verdict(self, outcomes: dict[str, Outcomes], rows: list[Sample], subject: str, cap: str) -> Verdict:
        return judge_test(
            *(outcomes, rows, self.slices, self.task.metric, self.settings.gate.tolerance),
            caveats=[f"The cap {cap} left room for only {len(rows)} of the {len(self.rows)} rows."] if cap else [],
            seen_groups=self.sources.learned_from,
            test_share=1,
            subject="the experience" if subject == "experience" else subject,
        )


def _differences(outcomes: dict[str, Outcomes], rows: list[Sample], metric: str) -> list[dict[str, Any]]:
    """Each further experience, or file of predictions, against the first, row by row."""
    found = []
    for names in ([name for name in outcomes if name.startswith(kind)] for kind in ("experience", "predictions")):
        for name in names[1:]:
            pair = outcomes[name], outcomes[names[0]]
            leads = {kind: lead for kind, some in kinds(rows).items() if (lead := compare(*pair, some, metric))}
            text = "; ".join(f"on {KINDS[kind]} rows {in_points(lead)}" for kind, lead in leads.items())
            entry = {"entry": name, "against": names[0], "text": f"{name}, against {names[0]}: {text}."}
            found.append(entry | {kind: described(lead) for kind, lead in leads.items()})
    return found


def _content(strategy: Any) -> dict[str, Any]:
    if isinstance(strategy, Composed):
        return write_strategy(strategy)
    return strategy.model_dump(mode="json") if hasattr(strategy, "model_dump") else {}


def evaluate(config: Config) -> None:
    """Score and compare strategies, experiences, adapters or files of predictions, all on the same rows.

    visual-o1 evaluate strategies=[direct,cot,instantial] experience=experience.json data.path=rows.csv
    visual-o1 evaluate experience=[champion,edited.yaml] data.path=rows.csv
    visual-o1 evaluate experience=experience.json baseline=last_week data.path=rows.csv   # exits with 3 on a regression
    visual-o1 evaluate strategies=[direct] adapter=run/adapter data.path=rows.csv
    visual-o1 evaluate experiment=budgets data.path=rows.csv
    visual-o1 evaluate predictions=answers.jsonl data.path=rows.csv
    """
    result = Evaluation(config).run()
    if result.summary:
        show_evaluation(result.summary, result.output_dir)
    if result.summary.get("regression", {}).get("regressed"):
        sys.exit(REGRESSED)


main = command("evaluate", evaluate)
if __name__ == "__main__":
    main()
