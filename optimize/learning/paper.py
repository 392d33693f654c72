"""Visual-O1's one-time optimisation (sections 3.2 and I), and selection among its rounds."""

import itertools
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import UserError
from evaluate.models.lockstep import CallFailed, call, run
from evaluate.models.protocol import Model
from evaluate.results import Outcome, Outcomes, kinds, scored
from evaluate.statistics import additive, ratio, t_test
from evaluate.tasks.protocol import Measure
from optimize.learning.doubtful import doubtful_references
from optimize.learning.protocol import Ablation, Findings, Hyperparameters, Needs, Problem, first_part, until_capped
from optimize.selection.diagnosis import Tried
from optimize.selection.leaderboard import MIN_ROWS, Candidate, Leaderboard
from optimize.strategies.empirical import Empirical, advice_in
from optimize.strategies.parts.empirical import FIRST_EXPERIENCE
from optimize.teacher.cases import Case
from optimize.teacher.reflection import Reflection, Teacher

_MOST_ROWS = 400
"""Every round's experience is scored on so many validation rows at most."""


def chain(first: Empirical, student: Model, teacher: Teacher, samples: Sequence[Sample], seed: int) -> list[Reflection]:
    """Runs one chain of the paper's loop, with a round for each sample."""
    strategy = first
    noun = first.prompt.noun
    rounds = []
    for number, sample in enumerate(samples, 1):
        question = sample.question
        try:  # equation 3: the student reasons under the current experience
            reply = run(call(student, strategy.rewrite_request(question)))
        except CallFailed as error:
            if error.failure.retryable:
                raise UserError(f"The student gives no reply ({error}). The same command resumes the run.") from None
            same = strategy.experience
            reason = f"the student's call failed ({error})"
            rounds.append(Reflection(seed, number, sample.id, "", same, same, "rejected", ((reason, ""),)))
            continue
        case = Case(sample.id, sample.images, sample.instruction, reply.text, history=sample.history, noun=noun)
        reflection = run(teacher.reflect(strategy.experience, case, seed, number))  # equation 4
        strategy = strategy.changed(experience=reflection.after)  # equation 6
        rounds.append(reflection)
    return rounds


def run_chains(problem: Problem, first: Empirical) -> list[Candidate]:
    """Returns every round's experience, from independent chains that each draw distinct training rows."""
    params = problem.params
    train = [*problem.train, *(row for row in problem.unscored if row.split == "train")]  # it needs no reference
    rows = [row for row in target_rows(train) if not row.private]
    rounds = min(params.rounds, len(rows), problem.calls_left() // params.seeds)
    if params.ablation.no_reflection:
        rounds = 0

    def drawn(seed: int) -> list[Sample]:
        samples = random.Random(seed).sample(rows, rounds)
        return samples[:1] * rounds if params.ablation.one_sample else samples

    student = problem.evaluator.student
    teacher = params.teacher(problem.teacher)
    seeds = range(params.seed, params.seed + params.seeds)
    chains = problem.evaluator.executor([partial(chain, first, student, teacher, drawn(seed), seed) for seed in seeds])
    return [_candidate(first, reflection) for reflection in itertools.chain(*chains)]


def _candidate(first: Empirical, reflection: Reflection) -> Candidate:
    name = f"seed {reflection.chain} round {reflection.round}"
    strategy = first.changed(experience=reflection.after)
    return Candidate(name, "learned", strategy, reflection.chain, reflection.round, reflection)


class Paper:
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        rounds = params.seeds * params.rounds
        per_row = 1 + len(params.frames) + 2 * (1 + rounds)
        rows = len(first_part(validation, _MOST_ROWS))
        calls = rounds + per_row * rows
        return Needs(calls, params.teaching.most_calls(rounds), per_request=2, likely=calls, likely_teacher=rounds)

    def learn(self, problem: Problem) -> Findings:
        leaderboard = problem.leaderboard(problem.validation, _MOST_ROWS)
        rounds: list[Candidate] = []
        finalists: list[Candidate] = []

        def steps() -> None:
            frames = [leaderboard.direct, *problem.frames()]
            problem.on_stage("Choosing the frame")
            rows = leaderboard.score(frames, leaderboard.rows)
            leaderboard.framed = leaderboard.best(frames)
            prompt = leaderboard.framed.strategy.prompt
            first = problem.params.empirical(prompt, advice_in(problem.start) or FIRST_EXPERIENCE)
            problem.on_stage("The teacher's rounds")
            rounds.extend(run_chains(problem, first))
            problem.on_stage("Scoring the rounds")
            learned = [Candidate("round 0", "learned", first, round=0), *rounds, *problem.own_candidates(prompt)]
            if problem.start:
                leaderboard.incumbent = Candidate("incumbent", "incumbent", problem.start)
                leaderboard.score([leaderboard.incumbent], rows)
            if len(leaderboard.score(learned, rows)) >= min(MIN_ROWS, len(leaderboard.rows)):
                finalists.extend(learned)

        details: dict[str, Any] = {**until_capped(steps)}
        reflections = [candidate.reflection for candidate in rounds if candidate.reflection]
        last = list({candidate.seed: candidate for candidate in rounds}.values())
        details["seeds"] = over_seeds(leaderboard, last)
        selected = leaderboard.gate(finalists)
        doubtful = doubtful_references(leaderboard, selected)
        teacher = problem.params.teacher(problem.teacher)
        tried = Tried(teacher=problem.params.reflects, capable_teacher=not teacher.is_guided)
        return Findings(leaderboard, selected, reflections, details, doubtful=doubtful, tried=tried)


def over_seeds(leaderboard: Leaderboard, last: Sequence[Candidate]) -> dict[str, Any]:
    """Makes the paper's table of each chain's last experience. Its t-test knows nothing of variation over rows."""
    table: dict[str, Any] = {}
    for kind, rows in kinds(leaderboard.rows).items():
        rows = [row for row in rows if all(row.id in leaderboard.outcomes[candidate] for candidate in last)]
        means = [leaderboard.mean(candidate, rows) for candidate in last]
        scores = [mean for mean in means if mean is not None]
        if not scores:
            continue
        others = {"direct": leaderboard.direct, "framed": leaderboard.framed}
        table[kind] = seed_figures(scores, {name: leaderboard.mean(one, rows) or 0.0 for name, one in others.items()})
    return table


def seed_figures(scores: Sequence[float], others: dict[str, float]) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "scores": list(scores),
        "mean": statistics.fmean(scores),
        "max": max(scores),
        "min": min(scores),
        "t_test": "variation over seeds only",
        "variance": statistics.variance(scores) if len(scores) > 1 else None,
    }
    for name, base in others.items():
        figures[name] = base
        figures[f"p_against_{name}"] = t_test([score - base for score in scores])
    return figures


