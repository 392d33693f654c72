"""`method=search`: plans its calls, finds out what the student can do, runs the stages, and records the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import CapReached, UserError
from evaluate.models.protocol import PROBE, Failure, Model, ModelInfo, Reply, Request, Result, Turn
from evaluate.results import compare, costs, described, scored
from evaluate.tasks.rescoring import by_own_metric
from evaluate.words import words
from optimize.learning.abstaining import SECOND_OPINIONS, without_decliner
from optimize.learning.extraction import FieldSearch, blank_part, most_field_rows
from optimize.learning.forms import field_rows
from optimize.learning.proposals import example_changes
from optimize.learning.protocol import Findings, Hyperparameters, Needs, Problem, first_part, until_capped
from optimize.learning.stages import MOST_CALLS, MOST_ROWS, Stages
from optimize.lessons.drafting.drafts import most_teacher_calls
from optimize.lessons.finding.groups import MOST_SHOWN
from optimize.lessons.record import lesson_summary
from optimize.selection.leaderboard import PER_CALL, Candidate, Leaderboard
from optimize.strategies.protocol import SECOND_MODEL

PROBES = 2
"""The most calls that it takes to find out what the student can do."""
_FIXED_CALLS = 200
"""The plan allows so many student calls for the first laps, which cost the same however few the rows are."""
_MOST_CALLS_PER_ROW = 18
_LIKELY_CALLS_PER_ROW = 3.9
_SECOND_MODEL_CALLS_PER_ROW = 2
"""The student's further calls on a row, to answer a second model's rewrites."""
_LIKELY_GROUPS = 24
"""The groups of errors that a round mostly has at most, for the plan's likely cost."""
_WRONG_ANSWERS_FOR_A_LIMIT = 100
"""A limit on the error is tested on enough rows to hold so many wrong answers at that limit."""


class Search:
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        if not params.has_fields:
            return _needs(params, train, validation, _most_rows(params))
        part = blank_part([*train, *validation]).changed(asking="field by field")
        needs = _needs(params, field_rows(part, train), field_rows(part, validation), most_field_rows(part))
        # Beside the winner, the frame and the best prompt may take a call for each field too.
        return replace(needs, per_request=part.most_questions, beside=2 * part.most_questions + 1)

    def learn(self, problem: Problem) -> Findings:
        student = problem.evaluator.student
        abilities = frozenset({"images"}) if problem.params.search.portable else probe(student)
        if "logprob" in abilities and not student.info().always_logprob:
            problem = replace(problem, evaluator=replace(problem.evaluator, student=WithConfidence(student)))
        if problem.params.has_fields:
            return FieldSearch(problem, abilities).learn()

        stages = Stages(_without_declining(problem), abilities, _most_rows(problem.params))
        details: dict[str, Any] = {**until_capped(stages.run), "student_can": sorted(abilities)}
        selected = stages.leaderboard.gate(stages.finalists, PER_CALL)
        if stages.second_model_rules:
            details["disambiguator"] = trade_off(stages.leaderboard, stages.second_model_rules)
        if stages.abstainer:
            stages.leaderboard.evaluator = problem.evaluator  # which gives credit for declining
            try:
                selected = stages.abstainer.finish(selected)
            except CapReached as error:  # it makes no student call, but a judge's count against a cap too
                details["stopped"] = str(error)
        return _findings(stages, selected, details)


def _most_rows(params: Hyperparameters) -> int:
    """A low limit on the error takes more rows, since it has to rest on many right answers."""
    limit = params.abstention.max_error if params.abstention else None
    if not limit:
        return MOST_ROWS
    return max(MOST_ROWS, round(_WRONG_ANSWERS_FOR_A_LIMIT / limit))


