"""Finds the references that are worth a second look: the student is sure of another answer."""

import math
from collections.abc import Sequence
from typing import Any

from evaluate.data.corrections import FROM_A_LOG
from evaluate.mistakes import NO_ANSWER, Graded, by_kind, graded, kinds_by_row, labels_of
from evaluate.results import Outcome
from evaluate.tasks.vqa.metrics import label_of
from optimize.selection.leaderboard import Candidate, Leaderboard

_SURE = 0.9
_MOSTLY_RIGHT = 0.7
"""An answer that is right less often than this is the student's own habit, and casts no doubt on a reference."""


def doubtful_references(leaderboard: Leaderboard, candidate: Candidate) -> list[dict[str, Any]]:
    """Rows of train and validation, the surest first. Each was answered without learning from its own photo."""
    task = leaderboard.evaluator.task
    if not task.answers_in_text:
        return []
    rows = [row for row in leaderboard.rows if task.reference(row) and FROM_A_LOG not in row.extra]
    outcomes = leaderboard.outcomes[candidate]
    found = []
    for of_one_kind in by_kind(graded(task, rows, outcomes, kinds_by_row(task, rows))).values():
        for answer in _unusual_mistakes(of_one_kind):
            probability = _probability(outcomes[answer.row.id], answer.row.field)
            if _is_repeated(answer, leaderboard, candidate) if probability is None else probability >= _SURE:
                found.append(_line(answer, probability))
    return sorted(found, key=lambda line: -(line["probability"] or 0))


def _unusual_mistakes(answers: Sequence[Graded]) -> list[Graded]:
    """Where there are labels, what counts is how often the student is right when it gives that label."""
    has_labels = bool(labels_of(answers))
    alike: dict[str, list[Graded]] = {}
    for answer in answers:
        alike.setdefault(label_of(answer.said) if has_labels else "", []).append(answer)
    unusual = []
    for found in alike.values():
        wrong = [answer for answer in found if answer.is_wrong]
        if 1 - len(wrong) / len(found) >= _MOSTLY_RIGHT:
            unusual += [answer for answer in wrong if answer.said != NO_ANSWER]
    return unusual


def _probability(outcome: Outcome, field: str) -> float | None:
    if outcome.decision:
        return outcome.decision.by_field.get(field.rpartition(".")[2], outcome.decision.probability)
    logprob = outcome.steps[-1].logprob if outcome.steps else None
    return None if logprob is None else math.exp(logprob)


def _is_repeated(answer: Graded, leaderboard: Leaderboard, candidate: Candidate) -> bool:
    """A student without probabilities counts as sure unless some other prompt has got the reference out of it."""
    others = [found for one, found in leaderboard.outcomes.items() if one is not candidate and answer.row.id in found]
    task = leaderboard.evaluator.task
    return all(one.is_wrong for found in others for one in graded(task, [answer.row], found, {}))


def _line(answer: Graded, probability: float | None) -> dict[str, Any]:
    row = answer.row
    return {
        "id": row.id.removesuffix(f"/{row.field}"),
        "image": " ".join(image.name for image in row.images),
        "instruction": row.instruction,
        "reference": answer.wanted,
        "model's answer": answer.said,
        "probability": None if probability is None else round(probability, 3),
    }
