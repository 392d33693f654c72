"""Asks for a rewrite after worked examples."""

import functools
from collections.abc import Sequence

from pydantic import Field

from evaluate.errors import UserError
from evaluate.messages import Question
from evaluate.models.protocol import Request, Turn
from evaluate.words import spaced_words, words
from optimize.prompts import fill, prompt
from optimize.strategies.parts.protocol import Attempt, Rewriter
from optimize.strategies.protocol import DISAMBIGUATOR, SECOND_MODEL, Frozen, Prompt


class Example(Frozen):
    instruction: str
    clear: str
    earlier: str = ""
    """The turns that a follow-up came after."""


def is_follow_up(history: Sequence[Turn]) -> bool:
    """A system text alone is no earlier exchange."""
    return any(turn.is_spoken for turn in history)


def quoted_turns(history: Sequence[Turn]) -> str:
    """Quotes the turns as text inside one turn, where they cannot be taken for more examples."""
    return "".join(f"Earlier, the {turn.role}: {turn.text}\n" for turn in history if turn.is_spoken)


class FewShotRewriter(Rewriter):
    """The examples are real chat turns, since a small model copies those that stand inside one message."""

    experience: str = ""
    """The teacher's advice, which opens the first turn."""
    template: str = prompt("rewrite")
    examples: tuple[Example, ...] = ()
    nearest: int | None = Field(None, ge=1)
    """How many of the examples to pick for each request, by similarity. By default all are shown."""
    max_tokens: int = Field(20, ge=1)
    """Room for a rewrite, beyond the length of the instruction."""
    by_character: bool = False
    """Whether the text has no spaces between its words, so that each character may be a token or more."""
    follow_ups_by_text: bool = False
    """Whether a follow-up is rewritten without the image, and after examples of its own kind.

    What it leaves out is in the earlier turns. A student that sees the image tends to ask about something else in it.
    """

    @property
    def quoted(self) -> Sequence[tuple[str, str]]:
        return [(example.instruction, example.clear) for example in self.examples]

    async def rewrite(self, attempt: Attempt) -> str:
        return await attempt.dialogue.text("rewrite", self.request(attempt.question, attempt.prompt), DISAMBIGUATOR)

    def request(self, question: Question, base: Prompt) -> Request:
        if self.follow_ups_by_text and is_follow_up(question.history):
            question = question.without_images()
        turns = []
        for example in self._shown(question):
            asked = fill(self.template, instruction=example.instruction, noun=base.noun)
            turns += [Turn("user", example.earlier + asked), Turn("assistant", example.clear)]
        asked = question.with_view(fill(self.template, instruction=question.instruction, noun=base.noun))
        turns.append(Turn("user", quoted_turns(question.history) + asked))
        turns[0] = Turn("user", f"{self.experience}\n{turns[0].text}".lstrip())
        # What more requests share goes first, to be computed once: fixed examples, or else the image.
        with_image = 0 if self.nearest else -1
        turns[with_image] = Turn("user", blocks=(*question.image_blocks, *turns[with_image].blocks))
        system = [turn for turn in (*question.history, *question.last_turns) if turn.role == "system"]
        length = 2 * len(question.instruction) if self.by_character else len(question.instruction) // 4
        return Request(base.turns(*system, *turns), self.max_tokens + length, stop=("\n",))

    def _shown(self, question: Question) -> list[Example]:
        if not self.nearest:
            alike = [one for one in self.examples if bool(one.earlier) == is_follow_up(question.history)]
            return alike if self.follow_ups_by_text and alike else list(self.examples)
        near = functools.partial(similarity, question.instruction, by_character=self.by_character)
        ranked = sorted(self.examples, key=lambda example: near(example.instruction))
        if self.follow_ups_by_text:
            ranked.sort(key=lambda example: bool(example.earlier) == is_follow_up(question.history))
        return ranked[-self.nearest :]

    def describe(self, prompt: Prompt, whole: bool) -> str:
        lines = [self.experience, fill(self.template, noun=prompt.noun)]
        if self.follow_ups_by_text:
            lines.append("A follow-up is rewritten from the earlier turns, without the image.")
        if self.nearest:
            lines.append(f"Each request is shown the {self.nearest} most like it, of {len(self.examples)} such as:")
        elif self.examples:
            lines.append("Examples, as earlier chat turns:")
        shown = self.examples if whole else self.examples[: self.nearest]
        lines += [f"  {example.instruction} -> {example.clear}" for example in shown]
        if shown != self.examples:
            lines.append("  ...")
        return "\n".join(lines).strip()


class SecondModelRewriter(FewShotRewriter):
    """Another model rewrites, which the experience names as `disambiguator`. The student never stands in for it."""

    with_image: bool = False

    async def rewrite(self, attempt: Attempt) -> str:
        if SECOND_MODEL not in attempt.dialogue.helpers:
            raise UserError("The experience has a second model rewrite. Name that model, as disambiguator.")
        question = attempt.question if self.with_image else attempt.question.without_images()
        return await attempt.dialogue.text("rewrite", self.request(question, attempt.prompt), SECOND_MODEL)

    def describe(self, prompt: Prompt, whole: bool) -> str:
        shown = "with" if self.with_image else "without"
        return f"By the disambiguator, {shown} the image:\n{super().describe(prompt, whole)}"


def similarity(first: str, second: str, by_character: bool) -> float:
    ours = _trigrams(first, by_character)
    theirs = _trigrams(second, by_character)
    return len(ours & theirs) / max(1, len(ours | theirs))


@functools.lru_cache(maxsize=4096)
def _trigrams(text: str, by_character: bool) -> frozenset[str]:
    padded = f" {' '.join(words(text) if by_character else spaced_words(text))} "
    return frozenset(padded[at : at + 3] for at in range(len(padded) - 2))
