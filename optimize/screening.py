"""The first step of the paper's data set construction (appendix B): a teacher finds and types the ambiguous rows."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from evaluate.data.sample import Sample
from evaluate.models.lockstep import CallFailed, call, gather, run
from evaluate.models.protocol import Failure, Model, Request, Turn
from evaluate.statistics import agreement_of
from evaluate.tasks.choices import affirmed
from evaluate.tasks.protocol import Question, Task
from evaluate.words import words
from optimize.learning.proposals import starter
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Prompt
from optimize.strategies.parts.few_shot import Example, FewShotRewriter
from optimize.strategies.protocol import Dialogue

TYPES = ("ellipsis", "colloquialism", "subjectivity", "relativity", "other")
MOST_CALLS = 5
_ATTEMPTS = 2
_TYPED = (
    ("and the keys", "ellipsis"),
    ("what's that contraption", "colloquialism"),
    ("the prettiest one", "subjectivity"),
    ("the farther one", "relativity"),
    ("wher is teh dgo", "other"),
    ("the lighter one, how big", "relativity"),
    ("how many pups we looking at", "colloquialism"),
    ("in her hand", "ellipsis"),
)


@dataclass(frozen=True, slots=True)
class Label:
    ambiguous: bool
    ambiguity: str = ""
    reason: str = ""
    clear: str = ""
    answer: str = ""


@dataclass(frozen=True, slots=True)
class Screener:
    teacher: Model
    task: Task
    drafting: Prompt | None = None
    """The prompt under which it answers the rows that have no answer, if it is to."""

    def labels(self, rows: Sequence[Sample]) -> list[Label | Failure]:
        return run(gather(map(self._label, rows)))

    async def _label(self, row: Sample) -> Label | Failure:
        """The teacher sees the images, the instruction and the earlier turns, and none of the row's labels."""
        info = self.teacher.info()
        question = row.question if info.abilities.images else row.question.without_images()
        try:
            label = await (self._in_steps if info.small and info.abilities.continuations else self._at_once)(question)
            if self.drafting and row.target is None:
                request = self.drafting.request(question, label.clear or None)
                return replace(label, answer=(await Dialogue(self.teacher).text("answer", request)).rstrip("."))
        except CallFailed as error:
            return error.failure
        return label

    async def _at_once(self, question: Question) -> Label:
        quoted = json.dumps(question.instruction, ensure_ascii=False)
        text = fill(prompt("screen"), instruction=quoted, noun=self.task.noun)
        if earlier := [{turn.role: turn.text} for turn in question.history if turn.is_spoken]:
            text = f"The conversation so far: {json.dumps(earlier, ensure_ascii=False)}\n\n{text}"
        before = dict.fromkeys(one for turn in question.history for one in turn.images if one not in question.images)
        turns = (Turn("user", text, (*before, *question.images)),)
        for attempt in range(_ATTEMPTS):
            reply = await call(self.teacher, Request(turns, 200 + len(quoted) // 2, 0.7 * attempt, attempt))
            if label := read_label(reply.text):
                return label
        raise CallFailed(Failure("malformed", f"the teacher's reply is no label: {reply.text[:200]!r}"))

    async def _in_steps(self, question: Question) -> Label:
        """For a teacher that cannot fill in a form, or say reliably what is vague.

        After examples of which some are clear already, it changes a vague instruction and repeats a clear one.
        """
        shown = [Example(instruction=vague, clear=clear) for vague, clear in self.task.examples]
        for number, example in enumerate(shown[::2]):
            shown.insert((3 * number + 5) % len(shown), Example(instruction=example.clear, clear=example.clear))
        dialogue, noun = Dialogue(self.teacher), self.task.noun
        base = Prompt(template=self.task.frames[0], noun=noun)
        request = FewShotRewriter(examples=tuple(shown)).request(Question(question.instruction, ()), base)
        if words(await dialogue.text("repeat", request)) == words(question.instruction):
            return Label(False)
        turns = []
        for text, kind in [*_TYPED, (question.instruction, "")]:
            turns += [Turn("user", fill(prompt("screen_type"), instruction=text)), Turn("assistant", kind)]
        scores = (await dialogue.ask("type", Request(tuple(turns[:-1]), continuations=TYPES))).scores
        opening = f"The {noun} does not say"
        turn = Turn("user", fill(prompt("screen_reason"), instruction=question.instruction, noun=noun))
        reason = await dialogue.text("reason", Request((turn,), 24, stop=(".", "\n"), start=opening))
        rewriter = FewShotRewriter(examples=starter(self.task))
        clear = await dialogue.text("rewrite", rewriter.request(question, base))
        return Label(True, TYPES[scores.index(max(scores))], reason and f"{opening}{reason}.", clear)


def read_label(reply: str) -> Label | None:
    """From the first JSON object in the reply that says whether the row is ambiguous."""
    for start in (found.start() for found in re.finditer(r"\{", reply)):
        try:
            fields = json.JSONDecoder().raw_decode(reply, start)[0]
        except (ValueError, RecursionError):
            continue
        said = str(fields.get("ambiguous")).lower()
        if (ambiguous := {"true": True, "false": False}.get(said, affirmed(said))) is not None:
            kind, reason, clear = (str(fields.get(key) or "").strip() for key in ("type", "reason", "clear"))
            kind = kind.lower() if kind.lower() in TYPES else "other"
            return Label(True, kind, reason, clear) if ambiguous else Label(False, reason=reason)
    return None


def agreement(pairs: Sequence[tuple[Sample, Label]]) -> dict[str, Any]:
    """With the labels that the rows came with."""
    given, found = [row.ambiguous for row, _ in pairs], [label.ambiguous for _, label in pairs]
    both, agreed = sum(row.ambiguous and label.ambiguous for row, label in pairs), agreement_of(given, found)
    types = [row.ambiguity == label.ambiguity for row, label in pairs if row.ambiguity and label.ambiguous]
    shares = {"precision": (both, sum(found)), "recall": (both, sum(given)), "type": (sum(types), len(types))}
    figures = {name: part / whole if whole else None for name, (part, whole) in shares.items()}
    return {"ambiguous": agreed["agreement"], "kappa": agreed["kappa"], **figures}
