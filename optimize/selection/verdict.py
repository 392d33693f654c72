"""What the test rows say about the selected candidate, and what to do about it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcomes
from evaluate.statistics import MIN_GROUPS, Estimate
from optimize.selection.evidence import Evidence, Obstacle, Yardstick, lead_over, safety_of

__all__ = ["GRAVE", "Evidence", "Verdict", "judge_test", "lead_over", "slice_rows"]

Gain = Literal["proven", "frame only", "unproven", "none"]
Action = Literal["deploy", "deploy frame", "keep", "withheld"]
Flaw = Literal["baseline cut off", "baseline failed", "too few photos", "judge unreliable"]

GRAVE = ("harmed", "fails", "no better than a baseline", "error limit")
"""The reasons not to deploy that more photos would not remove."""
_MOST_MORE_PHOTOS = 2000
"""No more than this is suggested, unless the user already has more."""
MAX_BROKEN_SHARE = 0.1
"""The share of the rows that the user's own prompt may leave unanswered and still be a fair baseline."""


@dataclass(frozen=True, slots=True)
class Verdict:
    gain: Gain
    selected: Evidence
    frame: Evidence | None
    """The answer frame's own evidence, where the frame differs from the user's prompt."""
    photos: float
    """How many groups the user needed for so many to be judged."""
    subject: str = "the experience"
    vague: bool = True
    """Whether the target rows are the vague ones. Where none is vague, they are all the rows."""
    only_a_frame: bool = False
    """Whether the selected candidate does just what the frame does."""
    flaw: Flaw | None = None
    withheld: str = ""
    """The test's flaw in words."""
    caveats: tuple[str, ...] = ()
    doubt: str = ""
    """Why a gain is unproven although its interval lies above 0. Nothing is deployed under a doubt."""
    unmet_limit: str = ""
    """Why the user's limit on the error is not met. Nothing is deployed then."""
    frame_falls_short: str = ""
    """Why the frame alone may not take the experience's place, whatever it scores. It ends a sentence."""
    incumbent_does_harm: bool = False
    """Whether it is worse than the user's prompt. A run may start from a candidate that no verdict has passed."""
    cap: str = ""
    """The key of the cap that ended learning early, if one did."""

    @property
    def keeps(self) -> Literal["incumbent", "direct"]:
        """What the user is to run if nothing is deployed."""
        return "incumbent" if "incumbent" in self.selected.over and not self.incumbent_does_harm else "direct"

    @property
    def action(self) -> Action:
        """The advice, the report's colour and the alias `champion` follow from this alone."""
        if self.withheld:
            return "withheld"
        if self.doubt or self.unmet_limit:
            return "keep"
        deployable = self.selected.obstacle is None
        if deployable and self.gain == "proven":
            return "deploy"
        frame = None if self.frame_falls_short else self.frame
        if frame and (frame.obstacle is None or frame.wins_on_general_rows):
            return "deploy frame"
        # It is proven better than what the user has, and the cheaper frame cannot take its place.
        return "deploy" if deployable else "keep"

    @property
    def reason(self) -> Flaw | Obstacle | Literal["error limit"] | None:
        """Why nothing is deployed."""
        if self.withheld:
            return self.flaw
        if self.unmet_limit:
            return "error limit"
        if self.action != "keep":
            return None
        return self.selected.obstacle or "unproven"

    @property
    def champion(self) -> bool:
        """Whether the alias moves: to the selected candidate on "deploy", and to the frame on "deploy frame"."""
        return self.action in ("deploy", "deploy frame")

    @property
    def in_question(self) -> Evidence:
        """The evidence of the contender which the advice is about."""
        return self.frame if self.frame and self.action == "deploy frame" else self.selected

    def more_for_gains(self) -> dict[str, int]:
        """Estimates how many more photos would prove the first lead that is still open, by the name of its rival."""
        if self.withheld or self.doubt or self.reason in GRAVE:
            return {}
        for rival in ("incumbent", "direct", "framed"):
            if not self.selected.beats(rival):
                count = self._more_photos(self.selected.over[rival], 0.0)
                return {rival: count} if count else {}
        return {}

    def more_for_safety(self) -> dict[str, int]:
        """Estimates how many more photos would rule out a loss by what is deployed, for each slice that is open."""
        if not self.champion:
            return {}
        evidence = self.in_question
        counts = {}
        for name, lead in evidence.slices.items():
            if not (lead and evidence.safety[name] == "undetermined"):
                continue
            if count := self._more_photos(lead, -evidence.tolerance):
                counts[name] = count
        return counts

    def without_claims(self, flaw: Flaw, why: str) -> "Verdict":
        """Withholds the verdict. The figures stay, but against a broken baseline they prove no gain and no safety."""
        gain: Gain = "none" if self.gain == "none" else "unproven"
        verdict = replace(self, gain=gain, flaw=flaw, withheld=why)
        if flaw == "too few photos":
            return verdict
        frame = self.frame.without_safety() if self.frame else None
        return replace(verdict, selected=self.selected.without_safety(), frame=frame)

    def _more_photos(self, lead: Estimate, bound: float) -> int | None:
        """Returns a round number of photos, or None where it would take absurdly many to clear the bound."""
        needed = lead.groups_to_clear(bound)
        if needed is None:
            return None
        more = self.photos * (needed - lead.groups) / lead.groups
        rounded = 10 * math.ceil(more / 10)
        return rounded if rounded <= max(_MOST_MORE_PHOTOS, self.photos) else None


