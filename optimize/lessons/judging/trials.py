"""Scores sets of lessons on the rows. It asks the student only what is new, and keeps within the budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from evaluate.data.corrections import authors
from evaluate.data.sample import Sample
from evaluate.results import RIGHT, Outcome, Outcomes, check_failures
from optimize.lessons.finding.labels import LabelSet, held_out
from optimize.lessons.judging.evidence import Evidence, Scales
from optimize.scoring import Evaluator
from optimize.strategies.composed import Composed
from optimize.strategies.parts.lessons import Counts, Lesson, Lessons
from optimize.strategies.parts.rules import notes
from optimize.strategies.protocol import Prompt

FIRST_LAP = 48
_BEYOND_DOUBT = 0.002
"""A lesson with this p-value needs no more rows."""
_ENOUGH_CHANGES = 20
"""Nor does one that has changed so many rows and is not ahead. That befalls 1 in 70 that fix three for each break."""
_ENOUGH_ROWS = 192
"""Nor does one that is not ahead after so many rows. A rule for one row in thirty would have fixed six of them."""

Origin = Literal["file", "start", "learned"]
Finding = Literal["helps", "untested", "unproven", "not needed", "wrong", "replaced", "merged", "rejected", "dictates"]


@dataclass(eq=False)
class Draft:
    """A lesson, with what is known of it so far."""

    lesson: Lesson
    origin: Origin = "learned"
    seen: frozenset[str] = frozenset()
    """The photos without which it would not have been written. It is not tested on them."""
    votes: int = 1
    """How often it was proposed."""
    is_doubted: bool = False
    """Whether the teacher would drop it."""
    evidence: Evidence = field(default_factory=lambda: Evidence(Counts()))
    status: Finding = "untested"
    is_kept: bool = False
    needs_proof: bool = True
    """False where there are too few rows to prove anything. It then stays if it gains, and is marked as unproven."""

    def __post_init__(self) -> None:
        self.first_seen = self.seen
        """The photos that it was first written from, which stay known when others propose it too."""

    @property
    def is_pinned(self) -> bool:
        return self.lesson.review == "pinned"

    @property
    def with_evidence(self) -> Lesson:
        """One that no row could test keeps the evidence that it came with."""
        counts = self.evidence.counts
        return self.lesson.changed(evidence=counts) if counts.applied else self.lesson


def is_clear(evidence: Evidence) -> bool:
    """Whether more rows could hardly change what is made of the lesson."""
    changed = evidence.counts.fixed + evidence.counts.broke
    has_had_its_chance = changed >= _ENOUGH_CHANGES or evidence.counts.applied >= _ENOUGH_ROWS
    is_hopeless = has_had_its_chance and evidence.gain <= 0
    return is_hopeless or evidence.chance() <= _BEYOND_DOUBT


class Trials:
    def __init__(
        self,
        evaluator: Evaluator,
        prompt: Prompt,
        rows: Sequence[Sample],
        framed: Outcomes,
        label_sets: Sequence[LabelSet],
        calls_left: Callable[[], int],
    ) -> None:
        """`framed` are the outcomes of `prompt` alone. Any first part of the `rows` is a fair sample."""
        self.evaluator = evaluator
        self.prompt = prompt
        self.rows = list(rows)
        self.label_sets = list(label_sets)
        self.calls_left = calls_left
        self.scales = Scales(evaluator.task, rows, framed)
        self.blank = Lessons(way="rule" if evaluator.student.info().small else "matching")
        """The part without its lessons: how they are applied, the filler, and the shapes of the shorthand."""
        self.ran_short = False
        """Whether some rows went unscored for want of calls."""
        self._framed = dict(framed)
        self._authors = authors(rows)
        self._has_marks = any(row.ambiguous for row in rows)
        self._known = {(row.id, row.instruction, ""): framed[row.id] for row in rows if row.id in framed}
        """Each outcome by its row, the wording that was sent, and the notes before it."""
        self._matching: dict[tuple[Lessons, Lesson], list[Sample]] = {}

    def is_target(self, row: Sample) -> bool:
        return row.ambiguous or not self._has_marks

    def is_right(self, outcome: Outcome) -> bool:
        return self.scales.score(outcome) >= RIGHT

    def is_misunderstood(self, row: Sample) -> bool:
        """Whether the row is marked as vague or, where none is, the frame gets it wrong."""
        if self._has_marks:
            return row.ambiguous
        return row.id in self._framed and not self.is_right(self._framed[row.id])

    def part(self, drafts: Sequence[Draft]) -> Lessons:
        return self.blank.changed(lessons=tuple(draft.lesson for draft in drafts))

    def strategy(self, part: Lessons) -> Composed:
        return Composed(prompt=self.prompt, parts=(held_out(part, self.label_sets),))

    def matching(self, lesson: Lesson) -> list[Sample]:
        """The rows that the lesson applies to."""
        if (self.blank, lesson) not in self._matching:
            alone = self.blank.changed(lessons=(lesson,))
            self._matching[self.blank, lesson] = [row for row in self.rows if alone.matching(row.instruction)]
        return self._matching[self.blank, lesson]

    def rows_for(self, draft: Draft) -> list[Sample]:
        """A correction or a comment would confirm itself, so a lesson is not tested on those of its own authors."""
        rows = self.matching(draft.lesson)
        sources = [row for row in rows if row.group in draft.first_seen and row.id in self._authors]
        its_authors = {self._authors[row.id] for row in sources}
        return [row for row in rows if row.group not in draft.seen and self._authors.get(row.id) not in its_authors]

    def score(self, entries: Sequence[tuple[Lessons, Sequence[Sample]]]) -> list[Outcomes]:
        """Each part on rows of its own. Where the calls do not reach, every part gets its first rows."""
        strategies = [self.strategy(part) for part, _ in entries]
        keys = [{row.id: _key(one, row) for row in rows} for one, (_, rows) in zip(strategies, entries, strict=True)]
        by_place = sorted((place, entry) for entry, (_, rows) in enumerate(entries) for place in range(len(rows)))
        missing: dict[tuple[str, str, str], tuple[Composed, Sample]] = {}
        for place, entry in by_place:
            row = entries[entry][1][place]
            if keys[entry][row.id] not in self._known:
                missing.setdefault(keys[entry][row.id], (strategies[entry], row))
        self._ask(missing)
        return [{name: self._known[key] for name, key in found.items() if key in self._known} for found in keys]

    def _ask(self, missing: dict[tuple[str, str, str], tuple[Composed, Sample]]) -> None:
        """A cached reply may cost no call, so the count of those left is taken anew."""
        due = list(missing)
        calls_a_row = max((self.evaluator.most_calls([strategy]) for strategy, _ in missing.values()), default=1)
        while due and (room := self.calls_left() // calls_a_row) > 0:
            block = due[:room]
            due = due[room:]
            found = self.evaluator.score_each([(missing[key][0], [missing[key][1]]) for key in block])
            outcomes = [outcome for one in found for outcome in one.values()]
            self._known.update(zip(block, outcomes, strict=True))
            outages = [outcome.failure for outcome in outcomes if outcome.failure and outcome.failure.retryable]
            check_failures(outages, max(len(self.rows), len(block)), self.evaluator.max_failed_share)
        self.ran_short |= bool(due)

    def compare(self, without: Lessons, with_it: Lessons, rows: Sequence[Sample], calls: int) -> Evidence:
        """On ever more of the rows, until it is clear whether the lesson helps, or about so many calls are spent."""
        calls_at_the_end = self.calls_left() - calls
        count = FIRST_LAP
        while True:
            before, after = self.score([(without, rows[:count]), (with_it, rows[:count])])
            evidence = self.scales.weigh(before, after, rows[:count])
            if count >= len(rows) or is_clear(evidence):
                return evidence
            if self.calls_left() <= calls_at_the_end:
                self.ran_short = True
                return evidence
            count += min(count, 2 * FIRST_LAP)


def _key(strategy: Composed, row: Sample) -> tuple[str, str, str]:
    """Two sets of lessons with the same key send the same request for this row."""
    (part,) = strategy.parts_of(Lessons)
    reading = part.without(row.group).read(row.instruction)
    for_the_rewriter = notes(reading.meanings) if part.way == "call" else ""
    return row.id, reading.wording + for_the_rewriter, notes(reading.told)
