"""The paper's own protocol: no selection, and each seed's last experience scored on the whole evaluation set."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes, kinds, scored
from evaluate.statistics import ratio
from evaluate.tasks.protocol import Measure
from optimize.learning.paper import run_chains, seed_figures
from optimize.learning.protocol import Ablation, Problem
from optimize.strategies.empirical import Empirical


class Arm(Ablation):
    """One row of a table of the paper's."""

    rounds: int = Field(3, ge=1)


def last_experiences(problem: Problem, arm: Arm) -> list[Empirical]:
    """One for each seed. An arm has the run's ablations, and its own on top."""
    ablation = problem.params.ablation.model_copy(update=arm.model_dump(exclude={"rounds"}, exclude_unset=True))
    params = problem.params.model_copy(update={"rounds": arm.rounds, "ablation": ablation})
    first = params.empirical(params.prompt)
    last = {one.seed: one.strategy for one in run_chains(replace(problem, params=params), first)}
    return [strategy for strategy in last.values() if isinstance(strategy, Empirical)] or [first]


def averaged(seeds: Sequence[Outcomes]) -> Outcomes:
    """Each row's mean over the seeds, with the first seed's prediction. A row that failed for one has failed."""

    def mean(outcomes: list[Outcome]) -> Outcome:
        if failed := next((outcome for outcome in outcomes if outcome.failure), None):
            return failed
        shared = [name for name in outcomes[0].measures if all(name in one.measures for one in outcomes)]
        columns = {name: zip(*(one.measures[name] for one in outcomes), strict=True) for name in shared}
        return replace(outcomes[0], measures={k: Measure(*map(statistics.fmean, v)) for k, v in columns.items()})

    return {name: mean([outcomes[name] for outcomes in seeds]) for name in seeds[0]}


def over_seeds(seeds: Sequence[Outcomes], direct: Outcomes, samples: Sequence[Sample], metric: str) -> dict[str, Any]:
    table = {}
    for kind, rows in kinds(scored(samples, direct, *seeds)).items():
        base, *scores = (ratio([outcomes[row.id].measures[metric] for row in rows]) for outcomes in (direct, *seeds))
        table[kind] = seed_figures(scores, {"direct": base})
    return table
