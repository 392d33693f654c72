"""Scores every entry on the same rows."""

import sys
from dataclasses import dataclass, field, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.protocol import Failure
from evaluate.results import Outcome, Outcomes, check_failures, score_predictions
from evaluate.tasks.protocol import Helpers
from optimize.learning.paper import arm_figures, averaged, last_experiences
from optimize.learning.protocol import Problem
from optimize.scoring import Evaluator, check_form, score_within
from optimize.strategies.direct import Direct
from optimize.strategies.protocol import DISAMBIGUATOR, Strategy, require_abilities
from pipelines.cluster.gateway import ModelPool
from pipelines.cluster.session import evaluator_of
from pipelines.evaluation.inputs import Inputs, own_disambiguator

_CALLS_PER_CHECKING_CALL = 8
"""The check of the first replies takes at most one in so many of the calls that are left."""
_NO_PREDICTION = Outcome(failure=Failure("unavailable", "the file has no prediction for this row"))


@dataclass(frozen=True, slots=True)
class Scores:
    rows: list[Sample]
    """The rows that the caps left room for."""
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    frames: dict[str, Outcomes] = field(default_factory=dict)
    """The outcomes of each experience's frame alone, for the verdict."""
    seeds: dict[str, Any] = field(default_factory=dict)
    """Each arm's figures over its seeds."""
    cap: str = ""
    """The key of the user's cap, if one has left some rows unscored."""


@dataclass(frozen=True, slots=True)
class _Key:
    """Names one strategy to score: an entry itself, an experience's frame alone, or what one seed of an arm learned."""

    entry: str
    is_frame: bool = False
    seed: int | None = None


_Entries = dict[_Key, tuple[Evaluator, Strategy]]


def score_entries(inputs: Inputs, pool: ModelPool | None) -> Scores:
    """There is no `pool` where files of predictions are scored without a judge."""
    scores = _score_strategies(inputs, pool) if pool and inputs.strategies else Scores(inputs.rows)
    from_files = _score_files(inputs, scores.rows, pool.models if pool else {})
    return replace(scores, outcomes=scores.outcomes | from_files)


def _score_files(inputs: Inputs, rows: list[Sample], helpers: Helpers) -> dict[str, Outcomes]:
    outcomes = {}
    for name, predictions in inputs.predictions.items():
        predicted = [row for row in rows if row.id in predictions]
        found = score_predictions(inputs.task, predicted, [predictions[row.id] for row in predicted], helpers)
        outcomes[name] = {row.id: _NO_PREDICTION for row in rows} | found
    return outcomes


def _score_strategies(inputs: Inputs, pool: ModelPool) -> Scores:
    settings = inputs.settings
    entries = _named_entries(inputs, pool) | _frames(inputs, pool) | _learn_arms(inputs, pool)
    _check_first_replies(inputs.rows, entries, pool)
    is_capped = settings.budget.student_calls or settings.budget.caps_spending
    is_judged = bool(inputs.baseline) or ("direct" in inputs.strategies and len(entries) > 1)
    found, rows = score_within(entries, inputs.rows, pool.gateway.calls_left if is_capped else None, is_judged)
    if not inputs.baseline:
        _refuse_if_all_failed(list(found.values()), settings.max_failed_share)

    outcomes = {key.entry: one for key, one in found.items() if not key.is_frame and key.seed is None}
    frames = {key.entry: one for key, one in found.items() if key.is_frame}
    seeds = {}
    for arm in settings.arms:
        of_each_seed = [one for key, one in found.items() if key.entry == arm and key.seed is not None]
        outcomes[arm] = averaged(of_each_seed)
        seeds[arm] = arm_figures(of_each_seed, outcomes["direct"], rows, inputs.task.metric)
    cap = pool.gateway.tightest_cap(True) if len(rows) < len(inputs.rows) else ""
    return Scores(rows, outcomes, frames, seeds, cap)


def _named_entries(inputs: Inputs, pool: ModelPool) -> _Entries:
    """Pairs each strategy with the models that run it, and checks that they can."""
    entries: _Entries = {}
    for name, strategy in inputs.strategies.items():
        role = name if name in inputs.sources.adapters else "student"
        evaluator = evaluator_of(inputs.settings, inputs.task, pool, role)
        require_abilities(name, strategy.needs, evaluator.student.info())
        experience = inputs.sources.experiences.get(name)
        if experience and experience.disambiguator:
            second_model = pool.models.get(DISAMBIGUATOR) or pool.models[own_disambiguator(name)]
            experience.check(second_model.info(), DISAMBIGUATOR)
            evaluator = evaluator.with_second_model(second_model)
        elif DISAMBIGUATOR in pool.models and (inputs.settings.arms or not isinstance(strategy, Direct)):
            require_abilities(name, frozenset({"images"}), pool.models[DISAMBIGUATOR].info(), DISAMBIGUATOR)
        entries[_Key(name)] = (evaluator, strategy)
    for experience in inputs.sources.experiences.values():
        experience.check(pool.models["student"].info())
    return entries


def _frames(inputs: Inputs, pool: ModelPool) -> _Entries:
    """A verdict needs each experience's frame alone. Without the user's prompt there is no verdict."""
    entries: _Entries = {}
    if "direct" in inputs.strategies:
        for name, experience in inputs.sources.experiences.items():
            evaluator = evaluator_of(inputs.settings, inputs.task, pool)
            entries[_Key(name, is_frame=True)] = (evaluator, Direct(prompt=experience.strategy.prompt))
    return entries


def _learn_arms(inputs: Inputs, pool: ModelPool) -> _Entries:
    """Runs the paper's loop for each arm, and returns the last experience of each of its seeds."""
    entries: _Entries = {}
    for name, arm in inputs.settings.arms.items():
        evaluator = evaluator_of(inputs.settings, inputs.task, pool)
        learner = replace(evaluator, student=pool.models.get(DISAMBIGUATOR, evaluator.student))
        teacher = pool.models["teacher"]
        problem = Problem(inputs.params, learner, teacher, inputs.train, validation=[], calls_left=lambda: sys.maxsize)
        for seed, strategy in enumerate(last_experiences(problem, arm)):
            entries[_Key(name, seed=seed)] = (evaluator, strategy)
    return entries


def _check_first_replies(rows: list[Sample], entries: _Entries, pool: ModelPool) -> None:
    evaluator, strategy = next(iter(entries.values()))
    labelled = [row for row in rows if row.target is not None and not row.private]
    most_rows = pool.gateway.calls_left() // (_CALLS_PER_CHECKING_CALL * evaluator.most_calls([strategy]))
    check_form(evaluator, strategy, labelled[:most_rows])


def _refuse_if_all_failed(entries: list[Outcomes], max_failed_share: float) -> None:
    """A verdict counts an entry's failures against it, but where every call failed there is nothing to compare."""
    if all(outcome.failure for outcomes in entries for outcome in outcomes.values()):
        failures = [outcome.failure for outcome in entries[0].values() if outcome.failure]
        check_failures(failures, len(failures), max_failed_share)
