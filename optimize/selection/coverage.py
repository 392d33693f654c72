"""What the rows say about an experience that declines: its error against its coverage, and where its gain is from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.results import Outcomes, described, score_predictions, scored
from evaluate.statistics import Estimate, estimate
from evaluate.tasks.protocol import Helpers, Task
from evaluate.tasks.rescoring import ANSWERED, WRONG
from optimize.selection.verdict import Verdict, lead_over
from optimize.selection.wording import in_points
from optimize.strategies.parts.declining import Decliner

_MOST_POINTS = 100


def coverage(
    decliner: Decliner, outcomes: dict[str, Outcomes], rows: Sequence[Sample], task: Task, helpers: Helpers
) -> tuple[Callable[[Verdict], Verdict], dict[str, Any]]:
    """What this adds to a verdict, and `abstention` for summary.json. A limit on the error must hold for a deployment.

    `outcomes` holds "selected", and any of "direct", "framed" and "incumbent", measured by a task `with_abstention`.
    """
    terms, ours, limit = decliner.terms, outcomes["selected"], decliner.terms.max_error
    held_back = {name: one.decision for name, one in ours.items() if one.decision and one.decision.status == "declined"}
    declined = [row for row in rows if row.id in held_back]
    answering = ours | score_predictions(task, declined, [held_back[row.id].guess for row in declined], helpers)
    errors = {name: _error(found, rows) for name, found in outcomes.items()}
    entries, said, error = dict[str, Any](), [], errors["selected"]
    for name, wrong in errors.items():
        share = len(_given(outcomes[name], rows)) / max(1, len(scored(rows, outcomes[name])))
        interval = list(wrong.interval) if wrong and wrong.interval else None
        entries[name] = {"coverage": share, "error": wrong.value if wrong else None, "ci": interval}
    for name, who in (("selected", "The experience"), ("direct", "Your prompt")):
        if wrong := errors.get(name):
            share = entries[name]["coverage"]
            said.append(f"{who} answers {share:.0%} of all rows, and is wrong on {_with_interval(wrong)}.")
        elif name in errors:
            said.append(f"{who} answers none of the rows.")
    unmet = _unmet(limit, decliner.within_limit, error) if limit else ""
    if limit and error and not unmet:
        test = "These rows confirm that" if error.is_below(limit) else "These rows neither confirm nor refute that"
        said.append(f"The threshold was set for an error under {100 * limit:g}%, with 95% confidence. {test}.")
    if gains := _gains(outcomes, answering, target_rows(rows), task.metric):
        parts = (f"{k} {in_points(one) if one.value or one.error else 'changes no score'}" for k, one in gains.items())
        said.append(f"The gain has {len(gains)} parts: {'; '.join(parts)}.")
    if credit := 100 * terms.credit:
        said.append(f"Scores are utility: a right answer earns 100, a wrong one 0, and declining {credit:.0f}.")

    def amend(verdict: Verdict) -> Verdict:
        verdict = replace(verdict, caveats=(*said, *verdict.caveats), unmet_limit=unmet)
        if limit and decliner.threshold:
            return replace(verdict, frame_falls_short="is not shown to keep to your limit on the error")
        return verdict

    return amend, terms.model_dump() | {
        "threshold": decliner.threshold,
        "within_limit": decliner.within_limit if limit else None,
        "entries": entries,
        "gains": {name: described(lead) for name, lead in gains.items()},
        "curve": _curve(ours, answering, rows),
    }


def _unmet(limit: float, was_shown: bool, error: Estimate | None) -> str:
    if not was_shown:
        return f"An error of at most {100 * limit:g}% is out of reach: no threshold is shown to keep to it."
    if error and error.is_above(limit):
        return f"The limit of {100 * limit:g}% on the error does not hold on these rows: {_with_interval(error)}."
    return "" if error else "The experience answers none of these rows."


def _given(outcomes: Outcomes, rows: Sequence[Sample]) -> list[Sample]:
    return [row for row in scored(rows, outcomes) if outcomes[row.id].measures[ANSWERED].value]


def _error(outcomes: Outcomes, rows: Sequence[Sample]) -> Estimate | None:
    wrong = {row.id: outcomes[row.id].measures[WRONG] for row in _given(outcomes, rows)}
    return estimate(list(wrong.values()), [row.group for row in rows if row.id in wrong]) if wrong else None


def _gains(outcomes: dict[str, Outcomes], answering: Outcomes, rows: list[Sample], metric: str) -> dict[str, Estimate]:
    """They add up to the lead over the user's prompt. `answering` are the outcomes had nothing been held back."""
    if not {"direct", "framed"} <= outcomes.keys():
        return {}
    steps = pairwise([outcomes["direct"], outcomes["framed"], answering, outcomes["selected"]])
    pairs = zip(("the frame", "disambiguation", "declining"), steps, strict=True)
    return {name: lead for name, (before, after) in pairs if (lead := lead_over(after, before, rows, metric))}


def _curve(ours: Outcomes, answering: Outcomes, rows: Sequence[Sample]) -> list[dict[str, float]]:
    """For each threshold on the confidence, from the strictest."""
    decisions = [(ours[row.id].decision, answering[row.id].measures[WRONG].value) for row in _given(answering, rows)]
    rated = [(one.confidence, wrong) for one, wrong in decisions if one and one.confidence is not None]
    total, wrong_so_far, points = len(scored(rows, answering)), 0.0, {}
    for given, (confidence, wrong) in enumerate(sorted(rated, reverse=True), 1):
        wrong_so_far += wrong
        points[confidence] = {"threshold": confidence, "coverage": given / total, "error": wrong_so_far / given}
    return list(points.values())[:: -1 - len(points) // _MOST_POINTS][::-1]


def _with_interval(error: Estimate) -> str:
    if error.interval is None:
        return f"{error.value:.0%} of its answers, too few for an interval"
    return f"{error.value:.0%} of its answers (95% interval {error.interval[0]:.0%} to {error.interval[1]:.0%})"
