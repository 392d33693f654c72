"""Runs strategies on rows, and stops a run whose first replies could never match the references."""

import logging
import math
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
"""At least so many rows run in lockstep, so that their calls fill a model's batches."""
_ROWS_PER_CONNECTION = 8
"""A hosted model gets so many rows at a time for each of its connections, so that none waits for work."""
FORM_ROWS = 6
"""The form of the replies is checked on so many rows."""
_BY_WORDS = ("accuracy", "macro_f1", "bleu1", "token_f1")
"""The metrics that compare words. Any other may take replies of any form."""
_EXACT = ("accuracy", "macro_f1")

Executor = Callable[[Sequence[Callable[[], Any]]], list[Any]]
"""Calls each of the functions, which can be pickled, and returns their results in order."""
K = TypeVar("K")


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
        """Returns the most calls that the strategies make together on one row."""
        return sum(self.task.most_calls(strategy.max_calls) for strategy in strategies)

    def with_second_model(self, model: Model) -> "Evaluator":
        """Adds an experience's own disambiguator. What the student was to rewrite stays with the student."""
        helpers = {role: one for role, one in self.helpers.items() if role != DISAMBIGUATOR}
        return replace(self, helpers=helpers | {SECOND_MODEL: model})

    async def attempt(self, strategy: Strategy, sample: Sample) -> Outcome:
        """Answers and measures one row. No row meets a part that has learned from its group."""
        dialogue = Dialogue(self.student, self.helpers)
        strategy = strategy.without(sample.group) if isinstance(strategy, Composed) else strategy
        try:
            prediction = await self.task.solve(sample, StrategySolver(strategy, dialogue))
        except CallFailed as error:
            return Outcome(steps=tuple(dialogue.steps), failure=error.failure)
        outcome = await measured(self.task, sample, prediction, self.helpers)
        return replace(
            outcome,
            steps=tuple(dialogue.steps),
            unparsed=outcome.unparsed or dialogue.unparsed,
            decision=dialogue.decision,
            lessons=tuple(dict.fromkeys(dialogue.lessons)),
            by_rule=tuple(dialogue.by_rule),
        )

    def score(self, strategies: Sequence[Strategy], samples: Sequence[Sample]) -> list[Outcomes]:
        """Returns each strategy's outcomes on the same rows."""
        return self.score_each([(strategy, samples) for strategy in strategies])

    def score_each(self, entries: Sequence[tuple[Strategy, Sequence[Sample]]]) -> list[Outcomes]:
        """Returns each strategy's outcomes on rows of its own."""
        return _score_jobs([_Job(self, strategy, rows) for strategy, rows in entries])


@dataclass(frozen=True, slots=True)
class _Job:
    evaluator: Evaluator
    strategy: Strategy
    rows: Sequence[Sample]


def _score_jobs(jobs: Sequence[_Job]) -> list[Outcomes]:
    """Returns each job's outcomes. The work is cut by image, so that all requests about one travel together."""
    if not jobs:
        return []
    samples = {row.id: row for job in jobs for row in job.rows}.values()
    ordered = sorted(samples, key=lambda sample: [image.digest for image in sample.images])
    info = jobs[0].evaluator.student.info()
    size = max(_SHARD_ROWS, _ROWS_PER_CONNECTION * info.concurrency, info.batch_size)
    found: list[Outcomes] = [{} for _ in jobs]
    for first in range(0, len(ordered), size):
        shard = {row.id for row in ordered[first : first + size]}
        due = [(number, row) for number, job in enumerate(jobs) for row in job.rows if row.id in shard]
        outcomes = run(gather(jobs[number].evaluator.attempt(jobs[number].strategy, row) for number, row in due))
        for (number, row), outcome in zip(due, outcomes, strict=True):
            found[number][row.id] = outcome
    return found


def score_within(
    entries: Mapping[K, tuple[Evaluator, Strategy]],
    samples: Sequence[Sample],
    calls_left: Callable[[], float] | None = None,
    judged: bool = False,
) -> tuple[dict[K, Outcomes], list[Sample]]:
    """Returns each entry's outcomes, and the rows that they are for: all, or under caps the whole groups that fit.

    Too many failed rows raise. Where a verdict or a regression gate is to follow, which counts an entry's failures
    against it, `judged` lets only an outage raise.
    """
    outcomes: dict[K, Outcomes] = {name: {} for name in entries}
    done: set[str] = set()
    groups = _in_fair_order(samples)
    worst = sum(evaluator.most_calls([strategy]) for evaluator, strategy in entries.values())
    while groups and entries:
        # What a call costs is not known at first, so under a cap a block is no larger than all before it.
        room = min(calls_left() / worst, len(done)) if calls_left else math.inf
        block = _take_groups(groups, room)
        try:
            found = _score_jobs([_Job(evaluator, strategy, block) for evaluator, strategy in entries.values()])
        except CapReached as error:
            if not done:
                raise UserError(f"No row could be scored: {error}") from None
            log.warning("Only %d of %d rows are scored: %s", len(done), len(samples), error)
            break
        done.update(row.id for row in block)
        for name, new in zip(entries, found, strict=True):
            outcomes[name] |= new
    for name, (evaluator, _) in entries.items():
        failures = [outcome.failure for outcome in outcomes[name].values() if outcome.failure]
        if judged:
            failures = [failure for failure in failures if failure.retryable]
        check_failures(failures, len(outcomes[name]), evaluator.max_failed_share)
    return outcomes, [sample for sample in samples if sample.id in done]


