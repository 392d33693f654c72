"""One contender's leads on the test rows: over each rival, on each slice, and in each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from evaluate.data.sample import Sample
from evaluate.results import Outcome, Outcomes, compare, described, rows_by_field, scored
from evaluate.statistics import Estimate
from evaluate.tasks.protocol import FIELD

Safety = Literal["safe", "harmed", "undetermined"]
Obstacle = Literal["harmed", "fails", "no better than a baseline", "no gain", "unproven", "incumbent stands"]

_WITH_A_MODEL = ("direct", "framed", "incumbent")
"""The rivals that call the student. Any other is a baseline."""
_LARGE_GAIN = 0.05
"""A gain on the general rows must be proven to be this large to be a reason to deploy by itself."""
_MOST_FAILED = 0.1
"""A contender that fails on a larger share of the rows is not deployed, whatever it gains on the others."""


def lead_over(ours: Outcomes, theirs: Outcomes, samples: Sequence[Sample], metric: str) -> Estimate | None:
    """Returns the paired difference on the rows that the rival answers, or None without any.

    A row on which ours fails counts as wrong. One on which the rival fails is left out, so no lead rests on a failure.
    """
    wrong = {
        row.id: Outcome(measures={metric: theirs[row.id].measures[metric].as_wrong()})
        for row in _own_failures(ours, theirs, samples)
    }
    return compare(ours | wrong, theirs, samples, metric)


def _own_failures(ours: Outcomes, theirs: Outcomes, samples: Sequence[Sample]) -> list[Sample]:
    return [row for row in scored(samples, theirs) if row.id in ours and ours[row.id].failure]


def safety_of(lead: Estimate | None, tolerance: float) -> Safety:
    if lead and lead.is_above(-tolerance):
        return "safe"
    if lead and lead.is_below(0.0):
        return "harmed"
    return "undetermined"


@dataclass(frozen=True, slots=True)
class Evidence:
    """What the test rows show about one contender."""

    over: dict[str, Estimate]
    """Its lead on the target rows over "direct", and over "framed", "incumbent" and each baseline that there is."""
    slices: dict[str, Estimate | None]
    """Its lead over direct on the general rows and on each named slice."""
    safety: dict[str, Safety]
    """What each of those leads says about a loss."""
    worse_than_incumbent: dict[str, Estimate]
    """Its lead over the incumbent, on the slices where it is shown to lose."""
    failures: int
    """The number of rows that direct answers and it does not."""
    tolerance: float
    fails_often: bool = False
    """Whether the failures are so many that no gain on the other rows makes up for them."""
    fields: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    """Where the references are objects: in each field, its lead over each rival that takes a model."""

    def beats(self, rival: str) -> bool:
        """Whether the lead is proven. There is nothing to prove against a rival that the run does not have."""
        return rival not in self.over or self.over[rival].is_above(0.0)

    @property
    def baselines(self) -> dict[str, Estimate]:
        """Its leads over the rivals that take no model."""
        return {name: lead for name, lead in self.over.items() if name not in _WITH_A_MODEL}

    @property
    def harmed(self) -> list[str]:
        """The slices on which it is shown to lose, to direct or to the incumbent."""
        against_direct = [name for name, safety in self.safety.items() if safety == "harmed"]
        return list(dict.fromkeys([*against_direct, *self.worse_than_incumbent]))

    @property
    def harmed_fields(self) -> list[str]:
        return [name for name, leads in self.fields.items() if any(lead.is_below(0.0) for lead in leads.values())]

    @property
    def obstacle(self) -> Obstacle | None:
        """The gravest reason not to deploy it in place of what the user has."""
        if self.harmed or self.harmed_fields:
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

    def without_safety(self) -> "Evidence":
        """Returns the same figures, with no slice called safe."""
        safety = dict(self.safety)
        for name, finding in self.safety.items():
            if finding == "safe":
                safety[name] = "undetermined"
        return replace(self, safety=safety)

    def as_json(self) -> dict[str, Any]:
        slices = {}
        for name, lead in self.slices.items():
            figures = described(lead) if lead else {}
            slices[name] = {"verdict": self.safety[name], **figures}
        return {
            "general": self.safety["general"],
            "over": {name: described(lead) for name, lead in self.over.items()},
            "slices": slices,
            "fields": {
                name: {"harmed": name in self.harmed_fields, **described(leads["direct"])}
                for name, leads in self.fields.items()
            },
            "own_failures": self.failures,
        }


@dataclass(frozen=True, slots=True)
class Yardstick:
    """The rows and the metric by which every contender of one verdict is weighed."""

    targets: Sequence[Sample]
    watched: Mapping[str, Sequence[Sample]]
    """The rows that must not get worse: "general", and each named slice."""
    metric: str
    tolerance: float

    def weigh(self, ours: Outcomes, rivals: Mapping[str, Outcomes]) -> Evidence:
        """Compares a contender with its rivals, of which one is "direct"."""
        over = {}
        for name, rival in rivals.items():
            over[name] = lead_over(ours, rival, self.targets, self.metric) or Estimate(0.0, 0.0, 0)
        slices = self._leads_by_slice(ours, rivals["direct"])
        over_incumbent = self._leads_by_slice(ours, rivals.get("incumbent", {}))
        rows = list({row.id: row for row in (*self.targets, *self.watched["general"])}.values())
        failures = len(_own_failures(ours, rivals["direct"], rows))
        return Evidence(
            over=over,
            slices=slices,
            safety={name: safety_of(lead, self.tolerance) for name, lead in slices.items()},
            worse_than_incumbent={
                name: lead
                for name, lead in over_incumbent.items()
                if lead and safety_of(lead, self.tolerance) == "harmed"
            },
            failures=failures,
            tolerance=self.tolerance,
            fails_often=failures > _MOST_FAILED * len(rows),
            fields=_field_leads(ours, rivals, rows),
        )

    def _leads_by_slice(self, ours: Outcomes, theirs: Outcomes) -> dict[str, Estimate | None]:
        return {name: lead_over(ours, theirs, rows, self.metric) for name, rows in self.watched.items()}


def _field_leads(
    ours: Outcomes, rivals: Mapping[str, Outcomes], rows: Sequence[Sample]
) -> dict[str, dict[str, Estimate]]:
    with_a_model = [rival for rival in _WITH_A_MODEL if rival in rivals]
    by_field = {}
    for name, members in rows_by_field(rivals["direct"], rows).items():
        leads = {}
        for rival in with_a_model:
            if lead := lead_over(ours, rivals[rival], members, FIELD + name):
                leads[rival] = lead
        if "direct" in leads:
            by_field[name] = leads
    return by_field
