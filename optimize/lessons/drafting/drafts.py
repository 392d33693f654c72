"""Gets drafts of lessons: from the user, from the rows' own plain wordings, and from the teacher.

A capable teacher writes them as edits. A small one is guided, and only writes the question behind an answer.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from evaluate.data.comments import comment_of
from evaluate.data.corrections import CORRECTION, corrected_words, is_corrected
from evaluate.data.sample import Sample
from evaluate.models.lockstep import gather, run
from evaluate.results import Outcome, scored
from evaluate.tasks.vqa.metrics import label_of
from evaluate.tasks.vqa.objects import NULL
from evaluate.words import words
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.lessons.drafting.edits import Edits, Pattern, edit, objection
from optimize.lessons.drafting.glossary import meaning_of
from optimize.lessons.drafting.questions import as_rule, in_the_users_words, restate, write_questions
from optimize.lessons.drafting.wordings import generalised, names_its_own_thing, replacing
from optimize.lessons.finding.cues import Cues, find_cues
from optimize.lessons.finding.groups import MOST_SHOWN, ErrorGroup, Errors, stands_alone
from optimize.lessons.finding.logs import group_comments
from optimize.lessons.judging.trials import Draft, Trials
from optimize.strategies.parts.lessons import Author, Lesson, Lessons
from optimize.teacher.cases import Case
from optimize.teacher.reflection import Reflection, Teacher

log = logging.getLogger(__name__)
_MOST_RESTATED = 160
"""So many plain wordings show which words are filler."""
_GUIDED_CALLS_A_ROW = 4
_COMMENTS_FOR_A_PROOF = 60
"""With fewer, a wish that one comment in eight has cannot be proven on the others."""
_CALLS_TO_TEST = 6
"""The fewest student calls with which a group's drafts can be tried."""


def most_teacher_calls(params: Hyperparameters, rows: int) -> int:
    """For so many training rows, of which a round sees each at most once: the rounds, a grouping and a summary."""
    if not params.reflects:
        return 0
    free = params.teaching.attempts * (rows + 2)
    guided = min(rows, _MOST_RESTATED) + _GUIDED_CALLS_A_ROW * rows + MOST_SHOWN * len(params.lessons)
    return {"free": free, "guided": guided}.get(params.teaching.form, free + guided)


def reflect(teacher: Teacher, is_guided: bool, pattern: Pattern) -> Edits:
    """One round, which runs as a task of its own."""
    if not is_guided:
        return run(edit(teacher, pattern))
    return in_the_users_words(pattern) if pattern.source == "feedback" else run(write_questions(teacher, pattern))


def _source_of(group: ErrorGroup) -> Author:
    if group.comment:
        return "feedback"
    return "correction" if any(map(is_corrected, group.rows)) else "teacher"


def _words_of(lessons: Sequence[Lesson]) -> set[str]:
    return {word for lesson in lessons for phrase in lesson.when for word in words(phrase)}


