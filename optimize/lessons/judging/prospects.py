"""Tries new rules on the wrong rows alone, and so spares the calls for those that no test could prove.

A capable student gets most rows right. A capable teacher still writes several rules for its few mistakes, and a whole
test of each would ask about every right row again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from evaluate.data.sample import Sample
from evaluate.kinds import photo_count
from evaluate.results import RIGHT, scored
from optimize.lessons.judging.evidence import Evidence
from optimize.lessons.judging.trials import Draft, Trials
from optimize.strategies.parts.lessons import Counts

_FEWEST_PHOTOS = 5
"""A sign test cannot reach 5% with fewer, even if the rule breaks nothing."""
_SHARE_OF_CALLS = 1 / 3
"""Finding the wrong rows may take so much of the calls that are left."""


@dataclass(frozen=True, slots=True)
class _Chance:
    """A rule, with the rows that it could improve."""

    draft: Draft
    wrong: list[Sample]


def hopeless_rules(trials: Trials, drafts: Sequence[Draft]) -> dict[Draft, Evidence]:
    """The new rules that fix too few photos, both alone and with the other drafts. Each has what it did alone."""
    kept = [draft for draft in drafts if draft.is_kept]
    new = [draft for draft in drafts if not draft.is_kept]
    chances = _chances(trials, [draft for draft in new if _is_a_new_rule(draft)], kept)
    hopeless = {one.draft: Evidence(Counts()) for one in chances if photo_count(one.wrong) < _FEWEST_PHOTOS}
    chances = [one for one in chances if one.draft not in hopeless]

    alone = _on_wrong_rows(trials, chances, kept, added=lambda draft: [draft])
    weak = [one for one in chances if not _may_be_enough(alone[one.draft], one)]
    together = _on_wrong_rows(trials, weak, kept, added=lambda _: new)
    return hopeless | {one.draft: alone[one.draft] for one in weak if not _may_be_enough(together[one.draft], one)}


def _is_a_new_rule(draft: Draft) -> bool:
    """A word's meaning races on its own few rows, and a list of labels comes from no teacher."""
    is_prose = not (draft.lesson.is_a_meaning or draft.lesson.labels)
    return is_prose and draft.origin == "learned" and draft.needs_proof


def _chances(trials: Trials, rules: Sequence[Draft], kept: Sequence[Draft]) -> list[_Chance]:
    """Leaves out a rule whose rows are mostly wrong, since fewer photos can prove that one."""
    chances = []
    for draft in rules:
        rows = trials.rows_for(draft)
        if not rows or len(rows) > _SHARE_OF_CALLS * trials.calls_left():
            continue
        (outcomes,) = trials.score([(trials.part(kept), rows)])
        scores = {row.id: trials.scales.score(outcomes[row.id]) for row in scored(rows, outcomes)}
        if len(scores) == len(rows) and fmean(scores.values()) >= RIGHT:
            chances.append(_Chance(draft, [row for row in rows if scores[row.id] < 1]))
    return chances


def _on_wrong_rows(
    trials: Trials, chances: Sequence[_Chance], kept: Sequence[Draft], added: Callable[[Draft], Sequence[Draft]]
) -> dict[Draft, Evidence]:
    """For each rule, what the lessons that are `added` for it gain over the kept ones. They go out as one batch."""
    before = trials.score([(trials.part(kept), one.wrong) for one in chances])
    after = trials.score([(trials.part([*kept, *added(one.draft)]), one.wrong) for one in chances])
    return {
        one.draft: trials.scales.weigh(old, new, one.wrong)
        for one, old, new in zip(chances, before, after, strict=True)
    }


def _may_be_enough(evidence: Evidence, chance: _Chance) -> bool:
    """A row that got no answer, for want of calls or by a failure, might have been fixed."""
    unanswered = len(chance.wrong) - evidence.counts.applied
    return evidence.counts.fixed + unanswered >= _FEWEST_PHOTOS
