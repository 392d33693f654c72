"""Which of an `evaluate` run's entries the verdict is about, and what it says."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.results import Outcomes, compare, described, kinds
from evaluate.tasks.protocol import Task
from optimize.selection.coverage import Coverage
from optimize.selection.verdict import in_points, judge_test

_ALPHA = 0.05


@dataclass(frozen=True, slots=True)
class Scored:
    rows: list[Sample]
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    frames: dict[str, Outcomes] = field(default_factory=dict)
    """Each experience's frame alone, for the verdict."""
    seeds: dict[str, Any] = field(default_factory=dict)

    def rivals(self) -> list[str]:
        """The entries that the verdict may be about: the experiences, or else all but direct."""
        others = [name for name in self.outcomes if name != "direct"]
        return [name for name in others if name.startswith("experience")] or others or ["direct"]

    def subject(self, metric: str) -> str:
        """Of several, the one that leads direct the most, and without direct, the first."""

        def lead(name: str) -> float:
            found = compare(self.outcomes[name], self.outcomes["direct"], target_rows(self.rows), metric)
            return found.value if found else 0.0

        return max(self.rivals(), key=lead) if "direct" in self.outcomes else self.rivals()[0]

    def judged(self, subject: str) -> dict[str, Outcomes]:
        """The subject, the user's prompt and the subject's frame, under the verdict's names for them."""
        found = {"selected": self.outcomes[subject], "direct": self.outcomes.get("direct")}
        return {name: one for name, one in (found | {"framed": self.frames.get(subject)}).items() if one is not None}

    def differences(self, metric: str) -> list[dict[str, Any]]:
        """Each further experience, or file of predictions, against the first, row by row."""
        found = []
        for kind in ("experience", "predictions"):
            names = [name for name in self.outcomes if name.startswith(kind)]
            for name in names[1:]:
                pair = self.outcomes[name], self.outcomes[names[0]]
                leads = {k: lead for k, rows in kinds(self.rows).items() if (lead := compare(*pair, rows, metric))}
                text = "; ".join(f"on {rows} rows {in_points(lead)}" for rows, lead in leads.items())
                entry = {"entry": name, "against": names[0], "text": f"{name}, against {names[0]}: {text}."}
                found.append(entry | {rows: described(lead) for rows, lead in leads.items()})
        return found


def verdict_on(
    subject: str,
    scored: Scored,
    task: Task,
    summary: dict[str, Any],
    baselines: dict[str, Outcomes],
    slices: dict[str, list[Sample]],
    tolerance: float,
    caveats: Sequence[str],
    learned_from: set[str],
    coverage: Coverage | None = None,
) -> dict[str, Any]:
    """For summary.json, or nothing without direct. The best of several is proven only by its corrected p-value."""
    if subject == "direct" or not summary["results"].get("direct"):
        return {}
    outcomes = scored.judged(subject)
    outcomes |= {name: found for name, found in baselines.items() if name not in task.ceilings}
    verdict = judge_test(
        *(outcomes, scored.rows, slices, task.metric, tolerance),
        caveats=caveats,
        seen_groups=learned_from,
        test_share=1,
        subject="the experience" if subject == "experience" else subject,
    )
    if coverage:
        verdict = coverage.applied_to(verdict)
    kind = "ambiguous" if any(row.ambiguous for row in scored.rows) else "general"
    corrected = summary["comparison"][subject].get(kind, {}).get("p_corrected") or 0
    if len(scored.rivals()) > 1 and verdict.champion and corrected > _ALPHA:
        doubt = f"It is the best of {len(scored.rivals())} entries, and corrected for that, p is {corrected:.2f}."
        verdict = replace(verdict, gain="unproven", doubt=doubt)
    return {"verdict": verdict.as_json() | {"subject": subject}}
