"""Proposes the search's candidates. Whether one is accepted is for `search` to find out."""

import random
from collections.abc import Sequence
from typing import Any

from evaluate.data.corrections import authors
from evaluate.data.sample import Sample
from evaluate.models.protocol import Turn
from evaluate.tasks.protocol import Task
from evaluate.words import unspaced_characters, words
from optimize.learning.protocol import Problem
from optimize.selection.leaderboard import Candidate
from optimize.strategies.composed import Composed, quoted_in
from optimize.strategies.direct import Plain
from optimize.strategies.parts.choosers import Vote
from optimize.strategies.parts.empirical import Synthesis
from optimize.strategies.parts.few_shot import (
    Example,
    FewShotRewriter,
    SecondModelRewriter,
    is_follow_up,
    quoted_turns,
)
from optimize.strategies.parts.gates import AgreementGate, ConfidenceGate
from optimize.strategies.parts.labels import Labeller
from optimize.strategies.parts.lessons import Lessons
from optimize.strategies.parts.protocol import Chooser, Part
from optimize.strategies.protocol import SECOND_MODEL, Prompt

SHOWN = 8
"""How many fixed examples a rewriter shows."""
NEAREST = 3
"""How many examples it shows where it picks them for each request."""
MOST = 200
"""The most examples that an experience keeps to pick from."""
_LONGEST = 300
"""An example with more characters would crowd the prompt."""
_SURE = 0.9
"""An answer that is at least this probable is left alone."""
_UNSURE = (0.3, 0.6, _SURE)
"""The probabilities of the student's answer under which a second model may be called."""

Bank = dict[Example, set[str]]
"""Each example, with the groups that it came from."""


def starter(task: Task, follow_ups: bool = False) -> tuple[Example, ...]:
    """Returns the task's general examples."""
    general = [Example(instruction=vague, clear=clear) for vague, clear in task.examples]
    if follow_ups:
        for asked, replied, vague, clear in task.follow_up_examples:
            earlier = quoted_turns([Turn("user", asked), Turn("assistant", replied)])
            general.append(Example(instruction=vague, clear=clear, earlier=earlier))
    return tuple(general)


def draw(bank: Bank, seed: int) -> tuple[Example, ...]:
    """Draws examples that stand alone, and as many follow-ups. A request is shown only those of its kind."""
    alone = [example for example in bank if not example.earlier]
    follow_ups = [example for example in bank if example.earlier]
    return _varied(alone, seed) + _varied(follow_ups, seed)


def _varied(examples: list[Example], seed: int) -> tuple[Example, ...]:
    """Draws each kind of question in its share, since the student favours the kinds that it is shown."""
    rng = random.Random(seed)
    shuffled = rng.sample(examples, len(examples))
    distinct = list({example.clear: example for example in shuffled}.values())
    # Sorted by their opening words, examples at even steps have each kind in its share.
    distinct.sort(key=lambda example: words(example.clear)[:2])
    count = min(SHOWN, len(distinct))
    offset = rng.random()
    chosen = [distinct[int((number + offset) * len(distinct) / count)] for number in range(count)]
    return tuple(rng.sample(chosen, count))


def example_changes(start: Plain, selected: Plain) -> dict[str, list[str]]:
    """Lists for summary.json the examples that the selected strategy has added, and those that it has dropped."""
    old = {" -> ".join(pair) for pair in quoted_in(start)}
    new = {" -> ".join(pair) for pair in quoted_in(selected)}
    return {"added": sorted(new - old), "dropped": sorted(old - new)}


