"""How a candidate's failed calls count in selection."""

from collections.abc import Collection, Sequence

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes

# Among the first rows, one refused photo is a large share that says little about the rest.
_ROWS_FOR_A_SHARE = 100
_SEVERAL_PHOTOS = 3


def own_failures_as_wrong(outcomes: Outcomes, all_outcomes: Collection[Outcomes]) -> Outcomes:
    """Returns a wrong answer for each row that fails for good, although another candidate answers it."""
    wrong = {}
    for name, outcome in outcomes.items():
        if not outcome.failure or outcome.failure.retryable:
            continue
        answers = (others[name].measures for others in all_outcomes if name in others)
        if answer := next(filter(None, answers), None):
            zeros = {metric: measure.as_wrong() for metric, measure in answer.items()}
            wrong[name] = Outcome(measures=zeros, steps=outcome.steps)
    return wrong


def too_many(failed_ids: Collection[str], rows_scored: int, rows: Sequence[Sample], max_share: float) -> bool:
    """Whether the failures pass that share of all the `rows`, or are bound to."""
    if len(failed_ids) > max_share * max(rows_scored, len(rows)):
        return True
    photos = {row.group for row in rows if row.id in failed_ids}
    return len(photos) >= _SEVERAL_PHOTOS and len(failed_ids) > max_share * max(rows_scored, _ROWS_FOR_A_SHARE)
