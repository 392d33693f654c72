"""Deals a run's rows into train, validation and test, with a row for each request that a user corrected."""

from dataclasses import dataclass

from evaluate.data.corrections import Corrections
from evaluate.data.dataset import Dataset
from evaluate.data.sample import Sample, with_training_rows
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.learning.logs import with_corrected_requests, without_surplus
from optimize.learning.rows import with_unseen_test
from pipelines.config.settings import RunSettings


@dataclass(frozen=True, slots=True)
class DealtRows:
    rows: list[Sample]
    by_agreement: frozenset[str]
    """The ids of the rows that are scored by agreement with the student's answer to the corrected request."""


def deal_rows(
    settings: RunSettings, task: Task, data: Dataset, corrections: Corrections, start: Experience | None
) -> DealtRows:
    """Rows that `start` has learned from are kept out of the test split, where the data leaves their split open."""
    rows, by_agreement = with_corrected_requests(task, data.samples, corrections)
    rows = with_training_rows(rows, settings.seed)
    if start:
        with_given_split = {row.group for row in data.samples if data.as_read[row.id].split}
        rows = with_unseen_test(rows, start.source.learned_from, with_given_split, settings.seed)
    rows = without_surplus(rows, by_agreement, settings.budget.student_calls)
    return DealtRows(rows, by_agreement.intersection(row.id for row in rows))