def _needs(params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample], most_rows: int) -> Needs:
    for_declining = SECOND_OPINIONS if params.abstention else 0
    per_request = MOST_CALLS + for_declining
    if params.search.max_calls_per_request:
        per_request = min(per_request, params.search.max_calls_per_request)

    per_row = _MOST_CALLS_PER_ROW + for_declining
    if params.second_model:
        per_row += _SECOND_MODEL_CALLS_PER_ROW
    rows = len(first_part([*train, *validation], most_rows))

    targets = len(target_rows(train))
    likely_teacher = 0
    if params.reflects:
        likely_teacher = min(targets // (2 * MOST_SHOWN), _LIKELY_GROUPS * params.rounds)

    return Needs(
        student=PROBES + _FIXED_CALLS + per_row * rows,
        teacher=most_teacher_calls(params, targets),
        per_request=per_request,
        likely=PROBES + _FIXED_CALLS + round(_LIKELY_CALLS_PER_ROW * rows),
        likely_teacher=likely_teacher,
        # A classifier takes one call, which leaves room to test the best prompt, unless a request may take no more.
        beside=2 if per_request == 1 and not params.search.portable else 1,
    )


def probe(student: Model) -> frozenset[str]:
    """Returns the names of the `Abilities` that the student really has, after at most `PROBES` calls."""
    claimed = student.info().abilities.names()
    if "continuations" in claimed:  # only a local model scores continuations, and its claims are true
        return claimed
    turns = (Turn("user", "Write the days of the week, from Monday, with commas between them."),)
    probes = {
        "logprob": Request(turns, 4, logprob=True, step=PROBE),
        "start": Request(turns, 4, start="Monday, Tuesday,", step=PROBE),
    }
    requests = {name: request for name, request in probes.items() if name in claimed}
    found = set(claimed) - set(requests)
    for name, result in zip(requests, student.complete(list(requests.values())), strict=True):
        if isinstance(result, Failure) and result.retryable:
            raise UserError(f"The student gives no reply ({result.message}). Put that right; the same command resumes.")
        if isinstance(result, Reply) and (name == "logprob" or words(result.text)[:1] == ["wednesday"]):
            found.add(name)
    return frozenset(found)


@dataclass(frozen=True, slots=True)
class WithConfidence:
    """Asks for every reply's confidence, so that candidates with and without a use for it share their calls."""

    model: Model

    def info(self) -> ModelInfo:
        return replace(self.model.info(), always_logprob=True)

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.model.complete([replace(request, logprob=True) for request in requests])


def _without_declining(problem: Problem) -> Problem:
    """Declining is learned last, and anew. With credit for it, a frame that often gives up would win the race."""
    if not problem.params.abstention:
        return problem
    evaluator = replace(problem.evaluator, task=by_own_metric(problem.evaluator.task))
    return replace(problem, evaluator=evaluator, start=without_decliner(problem.start))


def _findings(stages: Stages, selected: Candidate, details: dict[str, Any]) -> Findings:
    """Gathers what the stages leave for the record. A cap may have stopped them before there was a learner."""
    learner = stages.learner
    start = stages.problem.start
    details = details | {
        "lessons": lesson_summary(learner.judge.tried if learner else [], selected.strategy, start),
        "left_untried": learner.left_untried() if learner else [],
    }
    if start:
        details["examples"] = example_changes(start, selected.strategy)
    drafted = learner.drafter.reflections if learner else []
    return Findings(
        stages.leaderboard,
        selected,
        reflections=[*drafted, *stages.ways.reflections],
        details=details,
        pasteable=stages.ways.pasteable,
        prompted=stages.ways.prompted,
        doubtful=stages.doubtful_references(),
        tried=stages.tried,
    )


def trade_off(leaderboard: Leaderboard, candidates: Sequence[Candidate]) -> dict[str, Any]:
    """Lists the frame and the candidates for summary.json, cheapest first, on the target rows that all were scored on.

    The costs are for one row. `calls`, `tokens` and `money` are the second model's, and `seconds` what a rule adds.
    """
    base = leaderboard.base
    entrants = [base, *(one for one in candidates if one not in leaderboard.broken)]
    rows = scored(target_rows(leaderboard.rows), *(leaderboard.outcomes[one] for one in entrants))
    if not rows:
        return {"rows": 0, "points": []}
    outcomes = {one: {row.id: leaderboard.outcomes[one][row.id] for row in rows} for one in entrants}
    models = leaderboard.evaluator.helpers
    points = []
    for candidate, found in outcomes.items():
        lead = compare(found, outcomes[base], rows, leaderboard.evaluator.task.metric)
        added_seconds = costs(found, models)["seconds"] - costs(outcomes[base], models)["seconds"]
        point = {
            "name": candidate.name,
            "score": leaderboard.mean(candidate, rows),
            **costs(found, models, SECOND_MODEL),
            "gain": described(lead) if lead and candidate is not base else None,
            "seconds": max(0.0, added_seconds),
        }
        points.append(point)
    return {"rows": len(rows), "points": sorted(points, key=lambda point: point["calls"])}