class Proposals:
    """Makes the candidates that rewrite. Their examples come only from training rows that are not private."""

    def __init__(self, problem: Problem, rows: Sequence[Sample], targets: Sequence[Sample]) -> None:
        self._problem = problem
        self._params = problem.params
        self._task = problem.evaluator.task
        train = [row for row in targets if row.split == "train" and not row.private]
        unscored = [row for row in problem.unscored if not row.private]
        readable = [row for row in rows if not row.private] + unscored
        self._has_follow_ups = any(is_follow_up(row.history) for row in train)
        self._blank_settings: dict[str, Any] = {
            "by_character": any(unspaced_characters(row.instruction) for row in readable),
            "follow_ups_by_text": self._has_follow_ups,
        }
        self._old = problem.start.parts_of(FewShotRewriter) if isinstance(problem.start, Composed) else []
        self._bank = self._old_examples(readable)
        # An example is shown with everybody's requests, and no other user has vouched for one user's correction.
        corrected = authors(readable)
        for row in train + unscored:
            if row.split == "train" and row.id not in corrected:
                self._add_examples(row)
        self.lessons: list[Part] = []
        """The parts that every candidate opens with, once there are lessons."""

    def _old_examples(self, rows: Sequence[Sample]) -> Bank:
        """Starts the bank with the examples of the experience to continue from."""
        bank = {}
        for rewriter in self._old:
            for example in rewriter.examples:
                bank[example] = {row.group for row in rows if example.instruction in dict(self._task.wordings(row))}
        return bank

    def _add_examples(self, row: Sample) -> None:
        for vague, clear in self._task.wordings(row):
            example = Example(instruction=vague, clear=" ".join(clear.split()), earlier=quoted_turns(row.history))
            is_usable = example.clear and words(clear) != words(vague) and max(len(clear), len(vague)) <= _LONGEST
            has_room = example in self._bank or len(self._bank) < MOST
            if is_usable and has_room and not self._teaches_a_rejected_meaning(vague):
                self._bank.setdefault(example, set()).add(row.group)

    def _teaches_a_rejected_meaning(self, instruction: str) -> bool:
        return any(lesson.is_a_meaning and lesson.phrase_in(instruction) for lesson in self._params.rejected)

    def rewriters(self) -> dict[str, FewShotRewriter]:
        """Returns the student's rewriters by name, in the order in which a small budget tries them."""
        own = [one for one in self._old if not isinstance(one, SecondModelRewriter)]
        rewriters = {f"the starting examples {number}": one for number, one in enumerate(own, 1)}
        blank = FewShotRewriter(**self._blank_settings)
        if len(self._bank) > 2 * SHOWN:
            rewriters["nearest examples"] = blank.changed(examples=tuple(self._bank), nearest=NEAREST)
        if len(self._bank) >= NEAREST:
            rewriters["your examples"] = blank.changed(examples=draw(self._bank, self._params.seed))
        if len(self._bank) < SHOWN or self._has_follow_ups:
            rewriters["general examples"] = blank.changed(examples=starter(self._task, self._has_follow_ups))
        return rewriters

    def second_model_rewriters(self) -> dict[str, FewShotRewriter]:
        """Returns one with the general examples, then one with the user's. Fixed examples are read only once."""
        sees = self._problem.evaluator.helpers[SECOND_MODEL].info().abilities.images
        sets = {"general examples": starter(self._task, self._has_follow_ups)}
        if len(self._bank) >= SHOWN:
            sets["your examples"] = draw(self._bank, self._params.seed)
        blank = SecondModelRewriter(with_image=sees, **self._blank_settings)
        return {f"disambiguator, {name}": blank.changed(examples=examples) for name, examples in sets.items()}

    def incumbent(self) -> Candidate | None:
        """Like the other candidates, the incumbent is scored without the examples from a row's own group."""
        start = self._problem.start
        if isinstance(start, Composed):
            start = start.changed(parts=tuple(map(self._held_out, start.parts)))
        return Candidate("incumbent", "incumbent", start) if start else None

    def incumbent_with_lessons(self) -> list[Candidate]:
        """Proposes the incumbent's other parts after the new lessons, where there are both."""
        start = self._problem.start
        if not (self.lessons and isinstance(start, Composed)):
            return []
        parts = [self._held_out(part) for part in start.parts if not isinstance(part, Lessons | Labeller)]
        if not parts:
            return []
        strategy = start.changed(parts=(*self.lessons, *parts))
        return [Candidate("the starting experience, with the lessons", "learned", strategy)]

    def each_alone(self, rewriters: dict[str, FewShotRewriter], prompt: Prompt) -> dict[Candidate, FewShotRewriter]:
        """Makes a candidate of each rewriter, which answers every row in that rewriter's wording."""
        return {self._candidate(name, prompt, one): one for name, one in rewriters.items()}

    def uses_of(self, rewriter: FewShotRewriter, prompt: Prompt, logprob: bool) -> list[Candidate]:
        """Proposes to answer the rewrite alone, and to weigh it against the original where the student is unsure."""
        proposed = [self._candidate("answer the best rewrite", prompt, rewriter)]
        if logprob and self._task.asks_once:
            parts = (ConfidenceGate(threshold=_SURE), rewriter, Vote(by="confidence"))
            proposed.append(self._candidate("surest answer to the original and 1 rewrite", prompt, *parts))
        return proposed

    def second_model_rules(
        self, prompt: Prompt, rewriter: FewShotRewriter, logprob: bool, other_frame: str | None
    ) -> list[Candidate]:
        """Proposes rules on when to call the second model, from the one that calls it least."""
        rules: dict[str, list[Part]] = {}
        if logprob and self._task.asks_once:
            for threshold in _UNSURE:
                parts: list[Part] = [ConfidenceGate(threshold=threshold), rewriter]
                rules[f"under {threshold:.0%}, its rewrite's answer"] = parts
                rules[f"under {threshold:.0%}, the surer answer"] = [*parts, Vote(by="confidence")]
        else:
            if self._task.asks_once and other_frame:
                rules["where two frames disagree"] = [AgreementGate(frame=other_frame), rewriter]
            rules["on each row"] = [rewriter]
        return [self._candidate(f"disambiguator {name}", prompt, *parts) for name, parts in rules.items()]

    def _held_out(self, part: Part) -> Part:
        """Gives a rewriter a version for each group, so that no row meets an example from its own."""
        if not isinstance(part, FewShotRewriter):
            return part
        groups = {group for example in part.examples for group in self._bank.get(example, ())}
        versions = {}
        for group in groups:
            others = tuple(one for one in part.examples if group not in self._bank.get(one, ()))
            versions[group] = part.changed(examples=others)
        return part.with_versions(versions)

    def _candidate(self, name: str, prompt: Prompt, *parts: Part) -> Candidate:
        """Where answers are weighed, the original's is among them."""
        weighs = any(isinstance(part, Chooser) for part in parts)
        ending = [Synthesis(always=False)] if self._params.keep_style else []
        every = (*self.lessons, *map(self._held_out, parts), *ending)
        return Candidate(name, "learned", Composed(prompt=prompt, parts=every, keep_original=weighs))
