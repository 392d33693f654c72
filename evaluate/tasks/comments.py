"""Scores replies by what people said of earlier ones, where there are no references."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from evaluate.data.comments import RATED_GOOD, comment_of, logged_reply_of, with_ratings
from evaluate.data.dataset import Dataset
from evaluate.data.sample import Sample, assign_splits
from evaluate.files import digest
from evaluate.models.lockstep import CallFailed, gather, run
from evaluate.models.protocol import Model, Turn
from evaluate.statistics import agreement_of
from evaluate.tasks.choices import holds
from evaluate.tasks.protocol import Helpers, Measure, Style, Task
from evaluate.tasks.rescoring import Rescored
from evaluate.tasks.vqa import Vqa
from evaluate.tasks.vqa.judging import DEFAULT_RUBRIC, judged

_MEETS_THE_COMMENT = "Does the new reply do what the comment asks for, and does it still answer the request?"
_IS_AS_GOOD = "Does the new reply say the same as the good one, and would it serve the user as well?"
_MOST_CHECKED = 100
"""The judge is checked on so many good replies, and as many bad ones."""


def by_comments(task: Task, data: Dataset, seed: int) -> tuple[Task, Dataset]:
    """Returns a task in which a judge scores the comments, and its data, if more rows have one than have a reference.

    The commented rows are then the ones to improve, and those that were rated good are the general rows. In any other
    case the task and the data are returned as they are.
    """
    rows = data.samples
    with_references = sum(row.target is not None for row in rows)
    with_comments = sum(bool(comment_of(row)) for row in rows)
    if not isinstance(task, Vqa) or with_comments <= with_references:
        return task, data
    rows = [replace(row, ambiguous=row.ambiguous or bool(comment_of(row))) for row in with_ratings(rows, data.file)]
    is_dealt = len(rows) == len(data.as_read) and not any(row.split for row in data.as_read.values())
    if is_dealt:  # again, so that each split gets its share of the comments
        rows = assign_splits([replace(row, split="") for row in rows], seed)
    with_judge = task.model_copy(update={"metric": "judge"})
    return cast(Task, ByComments(with_judge)), replace(data, samples=rows)


@dataclass(frozen=True)
class ByComments(Rescored):
    """A reply is right if it does what its row's comment asks, or is as good as the one that was rated good."""

    def can_score(self, sample: Sample) -> bool:
        return sample.target is not None or bool(comment_of(sample) or sample.extra.get(RATED_GOOD))

    def fitted(self, samples: Sequence[Sample]) -> Self:
        return replace(self, task=self.task.fitted(samples))

    def style(self, samples: Sequence[Sample], has_system: bool) -> Style:
        """The few references say nothing of how the application's replies are worded."""
        return self.task.style([replace(sample, target=None) for sample in samples], has_system)

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        return {}

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        if sample.target is not None:
            return await self.task.measure(sample, prediction, helpers)
        earlier = logged_reply_of(sample)
        if not prediction.strip():
            is_fine = False
        elif comment := comment_of(sample):
            facts = {"An earlier reply": earlier, "The user's comment on it": comment}
            is_fine = await _finds(helpers["judge"], sample, facts, prediction, _MEETS_THE_COMMENT)
        elif prediction.strip() == earlier.strip():
            is_fine = True
        else:
            facts = {"A reply that was rated good": earlier}
            is_fine = await _finds(helpers["judge"], sample, facts, prediction, _IS_AS_GOOD)
        return {"judge": Measure(float(is_fine))}


async def _finds(judge: Model, row: Sample, facts: dict[str, str], reply: str, question: str) -> bool:
    """The texts are quoted, so that neither a reply nor a comment can pose as a part of the prompt."""
    earlier = [{turn.role: turn.text} for turn in row.history if turn.is_spoken]
    texts = {"Earlier turns": earlier, "Request": row.instruction, **facts, "New reply": reply}
    lines = [f"{label}: {json.dumps(text, ensure_ascii=False)}" for label, text in texts.items() if text]
    images = row.images if judge.info().abilities.images else ()
    return await holds(judge, Turn("user", "\n".join([*lines, "", f"{question} Reply yes or no."]), images))


def agreement_with_ratings(judge: Model, rows: Sequence[Sample]) -> dict[str, Any]:
    """Measures how often the judge, which sees no rating, finds a logged reply good just where its user did."""
    rows = sorted(rows, key=lambda row: digest(row.id))
    good = [row for row in rows if row.extra.get(RATED_GOOD)]
    bad = [row for row in rows if logged_reply_of(row) and (row.extra.get(RATED_GOOD) is False or comment_of(row))]
    checked = good[:_MOST_CHECKED] + bad[:_MOST_CHECKED]

    async def finds_it_good(row: Sample) -> bool | None:
        reply = logged_reply_of(row)
        try:
            if comment := comment_of(row):
                return await _finds(judge, row, {"The user's comment": comment}, reply, _MEETS_THE_COMMENT)
            return bool(await judged(judge, DEFAULT_RUBRIC, replace(row, target=None), reply))
        except CallFailed:  # which is counted below
            return None

    findings = run(gather(map(finds_it_good, checked)))
    rated = [bool(row.extra.get(RATED_GOOD)) for row, found in zip(checked, findings, strict=True) if found is not None]
    found = [one for one in findings if one is not None]
    figures = agreement_of(rated, found) if rated else {"agreement": None, "kappa": None}
    return {"rows": len(rated), "good": sum(rated), "failed": findings.count(None), **figures}
