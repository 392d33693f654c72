"""`method=search`: the frame, then ways to rewrite, then the teacher's advice, then how to put them together.

Candidates are scored on train and validation together, each row by a stand-in that has not learned from its group.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.results import scored
from optimize.learning import examples
from optimize.learning.abilities import PROBES, WithConfidence, probe
from optimize.learning.failures import improved_frames, learn_from_failures
from optimize.learning.held_out import HeldOut, fit_screens
from optimize.learning.paper import MIN_ROWS
from optimize.learning.protocol import Findings, Hyperparameters, Needs, Problem, until_capped
from optimize.selection.leaderboard import Candidate, Leaderboard
from optimize.selection.racing import FIRST_ROWS, challenge, race
from optimize.strategies.guarded import Combine, Guarded
from optimize.strategies.rewriter import Example, Rewriter
from optimize.teacher.reflection import Reflection

_CALLS_PER_ROW = 10
_MOST_REWRITERS = 3
_MOST_CALLS = 2 + 3 * _MOST_REWRITERS
_SURE = 0.9
_PER_CALL = 0.002
"""What one more call for each request must gain. It settles near-ties in favour of the cheaper candidate."""


class Search:
    def needs(self, params: Hyperparameters, train: Sequence[Sample], validation: Sequence[Sample]) -> Needs:
        per_request = min(_MOST_CALLS, params.search.max_calls_per_request or _MOST_CALLS)
        student = PROBES + 200 + 4 * params.rounds + _CALLS_PER_ROW * (len(train) + len(validation))
        return Needs(student, params.teaching.most_calls(2 * params.rounds), per_request)

    def learn(self, problem: Problem) -> Findings:
        return _Search(problem).run()


class _Search:
    def __init__(self, problem: Problem) -> None:
        student = problem.evaluator.student
        self.can = frozenset({"images"}) if problem.params.search.portable else probe(student)
        if "logprob" in self.can and not student.info().always_logprob:
            problem = replace(problem, evaluator=replace(problem.evaluator, student=WithConfidence(student)))
        self.problem, self.params = problem, problem.params
        self.leaderboard: Leaderboard = problem.leaderboard(problem.train + problem.validation)
        self.targets = [row for row in self.leaderboard.rows if self.leaderboard.is_target(row)]
        self.train = [row for row in self.targets if row.split == "train" and not row.private]
        self.limit = problem.params.search.max_calls_per_request or _MOST_CALLS
        self.reflections: list[Reflection] = []
        self.bank: examples.Bank = {}
        self.screens = fit_screens(self.leaderboard.rows, problem.evaluator.task) if self.limit > 1 else None

    def run(self) -> Findings:
        finalists: list[Candidate] = []

        def steps() -> None:
            self._choose_frame()
            if self.limit > 1 and (rewriting := self._race_rewriters()):
                finalists.extend(self._finals(*self._advise(rewriting)))

        details: dict[str, Any] = {**until_capped(steps), "student_can": sorted(self.can)}
        return Findings(self.leaderboard, self.leaderboard.gate(finalists, _PER_CALL), self.reflections, details)

    def _choose_frame(self) -> None:
        leaderboard, alone = self.leaderboard, self.limit == 1
        # Losses on general rows are against direct, so it needs those rows even if it leaves the race at once.
        general = [row for row in leaderboard.rows if not leaderboard.is_target(row)]
        leaderboard.score([leaderboard.direct], general, kept=int(0.9 * leaderboard.calls_left()))
        frames = [leaderboard.direct, *self.problem.frames()]
        first_lap = (
            FIRST_ROWS * len(frames) * self.problem.evaluator.task.most_calls(1) / max(1, leaderboard.calls_left())
        )  # the frame is the surest gain
        leaderboard.framed = race(
            leaderboard, frames, leaderboard.rows, share=min(1, max(first_lap, 0.5 if alone else 0.3))
        )[0]
        leaderboard.score(
            [leaderboard.framed], leaderboard.rows, kept=int(leaderboard.calls_left() * (0.5 if alone else 0.8))
        )
        if not (self.params.frames or alone) or self.params.ablation.no_reflection:
            return
        proposed = improved_frames(self.problem, leaderboard, self.train, self.params.rounds if alone else 1)
        self.reflections += [candidate.reflection for candidate in proposed if candidate.reflection]
        leaderboard.outcomes |= {candidate: {} for candidate in proposed}
        usable = [one for one in proposed if one.strategy != leaderboard.framed.strategy]
        leaderboard.framed = leaderboard.best(
            [
                leaderboard.framed,
                *challenge(leaderboard, leaderboard.framed, usable, leaderboard.rows, 1 if alone else 0.15),
            ]
        )

    def _race_rewriters(self) -> list[Candidate]:
        task = self.problem.evaluator.task
        self.bank = examples.bank_of([(row.group, *pair) for row in self.train for pair in task.wordings(row)])
        rewriters: dict[str, Rewriter] = {}
        if len(self.bank) < examples.SHOWN:
            unlabelled = [row for row in self.train if not row.clear]
            found = examples.bootstrap(self.problem, self.leaderboard.framed.strategy.prompt, unlabelled)
            self.bank |= examples.bank_of(found)
            rewriters["starter examples"] = examples.starter(task)
        if len(self.bank) >= examples.NEAREST:
            for seed in range(self.params.seed, self.params.seed + self.params.seeds):
                rewriters[f"example set {seed}"] = Rewriter(examples=examples.draw(self.bank, seed))
        if len(self.bank) > 2 * examples.SHOWN:
            rewriters["nearest examples"] = Rewriter(examples=tuple(self.bank), nearest=examples.NEAREST)
        # A small budget is better spent on knowing one rewriter than on guessing among many.
        affordable = max(
            1, self.leaderboard.calls_left() // (3 * task.most_calls(2) * min(FIRST_ROWS, len(self.targets)))
        )
        candidates = [self._alone(name, rewriter) for name, rewriter in rewriters.items()][:affordable]
        places = max(1, min(_MOST_REWRITERS, (self.limit - 1) // 2)) if task.asks_once else 1
        alive = race(self.leaderboard, candidates, self.targets, share=0.7, places=places)
        return alive if len(self.leaderboard.outcomes[alive[0]]) >= min(MIN_ROWS, len(self.targets)) else []

    def _advise(self, rewriting: list[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
        """The teacher's advice is tried on top of the best examples, and alone as the paper has it."""
        if self.params.ablation.no_reflection:
            return rewriting, []
        best = rewriting[0]
        assert isinstance(best.strategy, Guarded)
        rewriter = best.strategy.rewriters[0]

        def advised(experience: str, **labels: Any) -> Candidate:
            return self._alone(
                f"advice, round {labels.get('round')}", rewriter.model_copy(update={"experience": experience}), **labels
            )

        rounds = learn_from_failures(self.problem, self.leaderboard, best, advised, self.train)
        self.reflections += rounds
        candidates = [advised(one.after, seed=one.chain, round=one.round, reflection=one) for one in rounds]
        self.leaderboard.outcomes |= {candidate: {} for candidate in candidates}
        self.leaderboard.notes |= dict.fromkeys(candidates[:-1], "a step on the way")
        if not any(one.status == "accepted" for one in rounds):
            return rewriting, []
        paper = Candidate(
            "advice, with synthesis", "learned", self.params.empirical(best.strategy.prompt, rounds[-1].after)
        )
        ahead = challenge(self.leaderboard, best, [candidates[-1], paper], self.targets, share=0.5)
        return [candidates[-1] if candidates[-1] in ahead else best, *rewriting[1:]], [paper] * (paper in ahead)

    def _finals(self, rewriting: list[Candidate], paper: list[Candidate]) -> list[Candidate]:
        """Most of their calls have been made, so the many combinations cost little."""
        leaderboard, prompt = self.leaderboard, self.leaderboard.framed.strategy.prompt
        rewriters = [one.strategy.rewriters[0] for one in rewriting if isinstance(one.strategy, Guarded)]
        rules: list[tuple[int, Combine]] = [(1, "rewrite")]
        for count in range(1, len(rewriters) + 1):
            rules += [(count, "confidence")] if "logprob" in self.can else [(count, "majority")] * (count > 1)
        rules += [(len(rewriters), "likelihood")]
        rules = rules if self.problem.evaluator.task.asks_once else rules[:1]
        finalists = list(paper)
        for count, combine in rules:
            sure = _SURE if combine in ("confidence", "likelihood") else None
            screen = self.screens.whole if self.screens else None
            strategy = Guarded(
                prompt=prompt, rewriters=tuple(rewriters[:count]), combine=combine, screen=screen, sure=sure
            )
            if strategy.needs <= self.can and strategy.max_calls <= self.limit:
                name = "the best rewrite" if combine == "rewrite" else f"original and {count}, by {combine}"
                finalists.append(Candidate(name, "learned", strategy, stand_in=self._held_out(strategy)))
        framed = scored(leaderboard.rows, leaderboard.outcomes[leaderboard.framed])
        rows = [row for row in framed if row.id in leaderboard.outcomes[rewriting[0]] or not leaderboard.is_target(row)]
        return finalists if len(leaderboard.score(finalists, rows)) >= min(MIN_ROWS, len(leaderboard.rows)) else []

    def _alone(self, name: str, rewriter: Rewriter, **labels: Any) -> Candidate:
        strategy = Guarded(prompt=self.leaderboard.framed.strategy.prompt, rewriters=(rewriter,), combine="rewrite")
        return Candidate(name, "learned", strategy, stand_in=self._held_out(strategy), **labels)

    def _held_out(self, strategy: Guarded) -> HeldOut:
        own: dict[str, set[Example]] = {}
        for example, groups in self.bank.items():
            for group in groups:
                own.setdefault(group, set()).add(example)
        return HeldOut(strategy, own, self.screens)
