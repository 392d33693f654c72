"""Scores each proposed lesson by itself, on other photos than it was written from, and decides which are kept.

Any wording that gets a yes or a no out of the student is right on some rows. So a fix counts by how seldom its answer
is the right one elsewhere in the data.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from evaluate.data.sample import Sample, target_rows
from evaluate.results import Outcome, Outcomes, check_failures, scored
from evaluate.tasks.vqa.metrics import own_words
from evaluate.words import around, content_words, has_phrase, words
from optimize.lessons.patterns import plain_markers
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed
from optimize.strategies.parts.lessons import Counts, Lesson, Lessons, Way
from optimize.strategies.protocol import Prompt

RIGHT = 0.5
_CHANGE = 0.3
"""A smaller change of a row's score is neither a fix nor a break."""
_UNKNOWN_CHANCE = 0.25
"""That an answer is right by luck, under a metric that does more than compare it with the references."""
_FALSE_DISCOVERIES = 0.05
Origin = Literal["file", "start", "learned"]
_LAPS = ((6, 3), (18, 1))
"""The wordings for one cue share so many rows, after which so many of them go on."""
_PER_WORD = 1.1
_MOST_ROWS = 96
"""For one lesson."""
_NEW_WORDINGS = 6
"""The most that race for one cue at a time."""
Finding = Literal["helps", "untested", "unproven", "not needed", "wrong", "replaced", "merged"]
_ENOUGH_ROWS = 3
"""Fewer say nothing against a lesson that was given."""
_HEAD_START = {"file": 1.6, "start": 1.5, "learned": 0.0}
"""In rows. A new wording takes a given one's place only if it gets two more of them right."""


@dataclass(frozen=True, slots=True)
class Effect:
    """On one row."""

    row: Sample
    before: float
    after: float
    answer: str
    luck: tuple[float, float]
    """The chances of a fix and of a break, were the row's references another row's."""

    @property
    def change(self) -> int:
        return (self.after - self.before >= _CHANGE) - (self.before - self.after >= _CHANGE)


def counts(effects: Sequence[Effect]) -> Counts:
    changes = [effect.change for effect in effects]
    return Counts(applied=len(changes), fixed=changes.count(1), broke=changes.count(-1))


def net(effects: Sequence[Effect]) -> int:
    return sum(effect.change for effect in effects)


def by_luck(effects: Sequence[Effect]) -> float:
    """The chance of so many more fixes than breaks, were the references shuffled."""
    effects = _distinct(effects)
    chances = np.ones(1)
    for effect in effects:
        fix, harm = np.array(effect.luck) / max(1.0, sum(effect.luck))
        chances = np.convolve(chances, [harm, 1 - fix - harm, fix])
    return float(np.clip(chances[len(effects) + net(effects) :].sum(), 0, 1))


def outweighs(effects: Sequence[Effect]) -> bool:
    """Whether it fixes two photos or more, and over twice what it breaks, or more than a sign test explains."""
    from scipy.special import bdtrc

    found = counts(_distinct(effects))
    if len({one.row.group for one in effects if one.change > 0}) < 2 or net(effects) <= 0:
        return False
    return found.fixed > 2 * found.broke or bool(bdtrc(found.fixed - 1, found.fixed + found.broke, 0.5) <= 0.05)


def luck_allowed(p_values: Sequence[float]) -> float:
    """The largest p-value that counts as a finding among these, by Benjamini and Hochberg."""
    passing = [p for rank, p in enumerate(sorted(p_values), 1) if p <= _FALSE_DISCOVERIES * rank / len(p_values)]
    return _FALSE_DISCOVERIES * max(1, sum(p <= max(passing, default=-1) for p in p_values)) / max(1, len(p_values))


def _distinct(effects: Sequence[Effect]) -> list[Effect]:
    """Those whose answer changed. The same answer about the same photo counts once."""
    return list({(effect.row.group, effect.answer): effect for effect in effects if any(effect.luck)}.values())


@dataclass(eq=False)
class Trial:
    """One lesson, applied in one way."""

    lesson: Lesson
    way: Way
    origin: Origin
    seen: set[str]
    """The photos without which it would not have been written."""
    votes: int = 1
    """How often it was proposed."""
    lost: bool = False
    """To another wording for the same cue."""
    doubted: bool = False
    """Whether the teacher would drop it."""
    outcomes: Outcomes = field(default_factory=dict)


