"""What the teacher is told about one training row."""

import json
from dataclasses import dataclass, replace

from evaluate.data.comments import comment_of, logged_reply_of
from evaluate.data.images import Picture
from evaluate.data.sample import Sample
from evaluate.models.protocol import Turn
from evaluate.results import Outcome
from evaluate.tasks.protocol import Task


@dataclass(frozen=True, slots=True)
class Case:
    """What the student did with one training sample."""

    sample_id: str
    images: tuple[Picture, ...]
    instruction: str
    rewrite: str
    """Empty when the student was not asked for one."""
    answer: str | None = None
    reference: str = ""
    score: float = 0.0
    """The last three are shown to the teacher only where the answer was scored."""
    noun: str = "question"
    history: tuple[Turn, ...] = ()
    meant: str = ""
    """The request in plain words, from a label or from the user's correction."""
    comment: str = ""
    commented_reply: str = ""
    """What a person said of an earlier reply, and that reply."""

    @classmethod
    def of(cls, task: Task, row: Sample, outcome: Outcome) -> "Case":
        case = cls(
            sample_id=row.id,
            images=row.images,
            instruction=row.instruction,
            rewrite=outcome.rewrite,
            answer=task.in_words(row, outcome.prediction),
            reference=task.reference(row),
            score=outcome.score(task.metric) or 0,
            noun=task.noun,
            history=row.history,
            meant=row.clear,
        )
        if comment := comment_of(row):
            return replace(case, comment=comment, commented_reply=logged_reply_of(row))
        return case

    def report(self) -> str:
        """The case as lines of the teacher's prompt. Texts are quoted, so that none can pose as a part of it."""
        earlier = [(f"Earlier, the {turn.role}", turn.text) for turn in self.history if turn.is_spoken]
        facts = [
            *earlier,
            ("Original request", self.instruction),
            ("What the user meant", self.meant or None),
            ("Its rewrite", self.rewrite or None),
            ("Its answer", self.answer),
            ("Right answer", self.reference or None),
            ("An earlier reply", self.commented_reply or None),
            ("A user's comment on it", self.comment or None),
        ]
        lines = [f"{label}: {json.dumps(text, ensure_ascii=False)}" for label, text in facts if text is not None]
        if self.answer is not None:
            lines.append(f"Score: {self.score:.1f} of 1")
        return "\n".join(lines)
