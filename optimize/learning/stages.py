"""The stages of the search: the frame, then lessons, then a final among the parts for what those leave open.

`proposals` makes the candidates, and this module accepts or drops them. They are scored on train and validation
together, each row by a version that has not learned from its group.
"""

from collections.abc import Sequence
from typing import Any

from evaluate.data.comments import has_only_a_comment
from evaluate.data.sample import Sample, target_rows
from evaluate.results import scored
from optimize.learning.abstaining import Abstainer
from optimize.learning.doubtful import doubtful_references
from optimize.learning.proposals import Proposals
from optimize.learning.protocol import Problem
from optimize.learning.rows import rows_to_revisit
from optimize.lessons.applying.lists_first import lists_are_enough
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
"""The most calls for one request, unless the user allows fewer."""
_REWRITER_ROWS = 96
"""A rewriter is picked on so many target rows. The final shows what it is worth."""

# Under a small budget, each step leaves calls for those that follow it. These are shares of the calls that are left.
_KEPT_AFTER_DIRECT = 0.9
_FOR_THE_FRAMES = 0.3
_KEPT_AFTER_THE_FRAME = 0.7
_FOR_THE_REWRITERS = 0.7
_LAPS_FOR_A_REWRITER = 3
"""A rewriter enters the race only if the budget holds so many first laps for it."""


