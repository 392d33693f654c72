"""The search's last step: the winner learns when not to answer.

Trying every threshold and taking the lowest that passes would find one by luck. So the thresholds are tested in a
fixed order, from strict to lax, and the first failure ends the run of tests: fixed-sequence testing, which makes a
false claim no more often than one test does. A strict threshold may fail for its few rows alone, so there are several
runs, which start at different coverages and share the 5%.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, cast

from evaluate.data.sample import Sample
from evaluate.declining import Abstention
from evaluate.models.lockstep import gather, run
from evaluate.replies import stated_confidence
from evaluate.results import Outcomes, measured, scored
from evaluate.statistics import MIN_GROUPS, Estimate, estimate
from evaluate.tasks.protocol import Measure
from evaluate.tasks.rescoring import by_own_metric
from optimize.learning.protocol import Problem
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.composed import Composed, part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.empirical import as_composed
from optimize.strategies.parts.declining import Decliner, Features
from optimize.strategies.parts.protocol import logistic_weights

_CHANCE = 0.05
_STARTS = (0.1, 0.3, 0.7)
"""Shares of the answers."""
_STEPS = 50
_MAX_WEIGHTS = 1000
SECOND_OPINIONS = 2
"""How many more frames a student without log-probabilities is asked in."""
_OPENERS = ("Look closely at the image.", "Take a second look before you reply.")
"""They make more frames of one, where the user's settings allow no others."""


class Rated(NamedTuple):
    """An answer, with a confidence from a model that has not seen its group."""

    confidence: float
    score: float
    group: str


def error_above(answers: Sequence[Rated], threshold: float) -> Estimate:
    """Among the answers with at least this confidence. Rows of one group count as one piece of evidence."""
    given = [answer for answer in answers if answer.confidence >= threshold]
    return estimate([Measure(1 - answer.score) for answer in given], [answer.group for answer in given])


def threshold_at(answers: Sequence[Rated], share: float) -> float:
    """The one that lets this share of the answers through, or more where confidences tie. For all of them, it is 0."""
    confidences = sorted((answer.confidence for answer in answers), reverse=True)
    threshold = confidences[max(1, math.ceil(share * len(confidences))) - 1]
    return threshold if threshold > confidences[-1] else 0.0


def lowest_safe_threshold(answers: Sequence[Rated], max_error: float) -> float | None:
    """None where the limit is out of reach on these answers."""
    if not answers:
        return None
    safe = []
    for start in _STARTS:
        for step in range(round(start * _STEPS), _STEPS + 1):
            threshold = threshold_at(answers, step / _STEPS)
            if not _is_under(error_above(answers, threshold), max_error, _CHANCE / len(_STARTS)):
                break
            safe.append(threshold)
    return min(safe, default=None)


def _is_under(error: Estimate, limit: float, chance: float) -> bool:
    """A one-sided test at that level."""
    if error.groups < MIN_GROUPS or error.value >= limit:
        return False
    least, most = error.limits
    two_sided = replace(error, value=error.value - limit, limits=(least - limit, most - limit)).p_value
    return two_sided is not None and two_sided / 2 < chance


class Answered(NamedTuple):
    """A row that the student answered."""

    row: Sample
    features: Features
    score: float
    score_of_declining: float
    """By the task's own metric: above 0 only where the question has no answer."""


def _fit(blank: Decliner, answers: Sequence[Answered]) -> Decliner:
    """The weights hold the instructions' words, so private rows are left out."""
    answers = [answer for answer in answers if not answer.row.private]

    def logistic(yes: list[float], no: list[float]) -> dict[str, float]:
        """A row counts for both, since a score may lie between 0 and 1. One more lets all be right, or wrong."""
        features = [*(one.features for one in answers), {"#bias": 3.0}]
        labels = [True] * len(features) + [False] * len(features)
        return logistic_weights(features * 2, labels, _MAX_WEIGHTS, [*yes, 0.5, *no, 0.5])[True]

    fitted = blank.changed(right=logistic([one.score for one in answers], [1 - one.score for one in answers]))
    if not any(one.score_of_declining for one in answers):
        return fitted
    yes = [(1 - one.score) * one.score_of_declining for one in answers]
    no = [(1 - one.score) * (1 - one.score_of_declining) for one in answers]
    return fitted.changed(unanswerable=logistic(yes, no))


def without_decliner(strategy: Plain | None) -> Plain | None:
    if not (isinstance(strategy, Composed) and part_in(strategy, Decliner)):
        return strategy
    parts = tuple(part for part in strategy.parts if not isinstance(part, Decliner))
    return strategy.changed(parts=parts) if parts else Direct(prompt=strategy.prompt)


