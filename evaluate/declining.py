"""Whether a reply declines to answer, and what that is worth to the user."""

import re
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evaluate.replies import fields_of, json_object, with_answer

UNANSWERABLE = "Unanswerable"

_APOLOGY = r"(?:(?:i am |i'm )?(?:sorry|afraid)|unfortunately|i apologi[sz]e)[ ,.!]*(?:but )?"
_SOURCE = r"(?:based on|from|in) (?:the|this|that) (?:\w+ ){0,2}?(?:image|photo|picture)\b[^,.]{0,20}, "
_CANNOT = r"(?:can't|cannot|can not|couldn't|could not|(?:am |'m )?(?:unable|not able) to)"
_KNOW = (
    r"(?:really |quite |clearly |accurately |reliably )?(?:tell|say|determine|answer|identify|know|make out|be sure)"
)
_PICTURE = r"(?:the|this) (?:image|photo|picture)"
_WHOLE_ANSWERS = "unknown|unclear|unsure|not sure|no idea|not visible|not shown|undetermined|indeterminate"
_OPENINGS = (
    r"(?:(?:the |this |that )?(?:question|answer) is |it is |it's |this is )?unanswerable",
    rf"(?:(?:i ?)?{_CANNOT} {_KNOW}|i ?{_CANNOT} (?:see|read))(?! (?:any|an?|anyone|anything \w+(?<!clearly))\b)",
    r"(?:i )?(?:don't|do not) (?:know|have enough information)",
    r"(?:i am|i'm) (?:not sure|unsure|not certain)",
    rf"(?:it is |it's )?(?:not possible|impossible|hard|difficult) to {_KNOW}",
    r"(?:it is|it's) (?:unclear|not clear) (?:from|what|which|who|whether|if|how|where|why)",
    r"(?:it |this |that |the answer |(?:the|this) question )?(?:can't|cannot) be (?:determined|answered)",
    r"(?:there is |there's )?(?:not enough|insufficient) information",
    rf"{_PICTURE} (?:doesn't|does not) (?:give|provide|contain|show) (?:enough|sufficient)",
    rf"{_PICTURE} is too (?:blurry|blurred|dark|unclear) to",
)
_DECLINING = re.compile(
    rf"(?:{_APOLOGY})?(?:{_SOURCE})?(?:(?:{_WHOLE_ANSWERS})$|(?:{'|'.join(_OPENINGS)})\b(?P<rest>.*))"
)
_ANSWERS_ANYWAY = re.compile(r"\b(?:but|however|though|although|probably|likely|maybe|perhaps|looks like)\b")


def declines(answer: str) -> bool:
    """Whether a model says, in English, that it cannot answer. A hedge that goes on to a guess is an answer."""
    found = _DECLINING.match(_plain(answer))
    return found is not None and not _ANSWERS_ANYWAY.search(found["rest"] or "")


def _plain(text: str) -> str:
    return " ".join(text.casefold().replace("\u2019", "'").split()).strip("\"'*.! ")


class Abstention(BaseModel):
    """The user's terms. With neither a cost nor a limit, declining pays only where it is the right answer."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    reply: str = Field(UNANSWERABLE, pattern=r"\S")
    wrong_cost: float | None = Field(None, ge=0)
    """What a wrong answer loses, where a right one earns 1 and declining earns nothing."""
    max_error: float | None = Field(None, gt=0, lt=1)
    """The share of the given answers that may be wrong."""
    answer_field: str | None = Field(None, exclude_if=lambda name: name is None)
    """Where replies are JSON, the field that is the answer."""

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        if self.wrong_cost is not None and self.max_error is not None:
            raise ValueError("wrong_cost and max_error each set the threshold. Give one of them")
        return self

    @property
    def credit(self) -> float:
        """The score of declining, where a wrong answer scores 0 and a right one 1.

        It is also the chance of being right at which an answer is worth as much as none.
        """
        if self.max_error is not None:
            return 1 - self.max_error
        cost = self.wrong_cost or 0.0
        return cost / (1 + cost)

    def in_words(self) -> str:
        if self.max_error is not None:
            return f'"{self.reply}" often enough for an error under {100 * self.max_error:g}%'
        if self.wrong_cost:
            return f'"{self.reply}" where that pays, if a wrong answer costs {self.wrong_cost:g} times a right one'
        return f'"{self.reply}" where that is likelier to be right than the student\'s answer'

    def is_declining(self, answer: str) -> bool:
        """An answer declines by the user's reply, in a model's own words, or in JSON by a field that is null."""
        said = fields_of(answer).get(self.answer_field) if self.answer_field else answer
        if self.answer_field and said == "":
            return True
        return _plain(self.reply) in (_plain(answer), _plain(said or "")) or declines(said or "")

    def in_place_of(self, answer: str, field: str | None = None) -> str:
        """Returns the user's reply. In JSON it goes into the answer's field, unless it is a whole object itself."""
        return self.reply if json_object(self.reply) else with_answer(answer, field or self.answer_field, self.reply)
