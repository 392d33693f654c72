"""The search's last step: the winner learns when not to answer."""

from collections.abc import Sequence
from itertools import takewhile

from evaluate.data.sample import Sample
from evaluate.declining import Abstention
from evaluate.json_replies import stated_confidence
from evaluate.models.lockstep import gather, run
from evaluate.results import Outcomes, measured, scored
from evaluate.tasks.abstaining import by_own_metric
from optimize.learning.calibration import Answered, Calibrated
from optimize.learning.cross_fitting import CrossFitted, Fitted
from optimize.learning.protocol import Problem
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.declining import Decliner

SECOND_OPINIONS = 2
"""How many more frames a student without log-probabilities is asked in."""
_OPENERS = ("Look closely at the image.", "Take a second look before you reply.")
"""They make more frames of one, where the user's settings allow no others."""


def decliner_in(strategy: Plain | None) -> Decliner | None:
    return next(iter(strategy.parts_of(Decliner)), None) if isinstance(strategy, Composed) else None


def without_decliner(strategy: Plain | None) -> Plain | None:
    if not (isinstance(strategy, Composed) and decliner_in(strategy)):
        return strategy
    parts = tuple(part for part in strategy.parts if not isinstance(part, Decliner))
    return strategy.model_copy(update={"parts": parts}) if parts else Direct(prompt=strategy.prompt)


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
            self._blank = self._blank.model_copy(update={"frames": self._other_frames()})
            trial, unlisted = _ending_in(base, Fitted(self._blank, {}), "trial"), self._problem.leaderboard(rows)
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
        if _as_parts(winner) and 2 * len(shared) >= len(rows) and self._shares_the_frame(winner):
            rows = shared
        else:
            winner = leaderboard.base
        (outcomes,) = evaluator.score([_ending_in(winner, Fitted(self._blank, {}), "").scored], rows)
        answers = self._answered(rows, outcomes)
        candidates = [_ending_in(winner, part, name) for name, part in self._decliners(answers).items()]
        for candidate, found in zip(candidates, evaluator.score([one.scored for one in candidates], rows), strict=True):
            leaderboard.outcomes[candidate] = found
            leaderboard.spent[candidate] = max(leaderboard.spent.values(), default=0)
        return leaderboard.best(candidates)

    def _decliners(self, answers: Sequence[Answered]) -> dict[str, Fitted]:
        """By name. A limit leaves no choice. Under a cost, holding nothing back competes, and wins a tie."""
        calibrated = Calibrated.on(self._blank, answers)
        if self._terms.max_error is None:
            return {
                "with a confidence": calibrated.part(unanswerable={}),
                "declining": calibrated.part(threshold=round(self._terms.credit, 4)),
            }
        threshold = calibrated.safe_threshold(answers, self._terms.max_error)
        part = calibrated.part(threshold=threshold or 0.0, within_limit=threshold is not None, unanswerable={})
        return {"declining" if threshold else "with a confidence": part}

    def _shares_the_frame(self, winner: Candidate) -> bool:
        """Second opinions were asked for under the best frame's system text and room, which an incumbent may lack."""
        ours, theirs = winner.strategy.prompt, self._leaderboard.base.strategy.prompt
        return not self.calls or ours == theirs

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


def _as_parts(candidate: Candidate) -> CrossFitted | None:
    """None for a strategy of the user's own that is not made of parts."""
    strategy = candidate.scored
    if isinstance(strategy, CrossFitted):
        return strategy
    if type(strategy) is Direct:
        return CrossFitted.of(Composed(prompt=strategy.prompt, parts=()), [])
    if type(strategy) is Composed:
        return CrossFitted.of(strategy, [Fitted(part, {}) for part in strategy.parts])
    if type(strategy) is Empirical:
        return CrossFitted.of(strategy.composed, [Fitted(part, {}) for part in strategy.composed.parts])
    return None


def _ending_in(candidate: Candidate, decliner: Fitted, suffix: str) -> Candidate:
    base = _as_parts(candidate)
    assert base is not None
    parts = [Fitted(part, without) for part, without in zip(base.strategy.parts, base.without, strict=True)]
    stand_in = CrossFitted.of(base.strategy, [*parts, decliner])
    return Candidate(f"{candidate.name}, {suffix}", "learned", stand_in.strategy, stand_in=stand_in)
