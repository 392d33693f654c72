"""Cross-validation: lets a candidate be scored on the rows that its examples and its screen came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evaluate.data.sample import Sample
from evaluate.tasks.protocol import Question, Task
from optimize.strategies.direct import Prompt
from optimize.strategies.guarded import Guarded
from optimize.strategies.protocol import Dialogue
from optimize.strategies.rewriter import Example
from optimize.strategies.screen import Screen, features

_FOLDS = 5
_MIN_OF_EACH = 8
_MAX_WEIGHTS = 2000
FALSE_ALARMS = 0.05
"""The share of clear instructions that a screen may take for vague. It keeps their cost close to one call."""


@dataclass(frozen=True, slots=True)
class Screens:
    whole: Screen
    without: dict[str, Screen]
    """For each group, a screen that has not seen it."""


def fit_screens(samples: Sequence[Sample], task: Task) -> Screens | None:
    """None without enough rows of both kinds. The threshold is set on held-out rows."""
    fold = {group: number % _FOLDS for number, group in enumerate(dict.fromkeys(row.group for row in samples))}
    # A screen keeps words of the rows that it is fitted on.
    rows = [replace(s, instruction=text) for s in samples if not s.private for text, _ in task.wordings(s)]
    parts = [[row for row in rows if fold[row.group] != number] for number in range(_FOLDS)]
    if any(sum(row.ambiguous == kind for row in part) < _MIN_OF_EACH for part in parts for kind in (True, False)):
        return None
    screens = [_fitted(part) for part in parts]
    clear = [screens[fold[row.group]].vagueness(row.instruction) for row in rows if not row.ambiguous]
    # Where the kinds lie well apart, the classifier's own boundary, 0, leaves room for wordings not yet seen.
    threshold = max(0.0, round(float(np.quantile(clear, 1 - FALSE_ALARMS, method="higher")), 4))
    whole, *screens = (screen.model_copy(update={"threshold": threshold}) for screen in (_fitted(rows), *screens))
    return Screens(whole, {group: screens[number] for group, number in fold.items()})


def _fitted(rows: Sequence[Sample]) -> Screen:
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    names = DictVectorizer(sparse=True)
    model = LogisticRegression(fit_intercept=False, class_weight="balanced", max_iter=1000)
    model.fit(names.fit_transform([features(row.instruction) for row in rows]), [row.ambiguous for row in rows])
    weights = sorted(zip(names.feature_names_, model.coef_[0], strict=True), key=lambda pair: -abs(round(pair[1], 3)))
    return Screen(weights={name: round(float(weight), 3) for name, weight in weights[:_MAX_WEIGHTS]}, threshold=0)


@dataclass(frozen=True, slots=True)
class HeldOut:
    """The strategy as it would be had it never seen the group of the row at hand."""

    strategy: Guarded
    examples: dict[str, set[Example]]
    """By the group that they came from."""
    screens: Screens | None
    rewrites: bool = True

    @property
    def prompt(self) -> Prompt:
        return self.strategy.prompt

    @property
    def needs(self) -> frozenset[str]:
        return self.strategy.needs

    @property
    def max_calls(self) -> int:
        return self.strategy.max_calls

    def _for(self, group: str) -> Guarded:
        own = self.examples.get(group, set())
        rewriters = tuple(
            one.model_copy(update={"examples": tuple(example for example in one.examples if example not in own)})
            for one in self.strategy.rewriters
        )
        screen = self.screens.without[group] if self.screens and self.strategy.screen else None
        return self.strategy.model_copy(update={"rewriters": rewriters, "screen": screen})

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return await self._for(dialogue.group).clarify(question, dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await self._for(dialogue.group).answer(question, dialogue)
