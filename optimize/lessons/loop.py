"""The loop that learns lessons. It knows neither who writes the drafts, nor how the lessons are applied."""

from collections import Counter
from collections.abc import Sequence

from evaluate.data.sample import target_rows
from evaluate.results import scored
from evaluate.tasks.vqa.metrics import label_of
from evaluate.words import words
from optimize.learning.protocol import Problem
from optimize.lessons.drafting.drafts import Drafter
from optimize.lessons.finding.cues import find_cues
from optimize.lessons.finding.groups import Errors
from optimize.lessons.finding.labels import LabelSet
from optimize.lessons.judging.judge import Judge
from optimize.lessons.judging.trials import Draft, Trials
from optimize.selection.leaderboard import Leaderboard
from optimize.strategies.composed import lessons_in
from optimize.strategies.parts.lessons import Lesson, Lessons

_SHARE_OF_CALLS = 0.7
"""The loop may spend so much of what is left. The rest is for finding the best way to apply its lessons."""
_RECURS = 4
"""It takes about so many rows to learn a word and to prove it."""


class Learner:
    """The teacher sees only training rows. Lessons are tested on all the leaderboard's rows."""

    def __init__(self, problem: Problem, leaderboard: Leaderboard, label_sets: Sequence[LabelSet] = ()) -> None:
        framed = leaderboard.outcomes[leaderboard.framed]
        with_labels = {name for one in label_sets for name in one.labels}
        answered = {row.id for row in scored(leaderboard.rows, framed) if not problem.has_no_answer(row)}
        rows = [row for row in leaderboard.rows if row.id in answered or row.id in with_labels]
        self._problem = problem
        self._reserved_calls = int(problem.calls_left() * (1 - _SHARE_OF_CALLS))
        self._rounds = problem.params.rounds if problem.params.reflects else 0

        start = lessons_in(problem.start) or Lessons()
        prompt = leaderboard.framed.strategy.prompt
        self.trials = Trials(problem.evaluator, prompt, rows, framed, label_sets, self._calls_left)
        self.errors = Errors(self.trials)
        self.drafter = Drafter(problem, self.trials, self.errors, start)
        self.judge = Judge(self.trials, start, problem.params.rejected)

    def learn(self) -> Lessons:
        """Where requests may be shorthand, their labels are tried later. A word's meaning may make them needless."""
        errors = self.errors
        drafter = self.drafter
        judge = self.judge
        label_lessons = [Draft(one.lesson) for one in self.trials.label_sets if not one.may_be_shorthand]
        lessons = judge.those_that_help(drafter.given() + label_lessons)
        for number in range(1, self._rounds + 1):
            groups = errors.grouped(lessons, drafter.cues, drafter.themes, drafter.is_guided)
            drafts = drafter.reflect_on_each(groups, judge.tried, number)
            lessons = judge.those_that_help(lessons + drafts)
        self._reserved_calls = 0
        return self._as_part(lessons)

    def left_untried(self) -> list[str]:
        """The words and confusions that recur, and that a cap has left without a round or without a test."""
        tested = {draft.lesson.id for draft in self.judge.tried if draft.evidence.counts.applied}
        learned = [draft for draft in self.judge.tried if draft.origin == "learned"]
        untested = [draft for draft in learned if draft.status == "untested" and draft.lesson.id not in tested]
        subjects = {(*draft.lesson.when, draft.lesson.text)[0] for draft in untested if self.trials.rows_for(draft)}
        return sorted((subjects | self.drafter.passed_over | self._cues_out_of_reach()) - {""})

    def _cues_out_of_reach(self) -> set[str]:
        """Those without a lesson, in the training rows that the student was never asked about."""
        problem = self._problem
        rows = [row for row in (*problem.train, *problem.validation) if not (row.private or problem.has_no_answer(row))]
        train = [row for row in target_rows(rows) if row.split == "train"]
        reached = problem.known.union(
            (row.id for row in self.trials.rows), *(one.labels for one in self.trials.label_sets)
        )
        unreached = [row for row in train if row.id not in reached]
        if not (unreached and self._rounds):
            return set()
        answers = {row.id: label_of(problem.evaluator.task.reference(row)) for row in train}
        cues = find_cues(rows, answers, {}).by_row
        frequency = Counter(cues.values())
        tested = [draft.lesson for draft in self.judge.tried if draft.is_kept or draft.status == "wrong"]
        recurring = {cues[row.id] for row in unreached if row.id in cues and frequency[cues[row.id]] >= _RECURS}
        return {cue for cue in recurring if not any(lesson.phrase_in(cue) for lesson in tested)}

    def _calls_left(self) -> int:
        return self._problem.calls_left() - self._reserved_calls

    def _as_part(self, lessons: Sequence[Draft]) -> Lessons:
        """Without what it knows of the shorthand, if no lesson has a use for that."""
        part = self.trials.blank.changed(lessons=tuple(map(_as_frozen, lessons)))
        if not any(lesson.has_rule or lesson.shorthand_only for lesson in part.lessons):
            return Lessons(lessons=part.lessons, way=part.way)
        cues = {word for lesson in part.lessons if lesson.is_a_meaning for one in lesson.when for word in words(one)}
        return part.changed(filler=tuple(word for word in part.filler if word not in cues))


def _as_frozen(draft: Draft) -> Lesson:
    """An entry of the user's that no row could test goes into the prompt, and never rewrites a request."""
    if draft.origin == "file" and draft.status == "untested":
        return draft.lesson.changed(wording="", replacement="")
    return draft.with_evidence