class Arm(Ablation):
    """One row of a table of the paper's."""

    rounds: int = Field(3, ge=1)


def last_experiences(problem: Problem, arm: Arm) -> list[Empirical]:
    """Returns the last experience of each seed. An arm has the run's ablations, and its own on top."""
    ablation = problem.params.ablation.changed(**arm.model_dump(exclude={"rounds"}, exclude_unset=True))
    params = problem.params.changed(rounds=arm.rounds, ablation=ablation)
    first = params.empirical(params.prompt)
    last = {one.seed: one.strategy for one in run_chains(replace(problem, params=params), first)}
    return [strategy for strategy in last.values() if isinstance(strategy, Empirical)] or [first]


def averaged(seeds: Sequence[Outcomes]) -> Outcomes:
    """Averages each row over the seeds, and keeps the first one's prediction. A row that failed for one has failed."""

    def mean(outcomes: list[Outcome]) -> Outcome:
        if failed := next((outcome for outcome in outcomes if outcome.failure), None):
            return failed
        shared = [name for name in outcomes[0].measures if all(name in one.measures for one in outcomes)]
        measures = {}
        for name in shared:
            value = statistics.fmean(one.measures[name].value for one in outcomes)
            weight = statistics.fmean(one.measures[name].weight for one in outcomes)
            measures[name] = Measure(value, weight)
        return replace(outcomes[0], measures=measures)

    seeds = [_with_additive_measures(outcomes) for outcomes in seeds]
    return {name: mean([outcomes[name] for outcomes in seeds]) for name in seeds[0]}


def _with_additive_measures(outcomes: Outcomes) -> Outcomes:
    """Labels cannot be averaged over seeds, so each row gets its part in its own seed's macro F1."""
    measures = {name: dict(outcome.measures) for name, outcome in outcomes.items()}
    for metric in {metric for found in measures.values() for metric in found}:
        rows = [found for found in measures.values() if metric in found]
        for found, measure in zip(rows, additive([found[metric] for found in rows]), strict=True):
            found[metric] = measure
    return {name: replace(outcome, measures=measures[name]) for name, outcome in outcomes.items()}


def arm_figures(seeds: Sequence[Outcomes], direct: Outcomes, samples: Sequence[Sample], metric: str) -> dict[str, Any]:
    table = {}
    for kind, rows in kinds(scored(samples, direct, *seeds)).items():
        scores = [_score(outcomes, rows, metric) for outcomes in seeds]
        table[kind] = seed_figures(scores, {"direct": _score(direct, rows, metric)})
    return table


def _score(outcomes: Outcomes, rows: Sequence[Sample], metric: str) -> float:
    return ratio([outcomes[row.id].measures[metric] for row in rows])
