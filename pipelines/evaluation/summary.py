"""Compares the scored entries, and writes summary.json's figures and its verdict."""

from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import CapReached
from evaluate.results import Outcomes, compare, described, kinds, scoreboard
from evaluate.tasks.comments import ByComments, agreement_with_ratings
from evaluate.tasks.protocol import Helpers
from optimize.selection.caveats import as_judged
from optimize.selection.coverage import coverage
from optimize.selection.diagnosis import Tried, what_goes_wrong
from optimize.selection.verdict import Verdict, judge_test
from optimize.selection.wording import as_json, in_points
from optimize.strategies.composed import part_in
from optimize.strategies.parts.declining import Decliner
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL
from pipelines.evaluation.inputs import Inputs
from pipelines.evaluation.scoring import Scores
from pipelines.report.names import KINDS

_ALPHA = 0.05
"""The best of several entries is proven only if its corrected p is at most this, as a 95% interval would have it."""


class Comparison:
    """The entries side by side. One of them is the subject, which the verdict and the report are about."""

    def __init__(self, inputs: Inputs, scores: Scores, models: Helpers, request_kinds: dict[str, str]) -> None:
        """`request_kinds` holds each row's kind of request, by its id."""
        self._inputs = inputs
        self._scores = scores
        self._models = models
        self._request_kinds = request_kinds
        self._direct = scores.outcomes.get("direct", {})
        self._contenders = _contenders(scores.outcomes)
        self.subject = max(self._contenders, key=self._lead_over_direct)
        self._experience = inputs.sources.experiences.get(self.subject)

    def _lead_over_direct(self, name: str) -> float:
        rows = target_rows(self._scores.rows)
        lead = compare(self._scores.outcomes[name], self._direct, rows, self._inputs.task.metric)
        return lead.value if lead else 0.0

    def summary(self) -> dict[str, Any]:
        inputs = self._inputs
        rows = self._scores.rows
        outcomes = self._scores.outcomes
        summary, baselines = scoreboard(inputs.task, rows, outcomes, self.subject, self._models_with_tariffs())
        summary |= self._about_the_run()
        amend = None
        if inputs.abstention and self._experience and summary["results"][self.subject]:
            decliner = part_in(self._experience.strategy, Decliner) or Decliner(terms=inputs.abstention)
            amend, abstention = coverage(decliner, self._judged(), rows, inputs.task, self._models)
            summary["abstention"] = abstention
        summary["subject"] = self.subject
        summary |= self._mistakes(outcomes[self.subject], self._tried())
        if self.subject != "direct" and summary["results"].get("direct"):
            verdict = self._verdict(baselines)
            if amend:
                verdict = amend(verdict)
            self._add_verdict(summary, verdict)
        if inputs.baseline:
            tolerance = inputs.settings.gate.tolerance
            summary["regression"] = inputs.baseline.regression(outcomes, self.subject, rows, inputs.slices, tolerance)
        return summary

    def _models_with_tariffs(self) -> Helpers:
        """An experience calls the disambiguator by another role, under which its prices have to be found."""
        if DISAMBIGUATOR in self._models:
            return {**self._models, SECOND_MODEL: self._models[DISAMBIGUATOR]}
        return self._models

    def _about_the_run(self) -> dict[str, Any]:
        scores = self._scores
        about = {
            "models": {role: model.info().name for role, model in self._models.items()},
            "differences": _differences(scores.outcomes, scores.rows, self._inputs.task.metric),
            "synthetic": self._inputs.is_synthetic,
            "left_out": len(self._inputs.data.samples) - len(scores.rows),
        }
        if scores.cap:
            about["stopped"] = str(CapReached(scores.cap))
        return about

    def _judged(self) -> dict[str, Outcomes]:
        """Returns the outcomes that there are, under the names by which a verdict knows them."""
        by_role = {
            "selected": self._scores.outcomes[self.subject],
            "direct": self._direct,
            "framed": self._scores.frames.get(self.subject, {}),
        }
        return {role: outcomes for role, outcomes in by_role.items() if outcomes}

    def _mistakes(self, outcomes: Outcomes, tried: Tried) -> dict[str, Any]:
        return what_goes_wrong(self._inputs.task, self._scores.rows, outcomes, self._direct, self._request_kinds, tried)

    def _tried(self) -> Tried:
        """Returns what the subject's own run tried, as far as its experience shows that."""
        if self._experience is None:
            return Tried()
        return Tried(
            labels=bool(self._experience.lessons),
            classifier="continuations" in self._experience.needs,
            teacher=True,
            capable_teacher=True,
        )

    def _verdict(self, baselines: dict[str, Outcomes]) -> Verdict:
        inputs = self._inputs
        rows = self._scores.rows
        caveats = []
        if cap := self._scores.cap:
            caveats.append(f"The cap {cap} left room for only {len(rows)} of the {len(inputs.rows)} rows.")
        return judge_test(
            self._judged() | baselines,
            rows,
            inputs.slices,
            inputs.task.metric,
            inputs.settings.gate.tolerance,
            caveats=caveats,
            seen_groups=inputs.sources.learned_from,
            test_share=1,
            subject="the experience" if self.subject == "experience" else self.subject,
        )

    def _add_verdict(self, summary: dict[str, Any], verdict: Verdict) -> None:
        """Weakens the verdict where a judge or a choice among entries calls for it, and puts it in the summary."""
        if isinstance(self._inputs.task, ByComments):
            agreement = agreement_with_ratings(self._models["judge"], self._scores.rows)
            summary["judge_against_ratings"] = agreement
            verdict = as_judged(verdict, agreement)
        verdict = self._corrected_for_entries(verdict, summary["comparison"][self.subject])
        if verdict.action == "deploy frame":
            summary |= self._mistakes(self._scores.frames[self.subject], Tried())
        about = {"subject": self.subject, "best_of": len(self._contenders)}
        summary["verdict"] = as_json(verdict, summary["diagnosis"]) | about

    def _corrected_for_entries(self, verdict: Verdict, against_direct: dict[str, Any]) -> Verdict:
        """The best of several entries may lead by luck alone."""
        target_kind = next(iter(kinds(self._scores.rows)))
        corrected_p = against_direct.get(target_kind, {}).get("p_corrected") or 0
        count = len(self._contenders)
        if count > 1 and verdict.champion and corrected_p > _ALPHA:
            doubt = f"It is the best of {count} entries, and corrected for that, p is {corrected_p:.2f}."
            return replace(verdict, gain="unproven", doubt=doubt)
        return verdict


