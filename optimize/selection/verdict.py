"""What the test rows say about the selected candidate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcomes, compare, described
from evaluate.statistics import MIN_GROUPS, Estimate

Gain = Literal["proven", "frame only", "unproven", "none"]
Safety = Literal["safe", "harmed", "undetermined"]

_GAIN_WORDS = {
    "proven": "The gain over the best answer frame is proven",
    "frame only": "The gain over the direct prompt is proven, but none beyond the answer frame",
    "unproven": "There is a gain over the direct prompt, but it is unproven",
    "none": "There is no gain over the direct prompt",
}
_ADVICE = {
    "proven": "Deploy the experience.",
    "frame only": "Deploy the answer frame. Whatever the experience adds to it costs calls, and is not proven.",
    "unproven": "Keep your prompt for now, and run again with more photos.",
    "none": "Keep your prompt. A stronger teacher, clear labels or more rows may help.",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    gain: Gain
    over: dict[str, Estimate]
    """The selected candidate's lead on the target rows, over "direct", "framed" and each baseline."""
    slices: dict[str, Estimate | None]
    """Its lead over direct on the general rows and on each named slice."""
    tolerance: float
    doubt: str = ""
    """Why a gain is unproven although its interval lies above 0."""

    def safety(self, name: str) -> Safety:
        interval = found.interval if (found := self.slices[name]) else None
        if interval and interval[1] < 0:
            return "harmed"
        return "safe" if interval and interval[0] > -self.tolerance else "undetermined"

    @property
    def champion(self) -> bool:
        return self.gain in ("proven", "frame only") and all(self.safety(name) != "harmed" for name in self.slices)

    def advice(self) -> str:
        """What to do about it."""
        if harmed := [name for name in self.slices if self.safety(name) == "harmed"]:
            return f"Do not deploy it: it harms the {harmed[0]} rows. Add more such rows, and learn again."
        if any(found.value <= 0 for name, found in self.over.items() if name not in ("direct", "framed")):
            return "Do not deploy it: a baseline that takes no model does as well. Try a stronger student."
        return _ADVICE[self.gain]

    def more_groups(self) -> dict[str, int]:
        """For each open question that the data leans the right way on, about how many more groups would settle it.

        Only a quarter of new groups goes to test, hence the factor of 4.
        """
        open_questions = {
            f"{name} rows": (found, -self.tolerance)
            for name, found in self.slices.items()
            if self.safety(name) == "undetermined"
        }
        if self.gain in ("unproven", "frame only") and not self.doubt:
            name = "direct" if self.gain == "unproven" else "framed"
            open_questions = {f"gain over {name}": (self.over[name], 0.0), **open_questions}
        return {
            name: 4 * (needed - found.groups)
            for name, (found, bound) in open_questions.items()
            if found and (needed := found.groups_to_clear(bound))
        }

    def sentences(self) -> list[str]:
        lead = self.over["framed" if self.gain == "proven" else "direct"]
        said = [f"{_GAIN_WORDS[self.gain]} ({in_points(lead)}).", *[self.doubt] * bool(self.doubt)]
        if self.gain != "proven" and self.over["framed"].error and self.over["framed"] != self.over["direct"]:
            said.append(f"Against the frame alone: {in_points(self.over['framed'])}.")
        for name, found in self.slices.items():
            detail = in_points(found) if found else "there are none"
            said.append(f"{name.capitalize() if name == 'general' else name} rows: {self.safety(name)} ({detail}).")
        for name, found in self.over.items():
            if name not in ("direct", "framed") and min(found.value, *found.interval or [1]) <= 0:
                verb = "is" if found.value <= 0 else "may be"
                rival = "the constant answer" if name == "constant" else f'the baseline "{name}"'
                said.append(f"It {verb} no better than {rival} ({in_points(found)}).")
        said += [f"About {count:,} more images would settle the {name}." for name, count in self.more_groups().items()]
        return said

    def as_json(self) -> dict[str, Any]:
        return {
            "gain": self.gain,
            "general": self.safety("general"),
            "champion": self.champion,
            "over": {name: described(found) for name, found in self.over.items()},
            "slices": {
                name: {"verdict": self.safety(name), **(described(found) if found else {})}
                for name, found in self.slices.items()
            },
            "more_images": self.more_groups(),
            "text": " ".join(self.sentences()),
            "sentences": self.sentences(),
            "advice": self.advice(),
        }


def in_points(found: Estimate) -> str:
    if found.interval is None:
        return f"{100 * found.value:+.1f} points; too little data, {found.groups} of {MIN_GROUPS} groups"
    low, high = found.interval
    return f"{100 * found.value:+.1f} points, 95% interval {100 * max(-1, low):+.1f} to {100 * min(1, high):+.1f}"


def slice_rows(samples: Sequence[Sample], names: Sequence[str]) -> dict[str, list[Sample]]:
    """The slices that the names stand for: `column` for each of its values, or `column:value` for one."""
    slices: dict[str, list[Sample]] = {}
    for name in names:
        column, _, wanted = name.partition(":")
        found: dict[str, list[Sample]] = {}
        for sample in samples:
            value = sample.ambiguity if column == "ambiguity" else sample.extra.get(column.lower())
            if value not in (None, "") and wanted in ("", str(value)):
                found.setdefault(f"{column}:{value}", []).append(sample)
        if not found:
            columns = sorted({"ambiguity", *(key for sample in samples for key in sample.extra)})
            raise UserError(
                f"gate.slices: no row has {name}. Write column or column:value, from: {', '.join(columns)}."
            )
        slices |= dict(sorted(found.items()))
    return slices


def judge_test(
    outcomes: dict[str, Outcomes],
    test: Sequence[Sample],
    slices: dict[str, list[Sample]],
    metric: str,
    tolerance: float,
) -> Verdict:
    """`outcomes` holds "selected", "direct", "framed" and any baselines. Rows of a slice outside test are ignored."""
    selected, targets = outcomes["selected"], target_rows(test)
    leads = {name: compare(selected, other, targets, metric) for name, other in outcomes.items() if name != "selected"}
    over = {name: lead or Estimate(0.0, 0.0, 0) for name, lead in leads.items()}

    def proven(name: str) -> bool:
        return bool((interval := over[name].interval) and interval[0] > 0)

    gain: Gain = "unproven"
    if over["direct"].value <= 0:
        gain = "none"
    elif proven("framed"):
        gain = "proven"
    elif proven("direct"):
        gain = "frame only"
    watched = {"general": [sample for sample in test if not sample.ambiguous], **slices}
    losses = {name: compare(selected, outcomes["direct"], rows, metric) for name, rows in watched.items()}
    return Verdict(gain, over, losses, tolerance)
