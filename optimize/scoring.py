"""Runs strategies on rows, and stops a run whose first replies could never match the references."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from evaluate.data.sample import Sample, by_group
from evaluate.errors import CapReached, UserError
from evaluate.files import digest
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.models.protocol import Model
from evaluate.replies import fields_of, json_object, object_in
from evaluate.results import Outcome, Outcomes, check_failures, measured
from evaluate.tasks.protocol import Helpers, Task
from evaluate.tasks.rescoring import by_own_metric
from evaluate.tasks.vqa.metrics import own_words
from evaluate.words import has_phrase
from optimize.strategies.composed import Composed
from optimize.strategies.direct import StrategySolver
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Dialogue, Strategy

log = logging.getLogger(__name__)
_SHARD_ROWS = 96


Executor = Callable[[Sequence[Callable[[], Any]]], list[Any]]
"""Calls each of the functions, which can be pickled, and returns their results in order."""
FORM_ROWS = 6
K = TypeVar("K")
_BY_WORDS = ("accuracy", "macro_f1", "bleu1", "token_f1")


def in_turn(jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    return [job() for job in jobs]


@dataclass(frozen=True, slots=True)
class Evaluator:
    """A task, the models that work on it, and where the teacher's rounds run."""

    task: Task
    student: Model
    helpers: Helpers = field(default_factory=dict)
    executor: Executor = in_turn
    max_failed_share: float = 0.1

    def most_calls(self, strategies: Sequence[Strategy]) -> int:
        """For one row."""
        return sum(self.task.most_calls(strategy.max_calls) for strategy in strategies)

    def with_second_model(self, model: Model) -> "Evaluator":
        """For an experience's own disambiguator. What the student was to rewrite stays with the student."""
        helpers = {role: one for role, one in self.helpers.items() if role != DISAMBIGUATOR}
        return replace(self, helpers=helpers | {SECOND_MODEL: model})

    async def attempt(self, strategy: Strategy, sample: Sample) -> Outcome:
        """No row meets a part that has learned from its group."""
        dialogue = Dialogue(self.student, self.helpers)
        strategy = strategy.without(sample.group) if isinstance(strategy, Composed) else strategy
        try:
            prediction = await self.task.solve(sample, StrategySolver(strategy, dialogue))
        except CallFailed as error:
            return Outcome(steps=tuple(dialogue.steps), failure=error.failure)
        outcome = await measured(self.task, sample, prediction, self.helpers)
        unparsed = outcome.unparsed or dialogue.unparsed
        outcome = replace(outcome, steps=tuple(dialogue.steps), unparsed=unparsed, decision=dialogue.decision)
        return replace(outcome, lessons=tuple(dict.fromkeys(dialogue.lessons)), by_rule=tuple(dialogue.by_rule))

    def score(self, strategies: Sequence[Strategy], samples: Sequence[Sample]) -> list[Outcomes]:
        """Each strategy's outcomes, on the same rows."""
        return self.score_each([(strategy, samples) for strategy in strategies])

    def score_each(self, entries: Sequence[tuple[Strategy, Sequence[Sample]]]) -> list[Outcomes]:
        """Each on rows of its own."""
        return _score_each([(self, strategy, rows) for strategy, rows in entries])


def _score_each(entries: Sequence[tuple[Evaluator, Strategy, Sequence[Sample]]]) -> list[Outcomes]:
    """The work is cut by image, so that all requests about one travel together."""
    samples = {sample.id: sample for *_, rows in entries for sample in rows}.values()
    ordered = sorted(samples, key=lambda sample: [image.digest for image in sample.images])
    infos = [evaluator.student.info() for evaluator, *_ in entries[:1]]
    size = max([_SHARD_ROWS, *(max(8 * info.concurrency, info.batch_size) for info in infos)])
    found: list[Outcomes] = [{} for _ in entries]
    for first in range(0, len(ordered), size):
        shard = {row.id for row in ordered[first : first + size]}
        due = [(at, row) for at, (*_, rows) in enumerate(entries) for row in rows if row.id in shard]
        outcomes = run(gather(entries[at][0].attempt(entries[at][1], row) for at, row in due))
        for (at, row), outcome in zip(due, outcomes, strict=True):
            found[at][row.id] = outcome
    return found


