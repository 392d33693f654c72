"""The VQA task."""

import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import field_validator

from evaluate.data.rows import text_of
from evaluate.data.sample import Sample
from evaluate.data.tables import Columns, Table, read_text
from evaluate.tasks.protocol import Helpers, Measure, Task
from evaluate.tasks.vqa import builtin, readers
from evaluate.tasks.vqa.judge import DEFAULT_RUBRIC, judged
from evaluate.tasks.vqa.metrics import accuracy, bleu1, is_refusal, normalise, token_f1

_METRICS = {"accuracy": accuracy, "bleu1": bleu1, "token_f1": token_f1}
_USUAL = "{instruction}\nAnswer the question using a single word or phrase."
_MAY_REFUSE = "When the provided information is insufficient, respond with 'Unanswerable'."
_SHORT = (
    "Question: {instruction?} Short answer:",
    "{instruction?}\nGive a very brief answer.",
    "Q: {instruction?}\nA (one or two words):",
)
_SENTENCE = ("{instruction?}\nAnswer in one sentence.", "Question: {instruction?} Answer:", "{instruction}")


class Vqa(Task):
    name: ClassVar[str] = "vqa"
    target_columns: ClassVar[tuple[str, ...]] = ("answers", "answer")
    answers_in_text: ClassVar[bool] = True
    examples: ClassVar[tuple[tuple[str, str], ...]] = (
        ("the far one, what shade", "What color is the farther car?"),
        ("umbrella with him", "Is the man holding an umbrella?"),
        ("windows, tally", "How many windows are on the house?"),
        ("what's that contraption by the door", "What is the machine next to the door?"),
        ("this place open, you figure", "Is this store open?"),
        ("and the keys", "Where are the keys?"),
        ("the fancy one's make", "What brand is the watch?"),
        ("how many pups we looking at", "How many dogs are there?"),
        ("chilly out", "Is the weather cold?"),
        ("in her hand", "What is the woman holding?"),
    )

    metric: Literal["accuracy", "bleu1", "token_f1", "judge"] = "accuracy"
    unanswerable: bool = False
    """Whether the frames allow the student to refuse, as the prompt behind published VizWiz scores does."""
    rubric: str = DEFAULT_RUBRIC
    """Given as a file, and held as its text."""

    @field_validator("rubric", mode="before")
    @classmethod
    def _read_rubric(cls, file: str | Path | None) -> str:
        return read_text(Path(file)).strip() if file else DEFAULT_RUBRIC

    @property
    def needs_judge(self) -> bool:
        return self.metric == "judge"

    @property
    def frames(self) -> tuple[str, ...]:
        others = _SHORT if self.metric == "accuracy" else (_SHORT[0], *_SENTENCE)
        if self.unanswerable:
            return _USUAL.replace("\n", f"\n{_MAY_REFUSE}\n"), *(f"{_MAY_REFUSE}\n{frame}" for frame in others)
        return _USUAL, *others

    @property
    def max_tokens(self) -> int:
        return 24 if self.metric == "accuracy" else 128

    def fingerprint(self) -> str:
        return self.rubric

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        return builtin.write(folder, seed, rows)

    def read(self, path: Path, columns: Columns) -> Table:
        return readers.read(path, columns)

    def read_target(self, fields: dict[str, Any]) -> tuple[str, ...] | None:
        return readers.read_answers(fields)

    def write_target(self, target: tuple[str, ...]) -> dict[str, Any]:
        return {"answers": list(target)}

    def reference(self, sample: Sample) -> str:
        return str(statistics.mode(sample.target))

    def read_prediction(self, value: Any) -> str:
        return text_of(value, "prediction")

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        words = statistics.median(min(len(answer.split()) for answer in sample.target) for sample in samples)
        if self.metric != "accuracy" or words < 4:
            return []
        return [
            f"The references are sentences ({words:g} words at the median), and accuracy needs an exact match. "
            "Use metric=token_f1 or metric=judge."
        ]

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        measures = {name: Measure(metric(prediction, sample.target)) for name, metric in _METRICS.items()}
        if self.needs_judge:
            question = sample.clear or sample.instruction
            measures["judge"] = Measure(
                await judged(helpers["judge"], self.rubric, question, prediction, sample.target)
            )
        refused = is_refusal(prediction)
        if is_refusal(statistics.mode(map(normalise, sample.target))):
            return measures | {"answers_unanswerable": Measure(float(bool(prediction) and not refused))}
        return measures | {"refuses_answerable": Measure(float(refused))}

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """The constant answer is chosen on the very rows that it is scored on, so it is the hardest to beat."""
        metric = _METRICS.get(self.metric, token_f1)
        counts = Counter(answer for sample in samples for answer in sorted({one.lower() for one in sample.target}))
        common = [answer for answer, _ in counts.most_common(10)]
        best = max(common, key=lambda answer: sum(metric(answer, sample.target) for sample in samples[:5000]))
        return {"constant": [best] * len(samples)}

    def submission(self, samples: Sequence[Sample], predictions: Sequence[Any]) -> list[dict[str, Any]] | None:
        """VizWiz's file where the ids are the photos' names, and else VQAv2's."""
        if samples[0].target is not None:
            return None
        vizwiz = all(sample.id == Path(sample.images[0].name).name for sample in samples)
        ids = [int(s.id) if s.id.isdecimal() and str(int(s.id)) == s.id else s.id for s in samples]
        return [
            {"image" if vizwiz else "question_id": name, "answer": (answer or "").lower().rstrip(".")}
            for name, answer in zip(ids, predictions, strict=True)
        ]
