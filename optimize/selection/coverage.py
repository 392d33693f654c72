"""What the rows say about an experience that declines: its error against its coverage, and where its gain is from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.declining import Abstention
from evaluate.models.lockstep import gather, run
from evaluate.results import Outcome, Outcomes, described, measured, scored
from evaluate.statistics import Estimate, estimate
from evaluate.tasks.protocol import Helpers, Task
from evaluate.tasks.rescoring import ANSWERED, WRONG
from optimize.selection.verdict import Verdict, lead_over
from optimize.selection.wording import in_points
from optimize.strategies.parts.declining import Decliner

_MOST_POINTS = 100


def _with_guesses(outcomes: Outcomes, rows: Sequence[Sample], task: Task, helpers: Helpers) -> Outcomes:
    """The outcomes had nothing been held back. It takes no call of the student."""

    async def answering(row: Sample) -> Outcome:
        outcome = outcomes[row.id]
        if outcome.decision is None or outcome.decision.status != "declined":
            return outcome
        return replace(await measured(task, row, outcome.decision.guess, helpers), steps=outcome.steps)

    return dict(zip((row.id for row in rows), run(gather(map(answering, rows))), strict=True))


@dataclass(frozen=True, slots=True)
class Coverage:
    """The outcomes are measured by a task `with_abstention`."""

    terms: Abstention
    rows: Sequence[Sample]
    metric: str
    outcomes: dict[str, Outcomes]
    """By entry: "selected", and any of "direct", "framed" and "incumbent"."""
    answering: Outcomes
    """Those of "selected" had nothing been held back."""
    threshold: float
    within_limit: bool
    """Whether learning showed the threshold to meet the limit, if there is one."""

    @classmethod
    def of(
        cls,
        terms: Abstention,
        decliner: Decliner | None,
        outcomes: dict[str, Outcomes],
        rows: Sequence[Sample],
        task: Task,
        helpers: Helpers,
    ) -> "Coverage":
        answering = _with_guesses(outcomes["selected"], rows, task, helpers)
        threshold, within_limit = (decliner.threshold, decliner.within_limit) if decliner else (0.0, False)
        return cls(terms, rows, task.metric, outcomes, answering, threshold, within_limit)

    def applied_to(self, verdict: Verdict) -> Verdict:
        """Under a limit on the error, nothing is deployed that is not held to it."""
        verdict = replace(verdict, caveats=(*self.sentences(), *verdict.caveats))
        limit, error = self.terms.max_error, self._error(self.outcomes["selected"])
        if limit is None:
            return verdict
        if not self.within_limit:
            unmet = f"An error of at most {_percent(limit)} is out of reach: no threshold is shown to keep to it."
            return replace(verdict, unmet_limit=unmet)
        if error is None:
            return replace(verdict, unmet_limit="The experience answers none of these rows.")
        if error.is_above(limit):
            unmet = f"The limit of {_percent(limit)} on the error does not hold on these rows: {_with_interval(error)}."
            return replace(verdict, unmet_limit=unmet)
        return replace(verdict, frame_may_stand_in=not self.threshold)

    def sentences(self) -> list[str]:
        said = [self._answers("The experience", self.outcomes["selected"])]
        if "direct" in self.outcomes:
            said.append(self._answers("Your prompt", self.outcomes["direct"]))
        limit, error = self.terms.max_error, self._error(self.outcomes["selected"])
        if limit is not None and self.within_limit and error and not error.is_above(limit):
            test = "These rows confirm that" if error.is_below(limit) else "These rows neither confirm nor refute that"
            said.append(f"The threshold was set for an error under {_percent(limit)}, with 95% confidence. {test}.")
        if gains := self._gains():
            parts = "; ".join(f"{name} {_change(lead)}" for name, lead in gains.items())
            said.append(f"The gain has {len(gains)} parts: {parts}.")
        if self.terms.credit:
            credit = f"{100 * self.terms.credit:.0f}"
            said.append(f"Scores are utility: a right answer earns 100, a wrong one 0, and declining {credit}.")
        return said

    def as_json(self) -> dict[str, Any]:
        entries = {}
        for name, outcomes in self.outcomes.items():
            error = self._error(outcomes)
            entries[name] = {
                "coverage": self._coverage(outcomes),
                "error": error.value if error else None,
                "ci": list(error.interval) if error and error.interval else None,
            }
        return {
            **self.terms.model_dump(),
            "threshold": self.threshold,
            "within_limit": self.within_limit if self.terms.max_error is not None else None,
            "entries": entries,
            "gains": {name: described(lead) for name, lead in self._gains().items()},
            "curve": self._curve(),
        }

    def _answers(self, name: str, outcomes: Outcomes) -> str:
        if (error := self._error(outcomes)) is None:
            return f"{name} answers none of the rows."
        return f"{name} answers {self._coverage(outcomes):.0%} of all rows, and is wrong on {_with_interval(error)}."

    def _given(self, outcomes: Outcomes) -> list[Sample]:
        return [row for row in scored(self.rows, outcomes) if outcomes[row.id].measures[ANSWERED].value]

    def _coverage(self, outcomes: Outcomes) -> float:
        return len(self._given(outcomes)) / max(1, len(scored(self.rows, outcomes)))

    def _error(self, outcomes: Outcomes) -> Estimate | None:
        if not (given := self._given(outcomes)):
            return None
        return estimate([outcomes[row.id].measures[WRONG] for row in given], [row.group for row in given])

    def _gains(self) -> dict[str, Estimate]:
        """On the target rows. They add up to the lead over the user's prompt."""
        if not {"direct", "framed"} <= set(self.outcomes):
            return {}
        pairs = {
            "the frame": (self.outcomes["framed"], self.outcomes["direct"]),
            "disambiguation": (self.answering, self.outcomes["framed"]),
            "declining": (self.outcomes["selected"], self.answering),
        }
        targets = target_rows(self.rows)
        return {name: lead for name, pair in pairs.items() if (lead := lead_over(*pair, targets, self.metric))}

    def _curve(self) -> list[dict[str, float]]:
        """For each threshold on the confidence, from the strictest."""
        by_confidence: dict[float, list[float]] = {}
        for row in self._given(self.answering):
            decision = self.outcomes["selected"][row.id].decision
            if decision and decision.confidence is not None:
                by_confidence.setdefault(decision.confidence, []).append(self.answering[row.id].measures[WRONG].value)
        rows, given, wrong, points = len(scored(self.rows, self.answering)), 0, 0.0, []
        for confidence in sorted(by_confidence, reverse=True):
            given += len(by_confidence[confidence])
            wrong += sum(by_confidence[confidence])
            points.append({"threshold": confidence, "coverage": given / rows, "error": wrong / given})
        stride = 1 + len(points) // _MOST_POINTS
        return points[::-stride][::-1]


def _change(lead: Estimate) -> str:
    return in_points(lead) if lead.value or lead.error else "changes no score"


def _percent(share: float) -> str:
    return f"{100 * share:g}%"


def _with_interval(error: Estimate) -> str:
    if error.interval is None:
        return f"{error.value:.0%} of its answers, too few for an interval"
    low, high = error.interval
    return f"{error.value:.0%} of its answers (95% interval {low:.0%} to {high:.0%})"
