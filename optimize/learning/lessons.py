"""The loop that learns lessons: reflect on a pattern, test each lesson, and keep what the evidence supports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from evaluate.data.corrections import CORRECTION, corrected_words
from evaluate.data.sample import Sample
from evaluate.models.lockstep import gather, run
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.lessons.glossary import meaning_of
from optimize.lessons.patterns import Vocabulary, generalised, names_its_own_thing, replacing
from optimize.lessons.trials import RIGHT, Tested, Trials, decide, guard_plain_requests
from optimize.selection.leaderboard import Leaderboard
from optimize.strategies.composed import lessons_in
from optimize.strategies.parts.few_shot import is_follow_up
from optimize.strategies.parts.lessons import Lessons, Source
from optimize.teacher.edits import Edits, Pattern, edit, objection
from optimize.teacher.questions import as_rule, restate, write_questions
from optimize.teacher.reflection import Case, Reflection, Teacher
from optimize.words import has_phrase, words

MOST_PATTERNS = 24
"""For each round."""
MOST_SHOWN = 4
MOST_RESTATED = 160
_SHARE_OF_CALLS = 0.7
_LABEL_SHARE = 0.1


def most_teacher_calls(params: Hyperparameters, rows: int) -> int:
    """For so many training rows, of which a round sees each at most once: the rounds and a summary."""
    if not params.reflects:
        return 0
    rounds, attempts = min(rows, MOST_PATTERNS * params.rounds), params.teaching.attempts
    free = attempts * (rounds + 1)
    guided = min(rows, MOST_RESTATED) + 3 * min(rows, rounds * MOST_SHOWN) + MOST_SHOWN * len(params.lessons)
    return {"free": free, "guided": guided}.get(params.teaching.form, max(free, guided + attempts * MOST_PATTERNS))


def reflect(teacher: Teacher, is_guided: bool, pattern: Pattern) -> Edits:
    return run((write_questions if is_guided else edit)(teacher, pattern))


class Learner:
    """The teacher sees only training rows that are not private. Lessons are tested on all the leaderboard's rows."""

    def __init__(self, problem: Problem, leaderboard: Leaderboard) -> None:
        self._problem, self._params, self._task = problem, problem.params, problem.evaluator.task
        self._teacher = self._params.teacher(problem.teacher)
        self._is_guided = self._teacher.is_guided
        self._rounds = self._params.rounds if self._params.reflects else 0
        frame, kept = leaderboard.framed, int(problem.calls_left() * (1 - _SHARE_OF_CALLS))
        self._plain = leaderboard.outcomes[frame]
        rows = [row for row in leaderboard.rows if not problem.has_no_answer(row)]
        prompt = frame.strategy.prompt
        self.trials = Trials(problem.evaluator, prompt, rows, self._plain, lambda: problem.calls_left() - kept)
        self._readable = [row for row in self.trials.rows if not row.private]
        train = [row for row in self._readable if row.split == "train" and self.trials.is_target(row)]
        self._wrong = [row for row in train if row.clear or self._is_wrong(row)]
        answers = Counter(self._task.reference(row) for row in train)
        self._labels = frozenset(one for one, count in answers.items() if count >= max(3, _LABEL_SHARE * len(train)))
        self._start = lessons_in(problem.start) or Lessons()
        self._shown: set[str] = set()
        self._cues: set[str] = set()
        self._wordings: dict[str, str] = {}
        self.tested: list[Tested] = []
        self.reflections: list[Reflection] = []

    def learn(self) -> None:
        """Each pattern has a chain of rounds, and each round is a task over rows that no other has seen."""
        vocabulary = self._read_the_requests()
        self._add_given(vocabulary)
        self._test()
        for number in range(1, self._rounds + 1):
            patterns = self._patterns(vocabulary, number)
            rounds = [partial(reflect, self._teacher, self._is_guided, pattern) for pattern in patterns]
            found = self._problem.evaluator.executor(rounds)
            for pattern, edits in zip(patterns, found, strict=True):
                self._merge(pattern, edits, number)
            if found and self._params.teaching.form == "auto" and not any(edits.is_readable for edits in found):
                # A small teacher behind an endpoint shows only now.
                self._is_guided, self._shown, self._cues = True, set(), set()
                vocabulary = self._read_the_requests()
            self._test()

    @property
    def part(self) -> Lessons:
        """The lessons that are kept so far."""
        lessons = tuple(one.lesson for one in self.tested if one.kept)
        cues = {word for lesson in lessons for phrase in lesson.when for word in words(phrase)}
        filler = tuple(word for word in self.trials.context.filler if word not in cues)
        plain = self.trials.context.plain if any(lesson.shorthand_only for lesson in lessons) else ()
        return Lessons(lessons=lessons, filler=filler, plain=plain)

    def _read_the_requests(self) -> Vocabulary:
        """From the plain wordings that the rows have, and those that a small teacher writes."""
        self._wordings = {row.id: row.clear for row in self._wrong if row.clear and not corrected_words(row)}
        if writer := self._writer():
            rows = [row for row in self._stand_alone(self._wrong) if not row.clear and row.target][:MOST_RESTATED]
            rows = rows if writer is self._teacher else rows[: self._problem.calls_left() // 4]
            written = run(gather(restate(writer, self._case(row)) for row in rows))
            self._wordings |= {row.id: wording for row, wording in zip(rows, written, strict=True) if wording}
        answers = {row.id: corrected_words(row) or self._task.reference(row) for row in self._wrong}
        vocabulary = Vocabulary(self._wrong, self._readable, self._wordings, answers)
        self._add_filler([*self._start.filler, *vocabulary.filler()])
        return vocabulary

    def _writer(self) -> Teacher | None:
        """Who writes plain questions: a small teacher, or else a small student for the user's lessons."""
        student = self._problem.evaluator.student
        if not self._task.answers_in_text:
            return None
        if self._is_guided and self._rounds:
            return self._teacher
        return self._params.teacher(student) if self._params.lessons and student.info().small else None

    def _add_given(self, vocabulary: Vocabulary) -> None:
        """The user's lessons, those of the experience to continue from, and what the rows' own wordings teach."""
        filler, writer = self.trials.context.filler, self._writer()
        for lesson in self._start.lessons:
            self.trials.add(lesson, "start")
        rules = []
        for lesson in self._params.lessons:
            self.trials.add(lesson, "file")
            if writer and self._problem.evaluator.student.info().small and not lesson.wording:
                rows = [row for row in self._wrong if lesson.phrase_in(row.instruction)][:MOST_SHOWN]
                rules += [as_rule(writer, lesson, meaning_of(lesson), row.instruction, filler) for row in rows]
        rules = rules[: max(0, self._problem.calls_left() // 4)]
        for lesson in filter(None, run(gather(rules))):
            self.trials.add(lesson, "file")
        if not self._rounds:
            return
        open_rows = [row for row in self._stand_alone(self._wrong) if not self._start.settles(row.instruction)]
        groups = {cue: rows for cue, rows in vocabulary.patterns(open_rows).items() if cue}
        for cue, rows in list(groups.items())[:MOST_PATTERNS]:
            for row in rows:
                source: Source = "correction" if CORRECTION in row.extra else "teacher"
                found = generalised(row.instruction, self._wordings.get(row.id, ""), cue, filler, source)
                found = replacing(cue, corrected_words(row), source) if corrected_words(row) else found
                is_made_up = found and not row.clear and names_its_own_thing(found)
                if found and not is_made_up and not objection(found, [self._case(row)]):
                    self.trials.add(found, "learned", [row.group])

    def _patterns(self, vocabulary: Vocabulary, number: int) -> list[Pattern]:
        """Of the rows that are still wrong, that no round has seen, and whose words no lesson explains well."""
        good = [one.lesson for one in self.tested if one.kept and one.lesson.when and self._explains(one)]
        rows = [row for row in self._wrong if row.id not in self._shown and self._is_wrong(row)]
        rows = [row for row in rows if not any(lesson.phrase_in(row.instruction) for lesson in good)]
        if self._is_guided:
            rows = [row for row in self._stand_alone(rows) if row.target and self._task.answers_in_text]
        promising = [one.lesson for one in self.tested if one.lesson.evidence.fixed > one.lesson.evidence.broke + 1]
        spent = self._cues - {phrase for lesson in promising for phrase in lesson.when}
        groups = vocabulary.patterns(rows, {*spent, *self.trials.context.filler})
        others = [] if self._is_guided else groups.get("", [])
        chains = [(cue, found) for cue, found in groups.items() if cue]
        chains += [("", others[first : first + MOST_SHOWN]) for first in range(0, len(others), MOST_SHOWN)][:2]
        patterns = []
        for chain, (cue, found) in enumerate(chains[:MOST_PATTERNS]):
            testable = sum(not cue or has_phrase(row.instruction, cue) for row in self.trials.rows)
            found = found[: max(1, min(MOST_SHOWN - self._is_guided, testable // 3))]
            self._shown |= {row.id for row in found}
            self._cues.add(cue)
            said = [row.instruction for row in found]
            lessons = [one for one in self.tested if one.kept or any(map(one.lesson.phrase_in, said))]
            own_system = next((turn.text for turn in found[0].history if turn.role == "system"), "")
            pattern = Pattern(
                cue=cue,
                cases=tuple(map(self._case, found)),
                photos=tuple(row.group for row in found),
                seed=(self._params.seed, number, chain),
                system=own_system or self._params.prompt.system,
                lessons=tuple((one.lesson, one.status) for one in lessons),
                filler=self.trials.context.filler,
                labels=self._labels,
                source="correction" if all(CORRECTION in row.extra for row in found) else "teacher",
            )
            patterns.append(pattern)
        return patterns

    def _merge(self, pattern: Pattern, edits: Edits, number: int) -> None:
        """A reworded lesson races the old one, and a dropped one leaves only if its own evidence agrees."""
        for lesson, seen in edits.written:
            self.trials.add(lesson, "learned", seen)
        for trial in self.trials.all:
            trial.doubted |= trial.lesson.id in edits.dropped
        self._add_filler(edits.filler)
        written = "\n".join(dict.fromkeys(lesson.text for lesson, _ in edits.written))
        first = pattern.cases[0]
        status: Literal["accepted", "rejected"] = "accepted" if written or edits.dropped else "rejected"
        logged = Reflection(pattern.seed[-1], number, first.sample_id, "", "", written, status, tuple(edits.rejected))
        shown = tuple(case.sample_id for case in pattern.cases)
        self.reflections.append(replace(logged, instruction=first.instruction, why=edits.why, sample_ids=shown))

    def _test(self) -> None:
        """Those that always apply come first, and the others are tested on top of them."""
        trials = self.trials
        always = [group for group in trials.by_id().values() if not group[0].lesson.when]
        trials.race(always)
        tested = decide(trials, list(trials.by_id().values()))
        trials.change_context(lessons=tuple(one.lesson for one in tested if one.kept and not one.lesson.when))
        trials.race(group for group in trials.by_id().values() if group[0].lesson.when)
        guard_plain_requests(trials, {row.id for row in self._readable}, self._start.plain)
        trials.score({one: trials.rows_for(one) for one in trials.all if trials.is_hopeful(one)})
        self.tested = decide(trials, list(trials.by_id().values()))

    def _add_filler(self, found: Sequence[str]) -> None:
        self.trials.change_context(filler=tuple(sorted({*self.trials.context.filler, *found})))

    def _explains(self, tested: Tested) -> bool:
        """Whether a lesson helps, and leaves at most half of its rows wrong."""
        trial = next(one for one in self.trials.all if one.lesson.text == tested.lesson.text and not one.lost)
        effects = self.trials.effects(trial)
        return tested.status == "helps" and 2 * sum(one.after >= RIGHT for one in effects) >= len(effects)

    def _stand_alone(self, rows: Sequence[Sample]) -> list[Sample]:
        """What a follow-up leaves out is in its earlier turns, which no rule can supply."""
        return [row for row in rows if CORRECTION in row.extra or not is_follow_up(row.history)]

    def _is_wrong(self, row: Sample) -> bool:
        return ((self.trials.base.get(row.id) or self._plain[row.id]).score(self._task.metric) or 0) < RIGHT

    def _case(self, row: Sample) -> Case:
        return Case.of(self._task, row, self.trials.base.get(row.id) or self._plain[row.id])