class Stages:
    def __init__(self, problem: Problem, abilities: frozenset[str], most_rows: int) -> None:
        self.problem = problem
        self.params = problem.params
        self.task = problem.evaluator.task
        self.abilities = abilities
        self.logprob = "logprob" in abilities

        rows = problem.train + problem.validation
        self.continues = sum(row.id in problem.known for row in rows) >= len(rows) / 2
        """Whether `start` has learned from most of these rows, so that its choices need not be made again."""
        quotable = [row for row in rows if self._may_quote(row)]
        self.label_sets = label_lessons(self.task, quotable, (*lessons_of(problem.start), *self.params.rejected))
        self.leaderboard = problem.leaderboard(self._rows_to_score(rows), most_rows)
        targets = target_rows(self.leaderboard.rows)
        # What a follow-up leaves out is in the earlier turns, so its rewrite need not guess.
        self.leaderboard.expects_a_gain = _count_follow_ups(targets) > len(targets) / 2
        self.proposals = Proposals(problem, self.leaderboard.rows, targets)
        self.answerable = [row for row in targets if not (problem.has_no_answer(row) or has_only_a_comment(row))]
        """The target rows that a rewrite could help. A comment is met by a lesson, and not by rewording the request."""

        self.learner: Learner | None = None
        self.ways = Ways()
        self.finalists: list[Candidate] = []
        self.second_model_rules: list[Candidate] = []

        terms = self.params.abstention
        self.abstainer = Abstainer(problem, self.leaderboard, terms, self.logprob) if terms else None
        self.most_calls = self.params.search.max_calls_per_request or MOST_CALLS
        """The most calls that a candidate may make for one request, before those for declining."""
        if self.abstainer and self.params.search.max_calls_per_request:
            self.most_calls -= self.abstainer.calls

    def _may_quote(self, row: Sample) -> bool:
        """Whether the row's reference may become a label. Where declining is learned, "unanswerable" is none."""
        if row.private:
            return False
        return not (self.params.abstention and self.problem.has_no_answer(row))

    def _rows_to_score(self, rows: list[Sample]) -> list[Sample]:
        """A continued run revisits only some known rows, unless it learns labels or declining, which take them all."""
        old = lessons_in(self.problem.start)
        has_labels = any(lesson.labels for lesson in lessons_of(self.problem.start))
        if self.continues and old and not (self.params.abstention or has_labels):
            return rows_to_revisit(rows, self.problem.known, old, self.params.lessons)
        return rows

    def run(self) -> None:
        self.race_frames()
        is_worth_rewriting = self.learn_lessons()
        if self.abstainer:
            self.abstainer.prepare()
        prompt = self.leaderboard.framed.strategy.prompt
        finalists = self.problem.own_candidates(prompt) + self.proposals.incumbent_with_lessons()
        if self.most_calls > 1 and is_worth_rewriting:
            finalists += self.try_rewriters(prompt)
        self.score_finalists(finalists)

    @property
    def tried(self) -> Tried:
        return Tried(
            labels=True,
            classifier="continuations" in self.abilities,
            teacher=self.params.reflects,
            capable_teacher=self.learner is not None and not self.learner.drafter.is_guided,
        )

    def doubtful_references(self) -> list[dict[str, Any]]:
        return doubtful_references(self.leaderboard, self.leaderboard.base)

    def race_frames(self) -> None:
        self.problem.on_stage("Choosing the frame")
        leaderboard = self.leaderboard
        # Losses on general rows are against direct, so it needs those rows even if it leaves the race at once.
        general = [row for row in leaderboard.rows if not leaderboard.is_target(row)]
        leaderboard.score([leaderboard.direct], general, kept=int(_KEPT_AFTER_DIRECT * leaderboard.calls_left()))

        frames = [leaderboard.direct, *self._frames_to_race()]
        # The frame is the surest gain, so the frames get a whole first lap however small the budget.
        first_lap = FIRST_ROWS * len(frames) * self.task.most_calls(1) / max(1, leaderboard.calls_left())
        share = min(1, max(first_lap, _FOR_THE_FRAMES))
        leaderboard.framed = race(leaderboard, frames, leaderboard.rows, share)

        kept = int(_KEPT_AFTER_THE_FRAME * leaderboard.calls_left())
        leaderboard.score([leaderboard.framed], self.rows_for_the_frame(), kept)

    def _frames_to_race(self) -> list[Candidate]:
        """A continued run keeps the frame in which its lessons were learned."""
        frames = self.problem.frames()
        start = self.problem.start
        if self.continues and start and lessons_in(start):
            return [one for one in frames if one.strategy.prompt.template == start.prompt.template]
        if frames and lists_are_enough(self.problem, self.leaderboard, self.label_sets):
            return []
        return frames

    def rows_for_the_frame(self) -> list[Sample]:
        """Under a fixed instruction with labels, the first rows show how the frame does, and the rest are spared."""
        spared: set[str] = set()
        for label_set in self.label_sets:
            if label_set.is_one_instruction:
                labelled = [row.id for row in self.leaderboard.rows if row.id in label_set.labels]
                spared.update(labelled[FIRST_LAP:])
        return [row for row in self.leaderboard.rows if row.id not in spared]

    def learn_lessons(self) -> bool:
        """Learns and applies lessons. Returns whether they leave enough open for a rewriter to be worth its calls."""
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
        lessons = lessons_in(taught)
        if not (isinstance(taught, Composed) and lessons):
            return True
        self.proposals.lessons = list(taught.parts)
        open_before = len(self.answerable)
        self.answerable = [row for row in self.answerable if not lessons.settles(row.instruction)]
        return self._is_worth_rewriting(open_before)

    def _is_worth_rewriting(self, open_before: int) -> bool:
        if self.params.second_model or _count_follow_ups(self.answerable) >= MIN_ROWS:
            return True
        # A continued run's rows are no sample of the data, and the earlier run has tried the other parts.
        return not self.continues and len(self.answerable) > open_before / 2

    def try_rewriters(self, prompt: Prompt) -> list[Candidate]:
        """Returns the finalists that rewrite, by a second model or by the student."""
        self.problem.on_stage("Trying rewriters")
        finalists = self.try_second_model(prompt) if self.params.second_model else []
        if rewriter := self.race_rewriters(prompt):
            finalists += self.proposals.uses_of(rewriter, prompt, self.logprob)
        return finalists

    def race_rewriters(self, prompt: Prompt) -> FewShotRewriter | None:
        """Returns the student's best rewriter. A small budget is better spent on knowing one than on guessing."""
        rewriters = self.proposals.each_alone(self.proposals.rewriters(), prompt)
        calls_for_each = _LAPS_FOR_A_REWRITER * FIRST_ROWS * self.task.most_calls(2)
        affordable = max(1, self.leaderboard.calls_left() // calls_for_each)
        entrants = list(rewriters)[:affordable]
        if not (entrants and self.answerable):
            return None
        winner = race(self.leaderboard, entrants, self.answerable[:_REWRITER_ROWS], _FOR_THE_REWRITERS)
        return rewriters[winner]

    def try_second_model(self, prompt: Prompt) -> list[Candidate]:
        """Returns the second model's finalists. It gets the user's examples only if the general ones mislead it."""
        leaderboard = self.leaderboard
        rewriters = self.proposals.each_alone(self.proposals.second_model_rewriters(), prompt)
        rows = leaderboard.score(list(rewriters), self.answerable[:FIRST_ROWS], kept=leaderboard.calls_left() // 2)
        general, *others = rewriters
        best = next((one for one in others if leaderboard.margin(one, general, rows).exceeds(1)), general)
        rules = self.proposals.second_model_rules(prompt, rewriters[best], self.logprob, self.second_best_frame())
        self.second_model_rules = [one for one in rules if self._can_be_deployed(one)]
        return list(self.second_model_rules)

    def second_best_frame(self) -> str | None:
        """Returns the template that stayed longest in the race beside the winner. The better score settles a tie."""
        leaderboard = self.leaderboard

        def rows_and_score(frame: Candidate) -> tuple[int, float]:
            rows = target_rows(leaderboard.rows)
            return len(leaderboard.outcomes[frame]), leaderboard.mean(frame, rows) or 0.0

        frames = [one for one in leaderboard.candidates if one.kind in ("direct", "frame")]
        raced = sorted((one for one in frames if leaderboard.outcomes[one]), key=rows_and_score, reverse=True)
        templates = (one.strategy.prompt.template for one in raced)
        return next((one for one in templates if one != leaderboard.framed.strategy.prompt.template), None)

    def score_finalists(self, proposed: list[Candidate]) -> None:
        """Runs the final. Finalists share most of their calls, so many cost little more than the dearest one."""
        self.problem.on_stage("Scoring the finalists")
        leaderboard = self.leaderboard
        finalists = [one for one in proposed if self._can_be_deployed(one)]
        rows = scored(leaderboard.rows, leaderboard.outcomes[leaderboard.base])
        leaderboard.incumbent = self.proposals.incumbent()
        if leaderboard.incumbent:
            if part_in(self.problem.start, Labeller):  # which knows the labels of the rows that it has learned from
                rows = [row for row in rows if row.id not in self.problem.known]
            kept = leaderboard.calls_left() // 2 if finalists else 0
            rows = leaderboard.score([leaderboard.incumbent], rows, kept)

        alive, done = final(leaderboard, finalists, rows, PER_CALL)
        if done >= min(MIN_ROWS, len(leaderboard.rows)):
            self.finalists = alive
        # A race that was settled early has not yet seen all that the winner could harm, or has to decline.
        rest = [row for row in rows[done:] if self.abstainer or not leaderboard.is_target(row)]
        leaderboard.score(self.finalists, rest)
        if self.second_model_rules:
            self._even_out_second_model_rules(rows, alive)

    def _even_out_second_model_rules(self, rows: Sequence[Sample], alive: Sequence[Candidate]) -> None:
        """Scores all the rules on the same rows, so that the user can compare them and pick another."""
        leaderboard = self.leaderboard
        most_scored = max((leaderboard.outcomes.get(rule, {}) for rule in self.second_model_rules), key=len)
        leaderboard.score(self.second_model_rules, scored(rows, most_scored))
        for rule in self.second_model_rules:
            if rule not in alive and rule not in leaderboard.broken:
                leaderboard.notes[rule] = "lost the final"

    def _can_be_deployed(self, candidate: Candidate) -> bool:
        too_dear = self.params.search.max_calls_per_request and candidate.strategy.max_calls > self.most_calls
        return candidate.strategy.needs <= self.abilities and not too_dear


def _count_follow_ups(rows: Sequence[Sample]) -> int:
    return sum(is_follow_up(row.history) for row in rows)
