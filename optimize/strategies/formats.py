"""A strategy as experience.json holds it. Format 1 knows three by their `name`; format 2 holds any, by its class."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from optimize.strategies.classes import from_stored, stored
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Direct, Plain
from optimize.strategies.empirical import Empirical
from optimize.strategies.parts.confidence import ConfidenceGate
from optimize.strategies.parts.few_shot import FewShotRewriter
from optimize.strategies.parts.protocol import Part
from optimize.strategies.parts.vagueness import VaguenessGate
from optimize.strategies.parts.voting import Likelihood, Vote
from optimize.strategies.prompt import Frozen, Prompt

_CHOOSERS: dict[str, list[Part]] = {
    "rewrite": [],
    "majority": [Vote(by="majority")],
    "confidence": [Vote(by="confidence")],
    "likelihood": [Likelihood()],
}


class Guarded(Frozen):
    """Format 1's one arrangement of parts."""

    prompt: Prompt
    name: Literal["guarded"] = "guarded"
    rewriters: tuple[FewShotRewriter, ...] = Field(min_length=1)
    combine: Literal["rewrite", "majority", "confidence", "likelihood"]
    screen: VaguenessGate | None = None
    sure: float | None = Field(None, gt=0, le=1)

    def composed(self) -> Composed:
        gates = [self.screen, self.sure and ConfidenceGate(threshold=self.sure)]
        parts = (*filter(None, gates), *self.rewriters, *_CHOOSERS[self.combine])
        return Composed(prompt=self.prompt, parts=parts, keep_original=self.combine != "rewrite")


class ByClass(BaseModel, extra="allow"):
    """Format 2: the name of a class, and its fields. The `parts` of `Composed` are stored in the same way."""

    kind: str = Field(alias="class")
    module: str | None = None
    """Where a class of the user's own was defined."""
    prompt: Prompt


SCHEMA = Direct | Empirical | Guarded | ByClass
_FORMAT_1: dict[str, type[Direct | Empirical | Guarded]] = {
    "direct": Direct,
    "empirical": Empirical,
    "guarded": Guarded,
}


def read_strategy(content: dict[str, Any]) -> Plain:
    if "class" in content:
        return from_stored(content, Plain)
    strategy = _FORMAT_1.get(str(content.get("name")), Guarded).model_validate(content)
    return strategy.composed() if isinstance(strategy, Guarded) else strategy


def write_strategy(strategy: Plain) -> dict[str, Any]:
    """In format 1 wherever that reads back as the same strategy."""
    if type(strategy) in (Direct, Empirical):
        return strategy.model_dump(mode="json")
    if type(strategy) is Composed:
        for combine in _CHOOSERS:
            content = _as_guarded(strategy, combine)
            try:
                if read_strategy(content) == strategy:
                    return content
            except ValidationError:  # it has parts, or settings of them, that format 1 does not know
                break
    return stored(strategy)


def _as_guarded(strategy: Composed, combine: str) -> dict[str, Any]:
    def fields(kind: type[Part]) -> list[dict[str, Any]]:
        newer: Any = {"by_character": True, "follow_ups_by_text": True, "examples": {"__all__": {"earlier"}}}
        return [part.model_dump(mode="json", exclude=newer) for part in strategy.parts_of(kind)]

    return {
        "prompt": strategy.prompt.model_dump(),
        "name": "guarded",
        "rewriters": fields(FewShotRewriter),
        "combine": combine,
        "screen": next(iter(fields(VaguenessGate)), None),
        "sure": next((gate["threshold"] for gate in fields(ConfidenceGate)), None),
    }
