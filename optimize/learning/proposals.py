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
    old, new = ({" -> ".join(pair) for pair in quoted_in(strategy)} for strategy in (start, selected))
    return {"added": sorted(new - old), "dropped": sorted(old - new)}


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
        # An example is shown with everybody's requests, and no other user has vouched for one user's correction.
        corrected = authors(self._readable)
        for row in (row for row in labelled if row.id not in corrected):
            for vague, clear in self._task.wordings(row):
                example = Example(instruction=vague, clear=" ".join(clear.split()), earlier=quoted_turns(row.history))
                is_usable = example.clear and words(clear) != words(vague) and max(len(clear), len(vague)) <= _LONGEST
                if any(lesson.is_a_meaning and lesson.phrase_in(vague) for lesson in self._params.rejected):
                    continue  # an example would teach the same meaning
                if is_usable and (example in self._bank or len(self._bank) < MOST):
                    self._bank.setdefault(example, set()).add(row.group)
        self._shared: dict[str, Any] = {"by_character": self._by_character, "follow_ups_by_text": self._has_follow_ups}
        self.lessons: list[Part] = []
        """The parts that every candidate opens with, once there are lessons."""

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
        new = {name: FewShotRewriter(**one, **self._shared) for name, one in settings.items()}
        return {f"the starting examples {number}": one for number, one in enumerate(own, 1)} | new

    def second_model_rewriters(self) -> dict[str, FewShotRewriter]:
        """With the general examples, and then with the user's. They are fixed, so that the model reads them once."""
        sees = self._problem.evaluator.helpers[SECOND_MODEL].info().abilities.images
        sets = {"general examples": starter(self._task, self._has_follow_ups)}
        if len(self._bank) >= SHOWN:
            sets["your examples"] = draw(self._bank, self._params.seed)
        blank = SecondModelRewriter(with_image=sees, **self._shared)
        return {f"disambiguator, {name}": blank.changed(examples=examples) for name, examples in sets.items()}

    def incumbent(self) -> Candidate | None:
        """Like the others, it is scored without the examples from a row's own group."""
        start = self._problem.start
        if isinstance(start, Composed):
            start = start.changed(parts=tuple(map(self._held_out, start.parts)))
        return Candidate("incumbent", "incumbent", start) if start else None

    def incumbent_with_lessons(self) -> list[Candidate]:
        """Where it has other parts, and there are lessons to put before them."""
        start = self._problem.start
        parts = [
            self._held_out(part) for part in getattr(start, "parts", ()) if not isinstance(part, Lessons | Labeller)
        ]
        if not (start and self.lessons and parts):
            return []
        strategy = start.changed(parts=(*self.lessons, *parts))
        return [Candidate("the starting experience, with the lessons", "learned", strategy)]

    def each_alone(self, rewriters: dict[str, FewShotRewriter], prompt: Prompt) -> dict[Candidate, FewShotRewriter]:
        """For each, a candidate that answers every row by its wording."""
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
        """Rules on when to call the second model, from the one that calls it least to the one that does so most."""
        rules: dict[str, list[Part]] = {}
        for threshold in _UNSURE if logprob and self._task.asks_once else ():
            parts: list[Part] = [ConfidenceGate(threshold=threshold), rewriter]
            rules[f"under {threshold:.0%}, its rewrite's answer"] = parts
            rules[f"under {threshold:.0%}, the surer answer"] = [*parts, Vote(by="confidence")]
        if not logprob and self._task.asks_once and other_frame:
            rules["where two frames disagree"] = [AgreementGate(frame=other_frame), rewriter]
        if not (logprob and self._task.asks_once):
            rules["on each row"] = [rewriter]
        return [self._candidate(f"disambiguator {name}", prompt, *parts) for name, parts in rules.items()]

    def _held_out(self, part: Part) -> Part:
        """No row meets an example from its own group."""
        if not isinstance(part, FewShotRewriter):
            return part
        groups = {group for example in part.examples for group in self._bank.get(example, ())}
        kept = {group: [one for one in part.examples if group not in self._bank.get(one, ())] for group in groups}
        return part.with_versions({group: part.changed(examples=tuple(others)) for group, others in kept.items()})

    def _candidate(self, name: str, prompt: Prompt, *parts: Part) -> Candidate:
        """Where answers are weighed, the original's is among them."""
        weighs = any(isinstance(part, Chooser) for part in parts)
        ending = [Synthesis(always=False)] if self._params.keep_style else []
        every = (*self.lessons, *map(self._held_out, parts), *ending)
        return Candidate(name, "learned", Composed(prompt=prompt, parts=every, keep_original=weighs))
