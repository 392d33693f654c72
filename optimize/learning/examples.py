"""Worked examples: from the rows' `clear` labels, or from the student's own rewrites that led to right answers."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evaluate.data.sample import Sample
from evaluate.tasks.protocol import Question
from optimize.learning.study import Study
from optimize.prompts import prompt
from optimize.strategies.direct import Prompt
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


def starter() -> Rewriter:
    """General examples that ship with the project."""
    pairs = (line.split(" => ") for line in prompt("starter_examples").splitlines())
    return Rewriter(examples=tuple(Example(instruction=vague, clear=clear) for vague, clear in pairs))


def bank_of(pairs: Sequence[tuple[Sample, str]]) -> Bank:
    bank: Bank = {}
    for row, clear in pairs:
        clear = " ".join(clear.split())
        if clear and words(clear) != words(row.instruction) and max(len(clear), len(row.instruction)) <= _LONGEST:
            bank.setdefault(Example(instruction=row.instruction, clear=clear), set()).add(row.group)
    return dict(list(bank.items())[:MOST])


@dataclass(frozen=True, slots=True)
class _Sampled:
    """Answers a rewrite that is drawn at random."""

    prompt: Prompt
    seed: int
    needs: frozenset[str] = frozenset({"images"})
    max_calls: int = 2

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        request = replace(starter().request(question, self.prompt), temperature=0.5, seed=self.seed)
        return await dialogue.text("rewrite", request) or question.instruction

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        rewrite = await self.clarify(question, dialogue)
        return await dialogue.text("answer", self.prompt.request(rewrite, question.images))


def bootstrap(study: Study, framed: Prompt, rows: Sequence[Sample]) -> list[tuple[Sample, str]]:
    """Rewrites of training rows that led to a right answer. It spends at most a fifth of the calls left."""
    rows = rows[: min(_MOST_SAMPLED, study.calls_left() // 10)]
    (outcomes,) = study.bench.score([_Sampled(framed, study.recipe.seed)], rows)
    return [
        (row, step.text)
        for row in rows
        for step in outcomes[row.id].steps[:1]
        if (outcomes[row.id].score(study.bench.task.metric) or 0) >= 0.8 and not step.cut_off and "?" in step.text
    ]


def draw(bank: Bank, seed: int) -> tuple[Example, ...]:
    """A set with each kind of question in its share, since the student favours the kinds that it is shown."""
    rng = random.Random(seed)
    distinct = list({example.clear: example for example in rng.sample(list(bank), len(bank))}.values())
    distinct.sort(key=lambda example: words(example.clear)[:2])
    count, offset = min(SHOWN, len(distinct)), rng.random()
    chosen = [distinct[int((number + offset) * len(distinct) / count)] for number in range(count)]
    return tuple(rng.sample(chosen, count))
