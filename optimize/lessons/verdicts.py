"""Decides, from the trials, which lessons are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from optimize.lessons.patterns import plain_markers
from optimize.lessons.trials import RIGHT, Effect, Origin, Trial, Trials, by_luck, counts, luck_allowed, net, outweighs
from optimize.strategies.parts.lessons import Lesson
from optimize.words import around, has_phrase, words

Status = Literal["helps", "untested", "unproven", "not needed", "wrong", "replaced", "merged"]
_ENOUGH_ROWS = 3
"""Fewer say nothing against a lesson that was given."""
_HEAD_START = {"file": 1.6, "start": 1.5, "learned": 0.0}
"""In rows. A new wording takes a given one's place only if it gets two more of them right."""


@dataclass(frozen=True, slots=True)
class Tested:
    lesson: Lesson
    """With its evidence."""
    origin: Origin
    status: Status
    kept: bool


def decide(trials: Trials, groups: Sequence[list[Trial]]) -> list[Tested]:
    """Every lesson of these groups. Those that are kept come first, the surest first, and one for each id.

    A row that a surer lesson has put right or reworded is no evidence for another.
    """
    effects = {one: trials.effects(one) for group in groups for one in group}
    tries = {one: len(group) for group in groups for one in group}
    best = [
        min(by_luck(effects[one]) * len(group) for one in group) for group in groups if any(map(effects.get, group))
    ]
    allowed = luck_allowed(best)
    leaders = [
        sorted(group, key=lambda one: (one.lost, -net(effects[one]) - _HEAD_START[one.origin])) for group in groups
    ]
    leaders.sort(key=lambda group: -sum(one.after for one in effects[group[0]]) / (len(effects[group[0]]) + 3))
    found: dict[tuple[str, str], Tested] = {}
    fixed, reworded = set[str](), set[str]()
    for group in leaders:
        is_taken, explained = False, (fixed.copy(), fixed | reworded)
        for trial in group:
            own = [one for one in effects[trial] if one.row.id not in explained[bool(trial.lesson.wording)]]
            helps = outweighs(own) and by_luck(own) * tries[trial] <= allowed
            status, kept = _status(trial, own, helps)
            if trial.lost or (kept and is_taken):
                status, kept = "replaced", False
            if kept:
                is_taken = True
                fixed |= {one.row.id for one in own if one.change > 0}
                reworded |= {row.id for row in trials.matching(trial) if trial.lesson.wording and helps}
            lesson = trial.lesson.model_copy(update={"evidence": counts(own)}) if own else trial.lesson
            key = lesson.id, lesson.text
            if kept or key not in found:
                found[key] = Tested(lesson, trial.origin, status, kept)
    return sorted(found.values(), key=lambda one: (not one.kept, one.status == "replaced"))


def _status(trial: Trial, effects: Sequence[Effect], helps: bool) -> tuple[Status, bool]:
    """And whether it is kept: a new lesson needs evidence for it, and a given one leaves on evidence against it."""
    is_given = trial.origin != "learned"
    if helps:
        return "helps", True
    if not effects:
        return "untested", is_given
    if net(effects) <= -2:
        return "wrong", False
    if len(effects) < _ENOUGH_ROWS:
        return "unproven", is_given
    stays = trial.origin == "start" and not (trial.doubted and net(effects) <= 0)
    if net(effects) > 0 and by_luck(effects) < 0.2:
        return "unproven", is_given
    if 2 * sum(one.before >= RIGHT for one in effects) >= len(effects):
        return "not needed", stays
    return ("unproven", True) if stays else ("wrong", False)


def guard_plain_requests(trials: Trials, readable: set[str], known: Sequence[str]) -> None:
    """Sets the marks of a plain request, and which lessons heed them. `readable` are the rows that may be quoted.

    A lesson's own requests are the vague ones with its words or, where no row is marked, those that it fixed.
    """
    rows = [row for row in trials.rows if row.id in readable]
    any_vague, own = any(row.ambiguous for row in rows), dict[Trial, list[str]]()
    for trial in (one for one in trials.all if one.lesson.when and not one.lost):
        effects = trials.frequencies.effects(rows, trials.base, trial.outcomes)
        found = [one.row for one in effects if one.row.ambiguous or (not any_vague and one.change > 0)]
        own[trial] = [row.instruction for row in found] if net(effects) > 0 or trial.origin != "learned" else []
    shorthand = sorted({text for texts in own.values() for text in texts})
    cues = [trial.lesson for trial, texts in own.items() if texts]
    plain = [
        row for row in rows if not row.ambiguous and (any_vague or not any(c.phrase_in(row.instruction) for c in cues))
    ]
    markers = plain_markers(shorthand, [row.instruction for row in plain], known)
    for trial, texts in own.items():
        marked = sum(any(has_phrase(text, marker) for marker in markers) for text in texts)
        if texts or trial.origin != "start":
            only = 4 * marked < len(texts) if texts else bool(trial.lesson.wording)
            trial.lesson = trial.lesson.model_copy(update={"shorthand_only": only})
    for text in (row.instruction for row in plain):  # a plain sense that no marker shows is known by its neighbour
        phrase = next(filter(None, (lesson.phrase_in(text) for lesson in cues)), None)
        if phrase and not any(has_phrase(text, marker) for marker in markers):
            before, after = map(words, around(text, phrase))
            pairs = [*(f"{one} {phrase}" for one in before[-1:]), *(f"{phrase} {one}" for one in after[:1])]
            markers |= {pair for pair in pairs if not any(has_phrase(other, pair) for other in shorthand)}
    trials.change_context(plain=tuple(sorted(markers)))
