"""Today's scores against an earlier run's, row by row: the gate for CI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.results import Outcomes, described, kinds, scored
from evaluate.statistics import Estimate, chance_of_a_drop, changes_by_group, difference, holm
from evaluate.tasks.protocol import Measure
from optimize.selection.wording import counted

_FALSE_ALARMS = 0.025
"""How often noise may trip the gate: so often on the two kinds of row together, and as often on all the slices."""
_BLATANT_DROP = 0.5
_BLATANT_ROWS = 3
"""A kind of row that loses half of the scale and this many whole rows has regressed, on however few photos."""
_ONE_SIDED_DROP = 0.2
_ONE_SIDED_PHOTOS = 4
"""So has one that loses this much, with this many photos worse and none better."""
_ROUNDING = 1e-9
_LABELS = {"ambiguous": "Vague", "general": "General"}


@dataclass(frozen=True, slots=True)
class Change:
    """On one kind of row, or one slice."""

    lead: Estimate
    """Today's score less the earlier one."""
    rows: int
    worse: int
    better: int
    regressed: bool = False


@dataclass(frozen=True, slots=True)
class Regression:
    changes: dict[str, Change]
    """For "ambiguous", "general" and each slice, where both runs have such rows."""
    worse: list[str]
    """The ids of the rows that got worse, the largest drop first."""
    now_failing: list[str]
    """The ids of the rows that had a score, and whose call fails today."""
    only_today: int
    only_earlier: int
    tolerance: float

    @property
    def regressed(self) -> bool:
        return any(change.regressed for change in self.changes.values())

    def sentences(self) -> list[str]:
        """The first can stand alone, as a headline."""
        said = [f"There is {'a' if self.regressed else 'no'} regression against the earlier run."]
        said += [self._describe(name, change) for name, change in self.changes.items()]
        if self.now_failing:
            failing = counted(len(self.now_failing), "row")
            said.append(f"The call now fails on {failing} that had a score. Each counts as a wrong answer.")
        if self.only_today:
            said.append(f"Not compared: {counted(self.only_today, 'row')} without a score in the earlier run.")
        if self.only_earlier:
            said.append(f"Not compared: {counted(self.only_earlier, 'row')} that only the earlier run scored.")
        return said

    def _describe(self, name: str, change: Change) -> str:
        if change.regressed:
            finding = "regressed"
        elif not change.worse and not change.better:
            return f"{_LABELS.get(name, name)} rows: unchanged ({counted(change.rows, 'row')})."
        elif change.lead.value >= 0:
            finding = "no worse"
        elif change.lead.value >= -self.tolerance:
            finding = "lower, within gate.tolerance"
        else:
            finding = "lower, but that may be chance"
        counts = f"of {counted(change.rows, 'row')}, {change.worse} got worse and {change.better} better"
        return f"{_LABELS.get(name, name)} rows: {finding} ({100 * change.lead.value:+.1f} points; {counts})."

    def as_json(self) -> dict[str, Any]:
        sentences = self.sentences()
        return {
            "regressed": self.regressed,
            "changes": {
                name: {"regressed": one.regressed, "rows": one.rows, "worse": one.worse, "better": one.better}
                | described(one.lead)
                for name, one in self.changes.items()
            },
            "worse": self.worse,
            "now_failing": self.now_failing,
            "only_today": self.only_today,
            "only_earlier": self.only_earlier,
            "text": " ".join(sentences),
            "sentences": sentences,
        }


def check_regression(
    today: Outcomes,
    earlier: Outcomes,
    samples: Sequence[Sample],
    slices: Mapping[str, Sequence[Sample]],
    metric: str,
    tolerance: float,
) -> Regression:
    """A regression is a drop of more than `tolerance` that noise between equal models would rarely give.

    Every row weighs the same, since a stored run keeps each row's score and no weight. A row that now fails scores 0.
    """
    rows = [row for row in scored(samples, earlier) if row.id in today]
    rows = [row for row in rows if today[row.id].measures or today[row.id].failure]
    if not rows:
        raise UserError(
            "baseline: no row has a score in both runs, so there is nothing to compare. Rows are matched by id: "
            "score the same file, with the same data.split and seed."
        )
    before = {row.id: earlier[row.id].score(metric) or 0.0 for row in rows}
    now = {row.id: today[row.id].score(metric) or 0.0 for row in rows}
    moves = {row.id: round(now[row.id] - before[row.id], 9) for row in rows}

    def changes_of(parts: Mapping[str, Sequence[Sample]]) -> dict[str, Change]:
        changes = {}
        for name, members in parts.items():
            if shared := [row for row in members if row.id in moves]:
                ours, theirs = ([Measure(scores[row.id]) for row in shared] for scores in (now, before))
                lead = difference(ours, theirs, [row.group for row in shared])
                worse, better = sum(moves[row.id] < 0 for row in shared), sum(moves[row.id] > 0 for row in shared)
                changes[name] = Change(lead, len(shared), worse, better)
        return changes

    by_kind, by_slice = changes_of(kinds(rows)), changes_of(slices)
    dropped = {*_beyond_noise(by_kind), *_beyond_noise(by_slice), *_blatant(by_kind)}
    changes = {
        name: replace(change, regressed=name in dropped and change.lead.value < -tolerance)
        for name, change in (by_kind | by_slice).items()
    }
    worse = sorted((name for name, move in moves.items() if move < 0), key=moves.__getitem__)
    now_failing = [row.id for row in rows if today[row.id].failure]
    only_earlier = sum(name not in moves for name, outcome in earlier.items() if outcome.measures)
    return Regression(changes, worse, now_failing, len(samples) - len(rows), only_earlier, tolerance)


def _beyond_noise(changes: Mapping[str, Change]) -> list[str]:
    """A part in which no row moved could raise no false alarm, so the correction does not count it."""
    chances = {name: chance_of_a_drop(change.lead) for name, change in changes.items() if change.worse or change.better}
    return [name for name, chance in zip(chances, holm(list(chances.values())), strict=True) if chance < _FALSE_ALARMS]


def _blatant(changes: Mapping[str, Change]) -> list[str]:
    names = []
    for name, change in changes.items():
        drop, by_photo = -change.lead.value, changes_by_group(change.lead)
        collapsed = drop >= _BLATANT_DROP and round(drop * change.rows, 6) >= _BLATANT_ROWS
        one_sided = by_photo.max() < _ROUNDING and (by_photo < -_ROUNDING).sum() >= _ONE_SIDED_PHOTOS
        if collapsed or (one_sided and drop >= _ONE_SIDED_DROP):
            names.append(name)
    return names
