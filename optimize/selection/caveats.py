"""What a verdict has to say about where its references come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.corrections import authors
from evaluate.data.sample import Sample
from optimize.selection.verdict import Verdict
from optimize.strategies.parts.lessons import Lesson

_ENOUGH_RATINGS = 10
"""Fewer ratings cannot show a judge to be unreliable."""
_LEAST_KAPPA = 0.2
"""Below this, agreement is commonly called slight."""
_LEAST_AGREEMENT = 0.6
"""This takes the place of kappa, which is 0 wherever all ratings are alike."""


def about_agreement(agreed: int, tested: int) -> str:
    return (
        f"{agreed} of {tested} test rows have no reference, and are scored by agreement with the student's own answer "
        "to the request as the user corrected or accepted it. That measures whether it understands at once, not "
        "whether it is right."
    )


def about_authors(lessons: Sequence[Lesson], rows: Sequence[Sample]) -> list[str]:
    if authors(rows) or not any(lesson.is_from_a_log for lesson in lessons):
        return []
    return [
        "The log does not tell several users apart, so a lesson may rest on one person's corrections or comments. "
        "Read the lessons, or add the column user."
    ]


def as_judged(verdict: Verdict, agreement: Mapping[str, Any]) -> Verdict:
    """Amends a verdict that a judge measured. Nothing is deployed if the judge disagrees with the ratings."""
    said = (
        "A judge measured this. On the vague rows, which are those with a comment, it says whether the new reply meets "
        "the comment. On the general rows it says whether the reply is as good as the one that was rated good."
    )
    rows = agreement["rows"]
    if not rows:
        return replace(verdict, caveats=(f"{said} No logged reply could check the judge.", *verdict.caveats))
    said += f" It agrees with the ratings on {agreement['agreement']:.0%} of {rows} logged replies"
    has_both_ratings = 0 < agreement["good"] < rows
    if has_both_ratings:
        said += f" (Cohen's kappa {agreement['kappa']:.2f})"
        is_reliable = agreement["kappa"] >= _LEAST_KAPPA
    else:
        is_reliable = agreement["agreement"] >= _LEAST_AGREEMENT
    verdict = replace(verdict, caveats=(f"{said}.", *verdict.caveats))
    if rows < _ENOUGH_RATINGS or is_reliable:
        return verdict
    why = f"the judge agrees with the ratings on only {agreement['agreement']:.0%} of {rows} logged replies."
    return verdict.without_claims("judge unreliable", why)
