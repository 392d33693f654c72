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
"""The most calls that one row takes: four for a label in steps, and one for a drafted answer."""
_ATTEMPTS = 2
_RETRY_TEMPERATURE = 0.7
"""The first attempt is greedy, so a second one must sample to differ."""
_FORM_TOKENS = 200
"""The room for the form, beyond that for the instruction in clear words."""
_REASON_TOKENS = 24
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
            if info.small and info.abilities.continuations:
                label = await self._in_steps(question)
            else:
                label = await self._at_once(question)
            if self.drafting and row.target is None:
                request = self.drafting.request(question, label.clear or None)
                answer = await Dialogue(self.teacher).text("answer", request)
                return replace(label, answer=answer.rstrip("."))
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
            request = Request(turns, _FORM_TOKENS + len(quoted) // 2, _RETRY_TEMPERATURE * attempt, attempt)
            reply = await call(self.teacher, request)
            if label := read_label(reply.text):
                return label
        raise CallFailed(Failure("malformed", f"the teacher's reply is no label: {reply.text[:200]!r}"))

    async def _in_steps(self, question: Question) -> Label:
        """Asks a teacher that cannot fill in a form, or say reliably what is vague, for one thing at a time."""
        dialogue = Dialogue(self.teacher)
        base = Prompt(template=self.task.frames[0], noun=self.task.noun)
        if await self._is_clear(question.instruction, base, dialogue):
            return Label(False)
        kind = await self._type_of(question.instruction, dialogue)
        reason = await self._reason(question.instruction, dialogue)
        rewriter = FewShotRewriter(examples=starter(self.task))
        clear = await dialogue.text("rewrite", rewriter.request(question, base))
        return Label(True, kind, reason, clear)

    async def _is_clear(self, instruction: str, base: Prompt, dialogue: Dialogue) -> bool:
        """After examples of which some are clear already, it changes a vague instruction and repeats a clear one."""
        shown = list(starter(self.task))
        for number, example in enumerate(shown[::2]):
            place = (3 * number + 5) % len(shown)  # scattered, so that the order gives nothing away
            shown.insert(place, Example(instruction=example.clear, clear=example.clear))
        request = FewShotRewriter(examples=tuple(shown)).request(Question(instruction, ()), base)
        return words(await dialogue.text("repeat", request)) == words(instruction)

    async def _type_of(self, instruction: str, dialogue: Dialogue) -> str:
        turns = []
        for example, kind in _TYPED:
            turns += [Turn("user", fill(prompt("screen_type"), instruction=example)), Turn("assistant", kind)]
        turns.append(Turn("user", fill(prompt("screen_type"), instruction=instruction)))
        reply = await dialogue.ask("type", Request(tuple(turns), continuations=TYPES))
        return TYPES[reply.scores.index(max(reply.scores))]

    async def _reason(self, instruction: str, dialogue: Dialogue) -> str:
        opening = f"The {self.task.noun} does not say"
        turn = Turn("user", fill(prompt("screen_reason"), instruction=instruction, noun=self.task.noun))
        rest = await dialogue.text("reason", Request((turn,), _REASON_TOKENS, stop=(".", "\n"), start=opening))
        return f"{opening}{rest}." if rest else ""


def read_label(reply: str) -> Label | None:
    """Reads the first JSON object in the reply that says whether the row is ambiguous."""
    for brace in re.finditer(r"\{", reply):
        try:
            fields = json.JSONDecoder().raw_decode(reply, brace.start())[0]
        except (ValueError, RecursionError):
            continue
        if label := _label_in(fields):
            return label
    return None


def _label_in(fields: dict[str, Any]) -> Label | None:
    def text(key: str) -> str:
        return str(fields.get(key) or "").strip()

    said = str(fields.get("ambiguous")).lower()
    ambiguous = {"true": True, "false": False}.get(said, affirmed(said))
    if ambiguous is None:
        return None
    if not ambiguous:
        return Label(False, reason=text("reason"))
    kind = text("type").lower()
    return Label(True, kind if kind in TYPES else "other", text("reason"), text("clear"))


def agreement(pairs: Sequence[tuple[Sample, Label]]) -> dict[str, Any]:
    """Measures how well the teacher's labels agree with those that the rows came with."""
    given = [row.ambiguous for row, _ in pairs]
    found = [label.ambiguous for _, label in pairs]
    agreed = agreement_of(given, found)
    both = sum(row.ambiguous and label.ambiguous for row, label in pairs)
    same_type = [row.ambiguity == label.ambiguity for row, label in pairs if row.ambiguity and label.ambiguous]
    return {
        "ambiguous": agreed["agreement"],
        "kappa": agreed["kappa"],
        "precision": _share(both, sum(found)),
        "recall": _share(both, sum(given)),
        "type": _share(sum(same_type), len(same_type)),
    }


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
