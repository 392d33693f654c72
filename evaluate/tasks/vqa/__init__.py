"""Visual question answering."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from evaluate.data.cells import text_of
from evaluate.data.records import Columns, Table
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import read_text
from evaluate.kinds import kinds_of_request
from evaluate.replies import answer_in, fields_of, with_answer
from evaluate.tasks.choices import chosen, options_in
from evaluate.tasks.protocol import Helpers, LabelMeasure, Measure, Style, Task
from evaluate.tasks.vqa import builtin, metrics, readers
from evaluate.tasks.vqa.extraction import Extraction
from evaluate.tasks.vqa.judging import DEFAULT_RUBRIC, judged
from evaluate.tasks.vqa.quantities import members_of

_BY_EXACT_MATCH = ("accuracy", "macro_f1")
_USUAL = "{instruction}\nAnswer the question using a single word or phrase."
_MAY_REFUSE = "When the provided information is insufficient, respond with 'Unanswerable'."
_SHORT = (
    "Question: {instruction?} Short answer:",
    "{instruction?}\nGive a very brief answer.",
    "Q: {instruction?}\nA (one or two words):",
)
_SENTENCE = ("{instruction?}\nAnswer in one sentence.", "Question: {instruction?} Answer:", "{instruction}")
_OWN_STYLE = ("{instruction}", "Question: {instruction?} Answer:")
"""They say nothing of an answer's length or language."""
_SENTENCE_WORDS = 4
"""References with so many words at the median are taken for sentences."""
_MOST_REFERENCES_AGREE = 0.5
"""From this accuracy on, an answer counts as the reference's label."""
_CONSTANTS_TRIED = 10
_ROWS_TRIED_ON = 5000
"""The constant baseline is the best of the commonest answers on the first rows, which keeps it quick."""
_REPLY_TOKENS = {"sentence": 128, "unknown": 256, "most": 1024}


