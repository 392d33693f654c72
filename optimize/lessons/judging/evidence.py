"""What the rows say of a lesson: how much it gains, and whether luck could explain that.

There are two kinds of luck. Any change of the prompt flips some answers, so a lesson that does nothing can come out
ahead. And any wording that gets a yes or a no out of the student is right on some rows, even if the references have
nothing to do with the photos. A lesson has to rule out both.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from evaluate.data.sample import Sample, by_group, target_rows
from evaluate.results import RIGHT, Outcome, Outcomes, compare, scored
from evaluate.statistics import Vector, changes_by_group
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import label_of
from optimize.strategies.parts.lessons import Counts

_PRIOR_PHOTOS = 4
"""How the student does on similar rows counts for as much as so many photos of a lesson's own."""
_STEPS = 20
"""The sign test rounds each photo's gain to this many steps of the largest."""


@dataclass(frozen=True, slots=True)
class Evidence:
    counts: Counts
    gain: float = 0.0
    """The sum of the changes in the rows' scores, so a row that goes from wrong to right adds 1."""
    right_before: float = 0.0
    right_after: float = 0.0
    """The mean scores without the lesson and with it."""
    by_noise: float = 1.0
    """The chance of such a gain from a lesson that does nothing."""
    by_guessing: float = 1.0
    """The chance that its answers would score as well against shuffled references."""

    dictated_reply: str = ""
    """The one reply that every row got which it fixed, if they all got the same."""

    def chance(self, tries: int = 1) -> float:
        """The p-value of the lesson, where it is the best of so many wordings."""
        return min(1.0, max(self.by_noise, tries * self.by_guessing))


class Scales:
    """Weighs two sets of answers against each other."""

    def __init__(self, task: Task, rows: Sequence[Sample], framed: Outcomes) -> None:
        """`framed` are the answers without any lesson."""
        self._task = task
        self._references = {row.id: label_of(task.reference(row)) for row in rows}
        targets = target_rows(rows)
        self._frequency = Counter(self._references[row.id] for row in targets)
        self._framed = [(self._references[row.id], self.score(framed[row.id])) for row in scored(targets, framed)]

    def score(self, outcome: Outcome) -> float:
        return outcome.score(self._task.metric) or 0.0

    def weigh(self, before: Outcomes, after: Outcomes, rows: Sequence[Sample]) -> Evidence:
        """On those of the rows that have a score in both."""
        rows = scored(rows, before, after)
        lead = compare(after, before, rows, self._task.metric)
        if lead is None:
            return Evidence(Counts())
        old = [self.score(before[row.id]) for row in rows]
        new = [self.score(after[row.id]) for row in rows]
        changes = np.subtract(new, old).round(9)
        counts = Counts(applied=len(rows), fixed=int((changes > 0).sum()), broke=int((changes < 0).sum()))
        gain = round(lead.value * len(rows), 9)
        improved_photos = {row.group for row, change in zip(rows, changes, strict=True) if change > 0}
        if gain <= 0 or len(improved_photos) < 2:
            return Evidence(counts, gain, fmean(old), fmean(new))
        by_noise = sign_test(changes_by_group(lead))
        if fmean(old) < RIGHT:
            by_noise = min(by_noise, self._by_rates(before, after, rows))
        by_guessing = self.by_guessing(after, rows)
        replies = {label_of(self._answer(row, after[row.id])) for row, up in zip(rows, changes, strict=True) if up > 0}
        one_reply = replies.pop() if len(replies) == 1 else ""
        return Evidence(counts, gain, fmean(old), fmean(new), by_noise, by_guessing, one_reply)

    def _by_rates(self, before: Outcomes, after: Outcomes, rows: Sequence[Sample]) -> float:
        """The chance of so many right photos, at the rate at which the student is right without the lesson.

        A sign test takes five photos to prove anything. This takes fewer, where the student is seldom right.
        """
        from scipy.stats import betabinom

        photos = by_group(rows).values()
        right_before = sum(fmean(self.score(before[row.id]) for row in photo) for photo in photos)
        right_after = sum(fmean(self.score(after[row.id]) for row in photo) for photo in photos)
        usual = self._usual_score(rows)
        hits = _PRIOR_PHOTOS * usual + right_before
        misses = _PRIOR_PHOTOS * (1 - usual) + len(photos) - right_before
        return float(betabinom.sf(int(right_after + 1e-9) - 1, len(photos), hits, misses))

    def _usual_score(self, rows: Sequence[Sample]) -> float:
        """The frame's, on all rows whose answers are at least as rare as these. It is never 0 or 1."""
        commonest = max(self._frequency[self._references[row.id]] for row in rows)
        scores = [score for reference, score in self._framed if self._frequency[reference] <= commonest]
        return (sum(scores) + 1) / (len(scores) + 2)

    def by_guessing(self, after: Outcomes, rows: Sequence[Sample]) -> float:
        """A right "yes" counts for little, and a right "tennis" for much. Without references, nothing is guessed."""
        from scipy.stats import poisson_binom

        rows = [row for row in scored(rows, after) if self._references[row.id]]
        if not rows:
            return 0.0
        answers = {row.id: label_of(self._answer(row, after[row.id])) for row in rows}
        satisfied = defaultdict[str, set[str]](set)
        for row in rows:
            satisfied[answers[row.id]].add(answers[row.id])
            if self.score(after[row.id]) >= RIGHT:
                satisfied[answers[row.id]].add(self._references[row.id])
        # The same answer about the same photo is one guess.
        distinct = {(row.group, answers[row.id]): row for row in rows}.values()
        matches = [sum(self._frequency[reference] for reference in satisfied[answers[row.id]]) for row in distinct]
        chances = (np.array(matches) + 0.5) / (self._frequency.total() + 1)
        total = sum(self.score(after[row.id]) for row in distinct)
        return float(poisson_binom.sf(round(total) - 1, chances))

    def _answer(self, row: Sample, outcome: Outcome) -> str:
        return self._task.answer_in(self._task.in_words(row, outcome.prediction))


def sign_test(gains: Vector) -> float:
    """The chance of so large a sum, were each photo's gain as likely to be a loss."""
    steps = np.rint(_STEPS * gains / np.abs(gains).max()).astype(int)
    chances = np.ones(1)  # of each total of the gains that keep their sign, from 0 up
    for step in np.abs(steps[steps != 0]):
        chances = (np.pad(chances, (0, step)) + np.pad(chances, (step, 0))) / 2
    return float(chances[steps[steps > 0].sum() :].sum())
