"""Worked examples: from the rows' `clear` labels, or from the student's own rewrites that led to right answers."""

import random
from collections.abc import Sequence
from dataclasses import replace

from evaluate.data.sample import Sample
from evaluate.tasks.protocol import Question, Task
from optimize.learning.protocol import Problem
from optimize.strategies.direct import Plain, Prompt
from optimize.strategies.protocol import Dialogue
from optimize.strategies.rewriter import Example, Rewriter
from optimize.words import words

SHOWN = 8
NEAREST = 3
MOST = 200
"""The most examples that an experience keeps to pick from."""
_MOST_SAMPLED = 64
_LONGEST = 300

Bank = dict[Example, set[str]]
"""Each example, with the groups that it came from."""


def starter(task: Task) -> Rewriter:
    """The task's general examples."""
    return Rewriter(examples=tuple(Example(instruction=vague, clear=clear) for vague, clear in task.examples))


def bank_of(pairs: Sequence[tuple[str, str, str]]) -> Bank:
    """From triples of a group, an instruction and its clear wording."""
    bank: Bank = {}
    for group, instruction, clear in pairs:
        clear = " ".join(clear.split())
        if clear and words(clear) != words(instruction) and max(len(clear), len(instruction)) <= _LONGEST:
            bank.setdefault(Example(instruction=instruction, clear=clear), set()).add(group)
    return dict(list(bank.items())[:MOST])


class _Sampled(Plain):
    """Answers a rewrite that is drawn at random."""

    rewriter: Rewriter
    seed: int
    max_calls: int = 2

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        request = replace(self.rewriter.request(question, self.prompt), temperature=0.5, seed=self.seed)
        return await dialogue.text("rewrite", request) or question.instruction

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await dialogue.text("answer", self.prompt.request(question, await self.clarify(question, dialogue)))


def bootstrap(problem: Problem, framed: Prompt, rows: Sequence[Sample]) -> list[tuple[str, str, str]]:
    """Rewrites of training rows that led to a right answer. It spends at most a fifth of the calls left."""
    task = problem.evaluator.task
    sampled = _Sampled(prompt=framed, rewriter=starter(task), seed=problem.params.seed)
    rows = rows[: min(_MOST_SAMPLED, problem.calls_left() // (5 * problem.evaluator.most_calls([sampled])))]
    (outcomes,) = problem.evaluator.score([sampled], rows)
    return [
        (row.group, instruction, step.text)
        for row in rows
        for (instruction, _), step in zip(task.wordings(row), outcomes[row.id].steps, strict=False)
        if (outcomes[row.id].score(task.metric) or 0) >= 0.8
        and not step.cut_off
        and ("?" in step.text) == (task.noun == "question")  # or else it answered, or asked back
    ]


def draw(bank: Bank, seed: int) -> tuple[Example, ...]:
    """A set with each kind of question in its share, since the student favours the kinds that it is shown."""
    rng = random.Random(seed)
    distinct = list({example.clear: example for example in rng.sample(list(bank), len(bank))}.values())
    distinct.sort(key=lambda example: words(example.clear)[:2])
    count, offset = min(SHOWN, len(distinct)), rng.random()
    chosen = [distinct[int((number + offset) * len(distinct) / count)] for number in range(count)]
    return tuple(rng.sample(chosen, count))