def _take_groups(groups: list[list[Sample]], room: float) -> list[Sample]:
    """Removes the first group, and as many more as fit into so many rows. Returns their rows."""
    block = groups.pop(0)
    while groups and len(block) + len(groups[0]) <= room:
        block += groups.pop(0)
    return block


def _in_fair_order(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Orders the groups so that any first few are a random sample with both kinds of row, whatever the file's order."""
    groups = sorted(by_group(samples).values(), key=lambda rows: digest(rows[0].group))
    vague = [rows for rows in groups if any(row.ambiguous for row in rows)]
    clear = [rows for rows in groups if not any(row.ambiguous for row in rows)]
    placed = [(number / len(kind), rows) for kind in (vague, clear) for number, rows in enumerate(kind)]
    return [rows for _, rows in sorted(placed, key=lambda pair: pair[0])]


@dataclass(frozen=True, slots=True)
class _Pair:
    """A reply, and the reference that it should match."""

    reply: str
    reference: str

    def as_example(self) -> str:
        return f"such as {self.reply!r:.120} against {self.reference!r:.60}"

    def wraps_the_reference(self) -> bool:
        if not self.reference:
            return False
        return has_phrase(" ".join(own_words(self.reply)), " ".join(own_words(self.reference)))


def check_form(evaluator: Evaluator, strategy: Strategy, rows: Sequence[Sample], stays: bool = False) -> None:
    """Raises if the replies to the first of the rows have a form that could never match the references.

    With `stays`, no other prompt will ask for a shorter answer than the user's.
    """
    task = evaluator.task
    if task.has_fields:  # naming them is the experience's job
        return
    metric = by_own_metric(task).metric
    if not (task.answers_in_text and metric in _BY_WORDS):
        return
    rows = rows[:FORM_ROWS]
    (outcomes,) = evaluator.score([strategy], rows)
    pairs = [_Pair(outcomes[row.id].prediction, task.reference(row)) for row in rows if outcomes[row.id].prediction]
    if not pairs:
        return
    if answer_field := getattr(task, "answer_field", None):
        _check_answer_field(answer_field, pairs)
        return
    _check_for_json(pairs)
    if stays and metric in _EXACT and not any(outcomes[row.id].score("accuracy") for row in rows):
        _check_for_wrapping(pairs)


def _field_names(pairs: Sequence[_Pair]) -> Counter[str]:
    """Counts the fields of the JSON replies. One that holds the right answer counts twice."""
    names = Counter(name for pair in pairs for name in fields_of(pair.reply))
    for pair in pairs:
        right = own_words(pair.reference)
        names.update(name for name, value in fields_of(pair.reply).items() if own_words(value) == right)
    return names


def _check_answer_field(name: str, pairs: Sequence[_Pair]) -> None:
    names = _field_names(pairs)
    if name not in names:
        has = f"They have: {', '.join(names)}." if names else f"They are not JSON, {pairs[0].as_example()}."
        raise UserError(f"None of the first {len(pairs)} replies has task.answer_field={name}. {has} Correct the key.")


def _check_for_json(pairs: Sequence[_Pair]) -> None:
    names = _field_names(pairs)
    if names and all(object_in(pair.reply) and not json_object(pair.reference) for pair in pairs):
        raise UserError(
            f"The replies are JSON and the references are not, {pairs[0].as_example()}, so every row would score 0. "
            f"Name the field that holds the answer: task.answer_field={names.most_common(1)[0][0]}. "
            f"They have: {', '.join(names)}."
        )


def _check_for_wrapping(pairs: Sequence[_Pair]) -> None:
    if sum(pair.wraps_the_reference() for pair in pairs) >= FORM_ROWS / 2:
        raise UserError(
            f"The replies hold the references among other words, {pairs[0].as_example()}, and accuracy finds no answer "
            "in them. Use metric=token_f1 or metric=judge, or allow shorter answers with prompt.short_frames=true."
        )
