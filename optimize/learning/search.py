"""`method=search`: the frame, then lessons, then a final among the parts for what those leave open.

`proposals` makes the candidates, and this module accepts or drops them. They are scored on train and validation
together, each row by a version that has not learned from its group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import CapReached, UserError
from evaluate.models.protocol import Failure, Model, ModelInfo, Reply, Request, Result, Turn
from evaluate.results import compare, costs, described, scored
from evaluate.tasks.rescoring import by_own_metric
from evaluate.words import words
from optimize.learning.abstaining import SECOND_OPINIONS, Abstainer, without_decliner
from optimize.learning.proposals import Proposals, example_changes
from optimize.learning.protocol import Findings, Hyperparameters, Needs, Problem, first_part, until_capped
from optimize.learning.rows import rows_to_revisit
from optimize.lessons.drafts import most_teacher_calls
from optimize.lessons.groups import MOST_SHOWN
from optimize.lessons.labels import label_lessons
from optimize.lessons.loop import Learner
from optimize.lessons.record import lesson_summary
from optimize.lessons.trials import FIRST_LAP
from optimize.lessons.ways import Ways, apply_lessons
from optimize.selection.leaderboard import FIRST_ROWS, MIN_ROWS, PER_CALL, Candidate, Leaderboard, final, race
from optimize.strategies.composed import Composed, lessons_in, lessons_of, part_in
from optimize.strategies.parts.few_shot import FewShotRewriter, is_follow_up
from optimize.strategies.parts.labels import Labeller
from optimize.strategies.protocol import SECOND_MODEL, Prompt

PROBES = 2
_MOST_ROWS = 1200
"""Candidates are scored on at most so many rows. They tell apart two that differ by about 2 points."""
_REWRITER_ROWS = 96
"""A rewriter is picked on so many target rows. The final shows what it is worth."""
_CALLS_PER_ROW, _LIKELY_CALLS_PER_ROW, _SECOND_MODEL_CALLS_PER_ROW = 18, 3.9, 2
_MOST_CALLS = 5
_LIKELY_GROUPS = 24
"""The groups of errors that a round mostly has at most, for the plan's likely cost."""


def probe(student: Model) -> frozenset[str]:
    """The names of its `Abilities`, in at most `PROBES` calls. A model that scores continuations is a local one."""
    claimed = student.info().abilities.names()
    if "continuations" in claimed:
        return claimed
    turns = (Turn("user", "Write the days of the week, from Monday, with commas between them."),)
    requests = {"logprob": Request(turns, 4, logprob=True), "start": Request(turns, 4, start="Monday, Tuesday,")}
    requests = {name: request for name, request in requests.items() if name in claimed}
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
    return max(_MOST_ROWS, round(100 / limit)) if limit else _MOST_ROWS


class Search:
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        for_declining = SECOND_OPINIONS if params.abstention else 0
        most = _MOST_CALLS + for_declining
        per_request = min(most, params.search.max_calls_per_request or most)
        per_row = _CALLS_PER_ROW + for_declining + (_SECOND_MODEL_CALLS_PER_ROW if params.second_model else 0)
        rows, targets = len(first_part([*train, *validation], _most_rows(params))), len(target_rows(train))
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
        evaluator = problem.evaluator
        if problem.params.abstention:
            # Declining is learned last, and anew. With credit for it, a frame that often gives up would win the race.
            answering = replace(evaluator, task=by_own_metric(evaluator.task))
            problem = replace(problem, evaluator=answering, start=without_decliner(problem.start))
        search = _Stages(problem, abilities)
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
        return Findings(search.leaderboard, selected, reflections, details, ways.pasteable, ways.prompted)


