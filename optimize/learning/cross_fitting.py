"""Lets a candidate be scored on the very rows that its parts learned from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evaluate.data.sample import Sample
from evaluate.tasks.question import Question
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain
from optimize.strategies.parts.protocol import Part
from optimize.strategies.protocol import Dialogue


@dataclass(frozen=True, slots=True)
class Fitted:
    """A part, and for each group that it learned from, a version that has not seen that group."""

    whole: Part
    without: Mapping[str, Part]

    @classmethod
    def on(cls, part: Part, rows: Sequence[Sample]) -> "Fitted":
        return cls(*part.cross_fit(rows))

    def updated(self, **fields: object) -> "Fitted":
        """With these fields changed, in every version."""
        without = {group: part.model_copy(update=fields) for group, part in self.without.items()}
        return Fitted(self.whole.model_copy(update=fields), without)


class CrossFitted(Plain):
    """Answers each row as the strategy would, had it never seen that row's group."""

    strategy: Composed
    without: tuple[Mapping[str, Part], ...]
    """For each of its parts."""

    @classmethod
    def of(cls, outline: Composed, parts: Sequence[Fitted]) -> "CrossFitted":
        strategy = outline.model_copy(update={"parts": tuple(part.whole for part in parts)})
        without = tuple(part.without for part in parts)
        return cls.model_construct(prompt=strategy.prompt, strategy=strategy, without=without)

    @property
    def needs(self) -> frozenset[str]:
        return self.strategy.needs

    @property
    def max_calls(self) -> int:
        return self.strategy.max_calls

    async def clarify(self, question: Question, dialogue: Dialogue) -> str:
        return await self._for(dialogue.group).clarify(question, dialogue)

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        return await self._for(dialogue.group).answer(question, dialogue)

    def _for(self, group: str) -> Composed:
        parts = (without.get(group, part) for part, without in zip(self.strategy.parts, self.without, strict=True))
        return self.strategy.model_copy(update={"parts": tuple(parts)})
