"""The search's last step: the winner learns when not to answer.

It goes by one threshold on one signal: the answer's probability, or for a student without any, the confidence that its
reply states or whether the answer holds in other frames. A logistic curve turns the signal into a confidence.

Under a limit on the error, trying every threshold and taking the lowest that passes would find one by luck. So the
thresholds are tested in a fixed order, from strict to lax, and the first failure ends the run of tests: fixed-sequence
testing, which makes a false claim no more often than one test does. A strict threshold may fail for its few rows alone,
so there are several runs, which start at different coverages and share the 5%.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import cast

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
from optimize.strategies.parts.declining import BIAS, Decliner, Features

_FALSE_CLAIMS = 0.05
"""How often a limit on the error may be claimed although it does not hold."""
_STARTS = (0.1, 0.3, 0.7)
"""The shares of the answers that are let through where each run of tests starts."""
_STEPS = 50
"""From none of the answers to all of them, so many thresholds are tested."""
SECOND_OPINIONS = 2
"""How many more frames a student without log-probabilities is asked in."""
_OPENERS = ("Look closely at the image.", "Take a second look before you reply.")
"""These make more frames of one, where the user's settings allow no others."""


@dataclass(frozen=True, slots=True)
class Answered:
    """A row that the student answered."""

    row: Sample
    signal: Features
    score: float
    score_of_declining: float
    """What declining scores by the task's own metric. It is above 0 only where the question has no answer."""


@dataclass(frozen=True, slots=True)
class Rated:
    """An answer, with a confidence from a curve that has not seen its group."""

    confidence: float
    score: float
    group: str
    score_of_declining: float = 0.0


def calibrated(blank: Decliner, answers: Sequence[Answered]) -> Decliner:
    """Fits the logistic curve from the signal to the chance of being right."""
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression

    # A stated confidence may be a word of the reply, which would be frozen, so private rows are left out.
    answers = [answer for answer in answers if not answer.row.private]
    # One made-up answer that is half right lets the fit work where all the others are right, or all wrong.
    signals = [*(answer.signal for answer in answers), BIAS]
    scores = [*(answer.score for answer in answers), 0.5]
    # A score may lie between 0 and 1, so each answer counts once as right and once as wrong, each with its weight.
    is_right = [True] * len(signals) + [False] * len(signals)
    counts = [*scores, *(1 - score for score in scores)]

    vectorizer = DictVectorizer()
    model = LogisticRegression(fit_intercept=False, max_iter=1000)
    model.fit(vectorizer.fit_transform(signals + signals), is_right, sample_weight=counts)
    weights = model.coef_[0].round(3).tolist()
    return blank.changed(right=dict(zip(vectorizer.feature_names_, weights, strict=True)))


def most_useful_threshold(answers: Sequence[Rated], credit: float) -> float:
    """Returns the threshold under a cost, where declining earns `credit`.

    An answer pays if its chance of being right is above the credit. Where some questions have no answer, declining
    can earn in full, so a higher threshold may pay. The lowest of those that score best is taken.
    """
    best = round(credit, 4)
    if not any(answer.score_of_declining for answer in answers):
        return best
    gain_at: dict[float, float] = defaultdict(float)
    for answer in answers:
        if answer.confidence >= credit:
            declining = credit + (1 - credit) * answer.score_of_declining
            gain_at[answer.confidence] += declining - answer.score
    gain = best_gain = 0.0
    for declined, answered in pairwise([*sorted(gain_at), 1.0]):
        gain += gain_at[declined]
        if gain > best_gain:
            best_gain = gain
            best = round((declined + answered) / 2, 5)
    return best


def lowest_safe_threshold(answers: Sequence[Rated], max_error: float) -> float | None:
    """Returns the lowest threshold that is shown to keep to the limit, or None where these answers show none."""
    if not answers:
        return None
    safe = []
    for start in _STARTS:
        for step in range(round(start * _STEPS), _STEPS + 1):
            threshold = _threshold_at(answers, step / _STEPS)
            if not _is_under(_error_above(answers, threshold), max_error, _FALSE_CLAIMS / len(_STARTS)):
                break
            safe.append(threshold)
    return min(safe, default=None)


