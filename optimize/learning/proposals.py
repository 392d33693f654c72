"""Proposes the search's candidates. Whether one is accepted is for `search` to find out."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.lockstep import run
from evaluate.results import Outcomes
from optimize.learning import examples
from optimize.learning.cross_fitting import CrossFitted, Fitted
from optimize.learning.protocol import Problem
from optimize.lessons.evidence import RIGHT, Judge
from optimize.selection.leaderboard import Candidate
from optimize.strategies.composed import Composed
from optimize.strategies.parts.confidence import AgreementGate, ConfidenceGate
from optimize.strategies.parts.empirical import Synthesis
from optimize.strategies.parts.few_shot import FewShotRewriter, SecondModelRewriter, is_follow_up
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.parts.protocol import Part
from optimize.strategies.parts.selector import Selector
from optimize.strategies.parts.vagueness import VaguenessGate
from optimize.strategies.parts.voting import Vote
from optimize.strategies.prompt import Prompt
from optimize.strategies.protocol import SECOND_MODEL
from optimize.teacher.reflection import Case
from optimize.words import unspaced_characters

_SURE = 0.9
_UNSURE = (0.3, 0.6, _SURE)
"""The probabilities of the student's answer under which a second model may be called."""


class Proposer:
    """Its examples and its teacher see only training rows that are not private."""

    def __init__(self, problem: Problem, rows: Sequence[Sample], targets: Sequence[Sample]) -> None:
        self._problem, self._params, self._task = problem, problem.params, problem.evaluator.task
        self._teacher = problem.params.teacher(problem.teacher)
        self._train = [row for row in targets if row.split == "train" and not row.private]
        self._unscored = [row for row in problem.unscored if not row.private]
        self._readable = [row for row in rows if not row.private] + self._unscored
        self._by_character = any(unspaced_characters(row.instruction) for row in self._readable)
        self._has_follow_ups = any(is_follow_up(row.history) for row in self._train)
        self._old = problem.start.parts_of(FewShotRewriter) if isinstance(problem.start, Composed) else []
        self._bank: examples.Bank = {
            example: {row.group for row in self._readable if example.instruction in dict(self._task.wordings(row))}
            for rewriter in self._old
            for example in rewriter.examples
        }
        self._few_labels = True
        self._judge = Judge(self._task, targets)
        self.lessons: list[Fitted] = []
        """The part that every candidate opens with, once there are lessons."""

    def frames(self, best: Candidate, outcomes: Outcomes, count: int) -> list[Candidate]:
        """The teacher's versions of the best frame, each for another row that it gets wrong."""
        template, keep = best.strategy.prompt.template, not self._params.frames
        proposed = []
        for number, row in enumerate(self._failures(outcomes)[:count], 1):
            case, seed = Case.of(self._task, row, outcomes[row.id]), [self._params.seed, number]
            reflection = run(self._teacher.improve_frame(template, case, seed, keep))
            candidate = self._problem.framing(f"teacher's frame {number}", reflection.after)
            proposed.append(replace(candidate, reflection=reflection))
        return proposed

    def collect_examples(self, prompt: Prompt, open_rows: Sequence[Sample]) -> None:
        """Fills the bank that `rewriters` draws on. It starts with the examples of the experience to continue from."""
        labelled = self._train + [row for row in self._unscored if row.split == "train"]
        new = examples.bank_of((row, *pair) for row in labelled for pair in self._task.wordings(row))
        self._few_labels = len(new) < examples.SHOWN
        if self._few_labels:
            unfixed = [row for row in open_rows if row.split == "train" and not (row.clear or row.private)]
            new |= examples.bootstrap(self._problem, prompt, unfixed, self._judge)
        for example, groups in new.items():
            if example in self._bank or len(self._bank) < examples.MOST:
                self._bank[example] = self._bank.get(example, set()) | groups

    def rewriters(self, most: int) -> dict[str, FewShotRewriter]:
        """The student's, by name: those of the experience to continue from, and at most so many new ones."""
        settings: dict[str, dict[str, Any]] = {}
        if len(self._bank) >= examples.NEAREST:
            for seed in range(self._params.seed, self._params.seed + self._params.seeds):
                settings[f"example set {seed}"] = {"examples": examples.draw(self._bank, seed)}
        first_set = next(iter(settings), "")
        if len(self._bank) > 2 * examples.SHOWN:
            settings["nearest examples"] = {"examples": tuple(self._bank), "nearest": examples.NEAREST}
        if self._few_labels or self._has_follow_ups:
            settings["general examples"] = {"examples": examples.starter(self._task, self._has_follow_ups)}
        # Those that differ most come first. Follow-ups recur almost word for word, which suits the nearest examples.
        first = ["nearest examples", first_set] if self._has_follow_ups else [first_set, "nearest examples"]
        names = [name for name in dict.fromkeys([*first, "general examples", *settings]) if name in settings]
        new = {name: FewShotRewriter(**settings[name], **self._shared_settings) for name in names[:most]}
        own = [one for one in self._old if not isinstance(one, SecondModelRewriter)]
        return {f"the incumbent's examples {number}": one for number, one in enumerate(own, 1)} | new

    def second_model_rewriters(self) -> dict[str, FewShotRewriter]:
        """With the general examples, and then with the user's. They are fixed, so that the model reads them once."""
        sees = self._problem.evaluator.helpers[SECOND_MODEL].info().abilities.images
        sets = {"general examples": examples.starter(self._task, self._has_follow_ups)}
        if len(self._bank) >= examples.SHOWN:
            sets["your examples"] = examples.draw(self._bank, self._params.seed)
        return {
            f"disambiguator, {name}": SecondModelRewriter(examples=one, with_image=sees, **self._shared_settings)
            for name, one in sets.items()
        }

    @property
    def _shared_settings(self) -> dict[str, Any]:
        return {"by_character": self._by_character, "follow_ups_by_text": self._has_follow_ups}

    def incumbent(self) -> Candidate | None:
        """Like the others, it is scored without the examples from a row's own group."""
        start = self._problem.start
        if not isinstance(start, Composed):
            return Candidate("incumbent", "incumbent", start) if start else None
        return Candidate("incumbent", "incumbent", start, stand_in=CrossFitted.of(start, self._fitted(start.parts)))

    def incumbent_with_lessons(self) -> list[Candidate]:
        """Where it has other parts, and there are lessons to put before them."""
        start = self._problem.start
        if not (self.lessons and isinstance(start, Composed)):
            return []
        parts = self._fitted([part for part in start.parts if not isinstance(part, Lessons)])
        stand_in = CrossFitted.of(start, [*self.lessons, *parts])
        return [Candidate("the incumbent, with the lessons", "learned", stand_in.strategy, stand_in=stand_in)] * bool(
            parts
        )

    def alone(self, name: str, prompt: Prompt, rewriter: FewShotRewriter) -> Candidate:
        """Answers every row by this rewriter's wording."""
        return self._candidate(name, prompt, self._fitted([rewriter]))

    def combinations(self, prompt: Prompt, rewriters: Sequence[FewShotRewriter], logprob: bool) -> list[Candidate]:
        """Ways to weigh the rewrites against the original, each only for instructions that look vague."""
        gate, fitted = self._vagueness_gate, self._fitted(rewriters)
        proposed = [self._candidate("answer the best rewrite", prompt, [*gate, fitted[0]])]
        if not self._task.asks_once:
            return proposed

        def propose(name: str, count: int, chooser: Part) -> None:
            sure = [ConfidenceGate(threshold=_SURE)] if "logprob" in chooser.needs else []
            parts = [*gate, *self._fitted(sure), *fitted[:count], *self._fitted([chooser])]
            among = "the original and 1 rewrite" if count == 1 else f"the original and {count} rewrites"
            proposed.append(self._candidate(f"{name} {among}", prompt, parts, keep_original=True))

        for count in range(1, len(rewriters) + 1):
            if logprob:
                propose("surest answer to", count, Vote(by="confidence"))
            elif count > 1:
                propose("majority vote of", count, Vote(by="majority"))
        return proposed

    def selections(
        self, prompt: Prompt, other_frame: str | None, rewriter: FewShotRewriter | None, logprob: bool
    ) -> list[Candidate]:
        """Ever larger pools for a selector. None unless the references are short answers of several kinds."""
        answerable = [row for row in self._readable if row.target is not None and not self._problem.has_no_answer(row)]
        rows = [replace(row, target=self._task.reference(row)) for row in answerable]
        may_change_frame = bool(self._params.frames) and not self._params.keep_style
        if not (may_change_frame and self._task.kind_frames and other_frame and Selector.can_learn_from(rows)):
            return []
        fitted = Fitted.on(Selector(kind_frames=self._task.kind_frames, by_probability=logprob), rows)

        def propose(pool: str, unsure: float, frames: tuple[str, ...], rewriters: list[FewShotRewriter]) -> Candidate:
            gates = self._vagueness_gate + self._fitted([ConfidenceGate(threshold=unsure)] if logprob else [])
            parts = [*gates, *self._fitted(rewriters), fitted.updated(frames=frames)]
            return self._candidate(f"selector over {pool}", prompt, parts, keep_original=True)

        proposed = [propose("2 frames", 0.7, (), []), propose("3 frames", 0.7, (other_frame,), [])]
        if rewriter:  # it doubles the further calls, so it is asked less often
            proposed.append(propose("3 frames and a rewrite", 0.5, (other_frame,), [rewriter]))
        return proposed

    def second_model_rules(
        self, prompt: Prompt, rewriter: FewShotRewriter, logprob: bool, other_frame: str | None
    ) -> list[Candidate]:
        """Rules on when to call the second model, from the one that calls it least to the one that does so most."""
        gate, fitted = self._vagueness_gate, self._fitted([rewriter])
        always = self._candidate("disambiguator on each vague row", prompt, [*gate, *fitted])
        if not self._task.asks_once:
            return [always]
        if not logprob:
            unsure = [self._fitted([AgreementGate(frame=other_frame)])] if other_frame else []
            name = "disambiguator where two frames disagree"
            return [*(self._candidate(name, prompt, [*gate, *one, *fitted]) for one in unsure), always]
        proposed = []
        for threshold in _UNSURE:
            parts = [*gate, *self._fitted([ConfidenceGate(threshold=threshold)]), *fitted]
            name = f"disambiguator under {threshold:.0%}"
            proposed.append(self._candidate(f"{name}, its rewrite's answer", prompt, parts))
            surest = [*parts, *self._fitted([Vote(by="confidence")])]
            proposed.append(self._candidate(f"{name}, the surer answer", prompt, surest, keep_original=True))
        return proposed

    @functools.cached_property
    def _vagueness_gate(self) -> list[Fitted]:
        """None without enough rows of both kinds."""
        rows = [replace(row, instruction=text) for row in self._readable for text, _ in self._task.wordings(row)]
        if not VaguenessGate.can_learn_from(rows):
            return []
        return [Fitted.on(VaguenessGate(by_character=self._by_character), rows)]

    def _fitted(self, parts: Sequence[Part]) -> list[Fitted]:
        return [examples.held_out(p, self._bank) if isinstance(p, FewShotRewriter) else Fitted(p, {}) for p in parts]

    def _candidate(self, name: str, prompt: Prompt, parts: list[Fitted], keep_original: bool = False) -> Candidate:
        if self._params.keep_style:
            parts = [*parts, Fitted(Synthesis(always=False), {})]
        stand_in = CrossFitted.of(Composed(prompt=prompt, parts=(), keep_original=keep_original), self.lessons + parts)
        return Candidate(name, "learned", stand_in.strategy, stand_in=stand_in)

    def _failures(self, outcomes: Outcomes) -> list[Sample]:
        scores = {name: outcome.score(self._task.metric) for name, outcome in outcomes.items()}
        wrong = [row for row in self._train if (score := scores.get(row.id)) is not None and score < RIGHT]
        return [row for row in wrong if not self._problem.has_no_answer(row)]
