"""What a lesson did to the rows that it applied to, and whether luck would explain that.

Any wording that gets a yes or a no out of the student is right on some rows. So a fix counts by how seldom its answer
is the right one elsewhere in the data.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes, scored
from evaluate.tasks.protocol import Task
from evaluate.tasks.vqa.metrics import own_words
from optimize.strategies.parts.lessons import Counts

RIGHT = 0.5
_CHANGE = 0.3
"""A smaller change of a row's score is neither a fix nor a break."""
_UNKNOWN_CHANCE = 0.25
"""That an answer is right by luck, under a metric that does more than compare it with the references."""
_COMMON = 0.15
_FALSE_DISCOVERIES = 0.05


@dataclass(frozen=True, slots=True)
class Effect:
    """On one row."""

    row: Sample
    before: float
    after: float
    answer: str
    luck: tuple[float, float]
    """The chances of a fix and of a break, were the row's references another row's."""

    @property
    def change(self) -> int:
        return (self.after - self.before >= _CHANGE) - (self.before - self.after >= _CHANGE)


class Judge:
    def __init__(self, task: Task, rows: Sequence[Sample]) -> None:
        """`rows` show how common each answer is."""
        self._task, self._rows = task, len(rows)
        self._is_exact = task.answers_in_text and task.metric == "accuracy"
        answers = (set(map(own_words, row.target or ())) for row in rows if self._is_exact)
        self._common = Counter(answer for found in answers for answer in found)

    def effects(self, rows: Sequence[Sample], before: Outcomes, after: Outcomes) -> list[Effect]:
        found = []
        for row in scored(rows, before, after):
            old, new = before[row.id], after[row.id]
            luck = (0.0, 0.0) if old.prediction == new.prediction else (self.chance(new), self.chance(old))
            was, now = (one.score(self._task.metric) or 0.0 for one in (old, new))
            found.append(Effect(row, was, now, str(new.prediction), luck))
        return found

    def is_common(self, outcome: Outcome) -> bool:
        """Whether the answer is right for so many rows, as "yes" is, that being right says little."""
        return self._is_exact and self.chance(outcome) > _COMMON

    def chance(self, outcome: Outcome) -> float:
        """That this answer is right for a row drawn at random."""
        if not self._is_exact:
            return _UNKNOWN_CHANCE
        return (self._common[own_words(self._task.answer_in(outcome.prediction))] + 0.5) / (self._rows + 1)


def counts(effects: Sequence[Effect]) -> Counts:
    changes = [effect.change for effect in effects]
    return Counts(applied=len(changes), fixed=changes.count(1), broke=changes.count(-1))


def net(effects: Sequence[Effect]) -> int:
    return sum(effect.change for effect in effects)


def by_luck(effects: Sequence[Effect]) -> float:
    """The chance of so many more fixes than breaks, were the references shuffled."""
    effects = _distinct(effects)
    chances = np.ones(1)
    for effect in effects:
        fix, harm = np.array(effect.luck) / max(1.0, sum(effect.luck))
        chances = np.convolve(chances, [harm, 1 - fix - harm, fix])
    return float(np.clip(chances[len(effects) + net(effects) :].sum(), 0, 1))


def outweighs(effects: Sequence[Effect]) -> bool:
    """Whether it fixes two photos or more, and over twice what it breaks, or more than a sign test explains."""
    from scipy.stats import binom

    found = counts(_distinct(effects))
    if len({one.row.group for one in effects if one.change > 0}) < 2 or net(effects) <= 0:
        return False
    return found.fixed > 2 * found.broke or bool(binom.sf(found.fixed - 1, found.fixed + found.broke, 0.5) <= 0.05)


def luck_allowed(p_values: Sequence[float]) -> float:
    """The largest p-value that counts as a finding among these, by Benjamini and Hochberg."""
    passing = [p for rank, p in enumerate(sorted(p_values), 1) if p <= _FALSE_DISCOVERIES * rank / len(p_values)]
    return _FALSE_DISCOVERIES * max(1, sum(p <= max(passing, default=-1) for p in p_values)) / max(1, len(p_values))


def _distinct(effects: Sequence[Effect]) -> list[Effect]:
    """Those whose answer changed. The same answer about the same photo counts once."""
    return list({(effect.row.group, effect.answer): effect for effect in effects if any(effect.luck)}.values())