class Drafter:
    def __init__(self, problem: Problem, trials: Trials, errors: Errors, start: Lessons) -> None:
        self._problem = problem
        self._params = problem.params
        self._task = problem.evaluator.task
        self._trials = trials
        self._errors = errors
        self._start = start
        self._teacher = self._params.teacher(problem.teacher)
        self.is_guided = self._teacher.is_guided
        self.reflections: list[Reflection] = []
        self.passed_over: set[str] = set()
        """The subjects of the groups that a cap has left without a round."""
        self._asked: set[str] = set()

        worded = [row for row in errors.train if not errors.has_fixed_instruction(row)]
        (self._framed,) = trials.score([(trials.blank, worded)])
        answered = scored(worded, self._framed)
        self._unclear = [row for row in answered if row.clear or not trials.is_right(self._framed[row.id])]
        self._wordings: dict[str, str] = {}
        self.cues = self._read_the_requests()
        trials.blank = trials.blank.changed(plain=start.plain)
        self._add_filler(start.filler)
        comments = [comment_of(row) for row in errors.train if comment_of(row) and self._params.reflects]
        self.themes = group_comments(self._teacher, comments, self._params.seed)
        self._has_few_comments = sum(bool(comment_of(row)) for row in trials.rows) < _COMMENTS_FOR_A_PROOF

    def given(self) -> list[Draft]:
        """The user's lessons, and those of the experience to continue from. Its labels are written anew."""
        written_anew = {one.lesson.id for one in self._trials.label_sets}
        drafts = [Draft(lesson, "start") for lesson in self._start.lessons if lesson.id not in written_anew]
        return [Draft(lesson, "file") for lesson in (*self._params.lessons, *self._given_as_rules())] + drafts

    def reflect_on_each(self, groups: Sequence[ErrorGroup], lessons: Sequence[Draft], number: int) -> list[Draft]:
        """The drafts of one round. `lessons` are all that have been tried."""
        affordable = max(0, self._trials.calls_left() // _CALLS_TO_TEST)
        self.passed_over |= {group.subject for group in groups[affordable:]} - self._asked
        self._trials.ran_short |= len(groups) > affordable
        groups = groups[:affordable]
        patterns = [self._pattern(group, lessons, (number, chain)) for chain, group in enumerate(groups)]
        rounds = [partial(reflect, self._teacher, self.is_guided, pattern) for pattern in patterns]
        replies: list[Edits] = self._problem.evaluator.executor(rounds)
        self._errors.note_shown(groups)
        if too_large := [edits.rejected[-1][0] for edits in replies if edits.is_too_large]:
            log.warning("%d of the teacher's rounds are lost, even with one row: %s.", len(too_large), too_large[0])

        drafts = []
        for group, pattern, edits in zip(groups, patterns, replies, strict=True):
            self._log(group, pattern, edits, number)
            needs_proof = not (group.comment and self._has_few_comments)
            drafts += [Draft(lesson, seen=seen, needs_proof=needs_proof) for lesson, seen in edits.written]
            for draft in lessons:
                draft.is_doubted |= draft.lesson.id in edits.dropped
        # One round may take for filler the very cue that another explains.
        cues = {word for cue in self.cues.by_row.values() for word in words(cue)}
        explained = cues & _words_of([draft.lesson for draft in (*lessons, *drafts)])
        self._add_filler([word for edits in replies for word in edits.filler if word not in explained])
        if self._is_too_small_for_edits(replies):
            self.is_guided = True
            self._errors.forget()
            self.cues = self._read_the_requests()
        filler = set(self._trials.blank.filler)
        drafts = self._from_wordings(lessons) + drafts
        return [draft for draft in drafts if not any(filler.issuperset(words(one)) for one in draft.lesson.when)]

    def _is_too_small_for_edits(self, replies: Sequence[Edits]) -> bool:
        """A small teacher behind an endpoint shows only by giving no readable edit."""
        answered = [edits for edits in replies if not (edits.is_capped or edits.is_too_large)]
        may_switch = self._params.teaching.form == "auto" and not self.is_guided and bool(answered)
        return may_switch and not any(edits.is_readable for edits in answered)

    def _read_the_requests(self) -> Cues:
        """With the plain wordings that the rows have, and those that a small model writes."""
        self._wordings = {row.id: row.clear for row in self._unclear if row.clear and not corrected_words(row)}
        if writer := self._writer():
            rows = [row for row in self._unclear if stands_alone(row) and row.target and not row.clear]
            most = _MOST_RESTATED if writer is self._teacher else min(_MOST_RESTATED, self._problem.calls_left() // 4)
            written = run(gather(restate(writer, self._case(row)) for row in rows[:most]))
            self._wordings |= {row.id: wording for row, wording in zip(rows, written, strict=False) if wording}
        answers = {row.id: label_of(corrected_words(row) or self._task.reference(row)) for row in self._errors.train}
        readable = [row for row in self._trials.rows if not (row.private or self._errors.has_fixed_instruction(row))]
        cues = find_cues(readable, answers, self._wordings)
        self._trials.blank = self._trials.blank.changed(
            filler=tuple(sorted({*self._trials.blank.filler, *cues.filler}))
        )
        return cues

    def _add_filler(self, found: Sequence[str]) -> None:
        """A word that the user's lessons or the starting experience explain is no filler, whoever says so."""
        explained = _words_of([*self._params.lessons, *self._start.lessons])
        filler = {*self._trials.blank.filler, *found} - explained
        self._trials.blank = self._trials.blank.changed(filler=tuple(sorted(filler)))

    def _writer(self) -> Teacher | None:
        """Who writes plain questions: a small teacher, or else a small student for the user's lessons."""
        student = self._problem.evaluator.student
        if not self._task.answers_in_text:
            return None
        if self.is_guided and self._params.reflects:
            return self._teacher
        return self._params.teacher(student) if self._params.lessons and student.info().small else None

    def _given_as_rules(self) -> list[Lesson]:
        """A small student does not follow prose, so a question is written from each of the user's meanings."""
        writer = self._writer()
        if not (writer and self._problem.evaluator.student.info().small):
            return []
        wanted: list[tuple[Lesson, str]] = []
        for lesson in (lesson for lesson in self._params.lessons if not lesson.wording):
            requests = [row.instruction for row in self._unclear if lesson.phrase_in(row.instruction)]
            wanted += [(lesson, request) for request in requests[:MOST_SHOWN]]
        wanted = wanted[: max(0, self._problem.calls_left() // 4)]
        filler = self._trials.blank.filler
        rules = run(gather(as_rule(writer, lesson, meaning_of(lesson), request, filler) for lesson, request in wanted))
        return [rule for rule in rules if rule]

    def _from_wordings(self, tried: Sequence[Draft]) -> list[Draft]:
        """What each row's plain wording or correction says about its cue. A row gives its draft once."""
        known = [draft.lesson for draft in tried if draft.origin == "start"]
        drafts = []
        for row in self._unclear:
            cue = self.cues.by_row.get(row.id)
            if not (cue and stands_alone(row)) or any(lesson.phrase_in(row.instruction) for lesson in known):
                continue
            source: Author = "correction" if CORRECTION in row.extra else "teacher"
            wording = self._wordings.pop(row.id, "")
            lesson = generalised(row.instruction, wording, cue, self._trials.blank.filler, source)
            if corrected_words(row) and not any(draft.lesson.when == (cue,) for draft in tried):
                lesson = replacing(cue, corrected_words(row), source)
            is_made_up = lesson and not row.clear and names_its_own_thing(lesson)
            if lesson and not is_made_up and not objection(lesson, [self._case(row)]):
                drafts.append(Draft(lesson, seen=frozenset([row.group])))
        return drafts

    def _pattern(self, group: ErrorGroup, tried: Sequence[Draft], place: tuple[int, int]) -> Pattern:
        """What the teacher is shown. Of the lessons that were dropped, it sees those about these requests."""
        requests = [row.instruction for row in group.rows]
        about_them = [draft for draft in tried if draft.lesson.when or draft.lesson.is_for_one_kind]
        about_them = [draft for draft in about_them if any(map(Lessons(lessons=(draft.lesson,)).matching, requests))]
        lessons = [draft for draft in tried if (draft.is_kept or draft in about_them) and not draft.lesson.labels]
        own_system = next((turn.text for turn in group.rows[0].history if turn.role == "system"), "")
        return Pattern(
            cue=group.cue,
            cases=tuple(self._case(row, group.outcomes[row.id]) for row in group.rows),
            photos=tuple(row.group for row in group.rows),
            seed=(self._params.seed, *place),
            system=own_system or self._params.prompt.system,
            lessons=tuple((draft.with_evidence, draft.status) for draft in lessons),
            filler=self._trials.blank.filler,
            labels=self._training_labels(group),
            source=_source_of(group),
            rejected=self._params.rejected,
            kind=group.kind,
            field=group.field,
            confused=group.confused,
        )

    def _training_labels(self, group: ErrorGroup) -> frozenset[str]:
        """Those of the kinds that the group's rows are of. The teacher sees none that only a validation row has."""
        if group.field:
            return frozenset([NULL])
        kinds = [one for one in self._trials.label_sets if any(row.id in one.labels for row in group.rows)]
        return frozenset(one.labels[row.id] for one in kinds for row in self._errors.train if row.id in one.labels)

    def _case(self, row: Sample, outcome: Outcome | None = None) -> Case:
        return Case.of(self._task, row, outcome or self._framed[row.id])

    def _log(self, group: ErrorGroup, pattern: Pattern, edits: Edits, number: int) -> None:
        if edits.is_capped and group.subject not in self._asked:
            self.passed_over.add(group.subject)
        elif not edits.is_capped:
            self._asked.add(group.subject)
            self.passed_over.discard(group.subject)
        written = "\n".join(dict.fromkeys(lesson.text for lesson, _ in edits.written))
        first = group.rows[0]
        logged = Reflection(pattern.seed[-1], number, first.id, "", "", written, "rejected", tuple(edits.rejected))
        if written or edits.dropped:
            logged = replace(logged, status="accepted")
        shown = tuple(row.id for row in group.rows)
        self.reflections.append(replace(logged, instruction=first.instruction, why=edits.why, sample_ids=shown))
