"""What the test rows say about the selected candidate, and what to do about it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcome, Outcomes, compare, described, rows_by_field, scored
from evaluate.statistics import MIN_GROUPS, Estimate
from evaluate.tasks.protocol import FIELD

Safety = Literal["safe", "harmed", "undetermined"]
Obstacle = Literal["harmed", "fails", "no better than a baseline", "no gain", "unproven", "incumbent stands"]

_WITH_A_MODEL = ("direct", "framed", "incumbent")
_LARGE_GAIN = 0.05
_MOST_FAILED = 0.1
Gain = Literal["proven", "frame only", "unproven", "none"]
Action = Literal["deploy", "deploy frame", "keep", "withheld"]
Flaw = Literal["baseline cut off", "baseline failed", "too few photos", "judge unreliable"]

GRAVE = ("harmed", "fails", "no better than a baseline", "error limit")
"""The reasons not to deploy that more photos would not remove."""
_MOST_MORE_PHOTOS = 2000
"""No more than this is suggested, unless the user already has more."""
MAX_BROKEN_SHARE = 0.1
"""Of the rows, how many the user's own prompt may leave unanswered and still be a fair baseline."""


def lead_over(ours: Outcomes, theirs: Outcomes, samples: Sequence[Sample], metric: str) -> Estimate | None:
    """The paired difference on the rows that the rival answers, or None without any.

    A row on which ours fails counts as wrong. One on which the rival fails is left out, so no lead rests on a failure.
    """
    failed = [row.id for row in scored(samples, theirs) if row.id in ours and ours[row.id].failure]
    wrong = {name: Outcome(measures={metric: theirs[name].measures[metric].as_wrong()}) for name in failed}
    return compare(ours | wrong, theirs, samples, metric)


