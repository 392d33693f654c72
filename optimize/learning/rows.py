"""The rows to learn from: references for a log that has none, and those that a continued run tests and revisits."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle

from evaluate.data.chats import CORRECTION, understood, with_corrections
from evaluate.data.sample import Sample, shuffled_groups
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.replies import declines
from evaluate.results import check_failures
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import own_words
from optimize.learning.protocol import Hyperparameters
from optimize.scoring import Evaluator
from optimize.strategies.direct import Direct
from optimize.strategies.parts.lessons import Lesson, Lessons

log = logging.getLogger(__name__)
_ROWS_PER_LESSON, _SAMPLED = 8, 0.125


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
            labelled.append(replace(row, target=(likeliest[0][0].rstrip("."),)))
    return labelled


def hashes_of(row: Sample) -> list[str]:
    """By which an experience knows a row again: its images, or without any, its instruction."""
    return [image.digest for image in row.all_images] or [digest(row.instruction)]


def with_unseen_test(
    rows: Sequence[Sample], learned_from: Collection[str], fixed: Collection[str], seed: int
) -> list[Sample]:
    """Added rows change the deal. A test group that was learned from trades places with one that was not.

    The `fixed` groups have a split of the user's own, and are never moved into test.
    """
    known = set(learned_from)
    seen = {row.group for row in rows if not known.isdisjoint(hashes_of(row))}
    groups = shuffled_groups(rows, seed)
    tested = {row.group for row in rows if row.split == "test"}
    leaving = [group[0].group for group in groups if group[0].group in seen & tested]
    spare = [group[0] for group in groups if group[0].group not in {*seen, *tested, *fixed}]
    moves = dict(zip(leaving, cycle(("train", "train", "validation")), strict=False))
    for group, other in zip(leaving, spare, strict=False):
        moves |= {group: other.split, other.group: "test"}
    if overruled := set(leaving) & set(fixed):
        log.warning("%d photos or groups leave your test split, since start learned from them.", len(overruled))
    moved = [replace(row, split=moves.get(row.group, row.split)) for row in rows]
    if not any(row.split == "test" for row in moved):
        raise UserError("start has learned from all of these photos, so none can test it. Add rows about new photos.")
    return moved


def rows_to_revisit(
    rows: Sequence[Sample], known: Collection[str], old: Lessons, given: Sequence[Lesson]
) -> list[Sample]:
    """All new rows. Of the known ones: a few for each old lesson, the vague ones that none explains, those that the
    `given` lessons are about, and a sample of the rest."""
    kept, counts = [], Counter[str]()
    for row in sorted(rows, key=lambda row: (row.id in known, digest(row.group))):
        matched = [lesson.id for lesson in old.matching(row.instruction) if lesson.when]
        counts.update(matched)
        is_open = row.ambiguous and not matched and any(lesson.when for lesson in old.lessons)
        is_evidence = any(counts[name] <= _ROWS_PER_LESSON for name in matched)
        is_sampled = not matched and int(digest(row.group)[:2], 16) < 256 * _SAMPLED
        is_given = any(lesson.phrase_in(row.instruction) for lesson in given)
        if row.id not in known or is_open or is_evidence or is_sampled or is_given:
            kept.append(row)
    return kept
