"""What the test rows show about one contender: its leads, its safety, and what stands in the way of deploying it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evaluate.data.sample import Sample
from evaluate.results import Outcomes, described, scored
from evaluate.statistics import Estimate, difference
from evaluate.tasks.protocol import Measure

Safety = Literal["safe", "harmed", "undetermined"]
Obstacle = Literal["harmed", "fails", "no better than a baseline", "no gain", "unproven", "incumbent stands"]

_WITH_A_MODEL = ("direct", "framed", "incumbent")
_LARGE_GAIN = 0.05
_MOST_FAILED = 0.1


def lead_over(ours: Outcomes, theirs: Outcomes, samples: Sequence[Sample], metric: str) -> Estimate | None:
    """The paired difference on the rows that the rival answers, or None without any.

    A row on which ours fails counts as wrong. One on which the rival fails is left out, so no lead rests on a failure.
    """
    rows, our_measures, their_measures = [], [], []
    for row in scored(samples, theirs):
        our = ours.get(row.id)
        if our is None or not (our.measures or our.failure):
            continue
        their_measure = theirs[row.id].measures[metric]
        rows.append(row)
        our_measures.append(our.measures[metric] if our.measures else Measure(0.0, their_measure.weight))
        their_measures.append(their_measure)
    if not rows:
        return None
    return difference(our_measures, their_measures, [row.group for row in rows])


def own_failures(ours: Outcomes, theirs: Outcomes, samples: Sequence[Sample]) -> list[Sample]:
    """The rows on which ours fails although the rival answers."""
    return [row for row in scored(samples, theirs) if row.id in ours and ours[row.id].failure]


def safety_of(lead: Estimate | None, tolerance: float) -> Safety:
    if lead is None:
        return "undetermined"
    if lead.is_above(-tolerance):
        return "safe"
    return "harmed" if lead.is_below(0.0) else "undetermined"


@dataclass(frozen=True, slots=True)
class Evidence:
    over: dict[str, Estimate]
    """Its lead on the target rows over "direct", and over "framed", "incumbent" and each baseline that there is."""
    slices: dict[str, Estimate | None]
    """Its lead over direct on the general rows and on each named slice."""
    safety: dict[str, Safety]
    """For each of those."""
    worse_than_incumbent: dict[str, Estimate]
    """Those of the same slices on which it is shown to lose to the incumbent."""
    failures: int
    """The rows that direct answers and it does not."""
    tolerance: float
    fails_often: bool = False
    """Whether those are so many that no gain on the others makes up for them."""

    def beats(self, rival: str) -> bool:
        """Whether the lead is proven. There is nothing to prove against a rival that the run does not have."""
        return rival not in self.over or self.over[rival].is_above(0.0)

    @property
    def baselines(self) -> dict[str, Estimate]:
        """Its leads over what takes no model."""
        return {name: lead for name, lead in self.over.items() if name not in _WITH_A_MODEL}

    @property
    def harmed(self) -> list[str]:
        against_direct = [name for name, safety in self.safety.items() if safety == "harmed"]
        return list(dict.fromkeys([*against_direct, *self.worse_than_incumbent]))

    @property
    def obstacle(self) -> Obstacle | None:
        """The gravest reason not to deploy it in place of what the user has."""
        if self.harmed:
            return "harmed"
        if self.fails_often:
            return "fails"
        if any(lead.value <= 0 for lead in self.baselines.values()):
            return "no better than a baseline"
        if not self.beats("incumbent"):
            return "incumbent stands"
        if self.over["direct"].value <= 0:
            return "no gain"
        return None if self.beats("direct") else "unproven"

    @property
    def wins_on_general_rows(self) -> bool:
        """Whether it holds its own on the target rows, and a large gain on the general rows is proven."""
        general = self.slices["general"]
        holds_its_own = self.obstacle in ("no gain", "unproven") and self.over["direct"].value >= -self.tolerance
        return holds_its_own and general is not None and general.is_above(_LARGE_GAIN)

    def as_json(self) -> dict[str, Any]:
        return {
            "general": self.safety["general"],
            "over": {name: described(lead) for name, lead in self.over.items()},
            "slices": {
                name: {"verdict": self.safety[name], **(described(lead) if lead else {})}
                for name, lead in self.slices.items()
            },
            "own_failures": self.failures,
        }


def weigh(
    ours: Outcomes,
    rivals: Mapping[str, Outcomes],
    targets: Sequence[Sample],
    watched: Mapping[str, Sequence[Sample]],
    metric: str,
    tolerance: float,
) -> Evidence:
    """`rivals` holds "direct". `watched` holds "general", and names the rows that must not get worse."""
    over = {name: lead_over(ours, rival, targets, metric) or Estimate(0.0, 0.0, 0) for name, rival in rivals.items()}
    slices = {name: lead_over(ours, rivals["direct"], rows, metric) for name, rows in watched.items()}
    worse_than_incumbent = {}
    if "incumbent" in rivals:
        for name, rows in watched.items():
            lead = lead_over(ours, rivals["incumbent"], rows, metric)
            if lead and safety_of(lead, tolerance) == "harmed":
                worse_than_incumbent[name] = lead
    rows = list({row.id: row for row in (*targets, *watched["general"])}.values())
    failed = len(own_failures(ours, rivals["direct"], rows))
    safety = {name: safety_of(lead, tolerance) for name, lead in slices.items()}
    return Evidence(over, slices, safety, worse_than_incumbent, failed, tolerance, failed > _MOST_FAILED * len(rows))
