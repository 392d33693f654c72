"""Lessons: what this model has to be told about these users, and the ways to tell it."""

import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from evaluate.files import digest
from evaluate.words import around, has_phrase, without_edges, words
from optimize.prompts import fill, prompt
from optimize.strategies.parts.empirical import ExperienceRewriter, Synthesis
from optimize.strategies.parts.protocol import Attempt, Part
from optimize.strategies.protocol import Frozen, Prompt

Author = Literal["teacher", "correction", "user"]
Way = Literal["prompt", "matching", "rule", "call"]
WAYS: dict[Way, str] = {
    "prompt": "all in the prompt",
    "matching": "those that match in the prompt",
    "rule": "rewritten by rule",
    "call": "rewritten by a call",
}
"""In the order of preference between equal scores."""


class Counts(Frozen):
    """A lesson's evidence: rows on other photos than it was written from."""

    applied: int = 0
    fixed: int = 0
    broke: int = 0


class Lesson(Frozen):
    id: str = ""
    """By default it follows from `when`, so that a lesson keeps it when it is reworded or learned again."""
    text: str = Field(pattern=r"\S")
    when: tuple[str, ...] = ()
    """It applies to a request that has one of these words or phrases. Without any, it always applies."""
    wording: str = ""
    """What a matching request is rewritten to. `{rest}` stands for its other words, less the filler."""
    replacement: str = ""
    """What takes the place of the matching words alone."""
    shorthand_only: bool = False
    """Whether it leaves a plain request alone, in which its word has the usual sense."""
    source: Author = "user"
    evidence: Counts = Counts()

    @field_validator("when", mode="before")
    @classmethod
    def _as_list(cls, when: Any) -> Any:
        return [when] if isinstance(when, str) else when

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not all(map(words, self.when)):
            raise ValueError("each entry of when needs a word")
        if self.has_rule and not self.when:
            raise ValueError("a wording or a replacement needs when, the words that it is for")
        if not self.id:
            name = "-".join(words(self.when[0])) if self.when else f"always-{digest(words(self.text))[:6]}"
            object.__setattr__(self, "id", name)
        return self

    @property
    def has_rule(self) -> bool:
        return bool(self.wording or self.replacement)

    def phrase_in(self, instruction: str) -> str | None:
        return next((phrase for phrase in self.when if has_phrase(instruction, phrase)), None)


def rewritten(lesson: "Lesson", instruction: str, filler: Collection[str]) -> str | None:
    """None where the lesson has no rule, or the request lacks what its wording needs."""
    phrase = next((phrase for phrase in lesson.when if has_phrase(instruction, phrase)), None)
    if not (phrase and (lesson.wording or lesson.replacement)):
        return None
    if not lesson.wording:
        before, after = around(instruction, phrase)
        return before + _following(before, lesson.replacement) + after
    rest = rest_of(instruction, phrase, filler)
    if not rest and fill(lesson.wording, rest="") != lesson.wording:
        return None
    return fill(lesson.wording, rest=_following(lesson.wording.partition("{rest")[0], rest))


def matching(lessons: Sequence["Lesson"], instruction: str, plain: Sequence[str]) -> list["Lesson"]:
    """Those that apply to a request. One of the phrases in `plain` marks it as no shorthand."""
    found = [one for one in lessons if not one.when or any(has_phrase(instruction, phrase) for phrase in one.when)]
    return [one for one in found if not (one.shorthand_only and any(has_phrase(instruction, mark) for mark in plain))]


def by_rule(lessons: Sequence["Lesson"], instruction: str, filler: Collection[str]) -> tuple[str, list[Any], list[Any]]:
    """The new wording, the lessons that are left for the prompt, and all that were used."""
    told, used, reworded = [], [], False
    for lesson in sorted(lessons, key=lambda one: bool(one.wording)):
        if lesson.wording and reworded:  # its word is part of what the first one asks about
            continue
        used.append(lesson)
        if wording := rewritten(lesson, instruction, filler):
            instruction, reworded = wording, bool(lesson.wording)
        else:
            told.append(lesson)
    return instruction, told, used


def _following(before: str, text: str) -> str:
    """Without a first word that would stand twice, so that "the {rest}" takes both "lamp" and "the lamp"."""
    doubled = words(before)[-1:]
    return around(text, doubled[0])[1].lstrip() if doubled and words(text)[:-1][:1] == doubled else text


def rest_of(instruction: str, phrase: str, filler: Collection[str]) -> str:
    """What a request says besides the phrase. Filler goes only at the edges, so that "hat for dogs" stays whole."""
    opened = re.sub(r"^\w(?![A-Z])", lambda first: first[0].lower(), instruction.strip())
    return " ".join(filter(None, (without_edges(side, filler) for side in around(opened, phrase))))


def notes(lessons: Sequence["Lesson"]) -> str:
    """The lines that go before a template. A lesson's text never becomes a placeholder of it."""
    lines = [f"- {' '.join(lesson.text.split())}".replace("{instruction", "{ instruction") for lesson in lessons]
    return "\n".join(["Notes on how these users speak:", *lines, "", ""]) if lines else ""


class Lessons(Part):
    """It works before all other parts. They do not rewrite a request in which it has found a lesson's words."""

    title: ClassVar[str] = "lessons"

    lessons: tuple[Lesson, ...] = ()
    """Of several wordings that match a request, the first is used."""
    way: Way = "rule"
    """Under "rule", a lesson that has no rule for a request goes into its prompt."""
    filler: tuple[str, ...] = ()
    """Words that these users put around their shorthand, and that mean nothing."""
    plain: tuple[str, ...] = ()
    """Words and phrases that mark a plain request."""

    def most_calls(self, wordings: int) -> int:
        return int(self.way == "call")

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return "\n".join([f"Applied as: {WAYS[self.way]}.", *(lesson.text for lesson in self.lessons)])

    def matching(self, instruction: str) -> list[Lesson]:
        return matching(self.lessons, instruction, self.plain)

    def settles(self, instruction: str) -> bool:
        return any(lesson.when for lesson in self.matching(instruction))

    def pasted(self, base: Prompt) -> Prompt:
        """The one prompt that does what the way "prompt" does."""
        return base.changed(template=notes(self.lessons) + base.template)

    async def apply(self, attempt: Attempt) -> None:
        wording = instruction = attempt.question.instruction
        told = applied = self.matching(instruction)
        if self.way == "prompt":
            told = list(self.lessons)
        elif self.way == "rule":
            wording, told, applied = by_rule(applied, instruction, self.filler)
        elif self.way == "call" and self.settles(instruction):
            meanings, told = [one for one in applied if one.when], [one for one in applied if not one.when]
            wording = await self.rewriter(meanings).rewrite(attempt) or instruction
            attempt.answerer = Synthesis(always=False)
        attempt.notes, attempt.told = notes(told), [one.text for one in told if one in applied]
        attempt.prompt = attempt.in_frame(attempt.prompt.template)
        attempt.dialogue.lessons += [lesson.id for lesson in applied]
        if self.settles(instruction):
            attempt.settled = wording
        if self.way == "rule" and wording != instruction:
            attempt.dialogue.by_rule.append(wording)

    def rewriter(self, lessons: Sequence[Lesson]) -> ExperienceRewriter:
        """For the way "call"."""
        return ExperienceRewriter(experience=notes(lessons), template=prompt("lessons_rewrite"))