def _threshold_at(answers: Sequence[Rated], share: float) -> float:
    """Returns the threshold that lets this share of the answers through, or more where they tie. For all, it is 0."""
    confidences = sorted((answer.confidence for answer in answers), reverse=True)
    let_through = max(1, math.ceil(share * len(confidences)))
    threshold = confidences[let_through - 1]
    return threshold if threshold > confidences[-1] else 0.0


def _error_above(answers: Sequence[Rated], threshold: float) -> Estimate:
    """Estimates the error of the answers with at least this confidence. A group counts as one piece of evidence."""
    given = [answer for answer in answers if answer.confidence >= threshold]
    return estimate([Measure(1 - answer.score) for answer in given], [answer.group for answer in given])


def _is_under(error: Estimate, limit: float, level: float) -> bool:
    """Whether a one-sided test at that level shows the error to be under the limit."""
    if error.groups < MIN_GROUPS or error.value >= limit:
        return False
    least, most = error.limits
    two_sided = replace(error, value=error.value - limit, limits=(least - limit, most - limit)).p_value
    return two_sided is not None and two_sided / 2 < level


def without_decliner(strategy: Plain | None) -> Plain | None:
    if not (isinstance(strategy, Composed) and part_in(strategy, Decliner)):
        return strategy
    parts = tuple(part for part in strategy.parts if not isinstance(part, Decliner))
    return strategy.changed(parts=parts) if parts else Direct(prompt=strategy.prompt)