class Trials:
    def __init__(
        self,
        evaluator: Evaluator,
        prompt: Prompt,
        rows: Sequence[Sample],
        plain: Outcomes,
        calls_left: Callable[[], int],
    ) -> None:
        """`plain` are the outcomes of `prompt` on the rows, and `calls_left` is how many calls may still be made."""
        self._evaluator, self._prompt, self._calls_left, self._plain = evaluator, prompt, calls_left, plain
        self.rows = scored(rows, plain)
        self._any_vague = any(row.ambiguous for row in self.rows)
        self._is_exact = evaluator.task.answers_in_text and evaluator.task.metric == "accuracy"
        self._references = [set(map(own_words, row.target or ())) for row in target_rows(self.rows) if self._is_exact]
        self._common = Counter(answer for found in self._references for answer in found)
        self.all: list[Trial] = []
        self.context = Lessons()
        """What every trial adds its lesson to: the filler, the marks of a plain request, and what always applies."""
        self.base = dict(plain)
        self.ran_short = False
        self._matching: dict[object, list[Sample]] = {}

    def is_target(self, row: Sample) -> bool:
        return row.ambiguous or not self._any_vague

    def add(self, lesson: Lesson, origin: Origin, seen: Collection[str] = ()) -> None:
        """A small student does not follow prose, so for one, a rule is tried only as a rule."""
        ways: list[Way] = ["matching", "rule"] if lesson.has_rule else ["matching"]
        for way in ways[-1:] if self._evaluator.student.info().small else ways:
            if known := next((one for one in self.all if one.way == way and _said(one.lesson) == _said(lesson)), None):
                known.seen, known.votes = known.seen & set(seen), known.votes + 1
            else:
                self.all.append(Trial(lesson, way, origin, set(seen)))

    def by_id(self) -> dict[str, list[Trial]]:
        """Those with the same id are about the same words, and compete."""
        found: dict[str, list[Trial]] = {}
        for trial in self.all:
            found.setdefault(trial.lesson.id, []).append(trial)
        return found

    def change_context(self, **changes: object) -> None:
        """Forgets the outcomes that no longer hold."""
        old, self.context = self.context, self.context.changed(**changes)
        if old.lessons != self.context.lessons:
            self.base = {} if self.context.lessons else dict(self._plain)
        for trial in self.all:
            reworded = trial.way == "rule" and old.filler != self.context.filler
            if trial.lesson.when and (reworded or old.lessons != self.context.lessons):
                trial.outcomes = {}

    def matching(self, trial: Trial) -> list[Sample]:
        part = self.context.changed(lessons=(trial.lesson,))
        if (key := (trial.lesson.when, trial.lesson.shorthand_only, part.plain)) not in self._matching:
            self._matching[key] = [row for row in self.rows if part.matching(row.instruction)]
        return self._matching[key]

    def rows_for(self, trial: Trial) -> list[Sample]:
        return [row for row in self.matching(trial) if row.group not in trial.seen][:_MOST_ROWS]

    def effects(self, trial: Trial, rows: Sequence[Sample] | None = None) -> list[Effect]:
        """A lesson that always applies is set against the plain prompt, and any other against the context."""
        before, found = self.base if trial.lesson.when else self._plain, []
        for row in scored(self.rows_for(trial) if rows is None else rows, before, trial.outcomes):
            old, new = before[row.id], trial.outcomes[row.id]
            luck = (0.0, 0.0) if old.prediction == new.prediction else (self._chance(new), self._chance(old))
            was, now = (one.score(self._evaluator.task.metric) or 0.0 for one in (old, new))
            found.append(Effect(row, was, now, str(new.prediction), luck))
        return found

    def _chance(self, outcome: Outcome) -> float:
        """That this answer is right for a target row drawn at random."""
        if not self._is_exact:
            return _UNKNOWN_CHANCE
        answer = own_words(self._evaluator.task.answer_in(outcome.prediction))
        return (self._common[answer] + 0.5) / (len(self._references) + 1)

    def race(self, groups: Iterable[list[Trial]]) -> None:
        """Leaves one learned trial in each group, and scores it and the given ones on all their target rows."""
        groups = list(groups)
        alive = [[one for one in group if one.origin == "learned" and not one.lost] for group in groups]
        for group in alive:
            new = sorted((one for one in group if not one.outcomes), key=lambda one: -one.votes)
            for one in new[_NEW_WORDINGS:]:
                group.remove(one)
                self.all.remove(one)
        for size, places in _LAPS:
            lap = {one: self._targets(one)[:size] for group in alive if len(group) > places for one in group}
            self.score(lap)
            for group in (group for group in alive if len(group) > places):
                group.sort(key=lambda one: (-self._merit(one, lap[one]), -one.votes))
                for one in group[places:]:
                    one.lost = True
                del group[places:]
        left = [one for group in groups for one in group if not one.lost and one in self.all]
        self.score({one: self._targets(one)[: _LAPS[-1][0]] for one in left})
        self.score({one: self._targets(one) for one in left if self.is_hopeful(one)})

    def _merit(self, trial: Trial, rows: Sequence[Sample]) -> float:
        """Its net fixes for a row. A wording's further nouns mostly come from one photo, so each costs a row."""
        further = max(0, len(content_words(trial.lesson.wording) - {"rest"}) - 1)
        return (net(self.effects(trial, rows)) - _PER_WORD * further) / (len(rows) + 1)

    def is_hopeful(self, trial: Trial) -> bool:
        """Whether it is worth more rows."""
        return not trial.lost and (trial.origin != "learned" or net(self.effects(trial)) > 0)

    def score(self, wanted: dict[Trial, list[Sample]]) -> None:
        """As far as the calls reach, and the first rows of all trials first."""
        base = Composed(prompt=self._prompt, parts=(self.context,))
        entries = [(base, self.base, list({row.id: row for rows in wanted.values() for row in rows}.values()))]
        for trial, rows in wanted.items():
            lessons = (*self.context.lessons, trial.lesson) if trial.lesson.when else (trial.lesson,)
            part = self.context.changed(lessons=lessons, way=trial.way)
            entries.append((Composed(prompt=self._prompt, parts=(part,)), trial.outcomes, rows))
        cost = self._evaluator.task.most_calls(1)
        while True:
            open_rows = [[row for row in rows if row.id not in known] for _, known, rows in entries]
            if not any(open_rows) or (share := self._calls_left() // (cost * sum(map(bool, open_rows)))) < 1:
                self.ran_short |= any(open_rows)
                return
            if cost * sum(map(len, open_rows)) > self._calls_left():
                open_rows = [rows[:share] for rows in open_rows]
            found = self._evaluator.score_each([(one[0], rows) for one, rows in zip(entries, open_rows, strict=True)])
            for (_, known, _), outcomes in zip(entries, found, strict=True):
                known |= outcomes
            outages = [o.failure for one in found for o in one.values() if o.failure and o.failure.retryable]
            check_failures(outages, max(len(self.rows), sum(map(len, found))), self._evaluator.max_failed_share)

    def _targets(self, trial: Trial) -> list[Sample]:
        return [row for row in self.rows_for(trial) if self.is_target(row) or not trial.lesson.when]


def _said(lesson: Lesson) -> tuple[str, ...]:
    return lesson.id, lesson.text.casefold(), lesson.wording.casefold()


@dataclass(frozen=True, slots=True)
class Tested:
    lesson: Lesson
    """With its evidence."""
    origin: Origin
    status: Finding
    kept: bool


def decide(trials: Trials, groups: Sequence[list[Trial]]) -> list[Tested]:
    """Every lesson of these groups. Those that are kept come first, the surest first, and one for each id.

    A row that a surer lesson has put right or reworded is no evidence for another.
    """
    effects = {one: trials.effects(one) for group in groups for one in group}
    tries = {one: len(group) for group in groups for one in group}
    tested = [group for group in groups if any(map(effects.get, group))]
    allowed = luck_allowed([min(by_luck(effects[one]) * len(group) for one in group) for group in tested])
    merit = {one: (one.lost, -net(found) - _HEAD_START[one.origin]) for one, found in effects.items()}
    leaders = [sorted(group, key=merit.__getitem__) for group in groups]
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
            lesson = trial.lesson.changed(evidence=counts(own)) if own else trial.lesson
            key = lesson.id, lesson.text
            if kept or key not in found:
                found[key] = Tested(lesson, trial.origin, status, kept)
    return sorted(found.values(), key=lambda one: (not one.kept, one.status == "replaced"))


def _status(trial: Trial, effects: Sequence[Effect], helps: bool) -> tuple[Finding, bool]:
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
        effects = trials.effects(trial, rows)
        found = [one.row for one in effects if one.row.ambiguous or (not any_vague and one.change > 0)]
        own[trial] = [row.instruction for row in found] if net(effects) > 0 or trial.origin != "learned" else []
    shorthand = sorted({text for texts in own.values() for text in texts})
    cues = [trial.lesson for trial, texts in own.items() if texts]
    plain = [row.instruction for row in rows if not row.ambiguous]
    plain = [text for text in plain if any_vague or not any(lesson.phrase_in(text) for lesson in cues)]
    markers = plain_markers(shorthand, plain, known)
    for trial, texts in own.items():
        marked = sum(any(has_phrase(text, marker) for marker in markers) for text in texts)
        if texts or trial.origin != "start":
            only = 4 * marked < len(texts) if texts else bool(trial.lesson.wording)
            trial.lesson = trial.lesson.changed(shorthand_only=only)
    for text in plain:  # a plain sense that no marker shows is known by its neighbour
        phrase = next(filter(None, (lesson.phrase_in(text) for lesson in cues)), None)
        if phrase and not any(has_phrase(text, marker) for marker in markers):
            before, after = map(words, around(text, phrase))
            pairs = [*(f"{one} {phrase}" for one in before[-1:]), *(f"{phrase} {one}" for one in after[:1])]
            markers |= {pair for pair in pairs if not any(has_phrase(other, pair) for other in shorthand)}
    trials.change_context(plain=tuple(sorted(markers)))