class _Stages:
    def __init__(self, problem: Problem, abilities: frozenset[str]) -> None:
        self.problem, self.params, self.task = problem, problem.params, problem.evaluator.task
        self.abilities, self.logprob = abilities, "logprob" in abilities
        self.most_calls = self.params.search.max_calls_per_request or _MOST_CALLS
        rows = problem.train + problem.validation
        self.continues = 2 * sum(row.id in problem.known for row in rows) >= len(rows)
        """Whether `start` has learned from most of these rows, so that its choices need not be made again."""
        quotable = [row for row in rows if not (row.private or (self.params.abstention and problem.has_no_answer(row)))]
        self.label_sets = label_lessons(self.task, quotable, lessons_of(problem.start))
        old = lessons_in(problem.start)
        has_labels = any(lesson.labels for lesson in lessons_of(problem.start))  # which are learned from all rows
        if self.continues and old and not (self.params.abstention or has_labels):
            rows = rows_to_revisit(rows, problem.known, old, self.params.lessons)
        self.leaderboard = problem.leaderboard(rows, _most_rows(self.params))
        targets = target_rows(self.leaderboard.rows)
        # What a follow-up leaves out is in the earlier turns, so its rewrite need not guess.
        self.leaderboard.expects_a_gain = 2 * sum(is_follow_up(row.history) for row in targets) > len(targets)
        self.proposals = Proposals(problem, self.leaderboard.rows, targets)
        self.answerable = [row for row in targets if not problem.has_no_answer(row)]
        """The target rows that a rewrite could help, less those that a lesson explains."""
        self.learner: Learner | None = None
        self.ways = Ways()
        self.finalists: list[Candidate] = []
        self.second_model_rules: list[Candidate] = []
        terms = self.params.abstention
        self.abstainer = Abstainer(problem, self.leaderboard, terms, self.logprob) if terms else None
        if self.abstainer and self.params.search.max_calls_per_request:
            self.most_calls -= self.abstainer.calls

    def run(self) -> None:
        self.race_frames()
        is_worth_rewriting = self.learn_lessons()
        if self.abstainer:
            self.abstainer.prepare()
        prompt = self.leaderboard.framed.strategy.prompt
        finalists = self.problem.own_candidates(prompt) + self.proposals.incumbent_with_lessons()
        if self.most_calls > 1 and is_worth_rewriting:
            self.problem.on_stage("Trying rewriters")
            finalists += self.try_second_model(prompt) if self.params.second_model else []
            if rewriter := self.race_rewriters(prompt):
                finalists += self.proposals.uses_of(rewriter, prompt, self.logprob)
            finalists += self.proposals.selectors(prompt, self.second_best_frame(), self.logprob)
        self.score_finalists(finalists)

    def race_frames(self) -> None:
        self.problem.on_stage("Choosing the frame")
        leaderboard, frames, start = self.leaderboard, self.problem.frames(), self.problem.start
        # Losses on general rows are against direct, so it needs those rows even if it leaves the race at once.
        general = [row for row in leaderboard.rows if not leaderboard.is_target(row)]
        leaderboard.score([leaderboard.direct], general, kept=int(0.9 * leaderboard.calls_left()))
        if self.continues and start and lessons_in(start):
            frames = [one for one in frames if one.strategy.prompt.template == start.prompt.template]
        frames = [leaderboard.direct, *frames]
        # The frame is the surest gain, so the frames get a whole first lap however small the budget.
        first_lap = FIRST_ROWS * len(frames) * self.task.most_calls(1) / max(1, leaderboard.calls_left())
        leaderboard.framed = race(leaderboard, frames, leaderboard.rows, min(1, max(first_lap, 0.3)))
        leaderboard.score([leaderboard.framed], self.rows_for_the_frame(), kept=int(0.7 * leaderboard.calls_left()))

    def rows_for_the_frame(self) -> list[Sample]:
        """Under a fixed instruction with labels, the first rows show how it does, and have no words to learn."""
        spared: set[str] = set()
        for label_set in (one for one in self.label_sets if one.is_one_instruction):
            spared.update([row.id for row in self.leaderboard.rows if row.id in label_set.labels][FIRST_LAP:])
        return [row for row in self.leaderboard.rows if row.id not in spared]

    def learn_lessons(self) -> bool:
        """Returns whether they leave enough rows open for a rewriter to be worth its calls."""
        self.problem.on_stage("Learning lessons")
        leaderboard = self.leaderboard
        self.learner = Learner(self.problem, leaderboard, self.label_sets)
        trials = self.learner.trials
        learned = self.learner.learn()
        self.problem.on_stage("Applying the lessons")
        self.ways = apply_lessons(self.problem, leaderboard, trials, learned, self.abilities, self.most_calls)
        leaderboard.ran_short |= trials.ran_short
        leaderboard.taught = self.ways.best
        if any(one.is_one_instruction for one in self.label_sets):  # the frame has not had all their rows
            unscored = [row for row in leaderboard.rows if row.id not in leaderboard.outcomes[leaderboard.base]]
            leaderboard.score([leaderboard.base], unscored, kept=leaderboard.calls_left() // 2)
        taught = leaderboard.base.scored
        if not (isinstance(taught, Composed) and (part := lessons_in(taught))):
            return True
        self.proposals.lessons = list(taught.parts)
        before, self.answerable = len(self.answerable), [r for r in self.answerable if not part.settles(r.instruction)]
        follow_ups = sum(is_follow_up(row.history) for row in self.answerable)
        # A continued run's rows are no sample of the data, and the earlier run has tried the other parts.
        is_mostly_open = not self.continues and 2 * len(self.answerable) > before
        return self.params.second_model or follow_ups >= MIN_ROWS or is_mostly_open

    def second_best_frame(self) -> str | None:
        """Of those that stayed in the race longest, the one with the best score."""
        board = self.leaderboard
        frames = [one for one in board.candidates if one.kind in ("direct", "frame") and board.outcomes[one]]
        frames.sort(key=lambda one: (-len(board.outcomes[one]), -board.standing(one).get("target", 0)))
        others = (one.strategy.prompt.template for one in frames)
        return next((frame for frame in others if frame != board.framed.strategy.prompt.template), None)

    def race_rewriters(self, prompt: Prompt) -> FewShotRewriter | None:
        """The best. A small budget is better spent on knowing one than on guessing among many."""
        rewriters = self.proposals.each_alone(self.proposals.rewriters(), prompt)
        affordable = max(1, self.leaderboard.calls_left() // (3 * self.task.most_calls(2) * FIRST_ROWS))
        if not (entrants := list(rewriters)[:affordable]) or not self.answerable:
            return None
        return rewriters[race(self.leaderboard, entrants, self.answerable[:_REWRITER_ROWS], share=0.7)]

    def try_second_model(self, prompt: Prompt) -> list[Candidate]:
        """Its finalists. A capable model needs the user's own examples only where the general ones mislead it."""
        leaderboard = self.leaderboard
        rewriters = self.proposals.each_alone(self.proposals.second_model_rewriters(), prompt)
        rows = leaderboard.score(list(rewriters), self.answerable[:FIRST_ROWS], kept=leaderboard.calls_left() // 2)
        general, *others = rewriters
        best = next((one for one in others if leaderboard.margin(one, general, rows).exceeds(1)), general)
        rules = self.proposals.second_model_rules(prompt, rewriters[best], self.logprob, self.second_best_frame())
        self.second_model_rules = [one for one in rules if self._can_be_deployed(one)]
        return list(self.second_model_rules)

    def score_finalists(self, proposed: list[Candidate]) -> None:
        """They share most of their calls, so many finalists cost little more than the dearest one."""
        self.problem.on_stage("Scoring the finalists")
        leaderboard, finalists = self.leaderboard, [one for one in proposed if self._can_be_deployed(one)]
        rows = scored(leaderboard.rows, leaderboard.outcomes[leaderboard.base])
        leaderboard.incumbent = self.proposals.incumbent()
        if leaderboard.incumbent:
            kept = leaderboard.calls_left() // 2 if finalists else 0
            if part_in(self.problem.start, Labeller):  # which knows the labels of the rows that it has learned from
                rows = [row for row in rows if row.id not in self.problem.known]
            rows = leaderboard.score([leaderboard.incumbent], rows, kept)
        alive, done = final(leaderboard, finalists, rows, PER_CALL)
        if done >= min(MIN_ROWS, len(leaderboard.rows)):
            self.finalists = alive
        # A race that was settled early has not yet seen all that the winner could harm, or has to decline.
        rest = [row for row in rows[done:] if self.abstainer or not leaderboard.is_target(row)]
        leaderboard.score(self.finalists, rest)
        if rules := self.second_model_rules:  # all on the same rows, so that the user can pick another
            leaderboard.score(rules, scored(rows, max((leaderboard.outcomes.get(one, {}) for one in rules), key=len)))
            leaderboard.notes |= {one: "lost the final" for one in rules if one not in {*alive, *leaderboard.broken}}

    def _can_be_deployed(self, candidate: Candidate) -> bool:
        too_dear = self.params.search.max_calls_per_request and candidate.strategy.max_calls > self.most_calls
        return candidate.strategy.needs <= self.abilities and not too_dear