class Vqa(Task):
    name: ClassVar[str] = "vqa"
    target_columns: ClassVar[tuple[str, ...]] = ("answers", "answer")
    frozen_keys: ClassVar[frozenset[str]] = frozenset({"answer_field"})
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
    follow_up_examples: ClassVar[tuple[tuple[str, str, str, str], ...]] = (
        (
            "What color is the car on the left?",
            "The car on the left is blue.",
            "and the other one",
            "What color is the car on the right?",
        ),
        (
            "Is there a dog in the picture?",
            "Yes, there is a dog on the sofa.",
            "asleep?",
            "Is the dog on the sofa asleep?",
        ),
        ("what is on the shelf", "There are some jars on it.", "How many?", "How many jars are on the shelf?"),
        ("What is the woman wearing?", "She is wearing a long coat.", "what about the man", "What is the man wearing?"),
        ("Can you see a bridge?", "Yes, a bridge crosses the river.", "made of what", "What is the bridge made of?"),
        ("Is the door open?", "No, the door is closed.", "And the window?", "Is the window open?"),
        (
            "what is the boy doing",
            "He is climbing a tree.",
            "does he look scared of it",
            "Does the boy look scared of climbing the tree?",
        ),
        ("Are there any birds?", "Yes, there are two birds.", "where", "Where are the birds?"),
    )

    metric: Literal["accuracy", "macro_f1", "bleu1", "token_f1", "judge"] = "accuracy"
    unanswerable: bool = False
    """Whether the frames allow the student to refuse, as the prompt behind published VizWiz scores does."""
    answer_field: str | None = Field(None, min_length=1)
    """Where replies are JSON, the field that is the answer."""
    fields: tuple[str, ...] | None = Field(None, min_length=1)
    """The columns that hold an object's fields. Where the references are objects, the keys that count."""
    shorthand: bool = True
    """Whether the built-in set is in a made-up shorthand. Without, each vague row is vague in its own way."""
    rubric: str = DEFAULT_RUBRIC
    """Given as a file, and held as its text."""

    @field_validator("rubric", mode="before")
    @classmethod
    def _read_rubric(cls, file: str | Path | None) -> str:
        return read_text(Path(file)).strip() if file else DEFAULT_RUBRIC

    @property
    def builtin_test_groups(self) -> int:
        return 14 if self.shorthand else 20

    @property
    def needs_judge(self) -> bool:
        return self.metric == "judge"

    @property
    def needs_targets(self) -> bool:
        return not self.needs_judge

    @property
    def frames(self) -> tuple[str, ...]:
        others = _SHORT if self.metric in _BY_EXACT_MATCH else (_SHORT[0], *_SENTENCE)
        if self.unanswerable:
            return _USUAL.replace("\n", f"\n{_MAY_REFUSE}\n"), *(f"{_MAY_REFUSE}\n{frame}" for frame in others)
        return _USUAL, *others

    @property
    def max_tokens(self) -> int:
        return 24 if self.metric in _BY_EXACT_MATCH else 128

    def style(self, samples: Sequence[Sample], has_system: bool) -> Style:
        """No frame asks for one word under a system text, for sentence answers, or of a judge without references."""
        has_system = has_system or any(turn.role == "system" for sample in samples for turn in sample.history)
        references = [answer for sample in samples for answer in sample.target or ()]
        frames: tuple[str, ...]
        if has_system or self.answer_field or (self.needs_judge and not references):
            frames = _OWN_STYLE
            room = _REPLY_TOKENS["unknown"]
        elif _median_words(samples) >= _SENTENCE_WORDS:
            frames = (*_OWN_STYLE, _SENTENCE[0])
            room = _REPLY_TOKENS["sentence"]
        else:
            return Style(self.frames, self.max_tokens)
        if self.unanswerable:
            frames = tuple(f"{_MAY_REFUSE}\n{frame}" for frame in frames)
        longest = max((len(answer.encode()) // 2 for answer in references), default=0)  # twice its usual tokens
        return Style(frames, min(max(room, longest), _REPLY_TOKENS["most"]))

    def fingerprint(self) -> str:
        return self.rubric

    def builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        return builtin.write(folder, seed, rows, "shorthand" if self.shorthand else "follow-ups", self.unanswerable)

    def first_builtin(self, folder: Path, seed: int, rows: int | None) -> Path:
        return builtin.write(folder, seed, rows or 120, "vague")

    def read(self, path: Path, columns: Columns) -> Table:
        return readers.read(path, columns, self.fields or ())

    def fitted(self, samples: Sequence[Sample]) -> Task:
        """Rows whose references are objects are scored field by field."""
        with_object = [sample.id for sample in samples if isinstance(sample.target, dict)]
        with_text = [sample.id for sample in samples if isinstance(sample.target, tuple)]
        if not with_object:
            return self
        if with_text:
            raise UserError(
                f"The answer of row {with_object[0]} is an object, and that of row {with_text[0]} is text. Give every "
                "row an object, or keep the two sorts in two files."
            )
        if self.metric == "macro_f1":
            raise UserError("metric=macro_f1 is for one label a row, and these answers are objects. Leave it out.")
        return Extraction(metric=self.metric, fields=self.fields, rubric=self.rubric)

    def read_target(self, fields: dict[str, Any]) -> tuple[str, ...] | dict[str, Any] | None:
        """With `answer_field`, a reference in JSON stands for that one field, as a reply does."""
        content = readers.read_object(fields, self.fields)
        if content and self.answer_field and not self.fields:
            fields = {"answers": [json.dumps(content, ensure_ascii=False)]}
        elif content or self.fields:
            return content
        answers = readers.read_answers(fields)
        return answers and tuple(self.answer_in(answer) or answer for answer in answers)

    def can_read(self, prediction: Any) -> bool:
        return not self.answer_field or self.answer_field in fields_of(prediction)

    def answer_in(self, reply: str) -> str:
        return answer_in(reply, self.answer_field)

    def as_reply(self, answer: str) -> str:
        return with_answer("", self.answer_field, answer)

    def write_target(self, target: tuple[str, ...] | dict[str, Any]) -> dict[str, Any]:
        return {"answers": target if isinstance(target, dict) else list(target)}

    def reference(self, sample: Sample) -> str:
        usual = "" if sample.target is None else str(statistics.mode(sample.target))
        return members_of(usual) or usual

    def read_prediction(self, value: Any) -> str:
        return text_of(value, "prediction")

    def warnings(self, samples: Sequence[Sample]) -> list[str]:
        words = _median_words(samples)
        if self.metric not in _BY_EXACT_MATCH or words < _SENTENCE_WORDS:
            return []
        return [
            f"The references are sentences ({words:g} words at the median), and accuracy needs an exact match. "
            "Use metric=token_f1 or metric=judge."
        ]

    async def measure(self, sample: Sample, prediction: str, helpers: Helpers) -> dict[str, Measure]:
        answer = self.answer_in(prediction)
        measures: dict[str, Measure] = {}
        if sample.target is not None:
            measures |= self._against_references(sample, answer)
        if self.needs_judge:
            measures["judge"] = Measure(await judged(helpers["judge"], self.rubric, sample, answer))
        if sample.target is not None:
            measures |= _refusal_measure(answer, sample.target)
        return measures

    def _against_references(self, sample: Sample, answer: str) -> dict[str, Measure]:
        """Where the question lists options, accuracy asks whether the right one is picked, in whatever words."""
        measures = {name: Measure(metric(answer, sample.target)) for name, metric in metrics.BY_NAME.items()}
        options = options_in(sample.instruction)
        right_options = {_option(reference, options) for reference in sample.target} - {None}
        if right_options:
            picked = _option(answer, options)
            if picked is None:
                picked = chosen(answer, options)
            measures["accuracy"] = Measure(float(picked in right_options))
        if self.metric == "macro_f1":
            measures["macro_f1"] = _as_labels(self.reference(sample), answer, measures["accuracy"])
        return measures

    def baselines(self, samples: Sequence[Sample], helpers: Helpers) -> dict[str, list[Any]]:
        """Each kind of request gets its commonest answer.

        That is chosen on the very rows that it is scored on, so it is the hardest to beat.
        """
        labelled = [sample for sample in samples if sample.target is not None]
        if not labelled:
            return {}
        labels = {sample.id: metrics.label_of(self.reference(sample)) for sample in labelled}
        answers = dict.fromkeys((sample.id for sample in samples), "")
        for kind in kinds_of_request(labelled, labels):
            answers |= dict.fromkeys((row.id for row in kind.rows), self._best_constant(kind.rows))
        return {"constant": [self.as_reply(answers[sample.id]) for sample in samples]}

    def _best_constant(self, rows: Sequence[Sample]) -> str:
        metric = metrics.BY_NAME.get(self.metric, metrics.token_f1)
        if self.metric in _BY_EXACT_MATCH:
            metric = metrics.accuracy
        counts = Counter(answer for row in rows for answer in sorted({one.lower() for one in row.target}))
        common: list[str] = [answer for answer, _ in counts.most_common(_CONSTANTS_TRIED)]
        return max(common, key=lambda answer: sum(metric(answer, row.target) for row in rows[:_ROWS_TRIED_ON]))

    def submission(self, samples: Sequence[Sample], predictions: Sequence[Any]) -> list[dict[str, Any]] | None:
        """Rows without answers give VizWiz's file where the ids name the photos, and else VQAv2's.

        The answers are normalised, since the official script leaves them as they are when all ten references agree.
        """
        if any(sample.target is not None for sample in samples):
            return None
        answers = [metrics.submitted(self.answer_in(answer or "")) for answer in predictions]
        return [entry | {"answer": answer} for entry, answer in zip(_official_ids(samples), answers, strict=True)]


def _official_ids(samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Names each row as the official results file does."""
    if all(sample.id == Path(sample.images[0].name).name for sample in samples):
        return [{"image": sample.id} for sample in samples]
    ids = [sample.id for sample in samples]
    if all(re.fullmatch(r"VizWiz_[a-z]+_\d+(\.jpg)?", name) for name in ids):
        return [{"image": name.removesuffix(".jpg") + ".jpg"} for name in ids]
    return [{"question_id": int(name) if re.fullmatch("0|[1-9][0-9]*", name) else name} for name in ids]


def _refusal_measure(answer: str, references: Sequence[str]) -> dict[str, Measure]:
    """Counts the one mistake that the row allows: answering what has no answer, or refusing what has one."""
    refused = metrics.is_refusal(answer)
    is_unanswerable = metrics.is_refusal(statistics.mode(map(metrics.normalise, references)))
    if is_unanswerable:
        return {"answers_unanswerable": Measure(float(bool(answer) and not refused))}
    return {"refuses_answerable": Measure(float(refused))}


def _as_labels(reference: str, answer: str, accuracy: Measure) -> Measure:
    """An answer that accuracy accepts counts as the reference's label, however it is spelled."""
    wanted = metrics.label_of(reference)
    if accuracy.value >= _MOST_REFERENCES_AGREE:
        return LabelMeasure.of(wanted, wanted)
    given = metrics.label_of(answer)
    return LabelMeasure.of(wanted, "" if given == wanted else given)


def _option(answer: str, options: Sequence[str]) -> int | None:
    """Returns the index of the option whose letter, or else whose text, the answer is."""
    letters = ascii_uppercase[: len(options)]
    for names in (letters, options):
        for index, name in enumerate(names):
            if metrics.own_words(name) == metrics.own_words(answer):
                return index
    return None


def _median_words(samples: Sequence[Sample]) -> float:
    """Returns the length of a row's shortest reference, at the median of the rows that have any."""
    lengths = [min(map(metrics.word_count, sample.target)) for sample in samples if sample.target is not None]
    return statistics.median(lengths) if lengths else 0
