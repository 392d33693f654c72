"""Lessons: what this model has to be told about these users, and the ways to tell it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from evaluate.files import digest
from evaluate.messages import Block
from evaluate.words import words
from optimize.prompts import prompt
from optimize.strategies.parts import rules
from optimize.strategies.parts.empirical import ExperienceRewriter, Synthesis
from optimize.strategies.parts.protocol import Attempt, Part
from optimize.strategies.parts.rules import notes
from optimize.strategies.protocol import Frozen, Prompt

Author = Literal["teacher", "correction", "feedback", "user", "references"]
Way = Literal["prompt", "matching", "rule", "call"]
WAYS: dict[Way, str] = {
    "prompt": "all in the prompt",
    "matching": "those that match in the prompt",
    "rule": "rewritten by rule",
    "call": "rewritten by a call",
}
"""In the order of preference between equal scores."""
USUAL_LONGEST_THING = 8
"""In words, for rules that do not record what they were tested on. "A lit fire in the fireplace" has six."""


def _since_format_4(default: Any) -> Any:
    """A field that is written only where it is set, so that a file which does without it keeps its format."""
    return Field(default, exclude_if=lambda value: value == default)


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
    labels: tuple[str, ...] = _since_format_4(())
    """The answers that these users give to such requests."""
    listed: bool = _since_format_4(True)
    """Whether the labels go into the prompt. If not, they serve only a map or a classifier."""
    requests: tuple[str, ...] = _since_format_4(())
    """If any are given, it applies to these very requests alone, whatever their case and punctuation."""
    openings: tuple[str, ...] = _since_format_4(())
    """If any are given, it applies only to a request that opens with one of these words."""
    longest: int = _since_format_4(0)
    """If it is above 0, the lesson applies only to a request of at most so many words."""
    review: Literal["", "pinned", "rejected"] = _since_format_4("")
    """Set by a person. A pinned lesson stays in later runs. A rejected one is never applied, nor learned again."""
    source: Author = "user"
    evidence: Counts = Counts()

    @field_validator("when", "requests", "openings", mode="before")
    @classmethod
    def _as_list(cls, when: Any) -> Any:
        return [when] if isinstance(when, str) else when

    @field_validator("review", mode="before")
    @classmethod
    def _as_typed(cls, review: Any) -> Any:
        return str(review or "").strip().lower()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not all(map(words, self.when)):
            raise ValueError("each entry of when needs a word")
        if self.has_rule and not self.when:
            raise ValueError("a wording or a replacement needs when, the words that it is for")
        if self.has_rule and self.labels:
            raise ValueError("labels and a wording or a replacement are two lessons. Write one for each")
        if not self.id:
            name = "-".join(words(self.when[0])) if self.when else f"always-{digest(words(self.text))[:6]}"
            object.__setattr__(self, "id", name)
        return self

    @property
    def has_rule(self) -> bool:
        return bool(self.wording or self.replacement)

    @property
    def is_from_a_log(self) -> bool:
        return self.source in ("correction", "feedback")

    @property
    def content_hash(self) -> str:
        """Of what it says and where it applies, which shows whether a person has edited it."""
        return digest(self.model_dump(exclude={"id", "review", "source", "evidence"}))[:8]

    @property
    def is_a_meaning(self) -> bool:
        """Whether it is about a word of the request, and not about the answers to a kind of request."""
        return bool(self.when) and not self.is_for_one_kind

    @property
    def is_for_one_kind(self) -> bool:
        """Whether it would mislead on other requests, so that it may not stand in every prompt."""
        return bool(self.labels or self.requests or self.openings or self.longest)

    def phrase_in(self, instruction: str) -> str | None:
        return rules.phrase_in(self, instruction)


@dataclass(frozen=True, slots=True)
class Reading:
    """What the lessons make of one request, before any call."""

    wording: str
    told: tuple[Lesson, ...]
    """Those that go into the prompt."""
    applied: tuple[Lesson, ...]

    @property
    def meanings(self) -> list[Lesson]:
        """Those that say what one of its words means."""
        return [lesson for lesson in self.applied if lesson.is_a_meaning]


class Lessons(Part):
    """It works before all other parts. They do not rewrite a request whose words or labels a lesson has explained."""

    title: ClassVar[str] = "lessons"

    lessons: tuple[Lesson, ...] = ()
    """Of several wordings that match a request, the first is used."""
    way: Way = "rule"
    """Under "rule", a lesson that has no rule for a request goes into its prompt."""
    filler: tuple[str, ...] = ()
    """Words that these users put around their shorthand, and that mean nothing."""
    plain: tuple[str, ...] = ()
    """Words and phrases that mark a plain request. Format 3 has these in the place of `forms`."""
    forms: tuple[str, ...] = _since_format_4(())
    """The shapes of the shorthand that the rules were tested on, such as "need WORD for the THING"."""
    longest_thing: int = _since_format_4(USUAL_LONGEST_THING)
    """The most words that a request in shorthand has besides the users' word and the filler."""
    before_photos: bool = _since_format_4(False)
    """Whether the notes open the user's turn, where a service can cache them. Otherwise they follow its photos."""

    def most_calls(self, wordings: int) -> int:
        return int(self.way == "call")

    def describe(self, prompt: Prompt, whole: bool) -> str:
        return "\n".join([f"Applied as: {WAYS[self.way]}.", *(lesson.text for lesson in self.lessons)])

    @property
    def has_pinned(self) -> bool:
        return any(lesson.review == "pinned" for lesson in self.lessons)

    def matching(self, instruction: str) -> list[Lesson]:
        return rules.matching(self, instruction)

    def read(self, instruction: str) -> Reading:
        if self.way == "rule":
            wording, told, used = rules.by_rule(self, instruction)
            return Reading(wording, tuple(told), tuple(used))
        applied = tuple(self.matching(instruction))
        if self.way == "prompt":
            return Reading(instruction, self.lessons, applied)
        if self.way == "call":
            return Reading(instruction, tuple(lesson for lesson in applied if not lesson.is_a_meaning), applied)
        return Reading(instruction, applied, applied)

    def settles(self, instruction: str) -> bool:
        return any(lesson.when or lesson.labels for lesson in self.matching(instruction))

    def pasted(self, base: Prompt) -> Prompt:
        """The one prompt that does what the way "prompt" does."""
        return base.changed(template=notes(self.lessons) + base.template)

    async def apply(self, attempt: Attempt) -> None:
        instruction = attempt.question.instruction
        reading = self.read(instruction)
        wording = reading.wording
        if wording != instruction:
            attempt.dialogue.by_rule.append(wording)
        if self.way == "call" and reading.meanings:
            wording = await self.rewriter(reading.meanings).rewrite(attempt) or instruction
            attempt.answerer = Synthesis(always=False)
        attempt.notes = notes(reading.told)
        if self.before_photos and attempt.notes:
            first, *others = attempt.question.turns(instruction)
            opened = replace(first, blocks=(Block(attempt.notes.strip()), *first.blocks))
            attempt.question = replace(attempt.question, last_turns=(opened, *others))
            attempt.notes = ""
        attempt.told = [lesson.text for lesson in reading.told if lesson in reading.applied]
        attempt.prompt = attempt.in_frame(attempt.prompt.template)
        attempt.labels = {lesson.id: lesson.labels for lesson in reading.applied if lesson.labels}
        attempt.dialogue.lessons += [lesson.id for lesson in reading.applied]
        if self.settles(instruction):
            attempt.settled = wording

    def rewriter(self, lessons: Sequence[Lesson]) -> ExperienceRewriter:
        """For the way "call"."""
        return ExperienceRewriter(experience=notes(lessons), template=prompt("lessons_rewrite"))