def score_within(
    entries: Mapping[K, tuple[Evaluator, Strategy]],
    samples: Sequence[Sample],
    calls_left: Callable[[], float] | None = None,
    judged: bool = False,
) -> tuple[dict[K, Outcomes], list[Sample]]:
    """Each entry's outcomes, and the rows that they are for: all, or under caps the whole groups that fit.

    Too many failed rows raise. Where a verdict or a regression gate is to follow, which counts an entry's failures
    against it, `judged` lets only an outage raise.
    """
    outcomes: list[Outcomes] = [{} for _ in entries]
    groups, worst = _in_fair_order(samples), sum(evaluator.most_calls([one]) for evaluator, one in entries.values())
    while groups and entries:
        block, room = groups.pop(0), calls_left() if calls_left else None
        # What a call costs is not known at first, so the blocks start small.
        while groups and (room is None or len(block) + len(groups[0]) <= min(room / worst, len(outcomes[0]))):
            block += groups.pop(0)
        try:
            found = _score_each([(evaluator, strategy, block) for evaluator, strategy in entries.values()])
        except CapReached as error:
            if not outcomes[0]:
                raise UserError(f"No row could be scored: {error}") from None
            log.warning("Only %d of %d rows are scored: %s", len(outcomes[0]), len(samples), error)
            break
        outcomes = [known | new for known, new in zip(outcomes, found, strict=True)]
    for (evaluator, _), one in zip(entries.values(), outcomes, strict=True):
        failures = [o.failure for o in one.values() if o.failure and (o.failure.retryable or not judged)]
        check_failures(failures, len(one), evaluator.max_failed_share)
    return dict(zip(entries, outcomes, strict=True)), [sample for sample in samples if sample.id in outcomes[0]]


def _in_fair_order(samples: Sequence[Sample]) -> list[list[Sample]]:
    """The groups, so that any first few are a random sample with both kinds of row, however the file is sorted."""
    groups = sorted(by_group(samples).values(), key=lambda rows: digest(rows[0].group))
    vague = [rows for rows in groups if any(row.ambiguous for row in rows)]
    clear = [rows for rows in groups if not any(row.ambiguous for row in rows)]
    placed = [(number / len(kind), rows) for kind in (vague, clear) for number, rows in enumerate(kind)]
    return [rows for _, rows in sorted(placed, key=lambda pair: pair[0])]


def check_form(evaluator: Evaluator, strategy: Strategy, rows: Sequence[Sample], stays: bool = False) -> None:
    """On the first of the rows. With `stays`, no other prompt will ask for a shorter answer than the user's."""
    task, rows = evaluator.task, rows[:FORM_ROWS]
    if task.has_fields:  # naming them is the experience's job
        return
    if not (task.answers_in_text and by_own_metric(task).metric in _BY_WORDS):  # other metrics may take any form
        return
    (outcomes,) = evaluator.score([strategy], rows)
    pairs = [(outcomes[row.id].prediction, task.reference(row)) for row in rows]
    if not (pairs := [(reply, reference) for reply, reference in pairs if reply]):
        return
    field, (reply, reference) = getattr(task, "answer_field", None), pairs[0]
    example = f"such as {reply!r:.120} against {reference!r:.60}"
    names = Counter(name for reply, _ in pairs for name in fields_of(reply))
    for reply, right in pairs:
        names.update(name for name, value in fields_of(reply).items() if own_words(value) == own_words(right))
    if field and field not in names:
        has = f"They have: {', '.join(names)}." if names else f"They are not JSON, {example}."
        raise UserError(f"None of the first {len(pairs)} replies has task.answer_field={field}. {has} Correct the key.")
    if field:
        return
    if names and all(object_in(reply) and not json_object(reference) for reply, reference in pairs):
        raise UserError(
            f"The replies are JSON and the references are not, {example}, so every row would score 0. Name the "
            f"field that holds the answer: task.answer_field={names.most_common(1)[0][0]}. "
            f"They have: {', '.join(names)}."
        )
    wrapped = sum(has_phrase(*(" ".join(own_words(one)) for one in pair)) for pair in pairs if pair[1])
    is_exact = by_own_metric(task).metric in ("accuracy", "macro_f1")
    if stays and is_exact and 2 * wrapped >= FORM_ROWS and not any(outcomes[row.id].score("accuracy") for row in rows):
        raise UserError(
            f"The replies hold the references among other words, {example}, and accuracy finds no answer in them. "
            "Use metric=token_f1 or metric=judge, or allow shorter answers with prompt.short_frames=true."
        )
