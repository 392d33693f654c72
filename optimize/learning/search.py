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
_CALLS_PER_ROW, _LIKELY_CALLS_PER_ROW, _SECOND_MODEL_CALLS_PER_ROW = 18, 3.9, 2
_LIKELY_GROUPS = 24
"""The groups of errors that a round mostly has at most, for the plan's likely cost."""


def probe(student: Model) -> frozenset[str]:
    """The names of its `Abilities`, in at most `PROBES` calls. A model that scores continuations is a local one."""
    claimed = student.info().abilities.names()
    if "continuations" in claimed:
        return claimed
    turns = (Turn("user", "Write the days of the week, from Monday, with commas between them."),)
    requests = {"logprob": Request(turns, 4, logprob=True), "start": Request(turns, 4, start="Monday, Tuesday,")}
    requests = {name: replace(request, step=PROBE) for name, request in requests.items() if name in claimed}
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


def trade_off(leaderboard: Leaderboard, candidates: Sequence[Candidate]) -> dict[str, Any]:
    """For summary.json: the frame and the candidates, cheapest first, on the target rows that all were scored on.

    The costs are for one row. `calls`, `tokens` and `money` are the second model's, and `seconds` what a rule adds.
    """
    entrants = [leaderboard.base, *(one for one in candidates if one not in leaderboard.broken)]
    rows = scored(target_rows(leaderboard.rows), *(leaderboard.outcomes[one] for one in entrants))
    outcomes = {one: {row.id: leaderboard.outcomes[one][row.id] for row in rows} for one in entrants if rows}
    models, points = leaderboard.evaluator.helpers, []
    for one, found in outcomes.items():
        lead = compare(found, outcomes[leaderboard.base], rows, leaderboard.evaluator.task.metric)
        added = costs(found, models)["seconds"] - costs(outcomes[leaderboard.base], models)["seconds"]
        point = {"name": one.name, "score": leaderboard.mean(one, rows), **costs(found, models, SECOND_MODEL)}
        gain = described(lead) if lead and one is not leaderboard.base else None
        points.append(point | {"gain": gain, "seconds": max(0.0, added)})
    return {"rows": len(rows), "points": sorted(points, key=lambda point: point["calls"])}


def _most_rows(params: Hyperparameters) -> int:
    """A low limit on the error takes more, since it has to rest on many right answers."""
    limit = params.abstention.max_error if params.abstention else None
    return max(MOST_ROWS, round(100 / limit)) if limit else MOST_ROWS


class Search:
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        if not params.has_fields:
            return self._needs(params, train, validation, _most_rows(params))
        part = blank_part([*train, *validation]).changed(asking="field by field")
        needs = self._needs(params, field_rows(part, train), field_rows(part, validation), most_field_rows(part))
        # Beside the winner, the frame and the best prompt may take a call for each field too.
        return replace(needs, per_request=part.most_questions, beside=2 * part.most_questions + 1)

    def _needs(
        self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample], most_rows: int
    ) -> Needs:
        for_declining = SECOND_OPINIONS if params.abstention else 0
        most = MOST_CALLS + for_declining
        per_request = min(most, params.search.max_calls_per_request or most)
        per_row = _CALLS_PER_ROW + for_declining + (_SECOND_MODEL_CALLS_PER_ROW if params.second_model else 0)
        rows, targets = len(first_part([*train, *validation], most_rows)), len(target_rows(train))
        student, likely = (PROBES + 200 + round(each * rows) for each in (per_row, _LIKELY_CALLS_PER_ROW))
        rounds = min(targets // (2 * MOST_SHOWN), _LIKELY_GROUPS * params.rounds) if params.reflects else 0
        # A classifier takes one call, which leaves room to test the best prompt, unless that is all a request may take.
        beside = 2 if per_request == 1 and not params.search.portable else 1
        return Needs(student, most_teacher_calls(params, targets), per_request, likely, rounds, beside)

    def learn(self, problem: Problem) -> Findings:
        student = problem.evaluator.student
        abilities = frozenset({"images"}) if problem.params.search.portable else probe(student)
        if "logprob" in abilities and not student.info().always_logprob:
            problem = replace(problem, evaluator=replace(problem.evaluator, student=WithConfidence(student)))
        if problem.params.has_fields:
            return FieldSearch(problem, abilities).learn()
        evaluator = problem.evaluator
        if problem.params.abstention:
            # Declining is learned last, and anew. With credit for it, a frame that often gives up would win the race.
            answering = replace(evaluator, task=by_own_metric(evaluator.task))
            problem = replace(problem, evaluator=answering, start=without_decliner(problem.start))
        search = Stages(problem, abilities, _most_rows(problem.params))
        details: dict[str, Any] = {**until_capped(search.run), "student_can": sorted(abilities)}
        selected = search.leaderboard.gate(search.finalists, PER_CALL)
        if rules := search.second_model_rules:
            details["disambiguator"] = trade_off(search.leaderboard, rules)
        if search.abstainer:
            search.leaderboard.evaluator = evaluator
            try:
                selected = search.abstainer.finish(selected)
            except CapReached as error:  # it makes no student call, but a judge's count against a cap too
                details["stopped"] = str(error)
        learner, ways = search.learner, search.ways
        details["lessons"] = lesson_summary(learner.judge.tried if learner else [], selected.strategy, problem.start)
        details["left_untried"] = learner.left_untried() if learner else []
        if problem.start:
            details["examples"] = example_changes(problem.start, selected.strategy)
        reflections = [*(learner.drafter.reflections if learner else ()), *ways.reflections]
        findings = Findings(search.leaderboard, selected, reflections, details, ways.pasteable, ways.prompted)
        return replace(findings, doubtful=search.doubtful_references(), tried=search.tried)
