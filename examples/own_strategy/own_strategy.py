"""A strategy and a part of your own, which compete with what is learned and can be frozen.

visual-o1 optimize --config-dir examples/own_strategy strategies=[look_first] data.path=rows.csv
visual-o1 ask --config-dir examples/own_strategy --import own_strategy experience=latest image=photo.jpg ...

visual_o1.optimize(rows, student=model, strategies=[LookFirst, with_glossary])
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from evaluate.data.sample import Sample
from evaluate.models import Request
from evaluate.tasks.protocol import Question
from optimize.strategies.composed import Composed
from optimize.strategies.direct import Plain, Prompt
from optimize.strategies.parts.protocol import Attempt, Rewriter
from optimize.strategies.protocol import Dialogue


class LookFirst(Plain):
    """Asks what the photo shows, and answers with that in view."""

    first: str = "Name the main thing in this photo."

    @property
    def max_calls(self) -> int:
        return 2

    async def answer(self, question: Question, dialogue: Dialogue) -> str:
        subject = await dialogue.text("look", Request(self.prompt.chat(question, self.first), max_tokens=24))
        informed = replace(question, before=f"The photo shows: {subject}\n{question.before}")
        return await dialogue.text("answer", self.prompt.request(informed))


class Glossary(Rewriter):
    """Remembers the clear wording of each instruction that it has met. It takes no call."""

    wordings: dict[str, str] = {}  # noqa: RUF012, since pydantic copies it

    def most_calls(self, wordings: int) -> int:
        return 0

    @property
    def quoted(self) -> Sequence[tuple[str, str]]:
        return list(self.wordings.items())

    def fit(self, rows: Sequence[Sample]) -> Self:
        return self.model_copy(update={"wordings": {row.instruction.lower(): row.clear for row in rows if row.clear}})

    async def rewrite(self, attempt: Attempt) -> str:
        return self.wordings.get(attempt.question.instruction.lower(), "")


with_glossary = Composed(prompt=Prompt(template="{instruction}"), parts=(Glossary(),))