class Abstainer:
    """Learns to decline. `prepare` makes all its calls, on the best frame, so that they come before a rewriter's."""

    def __init__(self, problem: Problem, leaderboard: Leaderboard, terms: Abstention, logprob: bool) -> None:
        self._problem = problem
        self._leaderboard = leaderboard
        self._terms = terms
        allowed = problem.params.search.max_calls_per_request or 1 + SECOND_OPINIONS
        self.calls = 0 if logprob else min(SECOND_OPINIONS, allowed - 1)
        """The calls that declining adds to each request."""
        self._blank = Decliner(terms=terms, by_probability=logprob)
        self._asked_again: Outcomes = {}

    def prepare(self) -> None:
        """Call this once the best frame and the lessons are known."""
        base = self._leaderboard.base
        rows = self._leaderboard.rows
        if self._replies_state_a_confidence():
            self.calls = 0
        if self.calls:
            self._blank = self._blank.changed(frames=self._other_frames())
            rows = self._ask_again(base, rows)
        self._leaderboard.score([base], rows)

    def _replies_state_a_confidence(self) -> bool:
        if not self._terms.answer_field:
            return False
        outcomes = self._leaderboard.outcomes[self._leaderboard.base]
        replies = [outcome.prediction for outcome in outcomes.values() if outcome.prediction]
        stating = [reply for reply in replies if stated_confidence(reply)]
        return len(stating) > len(replies) / 2

    def _other_frames(self) -> tuple[str, ...]:
        leaderboard = self._leaderboard
        best = leaderboard.base.strategy.prompt.template
        rivals = leaderboard.ordered([one for one in leaderboard.candidates if one.kind in ("direct", "frame")])
        frames = [one.strategy.prompt.template for one in rivals]
        frames += [f"{opener}\n{best}" for opener in _OPENERS]
        return tuple(frame for frame in dict.fromkeys(frames) if frame != best)[: self.calls]

    def _ask_again(self, base: Candidate, rows: Sequence[Sample]) -> list[Sample]:
        """Gets the second opinions, on a leaderboard that no report lists. Returns the rows that the budget allowed."""
        trial = _ending_in(base, self._blank)
        unlisted = self._problem.leaderboard(rows)
        unlisted.on_scored = None
        unlisted.outcomes[trial] = self._asked_again  # filled in place, so that it outlasts a cap
        return unlisted.score([trial], rows)

    def finish(self, winner: Candidate) -> Candidate:
        """Gives the winner a decliner. The best frame takes its place if it cannot have one, or saw too few rows."""
        leaderboard = self._leaderboard
        evaluator = self._problem.evaluator
        prepared = self._asked_again if self.calls else leaderboard.outcomes[leaderboard.base]
        rows = _first_scored(leaderboard.rows, prepared)
        if not rows:
            leaderboard.add([winner], "the budget left no rows to learn when to decline")
            return winner
        shared = _first_scored(rows, leaderboard.outcomes[winner])
        if self._can_decline(winner) and len(shared) >= len(rows) / 2:
            rows = shared
        else:
            winner = leaderboard.base

        (outcomes,) = evaluator.score([_ending_in(winner, self._blank).scored], rows)
        decliners = self._decliners(self._answered(rows, outcomes))
        candidates = [_ending_in(winner, decliner, name) for name, decliner in decliners.items()]
        for candidate, found in zip(candidates, evaluator.score([one.scored for one in candidates], rows), strict=True):
            leaderboard.outcomes[candidate] = found
            leaderboard.spent[candidate] = max(leaderboard.spent.values(), default=0)
        return leaderboard.best(candidates)

    def _can_decline(self, winner: Candidate) -> bool:
        if not as_composed(winner.strategy):
            return False
        # Second opinions were asked for under the best frame's system text and room, which an incumbent may lack.
        return not self.calls or winner.strategy.prompt == self._leaderboard.base.strategy.prompt

    def _decliners(self, answers: Sequence[Answered]) -> dict[str, Decliner]:
        """Returns the decliners to choose among, by name.

        A limit leaves no choice. Under a cost, holding nothing back competes, and wins a tie.
        """
        by_id = {answer.row.id: answer for answer in answers}

        def fit(rows: Sequence[Sample]) -> Decliner:
            return calibrated(self._blank, [by_id[row.id] for row in rows])

        fitted = self._blank.cross_fit([answer.row for answer in answers], fit)
        rated = []
        for answer in answers:
            confidence = fitted.without(answer.row.group).confidence(answer.signal)
            rated.append(Rated(confidence, answer.score, answer.row.group, answer.score_of_declining))

        if self._terms.max_error is None:
            declining = fitted.changed(threshold=most_useful_threshold(rated, self._terms.credit))
            return {"with a confidence": fitted, "declining": declining}
        threshold = lowest_safe_threshold(rated, self._terms.max_error)
        name = "declining" if threshold else "with a confidence"
        return {name: fitted.changed(threshold=threshold or 0.0, within_limit=threshold is not None)}

    def _answered(self, rows: Sequence[Sample], outcomes: Outcomes) -> list[Answered]:
        evaluator = self._problem.evaluator
        metric = by_own_metric(evaluator.task).metric
        declined = run(gather(measured(evaluator.task, row, self._terms.reply, evaluator.helpers) for row in rows))
        answers = []
        for row, declining in zip(rows, declined, strict=True):
            outcome = outcomes[row.id]
            score = outcome.score(metric)
            if outcome.decision and outcome.decision.status == "answered" and score is not None:
                signal = self._blank.signal(outcome.decision, outcome.steps)
                answers.append(Answered(row, signal, score, declining.score(metric) or 0.0))
        return answers


def _first_scored(rows: Sequence[Sample], outcomes: Outcomes) -> list[Sample]:
    """A first part of a leaderboard's rows is a fair sample, where all that a candidate was scored on may not be."""
    return scored(list(takewhile(lambda row: row.id in outcomes, rows)), outcomes)


def _ending_in(candidate: Candidate, decliner: Decliner, suffix: str = "") -> Candidate:
    base = cast(Composed, as_composed(candidate.scored))
    return Candidate(f"{candidate.name}, {suffix}", "learned", base.changed(parts=(*base.parts, decliner)))
