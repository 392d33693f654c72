"""Asks the student to rewrite an instruction, after worked examples."""

import functools
from dataclasses import replace

from pydantic import Field

from evaluate.models.protocol import Request, Turn
from evaluate.tasks.protocol import Question
from optimize.prompts import fill, prompt
from optimize.strategies.direct import Frozen, Prompt
from optimize.words import words


class Example(Frozen):
    instruction: str
    clear: str


class Rewriter(Frozen):
    """The examples are real chat turns, since a small model copies those that stand inside one message."""

    experience: str = ""
    """The teacher's advice, which opens the first turn."""
    template: str = prompt("rewrite")
    examples: tuple[Example, ...] = ()
    nearest: int | None = Field(None, ge=1)
    """How many of the examples to pick for each request, by likeness. By default all are shown."""
    max_tokens: int = Field(20, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""

    def request(self, question: Question, base: Prompt) -> Request:
        turns = []
        for example in self._shown(question.instruction):
            turns += [
                Turn("user", fill(self.template, instruction=example.instruction, noun=base.noun)),
                Turn("assistant", example.clear),
            ]
        asked = fill(self.template, instruction=question.instruction, noun=base.noun)
        turns.append(Turn("user", question.with_view(asked)))
        turns[0] = replace(turns[0], text=f"{self.experience}\n{turns[0].text}".lstrip())
        # What more requests share goes first, to be computed once: fixed examples, or else the image.
        seeing = 0 if self.nearest else -1
        turns[seeing] = replace(turns[seeing], images=question.images)
        return Request(base.turns(*turns), self.max_tokens + len(question.instruction) // 4, stop=("\n",))

    def _shown(self, instruction: str) -> list[Example]:
        if not self.nearest:
            return list(self.examples)
        own = _trigrams(instruction)

        def likeness(example: Example) -> float:
            theirs = _trigrams(example.instruction)
            return len(own & theirs) / max(1, len(own | theirs))

        return sorted(self.examples, key=likeness)[-self.nearest :]

    def text(self, noun: str, whole: bool) -> str:
        """For a person."""
        lead = "Examples, as earlier chat turns:" if self.examples else ""
        if self.nearest:
            lead = f"As earlier chat turns, the {self.nearest} of {len(self.examples)} examples most like the request:"
        shown = self.examples[: None if whole else self.nearest]
        examples = [f"  {one.instruction} -> {one.clear}" for one in shown] + ["  ..."] * (shown != self.examples)
        return "\n".join([self.experience, fill(self.template, noun=noun), lead, *examples]).strip()


@functools.lru_cache(maxsize=4096)
def _trigrams(text: str) -> frozenset[str]:
    padded = f" {' '.join(words(text))} "
    return frozenset(padded[at : at + 3] for at in range(len(padded) - 2))
