"""The `abstain` keys, and the terms that follow from them."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, model_validator

from evaluate.declining import UNANSWERABLE, Abstention
from evaluate.errors import UserError
from evaluate.tasks.protocol import Task
from optimize.experience import Experience
from optimize.learning.abstaining import decliner_in
from pipelines.config.settings import Section

_EVEN_COST = 1.0


class AbstainSettings(Section):
    reply: str | None = Field(None, pattern=r"\S")
    wrong_cost: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_error: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        Abstention.require_one_goal(self.wrong_cost, self.max_error)
        return self

    @property
    def is_given(self) -> bool:
        return bool(self.model_dump(exclude_none=True))

    def terms(self, task: Task, experience: Experience | None) -> Abstention | None:
        """None where declining is off. What the keys leave open comes from the experience, if that declines."""
        terms, field = self._terms(task, experience), getattr(task, "answer_field", None)
        return terms and terms.model_copy(update={"answer_field": field})

    def _terms(self, task: Task, experience: Experience | None) -> Abstention | None:
        inherited = decliner_in(experience.strategy) if experience else None
        if not (self.is_given or inherited or getattr(task, "unanswerable", False)):
            return None
        reply = self.reply or (inherited.terms.reply if inherited else UNANSWERABLE)
        if self.wrong_cost is not None or self.max_error is not None:
            return Abstention(reply=reply, wrong_cost=self.wrong_cost, max_error=self.max_error)
        if inherited:
            return inherited.terms.model_copy(update={"reply": reply})
        if getattr(task, "unanswerable", False):
            return Abstention(reply=reply)
        return Abstention(reply=reply, wrong_cost=_EVEN_COST)


def terms_for_scoring(task: Task, experiences: Mapping[str, Experience]) -> Abstention | None:
    """Experiences that decline are scored on the terms that they learned under, and so is all that they are beside."""
    declining = {name: part.terms for name, one in experiences.items() if (part := decliner_in(one.strategy))}
    if len(set(declining.values())) > 1:
        each = "; ".join(f"{name} says {terms.in_words()}" for name, terms in declining.items())
        raise UserError(f"The experiences decline on different terms, so no one score suits them ({each}). Give one.")
    return next(iter(declining.values()), None) or AbstainSettings().terms(task, None)
