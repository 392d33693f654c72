"""The `optimize` command: read and check, plan, learn, test once, freeze, and record."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from pydantic import Field

from evaluate.data.corrections import Corrections, Turns, by_rule, is_corrected
from evaluate.data.dataset import data_hashes, scorable
from evaluate.data.objections import Correction
from evaluate.data.sample import Sample, held_out, target_rows, with_training_rows
from evaluate.errors import CapReached, UserError
from evaluate.files import csv_text, digest, json_lines, read_json, set_aside, write_atomically
from evaluate.mistakes import kinds_by_row
from evaluate.models.endpoint import Endpoint
from evaluate.results import Outcomes, scoreboard, summarise
from evaluate.statistics import MIN_GROUPS
from evaluate.tasks.comments import ByComments, agreement_with_ratings, by_comments
from evaluate.tasks.rescoring import with_abstention
from optimize.experience import FILES, Experience, advised_entry, as_one_prompt, is_edited
from optimize.learning.freezing import Freezer, learning_summary, marked_reflections
from optimize.learning.logs import (
    labelled_by_agreement,
    labelling_calls,
    turns_to_read,
    with_corrected_requests,
    without_surplus,
)
from optimize.learning.protocol import Findings, Method, Problem, SearchLimits, make_plan
from optimize.learning.rows import (
    hashes_of,
    with_unseen_test,
)
from optimize.learning.search import Search
from optimize.lessons.drafting.glossary import read_glossary
from optimize.lessons.finding.groups import MOST_SHOWN
from optimize.lessons.finding.logs import TURNS_A_CALL, read_turns
from optimize.lessons.record import classifier_gain, unlisted_references
from optimize.scoring import Evaluator, check_form, score_within
from optimize.selection.caveats import about_agreement, about_authors, as_judged
from optimize.selection.coverage import coverage
from optimize.selection.diagnosis import what_goes_wrong
from optimize.selection.leaderboard import FIRST_ROWS, Leaderboard
from optimize.selection.verdict import judge_test, slice_rows
from optimize.selection.wording import as_json
from optimize.strategies.composed import lessons_of, part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.labels import Classifier
from optimize.strategies.protocol import DISAMBIGUATOR, require_abilities
from optimize.teacher.reflection import token_count
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, evaluator_of, make_models, serving, without_private
from pipelines.config.command import command
from pipelines.config.compose import Config, build
from pipelines.config.entries import experience_of, named_strategies
from pipelines.config.rows import load_rows
from pipelines.config.settings import AbstainSettings, ScoringSettings, disambiguator_for, student_for, with_task_of
from pipelines.report.deployment import deployment
from pipelines.report.ending import RunResult, show_optimization
from pipelines.report.overview import subject
from pipelines.report.plan import Load, show_plan
from pipelines.report.record import Report
from pipelines.tracking.folder import DOUBTFUL, RunFolder
from pipelines.tracking.outputs import CandidateRuns, publish
from pipelines.tracking.registry import register
from pipelines.tracking.tracker import Tracker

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


class Optimization:
    def __init__(self, config: Config, in_memory: Iterable[Any] | None = None) -> None:
        """Settles all that takes no model. The rows `in_memory` take the place of data.path."""
        self.began, settings = time.monotonic(), config.checked(OptimizeSettings)
        self.start = start = experience_of(settings.start, settings, config, selected=True) if settings.start else None
        self.config = config = with_task_of(start, config)
        self.settings = settings = config.checked(OptimizeSettings)
        task, self.method = settings.make_task(start), build("method", settings.method)
        for key in ("abstain", "disambiguator", "lessons"):
            if getattr(settings, key) and not isinstance(self.method, Search):
                raise UserError(f"Only method=search learns with {key}. Use that method, or leave {key} out.")
        lessons = read_glossary(settings.lessons) if settings.lessons else ()
        task = with_abstention(task, terms := settings.abstain.terms(task, start))
        given_prompt = settings.prompt.read(task)
        self.strategies: dict[str, Any] = named_strategies(config, settings.strategies, given_prompt)
        if unfit := [name for name, strategy in self.strategies.items() if not isinstance(strategy, Plain)]:
            raise UserError(f"strategies: {unfit[0]} cannot be frozen. Derive from optimize.strategies.direct.Plain.")
        data = load_rows(settings, task, in_memory=in_memory)
        self.is_synthetic = in_memory is None and not settings.data.path
        if settings.metric in (None, "judge"):
            task, data = by_comments(task, data, settings.seed)
        self.data = data
        self.task = task = task.fitted(self.data.samples)

        second = settings.disambiguator or disambiguator_for(start, None)
        roles = {"student": student_for(start, config), "judge": settings.judge_for(task, config)}
        self._scorers = make_models(settings, task.helpers(settings.cache_dir), **roles, disambiguator=second)
        reflects = settings.rounds > 0 and not settings.ablation.no_reflection
        self.models = self._scorers | make_models(settings, {}, teacher=settings.teacher if reflects else None)

        self._by_rule = by_rule(self.data.samples)
        rows, _ = self._rows_with(self._by_rule)
        self.params = settings.params(
            *(task, rows, data.system, start),
            second_model=bool(second),
            rounds=settings.rounds,
            search=settings.search,
            abstention=terms,
            lessons=lessons,
            rejected=start.rejected if start else (),
        )
        sources = [data.system, start and start.content_hash(), [*map(repr, (*self.strategies.values(), *lessons))]]
        self.hashes = data_hashes(rows, task) | {
            "prompt_hash": digest([given_prompt.model_dump(), task.fingerprint()]),
            "sources_hash": digest(sources),
        }
        self._unread = self._turns_for_the_teacher()
        # Until the teacher has read them, the plan allows for each of those turns being a correction.
        self._plan_with(self._by_rule | {turns: Correction("meaning", turns.said) for turns in self._unread})
        self.folder = RunFolder(config, settings.output_dir, self.hashes)

    def _turns_for_the_teacher(self) -> list[Turns]:
        """Only a capable teacher reads a log, and only one that has no references."""
        if not (self._by_rule and self.params.reflects and self.task.answers_in_text):
            return []
        if (
            any(row.target is not None for row in self.data.samples)
            or self.params.teacher(self.models["teacher"]).is_guided
        ):
            return []
        return turns_to_read(self.data.samples, self.settings.budget.teacher_calls)

    def _rows_with(self, corrections: Corrections) -> tuple[list[Sample], frozenset[str]]:
        """The run's rows in their splits, and the ids of those that are scored by agreement."""
        settings, data = self.settings, self.data
        rows, by_agreement = with_corrected_requests(self.task, self.data.samples, corrections)
        rows = with_training_rows(rows, settings.seed)
        if self.start:
            fixed = {row.group for row in data.samples if data.as_read[row.id].split}
            rows = with_unseen_test(rows, self.start.source.learned_from, fixed, settings.seed)
        rows = without_surplus(rows, by_agreement, settings.budget.student_calls)
        return rows, by_agreement.intersection(row.id for row in rows)

    def _plan_with(self, corrections: Corrections) -> None:
        settings, task = self.settings, self.task
        rows, self.by_agreement = self._rows_with(corrections)
        self.rows = rows = without_private(rows, self._scorers)
        if not (self.by_agreement or any(map(task.can_score, rows))):
            scorable(replace(self.data, samples=rows), task)
        scored = [row for row in rows if task.can_score(row) or row.id in self.by_agreement]
        test = [row for row in scored if row.split == "test"]
        self.leaked = {row.id for row in test} - {row.id for row in held_out(test, self.learning_rows)}
        scored = [row for row in scored if row.id not in self.leaked]
        labelling = labelling_calls(self.params, [row for row in rows if row.id in self.by_agreement])
        rivals = list(self.strategies.values())
        incumbent = self.start.strategy if self.start else None
        budget = settings.budget.student_calls
        self.plan = make_plan(self.method, self.params, task, scored, budget, rivals, incumbent, labelling)
        self.slices = slice_rows(scored, settings.gate.slices)

    def _read_the_log(self, pool: ModelPool) -> None:
        pool.progress.stage = "The teacher reads the log"
        found = read_turns(self.params.teacher(pool.models["teacher"]), self._unread, self.settings.seed)
        self._plan_with(self._by_rule | found)
        log.info("Users corrected %d requests.", sum(map(is_corrected, self.rows)))

    @property
    def learning_rows(self) -> list[Sample]:
        return [row for row in self.rows if row.split != "test"]

    def run(self, ending: bool = False) -> RunResult:
        """With `ending`, the terminal is told the verdict and what to do next."""
        settings, task, folder = self.settings, self.task, self.folder
        self._show_plan()
        if settings.dry_run:
            return RunResult({}, folder.path)
        with Tracker(settings.mlflow, folder, task.name, self.config.described() | self.hashes) as tracker:
            candidate_runs = CandidateRuns(tracker)
            with serving(settings, self.models, self.plan.student_calls, folder.attempt) as pool:
                if self._unread:
                    self._read_the_log(pool)
                tracker.log_data(self.rows)  # so a bad store is found before any work is paid for
                evaluator = evaluator_of(settings, task, pool)
                if second := pool.models.get(DISAMBIGUATOR):
                    evaluator = evaluator.with_second_model(second)
                self._check_models(evaluator, pool)
                if self.by_agreement:
                    self._label_by_agreement(evaluator, pool)
                findings = self._learn(evaluator, pool, candidate_runs.update)
                with pool.afresh():  # a judge scores the baselines too
                    summary, outcomes, test = self._test(evaluator, pool, findings)
                summary |= {"cost": cost(pool.gateway.tallies(), self.began), "run_id": tracker.run.id}

            seen = {*self._inherited, *(one for row in self.learning_rows for one in hashes_of(row))}
            infos = evaluator.student.info(), second.info() if second else None
            freeze = Freezer(task, findings, summary, self.hashes["data_hash"], seen, *infos, self.params.rejected)
            experience, frame = freeze(findings.selected), freeze(findings.leaderboard.framed)
            advised, reflections = self._save(summary, experience, frame), marked_reflections(findings)
            write_atomically(folder.path / "reflections.jsonl", json_lines(map(asdict, reflections)))
            (folder.path / DOUBTFUL).unlink(missing_ok=True)  # of an earlier attempt
            if findings.doubtful:
                write_atomically(folder.path / DOUBTFUL, csv_text(findings.doubtful))
            report = Report(
                *(summary, task, test, outcomes, subject(summary), settings.report.photos),
                framed=outcomes["framed"],
                reflections=reflections,
                experience=frame if subject(summary) == "framed" else experience,
                learned_from=self.learning_rows,
                kinds=self._kinds,
            )
            publish(report, tracker)
            candidate_runs.finish(findings, freeze, summary)
            alias = register(tracker, summary, experience, frame, self.start)
            if len(test) == len(self.plan.splits["test"]):  # else the same command goes on, with a higher cap
                folder.finish()
        if ending:
            show_optimization(summary, folder.path, settings.mlflow.uri, tracker.link, alias)
        else:
            log.info("%s", alias)
        return RunResult(read_json(folder.path / "summary.json"), folder.path, advised, frame, experience)

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return kinds_by_row(self.task, self.rows)

    @property
    def _inherited(self) -> set[str]:
        """The hashes of all that the runs which this one continues have learned from."""
        return set(self.start.source.learned_from if self.start else ())

    def _show_plan(self) -> None:
        plan, params, task, facts = self.plan, self.params, self.task, {}
        for name, rows in plan.splits.items():
            vague, groups = sum(row.ambiguous for row in rows), len({row.group for row in rows})
            facts[name] = f"{len(rows)} rows, {vague} vague, in {groups} groups"
        facts["test"] += f"; {plan.test_calls:,} student calls are kept for them"
        reading_calls = math.ceil(len(self._unread) / TURNS_A_CALL)
        if self._unread:
            facts["corrections"] = f"the teacher reads {len(self._unread):,} turns; these rows allow for all being such"
        elif corrected := sum(map(is_corrected, self.rows)):
            facts["corrections"] = f"{corrected} requests that a user corrected are rows of their own"
        if params.lessons:
            facts["lessons"] = f"{len(params.lessons)} of your own, to be tested"
        if unscored := sum(not (task.can_score(row) or row.id in self.by_agreement) for row in self.rows):
            facts["no answer"] = f"{unscored} more rows, which are not scored; learning uses them where it needs none"
        if self.start:
            facts["to beat"] = f"{self.start.source.candidate or 'the experience'}; no row that it has seen is tested"
        if params.abstention:
            facts["declining"] = params.abstention.in_words()
        taught = [row for row in target_rows(plan.splits["train"]) if not row.private]
        most = plan.needs.teacher + reading_calls * params.teaching.attempts
        teacher_calls = min(n for n in (most, self.settings.budget.teacher_calls) if n is not None)
        text = token_count(params.prompt.system + params.prompt.template) + _ADDED_TOKENS
        loads = {"others": Load(plan.student_calls, self.rows, likely=plan.likely_calls, text_tokens=text)}
        shown = MOST_SHOWN if isinstance(self.method, Search) else 1
        writes_edits = isinstance(self.models.get("teacher"), Endpoint) and params.teaching.form != "guided"
        # A guided teacher gets many more calls, which are short.
        likely = plan.needs.likely_teacher + reading_calls if writes_edits else None
        loads["teacher"] = Load(teacher_calls, taught, 600, likely, text + _TEACHER_TOKENS, shown)
        if DISAMBIGUATOR in self.models:  # it rewrites a row once, and the first few with two sets of examples
            rows = [row for split in plan.splits.values() for row in split]
            loads[DISAMBIGUATOR] = Load(sum(len(task.wordings(row)) for row in rows + rows[:FIRST_ROWS]), rows)
        if task.needs_judge:
            loads["judge"] = Load(plan.student_calls, self.rows, 8, plan.likely_calls // 2)
        show_plan(self.settings, task, facts | {"output": str(self.folder.path)}, self.models, loads)
        if (few := len({row.group for row in target_rows(plan.splits["test"])})) < MIN_GROUPS:
            log.warning("A verdict needs %d test photos or groups, not %d. %s", MIN_GROUPS, few, task.more_groups)

    def _check_models(self, evaluator: Evaluator, pool: ModelPool) -> None:
        """And the form of the first replies."""
        direct, student = Direct(prompt=self.params.prompt), evaluator.student.info()
        for name, strategy in {f"task={self.task.name}": direct, **self.strategies}.items():
            require_abilities(name, strategy.needs, student)
        if self.start:
            self.start.check(student)
            if self.start.disambiguator:
                self.start.check(pool.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
        is_guided = self.params.reflects and self.params.teaching.form == "guided"
        if is_guided and not pool.models["teacher"].info().abilities.start:
            raise UserError("reflection.form=guided needs a teacher whose reply can be started. Use form=free.")
        pool.gateway.limit_student(self.plan.learning_calls, self.plan.test_calls)
        validation = self.plan.splits["validation"]
        if self.settings.budget.caps_spending:  # one row tells what a call costs
            evaluator.score([direct], validation[:1])
        rows = [row for row in validation if not row.private]
        check_form(evaluator, direct, rows[: pool.gateway.calls_left() // 8], self.params.keep_style)

    def _label_by_agreement(self, evaluator: Evaluator, pool: ModelPool) -> None:
        """The rows from a log's corrections get the student's own answer as their reference."""
        new: dict[str, Sample] = {}
        for is_test in (False, True):
            pool.progress.stage = "Answering the corrected requests"
            rows = [row for row in self.rows if row.id in self.by_agreement and (row.split == "test") == is_test]
            with pool.afresh() if is_test else nullcontext():
                new |= {row.id: row for row in labelled_by_agreement(evaluator, self.params, rows)}
        if lost := {row.id for row in self.rows if row.id in self.by_agreement and row.id not in new}:
            log.warning(
                "%d rows are left out, since the student gives them no answer of its own to agree with.", len(lost)
            )
        self.rows = [new.get(row.id, row) for row in self.rows]
        for rows in self.plan.splits.values():
            rows[:] = [new.get(row.id, row) for row in rows if row.id not in lost]

    def _learn(self, evaluator: Evaluator, pool: ModelPool, on_scored: Callable[[Leaderboard], None]) -> Findings:
        splits, inherited = self.plan.splits, self._inherited
        teacher = pool.models.get("teacher", evaluator.student)  # without rounds there is none, and it gets no call
        problem = Problem(
            *(self.params, evaluator, teacher, splits["train"], splits["validation"]),
            calls_left=pool.gateway.calls_left,
            # In a log, a request that nobody corrected may be vague all the same.
            unscored=[row for row in self.learning_rows if not (self.task.can_score(row) or self.by_agreement)],
            start=self.start.strategy if self.start else None,
            strategies=self.strategies,
            on_scored=on_scored,
            on_stage=lambda stage: setattr(pool.progress, "stage", stage),
            known=frozenset(row.id for row in self.rows if not inherited.isdisjoint(hashes_of(row))),
        )
        return cast(Method, self.method).learn(problem)

    def _cap(self, pool: ModelPool, ran_short: bool) -> str:
        """The key of the user's cap that has cut the work short, or ""."""
        key = pool.gateway.tightest_cap(ran_short)
        return "" if key == "budget.student_calls" and not self.plan.is_capped else key

    def _test(
        self, evaluator: Evaluator, pool: ModelPool, findings: Findings
    ) -> tuple[dict[str, Any], dict[str, Outcomes], list[Sample]]:
        """The one look at the test rows: the summary, the outcomes, and the rows that the caps left room for."""
        task, leaderboard, planned = self.task, findings.leaderboard, self.plan.splits["test"]
        cap, pasteable = self._cap(pool, leaderboard.ran_short), findings.pasteable or leaderboard.framed
        tested = {"direct": leaderboard.direct.strategy, "framed": leaderboard.framed.strategy}
        if self.start:
            tested["incumbent"] = self.start.strategy
        tested |= {"selected": findings.selected.strategy, "pasteable": pasteable.strategy}
        if findings.prompted and part_in(findings.selected.strategy, Classifier):
            tested["prompted"] = findings.prompted.strategy
        entries = {name: (evaluator, strategy) for name, strategy in tested.items()}
        pool.gateway.limit_student(self.plan.student_calls)
        pool.progress.stage = "Testing"
        calls_left = pool.gateway.calls_left if self.settings.budget.caps_spending else None
        outcomes, test = score_within(entries, planned, calls_left, judged=True)

        scores = {kind: one["score"] for kind, one in summarise(outcomes.pop("pasteable"), test, task).items()}
        prompt = (as_one_prompt(pasteable.strategy) or pasteable.strategy.prompt).model_dump()
        summary, baselines = scoreboard(task, test, outcomes, "selected", evaluator.helpers)
        summary = learning_summary(findings) | summary | ({"stopped": str(CapReached(cap))} if cap else {})
        summary["pasteable"] = {"candidate": pasteable.name, "prompt": prompt, "test": scores}
        summary |= {"unlabelled": sum(row.target is None for row in self.rows), "synthetic": self.is_synthetic}
        summary["labels"] = unlisted_references(task, findings.selected.strategy, test)
        summary["models"] = {role: model.info().name for role, model in pool.models.items()}
        caveats = []
        if len(test) < len(planned):
            summary["stopped"] = str(CapReached(last_cap := self._cap(pool, True)))
            caveats.append(f"The cap {last_cap} left room for only {len(test)} of the {len(planned)} test rows.")
        if agreed := sum(row.id in self.by_agreement for row in test):
            summary["by_agreement"] = agreed
            caveats.append(about_agreement(agreed, len(test)))
        caveats += about_authors(lessons_of(findings.selected.strategy), self.rows)
        if leaked := len(self.leaked):
            shown = f"{leaked} of {len(planned) + leaked} test rows show a photo that was also used for learning."
            caveats.append(f"{shown} The scores and the verdict leave them out.")
        tolerance = self.settings.gate.tolerance
        if "prompted" in outcomes:
            summary["classifier"] = classifier_gain(outcomes, test, task.metric)
            caveats.append(summary["classifier"]["text"])
        rivals = {name: found for name, found in outcomes.items() if name != "prompted"}
        verdict = judge_test(rivals | baselines, test, self.slices, task.metric, tolerance, caveats=caveats)
        if any(lesson.review == "pinned" for lesson in lessons_of(findings.selected.strategy)):
            verdict = replace(verdict, frame_falls_short="lacks the lessons that you have pinned")
        if isinstance(task, ByComments):
            summary["judge_against_ratings"] = agreement_with_ratings(evaluator.helpers["judge"], self.rows)
            verdict = as_judged(verdict, summary["judge_against_ratings"])
        if terms := self.params.abstention:
            decliner = part_in(findings.selected.strategy, Decliner) or Decliner(terms=terms)
            amend, summary["abstention"] = coverage(decliner, outcomes, test, task, evaluator.helpers)
            verdict = amend(verdict)
        advised = "framed" if verdict.action == "deploy frame" else "selected"
        summary |= what_goes_wrong(task, test, outcomes[advised], outcomes["direct"], self._kinds, findings.tried)
        summary["doubtful_references"] = len(findings.doubtful)
        return summary | {"verdict": as_json(replace(verdict, cap=cap), summary["diagnosis"])}, outcomes, test

    def _save(self, summary: dict[str, Any], selected: Experience, frame: Experience) -> Experience:
        """Writes the selected experience and the one that the verdict advises, and returns that."""
        entry, folder = advised_entry(summary), self.folder.path
        others = {"framed": frame, "incumbent": self.start, "selected": selected}
        for name, file in FILES.items():
            if is_edited(folder / file):
                log.warning("%s was edited, and is kept as %s.", folder / file, set_aside(folder / file).name)
            if name in ("selected", entry) and (experience := others[name]):
                experience.save(folder / file)
            else:  # of an earlier verdict
                (folder / file).unlink(missing_ok=True)
        advised, path = others.get(entry) or selected.own_prompt(summary), folder / FILES.get(entry, FILES["selected"])
        summary["deployment"] = deployment(self.params.prompt, advised, path, self.models)
        return advised


def optimize(config: Config) -> None:
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    visual-o1 optimize data.path=rows.csv
    visual-o1 optimize data.path=more_rows.csv start=champion
    visual-o1 optimize task=ris data.path=refcoco+.jsonl
    visual-o1 optimize method=paper rounds=5 teacher=openai teacher.name=gpt-6.2-sol dry_run=true
    """
    Optimization(config).run(ending=True)


main = command("optimize", optimize)
if __name__ == "__main__":
    main()
