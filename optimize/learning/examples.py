"""Worked examples: the rows' `clear` labels, and the student's rewrites that led to right answers."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from evaluate.data.sample import Sample
from evaluate.models.protocol import Turn
from evaluate.tasks.protocol import Task
from optimize.learning.cross_fitting import Fitted
from optimize.learning.protocol import Problem
from optimize.lessons.evidence import Judge
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain
from optimize.strategies.parts.few_shot import Example, FewShotRewriter, quoted_turns
from optimize.strategies.parts.protocol import Attempt
from optimize.strategies.prompt import Prompt
from optimize.words import is_question, words

SHOWN = 8
NEAREST = 3
MOST = 200
"""The most examples that an experience keeps to pick from."""
_MOST_SAMPLED = 64
_LONGEST = 300
_RIGHT = 0.8

Bank = dict[Example, set[str]]
"""Each example, with the groups that it came from."""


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


class _SamplingRewriter(FewShotRewriter):
    seed: int

    async def rewrite(self, attempt: Attempt) -> str:
        request = replace(self.request(attempt.question, attempt.prompt), temperature=0.5, seed=self.seed)
        return await attempt.dialogue.text("rewrite", request)


def bootstrap(problem: Problem, framed: Prompt, rows: Sequence[Sample], judge: Judge) -> Bank:
    """Rewrites that led to a right answer which is no lucky guess. It spends at most a fifth of the calls left."""
    evaluator, task = problem.evaluator, problem.evaluator.task
    sampling = Composed(prompt=framed, parts=(_SamplingRewriter(examples=starter(task), seed=problem.params.seed),))
    rows = rows[: min(_MOST_SAMPLED, problem.calls_left() // (5 * evaluator.most_calls([sampling])))]
    (outcomes,) = evaluator.score([sampling], rows)
    rewrites = []
    for row in rows:
        if (outcomes[row.id].score(task.metric) or 0) < _RIGHT or judge.is_common(outcomes[row.id]):
            continue
        for (instruction, _), step in zip(task.wordings(row), outcomes[row.id].steps, strict=False):
            asks = "?" in step.text if step.text.isascii() else is_question(step.text)
            if not step.cut_off and asks == (task.noun == "question"):  # or else it answered, or asked back
                rewrites.append((row, instruction, step.text))
    return bank_of(rewrites)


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
