"""What the rows say about an experience that declines: its error against its coverage, and where its gain is from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.results import Outcomes, described, score_predictions, scored
from evaluate.statistics import Estimate, estimate
from evaluate.tasks.protocol import Helpers, Task
from evaluate.tasks.rescoring import ANSWERED, WRONG
from optimize.selection.evidence import lead_over
from optimize.selection.verdict import Verdict
from optimize.selection.wording import in_points
from optimize.strategies.parts.declining import Decliner

_MOST_POINTS = 100
"""The curve in summary.json is thinned to about so many points."""


@dataclass(frozen=True, slots=True)
class Coverage:
    """How many of the rows one entry answers, and how often those answers are wrong."""

    share: float
    error: Estimate | None
    """It is None where no row is answered."""

    @classmethod
    def of(cls, outcomes: Outcomes, rows: Sequence[Sample]) -> "Coverage":
        given = _given(outcomes, rows)
        if not given:
            return cls(0.0, None)
        wrong = [outcomes[row.id].measures[WRONG] for row in given]
        return cls(len(given) / len(scored(rows, outcomes)), estimate(wrong, [row.group for row in given]))

    def in_words(self, who: str) -> str:
        if not self.error:
            return f"{who} answers none of the rows."
        return f"{who} answers {self.share:.0%} of all rows, and is wrong on {_with_interval(self.error)}."

    def as_json(self) -> dict[str, Any]:
        if not self.error:
            return {"coverage": self.share, "error": None, "ci": None}
        interval = self.error.interval
        return {"coverage": self.share, "error": self.error.value, "ci": list(interval) if interval else None}


def coverage(
    decliner: Decliner, outcomes: dict[str, Outcomes], rows: Sequence[Sample], task: Task, helpers: Helpers
) -> tuple[Callable[[Verdict], Verdict], dict[str, Any]]:
    """Returns a function that amends a verdict, and `abstention` for summary.json.

    A limit on the error must hold for a deployment. `outcomes` holds "selected", and any of "direct", "framed" and
    "incumbent", measured by a task `with_abstention`.
    """
    limit = decliner.terms.max_error
    answering = _had_it_answered(outcomes["selected"], rows, task, helpers)
    entries = {name: Coverage.of(found, rows) for name, found in outcomes.items()}
    gains = _gains(outcomes, answering, target_rows(rows), task.metric)
    unmet = _unmet(decliner, entries["selected"].error)
    said = _sentences(decliner, entries, gains)

    def amend(verdict: Verdict) -> Verdict:
        verdict = replace(verdict, caveats=(*said, *verdict.caveats), unmet_limit=unmet)
        if limit and decliner.threshold:
            return replace(verdict, frame_falls_short="is not shown to keep to your limit on the error")
        return verdict

    abstention = {
        **decliner.terms.model_dump(),
        "threshold": decliner.threshold,
        "within_limit": decliner.within_limit if limit else None,
        "entries": {name: entry.as_json() for name, entry in entries.items()},
        "gains": {name: described(lead) for name, lead in gains.items()},
        "curve": _curve(outcomes["selected"], answering, rows),
    }
    return amend, abstention


def _had_it_answered(ours: Outcomes, rows: Sequence[Sample], task: Task, helpers: Helpers) -> Outcomes:
    """Returns the outcomes as they would be had no answer been held back."""
    guesses = {}
    for name, outcome in ours.items():
        if outcome.decision and outcome.decision.status == "declined":
            guesses[name] = outcome.decision.guess
    declined = [row for row in rows if row.id in guesses]
    return ours | score_predictions(task, declined, [guesses[row.id] for row in declined], helpers)


def _sentences(decliner: Decliner, entries: dict[str, Coverage], gains: dict[str, Estimate]) -> list[str]:
    said = [entries["selected"].in_words("The experience")]
    if "direct" in entries:
        said.append(entries["direct"].in_words("Your prompt"))
    limit = decliner.terms.max_error
    error = entries["selected"].error
    if limit and error and not _unmet(decliner, error):
        test = "These rows confirm that" if error.is_below(limit) else "These rows neither confirm nor refute that"
        said.append(f"The threshold was set for an error under {100 * limit:g}%, with 95% confidence. {test}.")
    if gains:
        parts = []
        for name, lead in gains.items():
            effect = in_points(lead) if lead.value or lead.error else "changes no score"
            parts.append(f"{name} {effect}")
        said.append(f"The gain has {len(gains)} parts: {'; '.join(parts)}.")
    if credit := 100 * decliner.terms.credit:
        said.append(f"Scores are utility: a right answer earns 100, a wrong one 0, and declining {credit:.0f}.")
    return said


def _unmet(decliner: Decliner, error: Estimate | None) -> str:
    """Says why the user's limit on the error is not met. It is "" where it is met, or there is none."""
    limit = decliner.terms.max_error
    if not limit:
        return ""
    if not decliner.within_limit:
        return f"An error of at most {100 * limit:g}% is out of reach: no threshold is shown to keep to it."
    if not error:
        return "The experience answers none of these rows."
    if error.is_above(limit):
        return f"The limit of {100 * limit:g}% on the error does not hold on these rows: {_with_interval(error)}."
    return ""


def _given(outcomes: Outcomes, rows: Sequence[Sample]) -> list[Sample]:
    return [row for row in scored(rows, outcomes) if outcomes[row.id].measures[ANSWERED].value]


def _gains(outcomes: dict[str, Outcomes], answering: Outcomes, rows: list[Sample], metric: str) -> dict[str, Estimate]:
    """Splits the lead over the user's prompt into parts that add up to it."""
    if "direct" not in outcomes or "framed" not in outcomes:
        return {}
    leads = {
        "the frame": lead_over(outcomes["framed"], outcomes["direct"], rows, metric),
        "disambiguation": lead_over(answering, outcomes["framed"], rows, metric),
        "declining": lead_over(outcomes["selected"], answering, rows, metric),
    }
    return {name: lead for name, lead in leads.items() if lead}


def _curve(ours: Outcomes, answering: Outcomes, rows: Sequence[Sample]) -> list[dict[str, float]]:
    """Lists the coverage and the error at each threshold on the confidence, from the strictest."""
    rated = []
    for row in _given(answering, rows):
        decision = ours[row.id].decision
        if decision and decision.confidence is not None:
            rated.append((decision.confidence, answering[row.id].measures[WRONG].value))
    total = len(scored(rows, answering))
    wrong_so_far = 0.0
    points = {}
    for given, (confidence, wrong) in enumerate(sorted(rated, reverse=True), 1):
        wrong_so_far += wrong
        points[confidence] = {"threshold": confidence, "coverage": given / total, "error": wrong_so_far / given}
    # Thinning starts at the laxest threshold, so that the point of full coverage stays.
    laxest_first = list(reversed(points.values()))
    stride = 1 + len(points) // _MOST_POINTS
    return list(reversed(laxest_first[::stride]))


def _with_interval(error: Estimate) -> str:
    if error.interval is None:
        return f"{error.value:.0%} of its answers, too few for an interval"
    return f"{error.value:.0%} of its answers (95% interval {error.interval[0]:.0%} to {error.interval[1]:.0%})"
