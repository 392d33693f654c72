"""The stages of the search: the frame, then lessons, then a final among the parts for what those leave open.

`proposals` makes the candidates, and this module accepts or drops them. They are scored on train and validation
together, each row by a version that has not learned from its group.
"""

from typing import Any

from evaluate.data.sample import Sample, target_rows
from evaluate.results import scored
from optimize.learning.abstaining import Abstainer
from optimize.learning.doubtful import doubtful_references
from optimize.learning.proposals import Proposals
from optimize.learning.protocol import Problem
from optimize.learning.rows import rows_to_revisit
from optimize.lessons.applying.ways import Ways, apply_lessons
from optimize.lessons.finding.labels import label_lessons
from optimize.lessons.judging.trials import FIRST_LAP
from optimize.lessons.loop import Learner
from optimize.selection.diagnosis import Tried
from optimize.selection.leaderboard import FIRST_ROWS, MIN_ROWS, PER_CALL, Candidate, final, race
from optimize.strategies.composed import Composed, lessons_in, lessons_of, part_in
from optimize.strategies.parts.few_shot import FewShotRewriter, is_follow_up
from optimize.strategies.parts.labels import Labeller
from optimize.strategies.protocol import Prompt

MOST_ROWS = 1200
"""Candidates are scored on at most so many rows. They tell apart two that differ by about 2 points."""
MOST_CALLS = 5
"""For one request, unless the user allows fewer."""
_REWRITER_ROWS = 96
"""A rewriter is picked on so many target rows. The final shows what it is worth."""


class Stages:
    def __init__(self, problem: Problem, abilities: frozenset[str], most_rows: int) -> None:
        self.problem, self.params, self.task = problem, problem.params, problem.evaluator.task
        self.abilities, self.logprob = abilities, "logprob" in abilities
        self.most_calls = self.params.search.max_calls_per_request or MOST_CALLS
        rows = problem.train + problem.validation
        self.continues = 2 * sum(row.id in problem.known for row in rows) >= len(rows)
        """Whether `start` has learned from most of these rows, so that its choices need not be made again."""
        quotable = [row for row in rows if not (row.private or (self.params.abstention and problem.has_no_answer(row)))]
        self.label_sets = label_lessons(self.task, quotable, (*lessons_of(problem.start), *self.params.rejected))
        old = lessons_in(problem.start)
        has_labels = any(lesson.labels for lesson in lessons_of(problem.start))  # which are learned from all rows
        if self.continues and old and not (self.params.abstention or has_labels):
            rows = rows_to_revisit(rows, problem.known, old, self.params.lessons)
        self.leaderboard = problem.leaderboard(rows, most_rows)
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

    @property
    def tried(self) -> Tried:
        is_guided = self.learner is None or self.learner.drafter.is_guided
        return Tried(True, "continuations" in self.abilities, self.params.reflects, not is_guided)

    def doubtful_references(self) -> list[dict[str, Any]]:
        return doubtful_references(self.leaderboard, self.leaderboard.base)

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
