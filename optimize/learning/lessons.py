"""The loop that learns lessons: reflect on a pattern, test each lesson, and race the ways to apply those that stay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from evaluate.data.chats import CORRECTION, corrected_words
from evaluate.data.sample import Sample
from evaluate.models.lockstep import gather, run
from evaluate.results import scored
from evaluate.words import has_phrase, words
from optimize.learning.protocol import Hyperparameters, Problem
from optimize.lessons.glossary import meaning_of
from optimize.lessons.patterns import Vocabulary, generalised, names_its_own_thing, replacing
from optimize.lessons.trials import RIGHT, Tested, Trials, decide, guard_plain_requests
from optimize.selection.leaderboard import PER_CALL, Candidate, Leaderboard, laps
from optimize.strategies.composed import Composed, lessons_in, lessons_of
from optimize.strategies.direct import Plain
from optimize.strategies.parts.few_shot import is_follow_up
from optimize.strategies.parts.lessons import WAYS, Author, Lesson, Lessons, notes
from optimize.teacher.edits import Edits, Pattern, edit, joined, merge, objection
from optimize.teacher.questions import as_rule, restate, write_questions
from optimize.teacher.reflection import Case, Reflection, Teacher, token_count

MOST_PATTERNS = 24
"""For each round."""
MOST_SHOWN = 4
MOST_RESTATED = 160
_SHARE_OF_CALLS = 0.7
_LABEL_SHARE = 0.1
_HEAT_ROWS = 12
_FOR_A_SMALL_STUDENT = ("prompt", "rule", "matching", "call")
"""Its lessons have passed their tests as rules."""
_EQUAL = 0.02
_CLEARLY = 1.5
"""The standard deviations by which a way must trail on the first rows to be dropped there."""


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
                source: Author = "correction" if CORRECTION in row.extra else "teacher"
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


@dataclass(frozen=True, slots=True)
class Ways:
    best: Candidate | None
    pasteable: Candidate | None
    """All the lessons in one prompt, where that beats the frame."""
    reflections: list[Reflection]


def race_ways(problem: Problem, leaderboard: Leaderboard, part: Lessons, most_calls: int) -> Ways:
    """A way wins over a preferred one by more than luck, or over the one that changes every request by two points."""
    frame, has_cues = leaderboard.framed, any(lesson.when for lesson in part.lessons)
    has_rules = any(one.has_rule for one in part.lessons)
    usable = {"matching": has_cues, "rule": has_rules, "call": has_cues and most_calls > 1}
    order = _FOR_A_SMALL_STUDENT if problem.evaluator.student.info().small else WAYS
    ways = [_candidate(frame, part.changed(way=way)) for way in order if usable.get(way, True)]
    rows = scored(leaderboard.rows, leaderboard.outcomes[frame])
    heat = [row for row in rows if leaderboard.is_target(row) and part.matching(row.instruction)]

    def close_behind(alive: list[Candidate], so_far: Sequence[Sample]) -> list[Candidate]:
        leader = leaderboard.best(alive, PER_CALL)
        return [one for one in alive if not leaderboard.margin(leader, one, so_far, PER_CALL).exceeds(_CLEARLY)]

    leaderboard.add(ways)
    alive, _ = laps(leaderboard, ways, heat[: 4 * _HEAT_ROWS], close_behind, first=_HEAT_ROWS)
    in_prompt, reflections = ways[0], list[Reflection]()
    may_be_pasted = in_prompt in alive or leaderboard.margin(in_prompt, frame, heat).exceeds(_CLEARLY)
    if may_be_pasted and len(leaderboard.score([in_prompt], rows)) < len(rows) and has_cues:
        # It changes every request, and the budget has not shown what that does.
        alive, may_be_pasted = [one for one in alive if one is not in_prompt] or ways[1:2], False
    # The others leave plain requests alone. So one is worth more rows where it leads, or where a simpler way does harm.
    ours, theirs, metric = leaderboard.outcomes[in_prompt], leaderboard.outcomes[frame], problem.evaluator.task.metric
    plain = [row.id for row in scored(rows, ours) if not part.settles(row.instruction)]
    does_harm = any(ours[name].measures[metric] < theirs[name].measures[metric] for name in plain)
    harmless = [one for one in alive if not (one is in_prompt and does_harm)]
    simpler = {one: [other for other in alive[:at] if other in harmless] for at, one in enumerate(alive)}
    alive = [one for one in alive if all(leaderboard.margin(one, other, heat).exceeds(0) for other in simpler[one])]
    leaderboard.add([one for one in ways if one not in alive], "no better than a simpler way")
    leaderboard.score(alive, rows)
    if may_be_pasted and (summary := _summarised(problem, leaderboard, in_prompt, reflections)):
        alive, in_prompt = [summary if one is in_prompt else one for one in alive], summary
    alive = [one for one in alive if one not in leaderboard.broken]
    best = next(iter(alive), None)
    for one in alive[1:]:
        is_ahead = best is in_prompt and leaderboard.margin(one, in_prompt, rows, PER_CALL).value > _EQUAL
        if best and (is_ahead or leaderboard.leads_beyond_luck(one, best, PER_CALL)):
            best = one
    if best and leaderboard.leads_beyond_luck(frame, best):
        leaderboard.add([best], "behind the frame")
        best = None
    beats_frame = may_be_pasted and (in_prompt is best or leaderboard.leads_beyond_luck(in_prompt, frame))
    return Ways(best, in_prompt if beats_frame else None, reflections)


def _candidate(frame: Candidate, part: Lessons, more: str = "") -> Candidate:
    strategy = Composed(prompt=frame.strategy.prompt, parts=(part,))
    return Candidate(f"lessons, {more}{WAYS[part.way]}", "lessons", strategy)


def _summarised(
    problem: Problem, leaderboard: Leaderboard, whole: Candidate, log: list[Reflection]
) -> Candidate | None:
    """The same in fewer words, if the lessons are past their budget and the scores hold."""
    params, part = problem.params, lessons_in(whole.strategy) or Lessons()
    teacher, before = params.teacher(problem.teacher), notes(part.lessons)
    if token_count(before) <= teacher.max_tokens or not (teacher.summarises and params.reflects):
        return None
    rejected: list[tuple[str, str]] = []
    merged = _synonyms_joined(part.lessons) if teacher.is_guided else None
    merged = merged or run(merge(teacher, part.lessons, params.seed, rejected))
    shorter = _candidate(leaderboard.framed, part.changed(lessons=tuple(merged)), "summarised, ")
    after, rows = notes(merged), scored(leaderboard.rows, leaderboard.outcomes[whole])
    if token_count(after) >= token_count(before):
        reason = "summary: not shorter"
    elif len(leaderboard.score([shorter], rows)) < len(rows):
        reason = "summary: the budget ran out"
    else:
        loss = leaderboard.margin(whole, shorter, rows)
        holds = loss.value <= 0.01 and not loss.exceeds(1) and shorter not in leaderboard.broken
        reason = "" if holds else "summary: the scores do not hold"
    logged = Reflection(params.seed, params.rounds + 1, "", "", before, after, "accepted", tuple(rejected))
    if reason:
        leaderboard.add([shorter], reason.removeprefix("summary: "))
        logged = replace(logged, after=before, status="rejected", rejected=(*rejected, (reason, after)))
    log.append(replace(logged, before_summary=None if reason else before))
    return None if reason else shorter


def _synonyms_joined(lessons: Sequence[Lesson]) -> list[Lesson]:
    """For a small teacher, whose summary would lose the meanings: one lesson for the words with the same wording."""
    alike: dict[str, list[Lesson]] = {}
    for lesson in lessons:
        alike.setdefault(lesson.wording or lesson.id, []).append(lesson)
    merged = []
    for first, *others in alike.values():
        also = "".join(f' So does "{phrase}".' for one in others for phrase in one.when[:1])
        merged.append(joined([first, *others], first.text + also))
    return merged


def lesson_summary(tested: Sequence[Tested], selected: Plain, start: Plain | None) -> list[dict[str, Any]]:
    """For summary.json: every lesson that was tried, the frozen ones first, and what changed since `start`."""
    frozen, old = ({one.id: one for one in lessons_of(strategy)} for strategy in (selected, start))
    known = {(one.lesson.id, one.lesson.text): one for one in tested}
    entries, ids = [], set[str]()
    for key in dict.fromkeys([*((one.id, one.text) for one in frozen.values()), *known]):
        found, is_frozen = known.get(key), key[0] in frozen and frozen[key[0]].text == key[1]
        lesson, status = (found.lesson, found.status) if found else (frozen[key[0]], "helps")
        if found and found.kept and not is_frozen and any(set(lesson.when) & set(one.when) for one in frozen.values()):
            status = "replaced" if selected == start else "merged"
        entry: dict[str, Any] = lesson.model_dump(mode="json") | {"frozen": is_frozen, "status": status}
        if start and is_frozen:
            same = lesson.id in old and (old[lesson.id].text, old[lesson.id].wording) == (lesson.text, lesson.wording)
            entry["change"] = "kept" if same else "changed" if lesson.id in old else "added"
        elif lesson.id in old and lesson.id not in frozen and old[lesson.id].text == lesson.text:
            entry["change"] = "dropped"
        entry["id"] = next(name for n in range(len(ids) + 1) if (name := lesson.id + f"~{n}" * bool(n)) not in ids)
        ids.add(entry["id"])
        entries.append(entry)
    return entries
