"""Training data for LoRA: the three augmentations of section 4.4.3, or the rows as they are."""

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.models.protocol import Failure, Request, Turn
from evaluate.results import check_failures
from evaluate.tasks.protocol import Question, Task
from evaluate.words import words
from optimize.prompts import fill, prompt
from optimize.scoring import Evaluator
from optimize.strategies.direct import Prompt
from optimize.strategies.protocol import Dialogue

log = logging.getLogger(__name__)
Augmentation = Literal["none", "extra", "ambiguous", "noised"]
CALLS = {"none": 0, "noised": 0, "ambiguous": 1, "extra": 3}
"""Student calls for each sample."""
_NOISE = 0.25
"""The chance that a word is deleted or changed."""
_OTHER_WORDS = 8
"""A changed word becomes one of so many, which are drawn from all the instructions."""


def drawn(rows: Sequence[Sample], count: int, seed: int) -> list[Sample]:
    """Draws so many rows, in whole shuffled passes over them."""
    rng = random.Random(seed)
    passes = math.ceil(count / len(rows))
    return [row for _ in range(passes) for row in rng.sample(list(rows), len(rows))][:count]


def as_it_is(task: Task, row: Sample) -> Sample:
    """Makes a sample to train on, which is a row whose target is the reply to learn."""
    return replace(row, target=task.as_reply(task.reference(row)))


def noised(task: Task, rows: Sequence[Sample], seed: int) -> list[Sample]:
    rng = random.Random(seed)
    vocabulary = sorted({word for row in rows for word in row.instruction.split()})

    def spoiled(instruction: str) -> str:
        own = instruction.split()
        hit = {rng.randrange(len(own))}  # at least one word
        hit.update(index for index in range(len(own)) if rng.random() < _NOISE)
        sampled = rng.sample(vocabulary, min(_OTHER_WORDS, len(vocabulary)))
        others = [word for word in sampled if word not in own] or ["thing"]
        kept = []
        for index, word in enumerate(own):
            if index not in hit:
                kept.append(word)
            elif replacement := rng.choice(["", rng.choice(others)]):
                kept.append(replacement)
        return " ".join(kept) or others[0]

    return [replace(as_it_is(task, row), instruction=spoiled(row.instruction)) for row in rows]


def by_the_student(evaluator: Evaluator, base: Prompt, rows: Sequence[Sample], seed: int, extra: bool) -> list[Sample]:
    """Makes each row's instruction vague. With `extra`, the student first makes up a question and its answer."""
    task = evaluator.task

    async def demonstration(number: int, row: Sample) -> Sample | Failure | None:
        dialogue = Dialogue(evaluator.student)
        own_seed = seed * len(rows) + number
        clear = row.instruction
        answer = task.as_reply(task.reference(row))
        try:
            if extra:
                turns = (Turn("user", prompt("invent"), row.images),)
                clear = await dialogue.text("invent", Request(turns, 32, temperature=1.0, seed=own_seed, stop=("\n",)))
                if not clear.endswith("?"):
                    return None
                reply = await dialogue.text("answer", base.request(Question(clear, row.images)))
                answer = reply.rstrip(".").lower()
            vague = await dialogue.text("blur", _blurring(task, clear, own_seed))
        except CallFailed as error:
            return error.failure
        history = () if extra else row.history  # a made-up question follows nothing
        made = replace(row, instruction=vague, target=answer, history=history, last_turns=())
        return made if words(vague) and answer else None

    made = run(gather(demonstration(number, row) for number, row in enumerate(rows)))
    check_failures([one for one in made if isinstance(one, Failure)], len(rows), evaluator.max_failed_share)
    demonstrations = [one for one in made if isinstance(one, Sample)]
    if not demonstrations:
        raise UserError("The student made no usable sample. Raise samples, or choose another augmentation.")
    if lost := len(rows) - len(demonstrations):
        log.info("%d of %d samples failed, were cut off or were no question.", lost, len(rows))
    return demonstrations


def _blurring(task: Task, instruction: str, seed: int) -> Request:
    turns = []
    for vague, clear in task.examples:
        turns += [Turn("user", fill(prompt("blur"), instruction=clear)), Turn("assistant", vague)]
    turns.append(Turn("user", fill(prompt("blur"), instruction=instruction)))
    return Request(tuple(turns), 16 + len(instruction) // 4, temperature=0.7, seed=seed, stop=("\n",))