class Abstainer:
    """Its calls are all made by `prepare`, on the best frame, so that they come before a rewriter's in the budget."""

    def __init__(self, problem: Problem, leaderboard: Leaderboard, terms: Abstention, logprob: bool) -> None:
        self._problem, self._leaderboard, self._terms = problem, leaderboard, terms
        allowed = problem.params.search.max_calls_per_request or 1 + SECOND_OPINIONS
        self.calls = 0 if logprob else min(SECOND_OPINIONS, allowed - 1)
        """What it adds to each request."""
        self._blank = Decliner(terms=terms, by_probability=logprob)
        self._asked_again: Outcomes = {}

    def prepare(self) -> None:
        """Call this once the best frame and the lessons are known."""
        base, rows = self._leaderboard.base, self._leaderboard.rows
        replies = [one.prediction for one in self._leaderboard.outcomes[base].values() if one.prediction]
        if self._terms.answer_field and 2 * sum(map(bool, map(stated_confidence, replies))) > len(replies):
            self.calls = 0  # the reply's own confidence takes the second opinions' place
        if self.calls:
            self._blank = self._blank.changed(frames=self._other_frames())
            trial, unlisted = _ending_in(base, self._blank), self._problem.leaderboard(rows)
            unlisted.on_scored, unlisted.outcomes[trial] = None, self._asked_again
            rows = unlisted.score([trial], rows)
        self._leaderboard.score([base], rows)

    def _other_frames(self) -> tuple[str, ...]:
        leaderboard, best = self._leaderboard, self._leaderboard.base.strategy.prompt.template
        rivals = leaderboard.ordered([one for one in leaderboard.candidates if one.kind in ("direct", "frame")])
        frames = [*(one.strategy.prompt.template for one in rivals), *(f"{opener}\n{best}" for opener in _OPENERS)]
        return tuple(frame for frame in dict.fromkeys(frames) if frame != best)[: self.calls]

    def finish(self, winner: Candidate) -> Candidate:
        """The winner with a decliner. The best frame takes its place if it cannot have one, or saw too few rows."""
        leaderboard, evaluator = self._leaderboard, self._problem.evaluator
        prepared = self._asked_again if self.calls else leaderboard.outcomes[leaderboard.base]
        rows = _first_scored(leaderboard.rows, prepared)
        if not rows:
            leaderboard.add([winner], "the budget left no rows to learn when to decline")
            return winner
        shared = _first_scored(rows, leaderboard.outcomes[winner])
        # Second opinions were asked for under the best frame's system text and room, which an incumbent may lack.
        shares_the_frame = not self.calls or winner.strategy.prompt == leaderboard.base.strategy.prompt
        if as_composed(winner.strategy) and 2 * len(shared) >= len(rows) and shares_the_frame:
            rows = shared
        else:
            winner = leaderboard.base
        (outcomes,) = evaluator.score([_ending_in(winner, self._blank).scored], rows)
        answers = self._answered(rows, outcomes)
        candidates = [_ending_in(winner, part, name) for name, part in self._decliners(answers).items()]
        for candidate, found in zip(candidates, evaluator.score([one.scored for one in candidates], rows), strict=True):
            leaderboard.outcomes[candidate] = found
            leaderboard.spent[candidate] = max(leaderboard.spent.values(), default=0)
        return leaderboard.best(candidates)

    def _decliners(self, answers: Sequence[Answered]) -> dict[str, Decliner]:
        """By name. A limit leaves no choice. Under a cost, holding nothing back competes, and wins a tie."""
        by_id, limit = {answer.row.id: answer for answer in answers}, self._terms.max_error
        rows = [answer.row for answer in answers]
        fitted = self._blank.cross_fit(rows, lambda kept: _fit(self._blank, [by_id[row.id] for row in kept]))
        if limit is None:
            declining = fitted.changed(threshold=round(self._terms.credit, 4))
            return {"with a confidence": fitted.changed(unanswerable={}), "declining": declining}
        rated = [Rated(fitted.without(row.group).confidence(seen), score, row.group) for row, seen, score, _ in answers]
        threshold = lowest_safe_threshold(rated, limit)
        part = fitted.changed(threshold=threshold or 0.0, within_limit=threshold is not None, unanswerable={})
        return {"declining" if threshold else "with a confidence": part}

    def _answered(self, rows: Sequence[Sample], outcomes: Outcomes) -> list[Answered]:
        evaluator = self._problem.evaluator
        metric = by_own_metric(evaluator.task).metric
        declined = run(gather(measured(evaluator.task, row, self._terms.reply, evaluator.helpers) for row in rows))
        answers = []
        for row, declining in zip(rows, declined, strict=True):
            outcome = outcomes[row.id]
            score, declining_score = outcome.score(metric), declining.score(metric)
            if outcome.decision and outcome.decision.status == "answered" and score is not None:
                features = self._blank.features(row.instruction, outcome.decision, outcome.steps)
                answers.append(Answered(row, features, score, declining_score or 0.0))
        return answers


def _first_scored(rows: Sequence[Sample], outcomes: Outcomes) -> list[Sample]:
    """A first part of a leaderboard's rows is a fair sample, where all that a candidate was scored on may not be."""
    return scored(list(takewhile(lambda row: row.id in outcomes, rows)), outcomes)


def _ending_in(candidate: Candidate, decliner: Decliner, suffix: str = "") -> Candidate:
    base = cast(Composed, as_composed(candidate.scored))
    return Candidate(f"{candidate.name}, {suffix}", "learned", base.changed(parts=(*base.parts, decliner)))
