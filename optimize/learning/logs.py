"""Rows from a log that has no references: those that users corrected, labelled by the student's own answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from evaluate.data.corrections import (
    CORRECTION,
    FROM_A_LOG,
    Corrections,
    Turns,
    exchanges,
    understood,
    with_corrections,
    without_echo,
)
from evaluate.data.sample import Sample
from evaluate.declining import declines
from evaluate.files import digest
from evaluate.results import check_failures
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import own_words
from optimize.learning.protocol import Hyperparameters, first_part
from optimize.learning.stages import MOST_ROWS
from optimize.lessons.finding.logs import TURNS_A_CALL
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct

_MOST_READING_CALLS = 160
"""The teacher reads so many batches at most, which is more turns than learning can use. A rule reads the others."""
_MOST_TEST_ROWS = 400
"""So many prove a gain of about 5 points."""
_CALLS_A_ROW = 12
"""About what it takes to label a row, and then to learn from it or to test on it."""


def turns_to_read(rows: Sequence[Sample], teacher_calls: int | None) -> list[Turns]:
    """For the teacher, which may spend half of its budget on them. It sees none of a private row."""
    in_order = sorted(rows, key=lambda row: digest(row.group))
    private = {exchange.turns for exchange in exchanges([row for row in rows if row.private])}
    all_turns = dict.fromkeys(exchange.turns for exchange in exchanges(in_order) if exchange.turns not in private)
    calls = _MOST_READING_CALLS if teacher_calls is None else min(_MOST_READING_CALLS, teacher_calls // 2)
    return list(all_turns)[: calls * TURNS_A_CALL]


def with_corrected_requests(
    task: Task, rows: list[Sample], found: Corrections | None = None
) -> tuple[list[Sample], frozenset[str]]:
    """The rows with the requests that users corrected, and the ids of those that are to be scored by agreement."""
    if task.has_fields or not task.answers_in_text:
        return rows, frozenset()
    has_scores = any(map(task.can_score, rows))
    rows = with_corrections(rows, not has_scores or any(row.ambiguous for row in rows), found)
    unlabelled = [row for row in rows if CORRECTION in row.extra and not task.can_score(row)]
    plain = [] if has_scores else understood(rows)
    return rows + plain, frozenset(row.id for row in (*unlabelled, *plain))


def without_surplus(rows: Sequence[Sample], by_agreement: Collection[str], student_calls: int | None) -> list[Sample]:
    """Labelling takes calls, so of a long log's rows only as many stay as will be used. They are a fair sample."""
    from_the_log = [row for row in rows if row.id in by_agreement or FROM_A_LOG in row.extra]
    from_the_log.sort(key=lambda row: digest(row.group))
    most = MOST_ROWS + _MOST_TEST_ROWS
    share = min(1.0, student_calls / _CALLS_A_ROW / most) if student_calls else 1.0
    learning = first_part([row for row in from_the_log if row.split != "test"], math.ceil(share * MOST_ROWS))
    test = first_part([row for row in from_the_log if row.split == "test"], math.ceil(share * _MOST_TEST_ROWS))
    surplus = {row.id for row in from_the_log} - {row.id for row in (*learning, *test)}
    return [row for row in rows if row.id not in surplus]


def labelling_calls(params: Hyperparameters, rows: Sequence[Sample]) -> int:
    return (1 + len(params.frames)) * len({(row.images, row.clear or row.instruction, row.history) for row in rows})


def labelled_by_agreement(evaluator: Evaluator, params: Hyperparameters, rows: Sequence[Sample]) -> list[Sample]:
    """The answer is the one that the frames agree on, since one frame's own would make that frame the best.

    A row is left out if the student gives it no answer, or only repeats one that the user's question dictates.
    """
    templates = (params.prompt.template, *params.frames)
    prompts = [Direct(prompt=params.prompt.changed(template=template)) for template in templates]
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
            reference = likeliest[0][0].rstrip(".")
            labelled.append(without_echo(replace(row, target=(reference,), extra={**row.extra, FROM_A_LOG: True})))
    return [row for row in labelled if row]
