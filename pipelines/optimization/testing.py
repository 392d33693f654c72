"""The one look at the test rows, and the summary and verdict that come of it."""

from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import CapReached
from evaluate.mistakes import kinds_by_row
from evaluate.results import Outcomes, scoreboard, summarise
from evaluate.tasks.comments import ByComments, agreement_with_ratings
from optimize.experience import as_one_prompt
from optimize.learning.freezing import learning_summary
from optimize.learning.protocol import Findings
from optimize.lessons.record import classifier_gain, unlisted_references
from optimize.scoring import Evaluator, score_within
from optimize.selection.caveats import about_agreement, about_authors, as_judged
from optimize.selection.coverage import coverage
from optimize.selection.diagnosis import what_goes_wrong
from optimize.selection.leaderboard import Candidate
from optimize.selection.verdict import Verdict, judge_test
from optimize.selection.wording import as_json
from optimize.strategies.composed import lessons_of, part_in
from optimize.strategies.direct import Plain
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.parts.labels import Classifier
from pipelines.cluster.gateway import ModelPool
from pipelines.optimization.inputs import Inputs
from pipelines.optimization.schedule import Schedule


@dataclass(frozen=True, slots=True)
class Tested:
    """What the test found. The steps of `FinalTest` each add their keys to `summary`."""

    summary: dict[str, Any]
    outcomes: dict[str, Outcomes]
    rows: list[Sample]
    """The test rows that the caps left room for."""
    kinds: dict[str, str]
    """Each row's kind of request, by its id."""


@dataclass(frozen=True, slots=True)
class FinalTest:
    inputs: Inputs
    schedule: Schedule
    findings: Findings
    evaluator: Evaluator
    pool: ModelPool

    def run(self) -> Tested:
        task = self.inputs.task
        learning_cap = self._cap(self.findings.leaderboard.ran_short)
        outcomes, rows = self._score()
        pasteable = self._about_the_pasteable(outcomes.pop("pasteable"), rows)
        scores, baselines = scoreboard(task, rows, outcomes, "selected", self.evaluator.helpers)

        summary = learning_summary(self.findings) | scores
        if learning_cap:
            summary["stopped"] = str(CapReached(learning_cap))
        summary["pasteable"] = pasteable
        summary["unlabelled"] = sum(row.target is None for row in self.schedule.rows)
        summary["synthetic"] = self.inputs.is_synthetic
        summary["labels"] = unlisted_references(task, self.findings.selected.strategy, rows)
        summary["models"] = {role: model.info().name for role, model in self.pool.models.items()}
        tested = Tested(summary, outcomes, rows, kinds_by_row(task, self.schedule.rows))

        verdict = self._judge(tested, baselines)
        advised = outcomes["framed" if verdict.action == "deploy frame" else "selected"]
        summary |= what_goes_wrong(task, rows, advised, outcomes["direct"], tested.kinds, self.findings.tried)
        summary["doubtful_references"] = len(self.findings.doubtful)
        summary["verdict"] = as_json(replace(verdict, cap=learning_cap), summary["diagnosis"])
        return tested

    def _cap(self, ran_short: bool) -> str:
        """Returns the key of the user's cap that has cut the work short, or ""."""
        key = self.pool.gateway.tightest_cap(ran_short)
        is_our_own_limit = key == "budget.student_calls" and not self.schedule.plan.is_capped
        return "" if is_our_own_limit else key

    @property
    def _pasteable(self) -> Candidate:
        """This is the best candidate that is one prompt."""
        return self.findings.pasteable or self.findings.leaderboard.framed

    def _strategies(self) -> dict[str, Plain]:
        findings = self.findings
        strategies = {"direct": findings.leaderboard.direct.strategy, "framed": findings.leaderboard.framed.strategy}
        if self.inputs.start:
            strategies["incumbent"] = self.inputs.start.strategy
        strategies["selected"] = findings.selected.strategy
        strategies["pasteable"] = self._pasteable.strategy
        if findings.prompted and part_in(findings.selected.strategy, Classifier):
            strategies["prompted"] = findings.prompted.strategy
        return strategies

    def _score(self) -> tuple[dict[str, Outcomes], list[Sample]]:
        """Returns each entry's outcomes, and the rows that the caps left room for."""
        plan = self.schedule.plan
        entries = {name: (self.evaluator, strategy) for name, strategy in self._strategies().items()}
        self.pool.gateway.limit_student(plan.student_calls)
        self.pool.progress.stage = "Testing"
        calls_left = self.pool.gateway.calls_left if self.inputs.settings.budget.caps_spending else None
        return score_within(entries, plan.splits["test"], calls_left, judged=True)

    def _about_the_pasteable(self, outcomes: Outcomes, rows: list[Sample]) -> dict[str, Any]:
        strategy = self._pasteable.strategy
        prompt = as_one_prompt(strategy) or strategy.prompt
        scores = {kind: one["score"] for kind, one in summarise(outcomes, rows, self.inputs.task).items()}
        return {"candidate": self._pasteable.name, "prompt": prompt.model_dump(), "test": scores}

    def _judge(self, tested: Tested, baselines: dict[str, Outcomes]) -> Verdict:
        """Returns the verdict, and adds the figures that it rests on to the summary."""
        task = self.inputs.task
        helpers = self.evaluator.helpers
        selected = self.findings.selected.strategy
        rivals = {name: found for name, found in tested.outcomes.items() if name != "prompted"} | baselines
        tolerance = self.inputs.settings.gate.tolerance
        caveats = self._caveats(tested)
        verdict = judge_test(rivals, tested.rows, self.schedule.slices, task.metric, tolerance, caveats=caveats)
        if any(lesson.review == "pinned" for lesson in lessons_of(selected)):
            verdict = replace(verdict, frame_falls_short="lacks the lessons that you have pinned")
        if isinstance(task, ByComments):
            agreement = agreement_with_ratings(helpers["judge"], self.schedule.rows)
            tested.summary["judge_against_ratings"] = agreement
            verdict = as_judged(verdict, agreement)
        if terms := self.inputs.params.abstention:
            decliner = part_in(selected, Decliner) or Decliner(terms=terms)
            amend, abstention = coverage(decliner, tested.outcomes, tested.rows, task, helpers)
            tested.summary["abstention"] = abstention
            verdict = amend(verdict)
        return verdict

    def _caveats(self, tested: Tested) -> list[str]:
        """Returns what has to be said beside the verdict, and adds the figures behind that to the summary."""
        summary = tested.summary
        scored = len(tested.rows)
        planned = len(self.schedule.plan.splits["test"])
        caveats = []
        if scored < planned:
            cap = self._cap(ran_short=True)
            summary["stopped"] = str(CapReached(cap))
            caveats.append(f"The cap {cap} left room for only {scored} of the {planned} test rows.")
        if by_agreement := sum(row.id in self.schedule.by_agreement for row in tested.rows):
            summary["by_agreement"] = by_agreement
            caveats.append(about_agreement(by_agreement, scored))
        caveats += about_authors(lessons_of(self.findings.selected.strategy), self.schedule.rows)
        if leaked := len(self.schedule.leaked):
            caveats.append(
                f"{leaked} of {planned + leaked} test rows show a photo that was also used for learning. "
                "The scores and the verdict leave them out."
            )
        if "prompted" in tested.outcomes:
            summary["classifier"] = classifier_gain(tested.outcomes, tested.rows, self.inputs.task.metric)
            caveats.append(summary["classifier"]["text"])
        return caveats