def slice_rows(samples: Sequence[Sample], names: Sequence[str]) -> dict[str, list[Sample]]:
    """Returns the slices that the names stand for: `column` for each of its values, or `column:value` for one."""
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
    *,
    caveats: Sequence[str] = (),
    seen_groups: Collection[str] = (),
    test_share: float = 0.25,
    subject: str = "the experience",
) -> Verdict:
    """Judges the selected candidate on the test rows, and withholds the verdict where the test itself is flawed.

    `outcomes` holds "selected" and "direct", and may hold "framed", "incumbent" and baselines that take no model.
    `caveats` are whole sentences, which are passed on. `seen_groups` are the groups, or the digests of the images, that
    were learned from: test rows with one of them are left out. `test_share` is the share of new photos that would be
    judged, and `subject` is what the sentences call "selected". Rows of a slice outside `test` are ignored.
    """
    rows = _unseen(test, set(seen_groups))
    if len(rows) < len(test):
        shown = f"{len(test) - len(rows)} of {len(test)} test rows show a photo that was also used for learning."
        caveats = [*caveats, f"{shown} The verdict leaves them out."]
    target_ids = {row.id for row in target_rows(test)}

    def judged_on(rows: Sequence[Sample]) -> Verdict:
        ids = {row.id for row in rows}
        watched = {"general": [row for row in rows if not row.ambiguous]}
        for name, members in slices.items():
            watched[name] = [row for row in members if row.id in ids]
        yardstick = Yardstick([row for row in rows if row.id in target_ids], watched, metric, tolerance)
        photos = len({row.group for row in rows}) / test_share
        return replace(_judge(outcomes, yardstick, photos), subject=subject, caveats=tuple(caveats))

    verdict = judged_on(rows)
    direct = outcomes["direct"]
    targets = [row for row in rows if row.id in target_ids]
    for some in (rows, targets):
        if withheld := _withheld_for_a_broken_baseline(verdict, direct, some):
            return withheld
    groups = verdict.selected.over["direct"].groups
    if groups < MIN_GROUPS:
        return verdict.without_claims("too few photos", _too_little_data(groups, test_share))

    cut_off = _unfairly_cut_off(direct, rows)
    if cut_off and verdict.champion and not judged_on([row for row in rows if row.id not in cut_off]).champion:
        share = f"{len(cut_off)} of {len(rows)} rows"
        why = f"the gain rests on the {share} where your prompt's answer was cut off at prompt.max_tokens."
        return verdict.without_claims("baseline cut off", why)
    return replace(verdict, caveats=(*verdict.caveats, *_caveats_about_direct(direct, rows)))


def _unseen(rows: Sequence[Sample], seen: set[str]) -> list[Sample]:
    return [row for row in rows if row.group not in seen and seen.isdisjoint(image.digest for image in row.images)]


