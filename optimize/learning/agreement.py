"""References for a log that has none: the student's own answer to each request in its corrected words."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evaluate.data.corrections import CORRECTION, understood, with_corrections
from evaluate.data.sample import Sample
from evaluate.declining import declines
from evaluate.results import check_failures
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import own_words
from optimize.learning.protocol import Hyperparameters
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct


def with_corrected_requests(task: Task, rows: list[Sample]) -> tuple[list[Sample], frozenset[str]]:
    """The rows with the requests that users corrected, and the ids of those that are to be scored by agreement."""
    if not task.answers_in_text:
        return rows, frozenset()
    has_scores = any(map(task.can_score, rows))
    rows = with_corrections(rows, vague=not has_scores or any(row.ambiguous for row in rows))
    unlabelled = [row for row in rows if CORRECTION in row.extra and not task.can_score(row)]
    plain = [] if has_scores else understood(rows)
    return rows + plain, frozenset(row.id for row in (*unlabelled, *plain))


def labelling_calls(params: Hyperparameters, rows: Sequence[Sample]) -> int:
    return (1 + len(params.frames)) * len({(row.images, row.clear or row.instruction, row.history) for row in rows})


def labelled_by_agreement(evaluator: Evaluator, params: Hyperparameters, rows: Sequence[Sample]) -> list[Sample]:
    """The answer is the one that the frames agree on, since one frame's own would make that frame the best.

    A row is left out if the student gives it no answer.
    """
    templates = (params.prompt.template, *params.frames)
    prompts = [Direct(prompt=params.prompt.model_copy(update={"template": template})) for template in templates]
    found = evaluator.score(prompts, [replace(row, instruction=row.clear or row.instruction) for row in rows])
    check_failures([one.failure for one in found[0].values() if one.failure], len(rows), evaluator.max_failed_share)
    labelled = []
    for row in rows:
        votes: dict[tuple[str, ...], list[tuple[str, float]]] = {}
        for outcome in (outcomes[row.id] for outcomes in found):
            answer = evaluator.task.answer_in(outcome.prediction or "")
            if answer and not declines(answer):
                votes.setdefault(own_words(answer), []).append((answer, math.exp(outcome.steps[-1].logprob or 0)))
        if votes:
            likeliest = max(votes.values(), key=lambda alike: sum(probability for _, probability in alike))
            labelled.append(replace(row, target=(likeliest[0][0].rstrip("."),)))
    return labelled