def _contenders(outcomes: dict[str, Outcomes]) -> list[str]:
    """The subject is one of the experiences, or else one of the other entries, or else the user's prompt."""
    others = [name for name in outcomes if name != "direct"]
    experiences = [name for name in others if name.startswith("experience")]
    return experiences or others or ["direct"]


def _differences(outcomes: dict[str, Outcomes], rows: list[Sample], metric: str) -> list[dict[str, Any]]:
    """Sets each further experience against the first, and each further file of predictions against the first."""
    found = []
    for prefix in ("experience", "predictions"):
        names = [name for name in outcomes if name.startswith(prefix)]
        found += [_difference(outcomes, name, names[0], rows, metric) for name in names[1:]]
    return found


def _difference(
    outcomes: dict[str, Outcomes], name: str, first: str, rows: list[Sample], metric: str
) -> dict[str, Any]:
    leads = {}
    for kind, rows_of_kind in kinds(rows).items():
        if lead := compare(outcomes[name], outcomes[first], rows_of_kind, metric):
            leads[kind] = lead
    text = "; ".join(f"on {KINDS[kind]} rows {in_points(lead)}" for kind, lead in leads.items())
    difference = {"entry": name, "against": first, "text": f"{name}, against {first}: {text}."}
    return difference | {kind: described(lead) for kind, lead in leads.items()}
