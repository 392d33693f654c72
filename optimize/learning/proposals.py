"""Proposes the search's candidates. Whether one is accepted is for `search` to find out."""

import functools
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.protocol import Turn
from evaluate.tasks.protocol import Task
from optimize.learning.protocol import CrossFitted, Fitted, Problem
from optimize.selection.leaderboard import Candidate
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain
from optimize.strategies.parts.choosers import Selector, Vote
from optimize.strategies.parts.empirical import Synthesis
from optimize.strategies.parts.few_shot import Example, FewShotRewriter, SecondModelRewriter, is_follow_up, quoted_turns
from optimize.strategies.parts.gates import AgreementGate, ConfidenceGate, VaguenessGate
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.parts.protocol import Part
from optimize.strategies.protocol import SECOND_MODEL, Prompt
from optimize.words import unspaced_characters, words

SHOWN = 8
NEAREST = 3
MOST = 200
"""The most examples that an experience keeps to pick from."""
_LONGEST = 300

Bank = dict[Example, set[str]]
"""Each example, with the groups that it came from."""
_SURE = 0.9
_UNSURE = (0.3, 0.6, _SURE)
"""The probabilities of the student's answer under which a second model may be called."""


def starter(task: Task, follow_ups: bool = False) -> tuple[Example, ...]:
    """The task's general examples."""
    general = [Example(instruction=vague, clear=clear) for vague, clear in task.examples]
    for asked, replied, vague, clear in task.follow_up_examples if follow_ups else ():
        earlier = quoted_turns([Turn("user", asked), Turn("assistant", replied)])
        general.append(Example(instruction=vague, clear=clear, earlier=earlier))
    return tuple(general)


def bank_of(rewrites: Iterable[tuple[Sample, str, str]]) -> Bank:
    """From triples of a row, an instruction of it and the clear wording."""
    bank: Bank = {}
    for row, instruction, clear in rewrites:
        clear = " ".join(clear.split())
        if clear and words(clear) != words(instruction) and max(len(clear), len(instruction)) <= _LONGEST:
            example = Example(instruction=instruction, clear=clear, earlier=quoted_turns(row.history))
            bank.setdefault(example, set()).add(row.group)
    return dict(list(bank.items())[:MOST])


def held_out(rewriter: FewShotRewriter, bank: Bank) -> Fitted:
    """No row meets an example from its own group."""

    def without(group: str) -> FewShotRewriter:
        kept = tuple(example for example in rewriter.examples if group not in bank.get(example, ()))
        return rewriter.model_copy(update={"examples": kept})

    groups = {group for example in rewriter.examples for group in bank.get(example, ())}
    return Fitted(rewriter, {group: without(group) for group in groups})


def draw(bank: Bank, seed: int) -> tuple[Example, ...]:
    """A set for instructions that stand alone, and one for follow-ups. A request is shown only those of its kind."""
    alone, follow_ups = ([one for one in bank if bool(one.earlier) == kind] for kind in (False, True))
    return _varied(alone, seed) + _varied(follow_ups, seed)


def _varied(examples: list[Example], seed: int) -> tuple[Example, ...]:
    """With each kind of question in its share, since the student favours the kinds that it is shown."""
    rng = random.Random(seed)
    distinct = list({example.clear: example for example in rng.sample(examples, len(examples))}.values())
    distinct.sort(key=lambda example: words(example.clear)[:2])
    count, offset = min(SHOWN, len(distinct)), rng.random()
    chosen = [distinct[int((number + offset) * len(distinct) / count)] for number in range(count)]
    return tuple(rng.sample(chosen, count))


def example_changes(start: Plain, selected: Plain) -> dict[str, list[str]]:
    """For summary.json: the examples that only the selected strategy has, and those of the starting one alone."""
    old, new = (
        [" -> ".join(pair) for part in getattr(strategy, "parts", ()) for pair in part.quoted]
        for strategy in (start, selected)
    )
    return {"added": sorted({*new} - {*old}), "dropped": sorted({*old} - {*new})}


