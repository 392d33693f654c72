"""`method=search`: the frame, then lessons, then rewriters for what those leave open, then a final among them.

`proposals` makes the candidates, and this module accepts or drops them. They are scored on train and validation
together, each row by a stand-in that has not learned from its group.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.errors import CapReached
from evaluate.results import scored
from evaluate.tasks.abstaining import by_own_metric
from optimize.learning.abilities import PROBES, WithConfidence, probe
from optimize.learning.abstaining import SECOND_OPINIONS, Abstainer, without_decliner
from optimize.learning.cross_fitting import Fitted
from optimize.learning.examples import example_changes
from optimize.learning.lessons import Learner, most_teacher_calls
from optimize.learning.proposals import Proposer
from optimize.learning.protocol import Findings, Hyperparameters, Needs, Problem, first_part, until_capped
from optimize.learning.second_model import trade_off
from optimize.learning.ways import lesson_summary, race_ways
from optimize.selection.leaderboard import BY_CHANCE, MIN_ROWS, Candidate
from optimize.selection.racing import FIRST_ROWS, challenge, final, race
from optimize.strategies.composed import lessons_in
from optimize.strategies.parts.few_shot import FewShotRewriter, is_follow_up
from optimize.strategies.prompt import Prompt
from optimize.teacher.reflection import FreeForm, Reflection

_MOST_ROWS = 1200
"""Candidates are scored on at most so many rows. They tell apart two that differ by about 2 points."""
_TEAM_ROWS = 96
"""Rewriters are picked on so many target rows. The final shows what they are worth."""
_ROWS_PER_REWRITER = 20
"""With fewer target rows for each, luck would pick among them."""
_CALLS_PER_ROW = 12
_SECOND_MODEL_CALLS_PER_ROW = 2
_MOST_REWRITERS = 3
_MOST_CALLS = 1 + 2 * _MOST_REWRITERS
_FRAMES = "Choosing the frame"
_PER_CALL = 0.005
"""What one more call for each request must gain. It settles near-ties in favour of the cheaper candidate."""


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
        student = (
            PROBES + 200 + 4 * params.rounds + per_row * len(first_part([*train, *validation], _most_rows(params)))
        )
        return Needs(student, most_teacher_calls(params, len(target_rows(train))), per_request, pasteable=True)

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
        search = _Search(problem, abilities)
        details: dict[str, Any] = {**until_capped(search.run), "student_can": sorted(abilities)}
        selected = search.leaderboard.gate(search.finalists, _PER_CALL)
        if rules := search.second_model_rules:
            details["disambiguator"] = trade_off(search.leaderboard, rules)
        if search.abstainer:
            search.leaderboard.evaluator = evaluator
            try:
                selected = search.abstainer.finish(selected)
            except CapReached as error:  # it makes no student call, but a judge's count against a cap too
                details["stopped"] = str(error)
        details["lessons"] = lesson_summary(
            search.learner.tested if search.learner else [], selected.strategy, problem.start
        )
        if problem.start:
            details["examples"] = example_changes(problem.start, selected.strategy)
        reflections = search.reflections + (search.learner.reflections if search.learner else []) + search.summaries
        return Findings(search.leaderboard, selected, reflections, details, search.pasteable)


class _Search:
    def __init__(self, problem: Problem, abilities: frozenset[str]) -> None:
        self.problem, self.params, self.task = problem, problem.params, problem.evaluator.task
        self.abilities = abilities
        self.most_calls = problem.params.search.max_calls_per_request or _MOST_CALLS
        self.leaderboard = problem.leaderboard(problem.train + problem.validation, _most_rows(problem.params))
        self.targets = [row for row in self.leaderboard.rows if self.leaderboard.is_target(row)]
        # What a follow-up leaves out is in the earlier turns, so its rewrite need not guess.
        self.leaderboard.expects_a_gain = 2 * sum(is_follow_up(row.history) for row in self.targets) > len(self.targets)
        self.proposer = Proposer(problem, self.leaderboard.rows, self.targets)
        self.answerable = [row for row in self.targets if not problem.has_no_answer(row)]
        """The target rows that a rewrite could help, less those that a lesson explains."""
        self.reflections: list[Reflection] = []
        self.summaries: list[Reflection] = []
        self.learner: Learner | None = None
        self.pasteable: Candidate | None = None
        self.finalists: list[Candidate] = []
        self.second_model_rules: list[Candidate] = []
        self.abstainer: Abstainer | None = None
        if terms := self.params.abstention:
            self.abstainer = Abstainer(problem, self.leaderboard, terms, "logprob" in abilities)
            if self.params.search.max_calls_per_request:
                self.most_calls -= self.abstainer.calls

    def run(self) -> None:
        self.enter(_FRAMES, frames=True, rewriters=True)
        self.race_frames()
        self.try_teachers_frames()
        is_worth_rewriting = self.learn_lessons()
        if self.abstainer:
            self.abstainer.prepare()
        prompt = self.leaderboard.framed.strategy.prompt
        finalists = self.problem.own_candidates(prompt) + self.proposer.incumbent_with_lessons()
        if self.most_calls > 1 and is_worth_rewriting:
            finalists += self.learn_to_disambiguate(prompt)
        self.enter("Scoring the finalists")
        self.score_finalists(finalists)

    def learn_lessons(self) -> bool:
        """Returns whether they leave enough rows open for a rewriter to be worth its calls."""
        self.enter("Learning lessons", lessons=True)
        self.learner = Learner(self.problem, self.leaderboard)
        self.learner.learn()
        if not self.learner.part.lessons:
            return True
        self.enter("Applying the lessons")
        ways = race_ways(self.problem, self.leaderboard, self.learner.part, self.most_calls)
        self.leaderboard.taught, self.pasteable, self.summaries = ways.best, ways.pasteable, ways.reflections
        if not (ways.best and (part := lessons_in(ways.best.strategy))):
            return True
        self.proposer.lessons = [Fitted(part, {})]
        before, self.answerable = len(self.answerable), [r for r in self.answerable if not part.settles(r.instruction)]
        follow_ups = sum(is_follow_up(row.history) for row in self.answerable)
        return self.params.second_model or follow_ups >= MIN_ROWS or 2 * len(self.answerable) > before

    def learn_to_disambiguate(self, prompt: Prompt) -> list[Candidate]:
        """The finalists that take more than one call."""
        self.enter("Trying rewriters", rewriters=True)
        self.proposer.collect_examples(prompt, self.answerable)
        finalists = self.try_second_model(prompt) if self.params.second_model else []
        team, logprob = list(self.race_rewriters(prompt).values()), "logprob" in self.abilities
        if team:
            finalists += self.proposer.combinations(prompt, team, logprob)
        return finalists + self.proposer.selections(prompt, self.second_best_frame(), next(iter(team), None), logprob)

    def second_best_frame(self) -> str | None:
        """Of those that stayed in the race longest, the one with the best score."""
        leaderboard = self.leaderboard
        frames = [
            one for one in leaderboard.candidates if one.kind in ("direct", "frame") and leaderboard.outcomes[one]
        ]
        frames.sort(key=lambda one: (-len(leaderboard.outcomes[one]), -(leaderboard.standing(one).target or 0)))
        others = (one.strategy.prompt.template for one in frames)
        return next((frame for frame in others if frame != leaderboard.framed.strategy.prompt.template), None)

    def enter(self, stage: str, frames: bool = False, lessons: bool = False, rewriters: bool = False) -> None:
        """With the stages that are still to come. A race mostly ends about halfway."""
        rows, targets, likely, rewrites = len(self.leaderboard.rows), len(self.targets), 0.0, 0.0
        if frames:
            likely += 2 * rows - targets + len(self.params.frames) * min(rows, FIRST_ROWS + rows / 3)
            likely -= len(self.leaderboard.outcomes[self.leaderboard.direct])
        if frames or lessons:
            likely += 2 * targets
        if self.most_calls > 1 and rewriters:
            entrants = min(1 + self.params.seeds, max(2, targets // _ROWS_PER_REWRITER))
            rewrites = (entrants + 1) * min(targets, _TEAM_ROWS / 2)
            likely += rewrites  # each is answered
        if self.most_calls > 1:
            likely += 0.8 * min(self.most_calls - 1, 4) * max(0, targets - _TEAM_ROWS / 2) / 2
        self.problem.enter(stage, self.leaderboard, likely, rewrites)

    def race_frames(self) -> None:
        leaderboard, frames_only = self.leaderboard, self.most_calls == 1
        # Losses on general rows are against direct, so it needs those rows even if it leaves the race at once.
        general = [row for row in leaderboard.rows if not leaderboard.is_target(row)]
        leaderboard.score([leaderboard.direct], general, kept=int(0.9 * leaderboard.calls_left()))
        self.enter(_FRAMES, frames=True, rewriters=True)  # now that it is known how many calls an answer takes
        frames = [leaderboard.direct, *self.problem.frames()]
        # The frame is the surest gain, so the frames get a whole first lap however small the budget.
        first_lap = FIRST_ROWS * len(frames) * self.task.most_calls(1) / max(1, leaderboard.calls_left())
        share = min(1, max(first_lap, 0.5 if frames_only else 0.3))
        leaderboard.framed = race(leaderboard, frames, leaderboard.rows, share)[0]
        kept = int(leaderboard.calls_left() * (0.5 if frames_only else 0.8))
        leaderboard.score([leaderboard.framed], leaderboard.rows, kept)

    def try_teachers_frames(self) -> None:
        leaderboard, best, frames_only = self.leaderboard, self.leaderboard.framed, self.most_calls == 1
        is_capable = isinstance(self.params.teacher(self.problem.teacher).form, FreeForm)
        if not (self.params.reflects and is_capable and (self.params.frames or frames_only)):
            return
        proposed = self.proposer.frames(best, leaderboard.outcomes[best], self.params.rounds if frames_only else 1)
        self.reflections += [candidate.reflection for candidate in proposed if candidate.reflection]
        leaderboard.add(proposed)
        changed = [candidate for candidate in proposed if candidate.strategy != best.strategy]
        ahead = challenge(leaderboard, best, changed, leaderboard.rows, share=0.5 if frames_only else 0.15)
        # A few rows may happen to favour it.
        beyond_luck = [one for one in ahead if leaderboard.leads_beyond_luck(one, best)]
        leaderboard.add([one for one in ahead if one not in beyond_luck], BY_CHANCE)
        leaderboard.framed = leaderboard.best([best, *beyond_luck])

    def race_rewriters(self, prompt: Prompt) -> dict[Candidate, FewShotRewriter]:
        """The survivors, best first, or none if the budget left too few rows to tell."""
        rows = self.answerable[:_TEAM_ROWS]
        named = self.proposer.rewriters(most=max(2, len(self.answerable) // _ROWS_PER_REWRITER))
        rewriters = {self.proposer.alone(name, prompt, rewriter): rewriter for name, rewriter in named.items()}
        # A small budget is better spent on knowing one rewriter than on guessing among many.
        first_lap = self.task.most_calls(2) * max(1, min(FIRST_ROWS, len(rows)))
        affordable = max(1, self.leaderboard.calls_left() // (3 * first_lap))
        places = max(1, min(_MOST_REWRITERS, (self.most_calls - 1) // 2)) if self.task.asks_once else 1
        alive = race(self.leaderboard, list(rewriters)[:affordable], rows, share=0.7, places=places)
        if not rows or len(self.leaderboard.outcomes[alive[0]]) < min(MIN_ROWS, len(rows)):
            return {}
        return {candidate: rewriters[candidate] for candidate in alive}

    def try_second_model(self, prompt: Prompt) -> list[Candidate]:
        """Its finalists. A capable model needs the user's own examples only where the general ones mislead it."""
        leaderboard, named = self.leaderboard, self.proposer.second_model_rewriters()
        rewriters = {self.proposer.alone(name, prompt, rewriter): rewriter for name, rewriter in named.items()}
        rows = leaderboard.score(list(rewriters), self.answerable[:FIRST_ROWS], kept=leaderboard.calls_left() // 2)
        general, *others = rewriters
        best = next((one for one in others if leaderboard.margin(one, general, rows).exceeds(1)), general)
        logprob = "logprob" in self.abilities
        rules = self.proposer.second_model_rules(prompt, rewriters[best], logprob, self.second_best_frame())
        self.second_model_rules = [one for one in rules if self._can_be_deployed(one)]
        return list(self.second_model_rules)

    def score_finalists(self, proposed: list[Candidate]) -> None:
        """They share most of their calls, so many finalists cost little more than the dearest one."""
        leaderboard, finalists = self.leaderboard, [one for one in proposed if self._can_be_deployed(one)]
        rows = scored(leaderboard.rows, leaderboard.outcomes[leaderboard.base])
        leaderboard.incumbent = self.proposer.incumbent()
        if leaderboard.incumbent:
            kept = leaderboard.calls_left() // 2 if finalists else 0
            rows = leaderboard.score([leaderboard.incumbent], rows, kept)
        alive, done = final(leaderboard, finalists, rows, _PER_CALL)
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
