"""What the test rows say about the selected candidate, and what to do about it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import UserError
from evaluate.results import Outcomes
from evaluate.statistics import MIN_GROUPS
from optimize.selection import wording
from optimize.selection.decision import Action, Gain, Verdict, Withheld
from optimize.selection.evidence import Evidence, Safety, safety_of, weigh
from optimize.selection.wording import in_points

__all__ = ["Action", "Gain", "Verdict", "in_points", "judge_test", "slice_rows"]

MAX_BROKEN_SHARE = 0.1
"""Of the rows, how many the user's own prompt may leave unanswered and still be a fair baseline."""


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
        caveats = [*caveats, wording.seen_before(len(test) - len(rows), len(test))]
    target_ids = {row.id for row in target_rows(test)}

    def judged_on(rows: Sequence[Sample]) -> Verdict:
        verdict = _judge(outcomes, rows, target_ids, slices, metric, tolerance)
        return replace(verdict, photos=verdict.photos / test_share, subject=subject, caveats=tuple(caveats))

    verdict, direct = judged_on(rows), outcomes["direct"]
    targets = [row for row in rows if row.id in target_ids]
    if broken := _broken_baseline(direct, rows) or _broken_baseline(direct, targets):
        return _without_claims(verdict, broken)
    if (groups := verdict.over["direct"].groups) < MIN_GROUPS:
        return _without_claims(verdict, Withheld("too few photos", wording.too_few(groups, test_share)))
    finished = [row for row in rows if not direct[row.id].cut_off]
    if cut_off := len(rows) - len(finished):
        if verdict.champion and not judged_on(finished).champion:
            return _without_claims(verdict, Withheld("baseline cut off", wording.rests_on_cut_off(cut_off, len(rows))))
        verdict = replace(verdict, caveats=(*verdict.caveats, wording.cut_off(cut_off, len(rows))))
    if failed := sum(direct[row.id].failure is not None for row in rows):
        verdict = replace(verdict, caveats=(*verdict.caveats, wording.left_out_for_failures(failed, len(rows))))
    return verdict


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


def _broken_baseline(direct: Outcomes, rows: Sequence[Sample]) -> Withheld | None:
    cut_off = sum(direct[row.id].cut_off for row in rows)
    failures = [failure for row in rows if (failure := direct[row.id].failure)]
    if cut_off + len(failures) <= MAX_BROKEN_SHARE * len(rows):
        return None
    if cut_off >= len(failures):
        return Withheld("baseline cut off", wording.mostly_cut_off(cut_off, len(rows)))
    return Withheld("baseline failed", wording.mostly_failed(failures, len(rows)))


def _without_claims(verdict: Verdict, withheld: Withheld) -> Verdict:
    """The figures stay. Against a broken baseline they prove no gain and no safety."""

    def doubted(evidence: Evidence) -> Evidence:
        if withheld.flaw == "too few photos":
            return evidence
        unsure: dict[str, Safety] = {name: "undetermined" for name, one in evidence.safety.items() if one == "safe"}
        return replace(evidence, safety=evidence.safety | unsure)

    gain: Gain = "none" if verdict.gain == "none" else "unproven"
    frame = doubted(verdict.frame) if verdict.frame else None
    return replace(verdict, gain=gain, selected=doubted(verdict.selected), frame=frame, withheld=withheld)