class Proposals:
    """Its examples and its teacher see only training rows that are not private."""

    def __init__(self, problem: Problem, rows: Sequence[Sample], targets: Sequence[Sample]) -> None:
        self._problem, self._params, self._task = problem, problem.params, problem.evaluator.task
        self._train = [row for row in targets if row.split == "train" and not row.private]
        self._unscored = [row for row in problem.unscored if not row.private]
        self._readable = [row for row in rows if not row.private] + self._unscored
        self._by_character = any(unspaced_characters(row.instruction) for row in self._readable)
        self._has_follow_ups = any(is_follow_up(row.history) for row in self._train)
        self._old = problem.start.parts_of(FewShotRewriter) if isinstance(problem.start, Composed) else []
        self._bank: Bank = {
            example: {row.group for row in self._readable if example.instruction in dict(self._task.wordings(row))}
            for rewriter in self._old
            for example in rewriter.examples
        }
        labelled = self._train + [row for row in self._unscored if row.split == "train"]
        for example, groups in bank_of((row, *pair) for row in labelled for pair in self._task.wordings(row)).items():
            if example in self._bank or len(self._bank) < MOST:
                self._bank[example] = self._bank.get(example, set()) | groups
        self.lessons: list[Fitted] = []
        """The part that every candidate opens with, once there are lessons."""

    def rewriters(self) -> dict[str, FewShotRewriter]:
        """The student's, by name. Follow-ups recur almost word for word, which suits the nearest examples."""
        settings: dict[str, dict[str, Any]] = {}
        if len(self._bank) > 2 * SHOWN:
            settings["nearest examples"] = {"examples": tuple(self._bank), "nearest": NEAREST}
        if len(self._bank) >= NEAREST:
            settings["your examples"] = {"examples": draw(self._bank, self._params.seed)}
        if len(self._bank) < SHOWN or self._has_follow_ups:
            settings["general examples"] = {"examples": starter(self._task, self._has_follow_ups)}
        own = [one for one in self._old if not isinstance(one, SecondModelRewriter)]
        new = {name: FewShotRewriter(**one, **self._shared_settings) for name, one in settings.items()}
        return {f"the starting examples {number}": one for number, one in enumerate(own, 1)} | new

    def second_model_rewriters(self) -> dict[str, FewShotRewriter]:
        """With the general examples, and then with the user's. They are fixed, so that the model reads them once."""
        sees = self._problem.evaluator.helpers[SECOND_MODEL].info().abilities.images
        sets = {"general examples": starter(self._task, self._has_follow_ups)}
        if len(self._bank) >= SHOWN:
            sets["your examples"] = draw(self._bank, self._params.seed)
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
        name = "the starting experience, with the lessons"
        return [Candidate(name, "learned", stand_in.strategy, stand_in=stand_in)] if parts else []

    def each_alone(self, rewriters: dict[str, FewShotRewriter], prompt: Prompt) -> dict[Candidate, FewShotRewriter]:
        """For each, a candidate that answers every row by its wording."""
        return {self._candidate(name, prompt, self._fitted([one])): one for name, one in rewriters.items()}

    def uses_of(self, rewriter: FewShotRewriter, prompt: Prompt, logprob: bool) -> list[Candidate]:
        """Only for instructions that look vague: its rewrite alone, and weighed against the original."""
        gate = self._vagueness_gate
        proposed = [self._candidate("answer the best rewrite", prompt, gate + self._fitted([rewriter]))]
        if logprob and self._task.asks_once:
            parts = gate + self._fitted([ConfidenceGate(threshold=_SURE), rewriter, Vote(by="confidence")])
            proposed.append(self._candidate("surest answer to the original and 1 rewrite", prompt, parts, True))
        return proposed

    def selectors(self, prompt: Prompt, other_frame: str | None, logprob: bool) -> list[Candidate]:
        """Over two frames and over three. None unless the references are short answers of several kinds."""
        answerable = [row for row in self._readable if row.target is not None and not self._problem.has_no_answer(row)]
        rows = [replace(row, target=self._task.reference(row)) for row in answerable]
        may_change_frame = bool(self._params.frames) and not self._params.keep_style
        if not (may_change_frame and self._task.kind_frames and other_frame and Selector.can_learn_from(rows)):
            return []
        selector = Fitted.on(Selector(kind_frames=self._task.kind_frames, by_probability=logprob), rows)
        gates = self._vagueness_gate + self._fitted([ConfidenceGate(threshold=0.7)] if logprob else [])
        return [
            self._candidate(
                f"selector over {2 + len(more)} frames", prompt, [*gates, selector.updated(frames=more)], True
            )
            for more in ((), (other_frame,))
        ]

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
        return [held_out(p, self._bank) if isinstance(p, FewShotRewriter) else Fitted(p, {}) for p in parts]

    def _candidate(self, name: str, prompt: Prompt, parts: list[Fitted], keep_original: bool = False) -> Candidate:
        if self._params.keep_style:
            parts = [*parts, Fitted(Synthesis(always=False), {})]
        stand_in = CrossFitted.of(Composed(prompt=prompt, parts=(), keep_original=keep_original), self.lessons + parts)
        return Candidate(name, "learned", stand_in.strategy, stand_in=stand_in)
