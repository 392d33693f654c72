"""The `optimize` command: read and check, plan, learn, test once, freeze, and record."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from evaluate.data.corrections import is_corrected
from evaluate.data.objections import Correction
from evaluate.errors import UserError
from evaluate.files import read_json
from optimize.experience import Experience
from optimize.learning.freezing import Freezer, marked_reflections
from optimize.learning.logs import labelled_by_agreement
from optimize.learning.protocol import Findings, Plan, Problem
from optimize.learning.rows import hashes_of
from optimize.lessons.finding.logs import read_turns
from optimize.scoring import Evaluator, check_form
from optimize.selection.leaderboard import Leaderboard
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import DISAMBIGUATOR, require_abilities
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import cost, evaluator_of, serving
from pipelines.config.command import command
from pipelines.config.compose import Config
from pipelines.optimization.forecast import show_forecast
from pipelines.optimization.inputs import OptimizeSettings as OptimizeSettings
from pipelines.optimization.inputs import read_inputs
from pipelines.optimization.saving import save_doubtful_references, save_experiences, save_reflections
from pipelines.optimization.schedule import make_schedule, turns_for_the_teacher
from pipelines.optimization.testing import FinalTest, Tested
from pipelines.report.deployment import deployment
from pipelines.report.ending import RunResult, show_optimization
from pipelines.report.overview import subject
from pipelines.report.record import Report
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.outputs import CandidateRuns, publish
from pipelines.tracking.registry import register
from pipelines.tracking.tracker import Tracker

log = logging.getLogger("pipelines")
_CALLS_PER_CHECKED_ROW = 8
"""The check of the first replies takes at most one row for so many calls that are left, to leave most for learning."""


class Optimization:
    def __init__(self, config: Config, in_memory: Iterable[Any] | None = None) -> None:
        """Settles all that takes no model. The rows `in_memory` take the place of data.path."""
        self._began = time.monotonic()
        self._inputs = read_inputs(config, in_memory)
        self._unread = turns_for_the_teacher(self._inputs)
        # Until the teacher has read them, the plan allows for each of those turns being a correction.
        possible = {turns: Correction("meaning", turns.said) for turns in self._unread}
        self._schedule = make_schedule(self._inputs, possible)
        self._folder = RunFolder(self._inputs.config, self._inputs.settings.output_dir, self._inputs.hashes)

    @property
    def plan(self) -> Plan:
        return self._schedule.plan

    @property
    def by_agreement(self) -> frozenset[str]:
        return self._schedule.by_agreement

    def run(self, ending: bool = False) -> RunResult:
        """With `ending`, the terminal is told the verdict and what to do next."""
        inputs = self._inputs
        settings = inputs.settings
        folder = self._folder
        show_forecast(inputs, self._schedule, len(self._unread), folder.path)
        if settings.dry_run:
            return RunResult({}, folder.path)

        with Tracker(settings.mlflow, folder, inputs.task.name, inputs.config.described() | inputs.hashes) as tracker:
            candidate_runs = CandidateRuns(tracker)
            with serving(settings, inputs.models, self.plan.student_calls, folder.attempt) as pool:
                evaluator = self._prepare(pool, tracker)
                findings = self._learn(evaluator, pool, candidate_runs.update)
                with pool.afresh():  # a judge scores the baselines too
                    tested = FinalTest(inputs, self._schedule, findings, evaluator, pool).run()
                summary = tested.summary
                summary["cost"] = cost(pool.gateway.tallies(), self._began)
                summary["run_id"] = tracker.run.id

            freeze = self._freezer(findings, summary, pool)
            selected = freeze(findings.selected)
            frame = freeze(findings.leaderboard.framed)
            advised = save_experiences(folder.path, summary, selected, frame, inputs.start)
            summary["deployment"] = deployment(inputs.params.prompt, advised.experience, advised.file, inputs.models)
            self._publish(tested, findings, frame if subject(summary) == "framed" else selected, tracker)
            candidate_runs.finish(findings, freeze, summary)
            alias = register(tracker, summary, selected, frame, inputs.start)
            if len(tested.rows) == len(self.plan.splits["test"]):  # else the same command goes on, with a higher cap
                folder.finish()

        if ending:
            show_optimization(summary, folder.path, settings.mlflow.uri, tracker.link, alias)
        else:
            log.info("%s", alias)
        return RunResult(read_json(folder.path / "summary.json"), folder.path, advised.experience, frame, selected)

    def _prepare(self, pool: ModelPool, tracker: Tracker) -> Evaluator:
        """Does what comes before learning and takes a model: the checks, and turning a log into rows to score."""
        if self._unread:
            self._read_the_log(pool)
        tracker.log_data(self._schedule.rows)  # so a bad store is found before any work is paid for
        evaluator = evaluator_of(self._inputs.settings, self._inputs.task, pool)
        if second_model := pool.models.get(DISAMBIGUATOR):
            evaluator = evaluator.with_second_model(second_model)
        self._check_abilities(pool)
        pool.gateway.limit_student(self.plan.learning_calls, self.plan.test_calls)
        self._check_first_replies(evaluator, pool)
        if self.by_agreement:
            self._label_by_agreement(evaluator, pool)
        return evaluator

    def _read_the_log(self, pool: ModelPool) -> None:
        pool.progress.stage = "The teacher reads the log"
        teacher = self._inputs.params.teacher(pool.models["teacher"])
        corrections = read_turns(teacher, self._unread, self._inputs.settings.seed)
        self._schedule = make_schedule(self._inputs, corrections)
        log.info("Users corrected %d requests.", sum(is_corrected(row) for row in self._schedule.rows))

    def _check_abilities(self, pool: ModelPool) -> None:
        inputs = self._inputs
        student = pool.models["student"].info()
        require_abilities(f"task={inputs.task.name}", Direct(prompt=inputs.params.prompt).needs, student)
        for name, strategy in inputs.strategies.items():
            require_abilities(name, strategy.needs, student)
        if inputs.start:
            inputs.start.check(student)
            if inputs.start.disambiguator:
                inputs.start.check(pool.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
        is_guided = inputs.params.reflects and inputs.params.teaching.form == "guided"
        if is_guided and not pool.models["teacher"].info().abilities.start:
            raise UserError("reflection.form=guided needs a teacher whose reply can be started. Use form=free.")

    def _check_first_replies(self, evaluator: Evaluator, pool: ModelPool) -> None:
        params = self._inputs.params
        direct = Direct(prompt=params.prompt)
        validation = self.plan.splits["validation"]
        if self._inputs.settings.budget.caps_spending:  # one row tells what a call costs
            evaluator.score([direct], validation[:1])
        rows = [row for row in validation if not row.private]
        most_rows = pool.gateway.calls_left() // _CALLS_PER_CHECKED_ROW
        check_form(evaluator, direct, rows[:most_rows], params.keep_style)

    def _label_by_agreement(self, evaluator: Evaluator, pool: ModelPool) -> None:
        """The rows from a log's corrections get the student's own answer as their reference."""
        pool.progress.stage = "Answering the corrected requests"
        params = self._inputs.params
        rows = [row for row in self._schedule.rows if row.id in self.by_agreement]
        for_learning = labelled_by_agreement(evaluator, params, [row for row in rows if row.split != "test"])
        with pool.afresh():
            for_testing = labelled_by_agreement(evaluator, params, [row for row in rows if row.split == "test"])
        self._schedule = self._schedule.with_labels([*for_learning, *for_testing])

    def _learn(self, evaluator: Evaluator, pool: ModelPool, on_scored: Callable[[Leaderboard], None]) -> Findings:
        def show_stage(stage: str) -> None:
            pool.progress.stage = stage

        inputs = self._inputs
        inherited = inputs.inherited_hashes
        unscored = []
        if not self.by_agreement:  # in a log, a request that nobody corrected may be vague all the same
            unscored = [row for row in self._schedule.learning_rows if not inputs.task.can_score(row)]
        problem = Problem(
            params=inputs.params,
            evaluator=evaluator,
            teacher=pool.models.get("teacher", evaluator.student),  # without rounds there is none, and it gets no call
            train=self.plan.splits["train"],
            validation=self.plan.splits["validation"],
            calls_left=pool.gateway.calls_left,
            unscored=unscored,
            start=inputs.start.strategy if inputs.start else None,
            strategies=inputs.strategies,
            on_scored=on_scored,
            on_stage=show_stage,
            known=frozenset(row.id for row in self._schedule.rows if not inherited.isdisjoint(hashes_of(row))),
        )
        return inputs.method.learn(problem)

    def _freezer(self, findings: Findings, summary: dict[str, Any], pool: ModelPool) -> Freezer:
        inputs = self._inputs
        learned_from = {one for row in self._schedule.learning_rows for one in hashes_of(row)}
        second_model = pool.models.get(DISAMBIGUATOR)
        return Freezer(
            task=inputs.task,
            findings=findings,
            summary=summary,
            data_hash=inputs.hashes["data_hash"],
            learned_from=learned_from | inputs.inherited_hashes,
            student=pool.models["student"].info(),
            disambiguator=second_model.info() if second_model else None,
            rejected=inputs.params.rejected,
        )

    def _publish(self, tested: Tested, findings: Findings, experience: Experience, tracker: Tracker) -> None:
        """`experience` is the one that the report is about."""
        reflections = marked_reflections(findings)
        save_reflections(self._folder.path, reflections)
        save_doubtful_references(self._folder.path, findings.doubtful)
        report = Report(
            summary=tested.summary,
            task=self._inputs.task,
            rows=tested.rows,
            outcomes=tested.outcomes,
            subject=subject(tested.summary),
            photos=self._inputs.settings.report.photos,
            framed=tested.outcomes["framed"],
            reflections=reflections,
            experience=experience,
            learned_from=self._schedule.learning_rows,
            kinds=tested.kinds,
        )
        publish(report, tracker)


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
