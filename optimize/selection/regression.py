"""Today's scores against an earlier run's, row by row: the gate for CI."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.results import Outcomes, described, kinds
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
class Score:
    """One row's score in both runs."""

    row: Sample
    today: float
    earlier: float

    @property
    def move(self) -> float:
        return round(self.today - self.earlier, 9)


@dataclass(frozen=True, slots=True)
class Change:
    """How one kind of row, or one slice, has moved since the earlier run."""

    lead: Estimate
    rows: int
    worse: int
    better: int
    regressed: bool = False

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "Change":
        today = [Measure(score.today) for score in scores]
        earlier = [Measure(score.earlier) for score in scores]
        return cls(
            lead=difference(today, earlier, [score.row.group for score in scores]),
            rows=len(scores),
            worse=sum(score.move < 0 for score in scores),
            better=sum(score.move > 0 for score in scores),
        )

    @property
    def has_moved(self) -> bool:
        return bool(self.worse or self.better)

    @property
    def is_blatant(self) -> bool:
        """Whether the drop is so plain that it needs no test, for which there may be too few photos."""
        drop = -self.lead.value
        if drop >= _BLATANT_DROP and round(drop * self.rows, 6) >= _BLATANT_ROWS:
            return True
        by_photo = changes_by_group(self.lead)
        is_one_sided = by_photo.max() < _ROUNDING and (by_photo < -_ROUNDING).sum() >= _ONE_SIDED_PHOTOS
        return bool(is_one_sided and drop >= _ONE_SIDED_DROP)

    def in_words(self, tolerance: float) -> str:
        rows = counted(self.rows, "row")
        if not self.has_moved:
            return f"unchanged ({rows})"
        if self.regressed:
            finding = "regressed"
        elif self.lead.value >= 0:
            finding = "no worse"
        elif self.lead.value >= -tolerance:
            finding = "lower, within gate.tolerance"
        else:
            finding = "lower, but that may be chance"
        points = f"{100 * self.lead.value:+.1f} points"
        return f"{finding} ({points}; of {rows}, {self.worse} got worse and {self.better} better)"

    def as_json(self) -> dict[str, Any]:
        counts = {"rows": self.rows, "worse": self.worse, "better": self.better}
        return {"regressed": self.regressed, **counts, **described(self.lead)}


@dataclass(frozen=True, slots=True)
class Regression:
    """The comparison of two runs."""

    changes: dict[str, Change]
    """The change of each kind of row and of each slice, by name."""
    tolerance: float
    worse: list[str]
    """The ids of the rows that got worse, from the largest drop."""
    now_failing: list[str]
    """The ids of the rows that had a score, and whose call now fails."""
    only_today: int
    only_earlier: int

    @property
    def regressed(self) -> bool:
        return any(change.regressed for change in self.changes.values())

    def sentences(self) -> list[str]:
        """The first of them can stand alone, as a headline."""
        said = [f"There is {'a' if self.regressed else 'no'} regression against the earlier run."]
        for name, change in self.changes.items():
            said.append(f"{_LABELS.get(name, name)} rows: {change.in_words(self.tolerance)}.")
        if self.now_failing:
            rows = counted(len(self.now_failing), "row")
            said.append(f"The call now fails on {rows} that had a score. Each counts as a wrong answer.")
        if self.only_today:
            said.append(f"Not compared: {counted(self.only_today, 'row')} without a score in the earlier run.")
        if self.only_earlier:
            said.append(f"Not compared: {counted(self.only_earlier, 'row')} that only the earlier run scored.")
        return said

    def as_json(self) -> dict[str, Any]:
        said = self.sentences()
        return {
            "regressed": self.regressed,
            "changes": {name: change.as_json() for name, change in self.changes.items()},
            "worse": self.worse,
            "now_failing": self.now_failing,
            "only_today": self.only_today,
            "only_earlier": self.only_earlier,
            "text": " ".join(said),
            "sentences": said,
        }


def check_regression(
    today: Outcomes,
    earlier: Mapping[str, float],
    samples: Sequence[Sample],
    slices: Mapping[str, Sequence[Sample]],
    metric: str,
    tolerance: float,
) -> dict[str, Any]:
    """Compares two runs for summary.json. A regression is a drop of over `tolerance` that equal models rarely give.

    Every row weighs the same, since a stored run keeps each row's score and no weight. A row that now fails scores 0.
    """
    in_both = [row for row in samples if row.id in earlier and row.id in today]
    rows = [row for row in in_both if today[row.id].measures or today[row.id].failure]
    if not rows:
        raise UserError("baseline: no row has a score in both runs. Score the same file, with the same split and seed.")
    scores = {row.id: Score(row, today[row.id].score(metric) or 0.0, earlier[row.id]) for row in rows}

    changes = _tested(kinds(rows), scores, tolerance)
    for name, change in changes.items():
        if change.lead.value < -tolerance and change.is_blatant:
            changes[name] = replace(change, regressed=True)
    changes |= _tested(slices, scores, tolerance)

    worse = sorted((score for score in scores.values() if score.move < 0), key=lambda score: score.move)
    regression = Regression(
        changes,
        tolerance,
        worse=[score.row.id for score in worse],
        now_failing=[row.id for row in rows if today[row.id].failure],
        only_today=len(samples) - len(rows),
        only_earlier=len(earlier.keys() - scores.keys()),
    )
    return regression.as_json()


def _tested(parts: Mapping[str, Sequence[Sample]], scores: Mapping[str, Score], tolerance: float) -> dict[str, Change]:
    """Tests each part for a drop. By Holm's correction, all the parts together share the false alarms."""
    changes = {}
    for name, members in parts.items():
        if shared := [scores[row.id] for row in members if row.id in scores]:
            changes[name] = Change.of(shared)
    # A part that has not moved could raise no false alarm, so the correction does not count it.
    moved = [name for name, change in changes.items() if change.has_moved]
    chances = holm([chance_of_a_drop(changes[name].lead) for name in moved])
    for name, chance in zip(moved, chances, strict=True):
        if chance < _FALSE_ALARMS and changes[name].lead.value < -tolerance:
            changes[name] = replace(changes[name], regressed=True)
    return changes
