"""The search, for rows whose references are objects.

Lessons are learned on a row for each field. Then asking in one call races against asking field by field, on whole rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.kinds import ALL_BUT_ALWAYS
from evaluate.replies import object_in
from evaluate.results import costs, scored
from evaluate.tasks.vqa import Vqa, metrics, objects
from optimize.learning.forms import OneField, field_rows, forms_of, with_fields
from optimize.learning.protocol import Findings, Problem, until_capped
from optimize.learning.stages import MOST_ROWS, Stages
from optimize.lessons.finding.labels import label_lessons
from optimize.lessons.record import lesson_summary
from optimize.selection.leaderboard import FIRST_ROWS, PER_CALL, Candidate, race
from optimize.strategies.composed import Composed, lessons_in, part_in
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.parts.fields import Fields
from optimize.strategies.parts.labels import Classifier, Labeller
from optimize.strategies.parts.lessons import Lessons

_ROWS_FOR_A_FIELD = 300
"""However many fields there are, each may be learned from so many rows."""
_SHARE_FOR_LESSONS = 0.8
"""The other calls are kept for the race on whole rows."""
_SHORT_ANSWER_TOKENS = 24
_GOOD_IN_ONE_CALL = 0.85
"""Above this score, a call for each field has too little left to gain to pay for its race."""


def blank_part(rows: Sequence[Sample]) -> Fields:
    """With the fields of those rows that may be quoted."""
    if not (quotable := [row for row in rows if row.target and not row.private]):
        raise UserError("Every row to learn from is private, so no field may be named. Add rows that are not.")
    return Fields(forms=forms_of(quotable))


def most_field_rows(part: Fields) -> int:
    return max(MOST_ROWS, _ROWS_FOR_A_FIELD * len({field.name for form in part.forms for field in form.fields}))


class FieldSearch:
    def __init__(self, problem: Problem, abilities: frozenset[str]) -> None:
        self._problem = problem
        self._abilities = abilities
        self._own_prompt = problem.params.prompt
        self._board = problem.leaderboard(problem.train + problem.validation, MOST_ROWS)
        self._part = blank_part(problem.train + problem.validation)
        self._stages: Stages | None = None
        self._ways: list[Candidate] = []
        self._finalists: list[Candidate] = []
        self._prompted: Candidate | None = None

    def learn(self) -> Findings:
        details: dict[str, Any] = {**until_capped(self._run), "student_can": sorted(self._abilities)}
        selected = self._board.gate(self._finalists, PER_CALL)
        learner = self._stages.learner if self._stages else None
        details["lessons"] = lesson_summary(
            learner.judge.tried if learner else [], selected.strategy, self._problem.start
        )
        details["left_untried"] = learner.left_untried() if learner else []
        details["asking"] = self._what_each_way_costs()
        reflections = list(learner.drafter.reflections) if learner else []
        findings = Findings(self._board, selected, reflections, details, self._pasteable(), self._prompted)
        if self._stages is None:
            return findings
        return replace(findings, doubtful=self._stages.doubtful_references(), tried=self._stages.tried)

    def _run(self) -> None:
        self._problem.on_stage("Asking for the fields")
        self._part = self._settle_how_to_learn()
        self._stages = stages = Stages(self._field_problem(), self._field_abilities(), most_field_rows(self._part))
        stages.race_frames()
        self._race_frames(stages.leaderboard.framed.strategy)
        stages.learn_lessons()
        self._board.ran_short |= stages.leaderboard.ran_short
        self._problem.on_stage("One call, or field by field")
        if taught := stages.leaderboard.taught:
            self._race_ways(taught.scored)
        if stages.ways.prompted:
            self._prompted = self._candidate("lessons as prompts alone", self._part, stages.ways.prompted.scored)
        self._score_rivals()

    def _settle_how_to_learn(self) -> Fields:
        """In one call, if the student gives the fields that way. A classifier needs a call for each field."""
        board = self._board
        info = self._problem.evaluator.student.info()
        part = self._part.changed(names_them=not self._gives_the_fields(board.direct))
        rows = field_rows(part, board.rows)
        short_answers = [objects.as_text(row.target[0]) for row in rows if not isinstance(row.target[0], list)]
        longest = max((len(answer.encode()) for answer in short_answers), default=0)  # no text has more tokens
        is_one_request = len(part.forms) == 1 and bool(part.forms[0].request)
        part = part.changed(
            max_tokens=max(_SHORT_ANSWER_TOKENS, longest), with_request=not (info.small and is_one_request)
        )
        can_give_an_object = True
        if part.names_them:
            can_give_an_object = self._gives_the_fields(self._candidate("the fields", part, board.direct.strategy))
        has_labels = bool(label_lessons(OneField(part=part, own_prompt=self._own_prompt), rows))
        may_classify = has_labels and "continuations" in self._abilities
        if self._may_ask_apart() and (may_classify or not can_give_an_object):
            return part.changed(asking="field by field")
        return part

    def _gives_the_fields(self, candidate: Candidate) -> bool:
        """Whether its replies to the first rows have the keys, whatever their values."""
        board = self._board
        rows = scored(board.score([candidate], board.rows[:FIRST_ROWS]), board.outcomes[candidate])
        is_there = []
        for row in rows:
            content = object_in(board.outcomes[candidate][row.id].prediction) or {}
            filled = [path for path, value in objects.leaves(row.target).items() if not objects.is_empty(value)]
            is_there += [objects.value_at(content, path) is not objects.ABSENT for path in filled]
        return sum(is_there) >= ALL_BUT_ALWAYS * len(is_there)

    def _may_ask_apart(self) -> bool:
        allowed = self._problem.params.search.max_calls_per_request
        return allowed is None or self._part.changed(asking="field by field").most_questions <= allowed

    def _field_problem(self) -> Problem:
        problem = self._problem
        part = self._part
        params = problem.params.changed(
            has_fields=False, frames=(), search=problem.params.search.changed(max_calls_per_request=1)
        )
        if part.asking == "field by field":
            usual, *others = Vqa().frames
            params = params.changed(
                prompt=self._own_prompt.changed(template=usual, max_tokens=part.max_tokens), frames=tuple(others)
            )
        metric = problem.evaluator.task.metric
        task = OneField(
            part=part, own_prompt=self._own_prompt, metric=metric if metric in metrics.BY_NAME else "accuracy"
        )
        train = field_rows(part, problem.train)
        validation = field_rows(part, problem.validation)
        kept = int(problem.calls_left() * (1 - _SHARE_FOR_LESSONS))
        return Problem(
            params,
            replace(problem.evaluator, task=task),
            problem.teacher,
            train,
            validation,
            calls_left=lambda: problem.calls_left() - kept,
            start=self._start_for_fields(),
            on_stage=problem.on_stage,
        )

    def _start_for_fields(self) -> Plain | None:
        start = self._problem.start
        if not isinstance(start, Composed):
            return None
        return start.changed(parts=tuple(part for part in start.parts if not isinstance(part, Fields)))

    def _field_abilities(self) -> frozenset[str]:
        return self._abilities if self._part.asking == "field by field" else self._abilities - {"continuations"}

    def _race_frames(self, framed: Plain) -> None:
        """The user's prompt, the one call that names the fields, and a call for each field. None has a lesson."""
        board = self._board
        if self._part.asking == "field by field":
            board.add([self._candidate("the fields", self._part, framed)])
        board.framed = race(board, board.candidates, board.rows, share=0.2)

    def _race_ways(self, taught: Plain) -> None:
        """The one call comes first, and so wins a tie."""
        board = self._board
        self._ways = [self._candidate("lessons", self._part.changed(asking="in one call"), _in_words(taught))]
        if self._part.asking == "field by field":
            self._ways.append(self._candidate("lessons", self._part, taught))
        elif self._may_ask_apart() and not self._leaves_little_to_gain(self._ways[0]):
            short = taught.changed(prompt=taught.prompt.changed(template=Vqa().frames[0]))
            self._ways.append(self._candidate("lessons", self._part.changed(asking="field by field"), short))
        best = race(board, self._ways, board.rows, share=0.7)
        if best is not self._ways[0] and not board.leads_beyond_luck(best, self._ways[0], PER_CALL):
            best = self._ways[0]
        board.score([best], scored(board.rows, board.outcomes[board.framed]))
        has_pinned = (lessons_in(taught) or Lessons()).has_pinned
        if best in board.broken or (board.leads_beyond_luck(board.framed, best) and not has_pinned):
            board.add([best], "behind the frame")
        else:
            board.taught = best

    def _leaves_little_to_gain(self, one_call: Candidate) -> bool:
        board = self._board
        rows = board.score([one_call], board.rows[:FIRST_ROWS])
        return (board.mean(one_call, rows) or 0.0) >= _GOOD_IN_ONE_CALL

    def _score_rivals(self) -> None:
        """The starting experience and the user's own strategies."""
        problem = self._problem
        board = self._board
        self._finalists = problem.own_candidates(self._own_prompt)
        rows = board.rows
        if problem.start:
            board.incumbent = Candidate("incumbent", "incumbent", problem.start)
            if part_in(problem.start, Labeller):  # which knows the labels of the rows that it has learned from
                rows = [row for row in rows if row.id not in problem.known]
        if rivals := [*self._finalists, *filter(None, [board.incumbent])]:
            board.score([board.base, *rivals], rows)

    def _candidate(self, name: str, part: Fields, strategy: Plain) -> Candidate:
        whole = with_fields(part, strategy, self._own_prompt)
        return Candidate(f"{name}, {part.asking}", "frame" if isinstance(strategy, Direct) else "lessons", whole)

    def _pasteable(self) -> Candidate:
        """The one call, with the lessons unless they have lost, and without a map."""
        board = self._board
        part = self._part.changed(asking="in one call")
        if board.taught and (lessons := lessons_in(board.taught.strategy)):
            listed = tuple(lesson.changed(listed=True) for lesson in lessons.lessons)
            in_words = Composed(prompt=self._own_prompt, parts=(lessons.changed(lessons=listed),))
            return self._candidate("lessons as one prompt", part, in_words)
        return self._candidate("the fields", part, board.direct.strategy) if part.names_them else board.direct

    def _what_each_way_costs(self) -> dict[str, Any]:
        """For summary.json: each way's score, calls and tokens for a row, on the selection rows that both have had."""
        board = self._board
        ways = self._ways or [one for one in board.candidates if one.kind == "frame"]
        rows = scored(board.rows, *(board.outcomes.get(one, {}) for one in ways))
        models = {"student": self._problem.evaluator.student}
        found = []
        for one in ways if rows else ():
            outcomes = {row.id: board.outcomes[one][row.id] for row in rows}
            found.append({"name": one.name, "score": board.mean(one, rows), **costs(outcomes, models)})
        return {"rows": len(rows), "ways": found}


def _in_words(taught: Plain) -> Plain:
    """Without its classifiers, which cannot be part of one call. Their lists of labels stay."""
    parts = getattr(taught, "parts", ())
    return taught.changed(parts=tuple(part for part in parts if not isinstance(part, Classifier)))