def safety_of(lead: Estimate | None, tolerance: float) -> Safety:
    if lead and lead.is_above(-tolerance):
        return "safe"
    return "harmed" if lead and lead.is_below(0.0) else "undetermined"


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
    fields: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    """Where the references are objects: in each field, its lead over each rival that takes a model."""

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

    def as_json(self) -> dict[str, Any]:
        return {
            "general": self.safety["general"],
            "over": {name: described(lead) for name, lead in self.over.items()},
            "slices": {
                name: {"verdict": self.safety[name], **(described(lead) if lead else {})}
                for name, lead in self.slices.items()
            },
            "fields": {
                name: {"harmed": name in self.harmed_fields, **described(leads["direct"])}
                for name, leads in self.fields.items()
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
    against = {name: lead_over(ours, rivals.get("incumbent", {}), rows, metric) for name, rows in watched.items()}
    worse_than_incumbent = {name: one for name, one in against.items() if one and safety_of(one, tolerance) == "harmed"}
    rows = list({row.id: row for row in (*targets, *watched["general"])}.values())
    failed = sum(row.id in ours and bool(ours[row.id].failure) for row in scored(rows, rivals["direct"]))
    safety = {name: safety_of(lead, tolerance) for name, lead in slices.items()}
    fails_often = failed > _MOST_FAILED * len(rows)
    fields = _field_leads(ours, rivals, rows)
    return Evidence(over, slices, safety, worse_than_incumbent, failed, tolerance, fails_often, fields)


def _field_leads(
    ours: Outcomes, rivals: Mapping[str, Outcomes], rows: Sequence[Sample]
) -> dict[str, dict[str, Estimate]]:
    found: dict[str, dict[str, Estimate]] = {}
    for name, members in rows_by_field(rivals["direct"], rows).items():
        for rival in (rival for rival in _WITH_A_MODEL if rival in rivals):
            if lead := lead_over(ours, rivals[rival], members, FIELD + name):
                found.setdefault(name, {})[rival] = lead
    return {name: leads for name, leads in found.items() if "direct" in leads}


@dataclass(frozen=True, slots=True)
class Verdict:
    gain: Gain
    selected: Evidence
    frame: Evidence | None
    """The answer frame's own, where there is one that differs from the user's prompt."""
    photos: float
    """How many groups the user needed for so many to be judged."""
    subject: str = "the experience"
    vague: bool = True
    """Whether the target rows are the vague ones. Where none is vague, they are all the rows."""
    only_a_frame: bool = False
    """Whether the selected candidate does just what the frame does."""
    flaw: Flaw | None = None
    withheld: str = ""
    """That flaw of the test in words."""
    caveats: tuple[str, ...] = ()
    doubt: str = ""
    """Why a gain is unproven although its interval lies above 0. Nothing is deployed under a doubt."""
    unmet_limit: str = ""
    """Why the user's limit on the error is not met. Nothing is deployed then."""
    frame_falls_short: str = ""
    """Why the frame alone may not take the experience's place, whatever it scores. It ends a sentence."""
    incumbent_does_harm: bool = False
    """Against the user's prompt. A run may start from a candidate that no verdict has passed."""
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
        """That of the contender which the advice is about."""
        return self.frame if self.frame and self.action == "deploy frame" else self.selected

    def more_for_gains(self) -> dict[str, int]:
        """By rival: about how many more photos would prove the first lead that is still open, unless absurdly many."""
        if self.withheld or self.doubt or self.reason in GRAVE:
            return {}
        rival = next((name for name in ("incumbent", "direct", "framed") if not self.selected.beats(name)), None)
        if rival and (count := self._more_photos(self.selected.over[rival], 0.0)):
            return {rival: count}
        return {}

    def more_for_safety(self) -> dict[str, int]:
        """By slice, for what is deployed: about how many more photos would rule out a loss."""
        evidence = self.in_question
        leads = {name: one for name, one in evidence.slices.items() if one and evidence.safety[name] == "undetermined"}
        counts = {name: self._more_photos(lead, -evidence.tolerance) for name, lead in leads.items()}
        return {name: count for name, count in counts.items() if count and self.champion}

    def without_claims(self, flaw: Flaw, why: str) -> "Verdict":
        """The figures stay. Against a broken baseline they prove no gain and no safety."""

        def doubted(evidence: Evidence) -> Evidence:
            unsure: dict[str, Safety] = {name: "undetermined" for name, one in evidence.safety.items() if one == "safe"}
            return evidence if flaw == "too few photos" else replace(evidence, safety=evidence.safety | unsure)

        verdict = replace(self, selected=doubted(self.selected), frame=self.frame and doubted(self.frame))
        return replace(verdict, gain="none" if self.gain == "none" else "unproven", flaw=flaw, withheld=why)

    def _more_photos(self, lead: Estimate, bound: float) -> int | None:
        if (needed := lead.groups_to_clear(bound)) is None:
            return None
        more = 10 * math.ceil(self.photos * (needed - lead.groups) / lead.groups / 10)
        return more if more <= max(_MOST_MORE_PHOTOS, self.photos) else None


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
    *,
    caveats: Sequence[str] = (),
    seen_groups: Collection[str] = (),
    test_share: float = 0.25,
    subject: str = "the experience",
) -> Verdict:
    """`outcomes` holds "selected" and "direct", and may hold "framed", "incumbent" and baselines that take no model.

    `caveats` are whole sentences, which are passed on. `seen_groups` are the groups, or the digests of the images, that
    were learned from: test rows with one of them are left out. `test_share` is the share of new photos that would be
    judged, and `subject` is what the sentences call "selected". Rows of a slice outside `test` are ignored.
    """
    seen = set(seen_groups)
    rows = [row for row in test if seen.isdisjoint([row.group, *(image.digest for image in row.images)])]
    if len(rows) < len(test):
        shown = f"{len(test) - len(rows)} of {len(test)} test rows show a photo that was also used for learning."
        caveats = [*caveats, f"{shown} The verdict leaves them out."]
    target_ids = {row.id for row in target_rows(test)}

    def judged_on(rows: Sequence[Sample]) -> Verdict:
        verdict = _judge(outcomes, rows, target_ids, slices, metric, tolerance)
        return replace(verdict, photos=verdict.photos / test_share, subject=subject, caveats=tuple(caveats))

    verdict, direct = judged_on(rows), outcomes["direct"]
    targets = [row for row in rows if row.id in target_ids]
    if broken := _broken_baseline(direct, rows) or _broken_baseline(direct, targets):
        return verdict.without_claims(*broken)
    if (groups := verdict.selected.over["direct"].groups) < MIN_GROUPS:
        tested = f"The rows to improve were tested on {groups} photo{'s' * (groups != 1)}"
        in_all = f", which is about {math.ceil(MIN_GROUPS / test_share)} before the data is split" * (test_share < 1)
        why = f"too little data. {tested}, and it takes at least {MIN_GROUPS}{in_all}."
        return verdict.without_claims("too few photos", why)
    cut_off = _unfairly_cut_off(direct, rows)
    finished = [row for row in rows if row.id not in cut_off]
    more = []
    if len(finished) < len(rows):
        some = f"{len(rows) - len(finished)} of {len(rows)} rows"
        if verdict.champion and not judged_on(finished).champion:
            why = f"the gain rests on the {some} where your prompt's answer was cut off at prompt.max_tokens."
            return verdict.without_claims("baseline cut off", why)
        more.append(f"Your prompt's answer ran past prompt.max_tokens on {some}, and scores 0 there.")
    if failed := sum(direct[row.id].failure is not None for row in rows):
        some = f"{failed} of {len(rows)} rows"
        more.append(f"Your prompt's call failed on {some}, which are left out of the comparison with it.")
    return replace(verdict, caveats=(*verdict.caveats, *more))


def _judge(
    outcomes: dict[str, Outcomes],
    rows: Sequence[Sample],
    target_ids: set[str],
    slices: dict[str, list[Sample]],
    metric: str,
    tolerance: float,
) -> Verdict:
    ids, targets = {row.id for row in rows}, [row for row in rows if row.id in target_ids]
    watched = {"general": [row for row in rows if not row.ambiguous]}
    watched |= {name: [row for row in members if row.id in ids] for name, members in slices.items()}
    rivals = {name: found for name, found in outcomes.items() if name != "selected"}
    selected = weigh(outcomes["selected"], rivals, targets, watched, metric, tolerance)
    frame = None
    if "framed" in rivals and rivals["framed"] != rivals["direct"]:
        frame = weigh(rivals.pop("framed"), rivals, targets, watched, metric, tolerance)

    gain: Gain
    if selected.beats("direct") and selected.beats("framed"):
        gain = "proven"
    elif frame and (selected.beats("direct") or frame.beats("direct") or frame.wins_on_general_rows):
        gain = "frame only"
    else:
        gain = "unproven" if selected.over["direct"].value > 0 else "none"
    only_a_frame = frame is not None and outcomes["selected"] == outcomes["framed"]
    photos, vague = len({row.group for row in rows}), any(row.ambiguous for row in targets)
    verdict = Verdict(gain, selected, frame, photos, vague=vague, only_a_frame=only_a_frame)
    if "incumbent" not in rivals:
        return verdict
    incumbent = weigh(rivals["incumbent"], {"direct": rivals["direct"]}, targets, watched, metric, tolerance)
    loses = safety_of(incumbent.over["direct"], tolerance) == "harmed"
    return replace(verdict, incumbent_does_harm=loses or incumbent.obstacle in ("harmed", "fails"))


def _unfairly_cut_off(direct: Outcomes, rows: Sequence[Sample]) -> set[str]:
    """The ids of the rows where more room might have helped.

    It would not where JSON is wanted, no whole reply has any, and the reply that was cut off had not begun any.
    """
    cut_off = {row.id for row in rows if direct[row.id].cut_off}
    whole = [direct[row.id] for row in rows if row.id not in cut_off and direct[row.id].prediction]
    if whole and all(outcome.unparsed for outcome in whole):
        return {name for name in cut_off if "{" in direct[name].steps[-1].text}
    return cut_off


def _broken_baseline(direct: Outcomes, rows: Sequence[Sample]) -> tuple[Flaw, str] | None:
    cut_off = len(_unfairly_cut_off(direct, rows))
    failures = [failure for row in rows if (failure := direct[row.id].failure)]
    if cut_off + len(failures) <= MAX_BROKEN_SHARE * len(rows):
        return None
    if cut_off >= len(failures):
        why = f"was cut off at prompt.max_tokens on {cut_off} of {len(rows)} rows, so it had no fair chance."
        return "baseline cut off", f"your prompt's answer {why}"
    why = f"failed on {len(failures)} of {len(rows)} rows ({failures[0].kind}: {failures[0].message})."
    return "baseline failed", f"your prompt's call {why}"