def _judge(outcomes: dict[str, Outcomes], yardstick: Yardstick, photos: float) -> Verdict:
    rivals = {name: found for name, found in outcomes.items() if name != "selected"}
    selected = yardstick.weigh(outcomes["selected"], rivals)
    frame = None
    if "framed" in rivals and rivals["framed"] != rivals["direct"]:
        others = {name: found for name, found in rivals.items() if name != "framed"}
        frame = yardstick.weigh(rivals["framed"], others)
    return Verdict(
        _gain(selected, frame),
        selected,
        frame,
        photos,
        vague=any(row.ambiguous for row in yardstick.targets),
        only_a_frame=frame is not None and outcomes["selected"] == outcomes["framed"],
        incumbent_does_harm=_incumbent_does_harm(outcomes, yardstick),
    )


def _gain(selected: Evidence, frame: Evidence | None) -> Gain:
    if selected.beats("direct") and selected.beats("framed"):
        return "proven"
    if frame and (selected.beats("direct") or frame.beats("direct") or frame.wins_on_general_rows):
        return "frame only"
    return "unproven" if selected.over["direct"].value > 0 else "none"


def _incumbent_does_harm(outcomes: dict[str, Outcomes], yardstick: Yardstick) -> bool:
    if "incumbent" not in outcomes:
        return False
    incumbent = yardstick.weigh(outcomes["incumbent"], {"direct": outcomes["direct"]})
    loses = safety_of(incumbent.over["direct"], yardstick.tolerance) == "harmed"
    return loses or incumbent.obstacle in ("harmed", "fails")


def _too_little_data(groups: int, test_share: float) -> str:
    photos = "1 photo" if groups == 1 else f"{groups} photos"
    needed = f"at least {MIN_GROUPS}"
    if test_share < 1:
        needed += f", which is about {math.ceil(MIN_GROUPS / test_share)} before the data is split"
    return f"too little data. The rows to improve were tested on {photos}, and it takes {needed}."


def _unfairly_cut_off(direct: Outcomes, rows: Sequence[Sample]) -> set[str]:
    """Returns the ids of the rows where more room might have helped the user's prompt.

    It would not where JSON is wanted, no whole reply has any, and the reply that was cut off had not begun any.
    """
    cut_off = {row.id for row in rows if direct[row.id].cut_off}
    whole = [direct[row.id] for row in rows if row.id not in cut_off and direct[row.id].prediction]
    if whole and all(outcome.unparsed for outcome in whole):
        return {name for name in cut_off if "{" in direct[name].steps[-1].text}
    return cut_off


def _withheld_for_a_broken_baseline(verdict: Verdict, direct: Outcomes, rows: Sequence[Sample]) -> Verdict | None:
    """Returns None where the user's prompt answers enough of the rows to be a fair baseline."""
    cut_off = len(_unfairly_cut_off(direct, rows))
    failures = [outcome.failure for outcome in (direct[row.id] for row in rows) if outcome.failure]
    if cut_off + len(failures) <= MAX_BROKEN_SHARE * len(rows):
        return None
    if cut_off >= len(failures):
        why = f"was cut off at prompt.max_tokens on {cut_off} of {len(rows)} rows, so it had no fair chance."
        return verdict.without_claims("baseline cut off", f"your prompt's answer {why}")
    why = f"failed on {len(failures)} of {len(rows)} rows ({failures[0].kind}: {failures[0].message})."
    return verdict.without_claims("baseline failed", f"your prompt's call {why}")


def _caveats_about_direct(direct: Outcomes, rows: Sequence[Sample]) -> list[str]:
    caveats = []
    if cut_off := _unfairly_cut_off(direct, rows):
        share = f"{len(cut_off)} of {len(rows)} rows"
        caveats.append(f"Your prompt's answer ran past prompt.max_tokens on {share}, and scores 0 there.")
    if failed := sum(direct[row.id].failure is not None for row in rows):
        share = f"{failed} of {len(rows)} rows"
        caveats.append(f"Your prompt's call failed on {share}, which are left out of the comparison with it.")
    return caveats
