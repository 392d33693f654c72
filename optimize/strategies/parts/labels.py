"""Two ways to get one of the users' labels out of a student that does not pick it from a list."""

import base64
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from evaluate.models.lockstep import CallFailed
from evaluate.models.protocol import Failure, Reply, Request
from evaluate.replies import answer_in, with_answer
from evaluate.results import Decision
from evaluate.words import words
from optimize.strategies.parts.protocol import Answerer, Attempt
from optimize.strategies.protocol import Prompt

Vector = NDArray[np.float64]
_STORED_AS = np.dtype("<f4")
_SHOWN_PAIRS = 12


class Labeller(Answerer):
    """It answers the requests that one lesson lists the labels for, in one call, and no other request."""

    lesson: str
    """That lesson's id."""


def said(answer: str) -> str:
    """An answer without its case and punctuation, as a map holds it."""
    return " ".join(words(answer))


class LabelMap(Labeller):
    """Gives the label that the student's words most often stood for. Words that it does not know stay as they are."""

    title: ClassVar[str] = "from the model's words to your labels"

    meanings: dict[str, str]
    """The label for each thing that the student says."""
    answer_field: str | None = None
    """Where replies are JSON, the field that is the answer."""

    def describe(self, prompt: Prompt, whole: bool) -> str:
        pairs = [f'"{words}" is {label}' for words, label in self.meanings.items() if words != said(label)]
        if not whole and len(pairs) > _SHOWN_PAIRS:
            pairs = [*pairs[:_SHOWN_PAIRS], f"and {len(pairs) - _SHOWN_PAIRS} more"]
        return "\n".join([f"For {self.lesson}:", *pairs])

    def label_for(self, answer: str, allowed: tuple[str, ...]) -> str | None:
        label = self.meanings.get(said(answer))
        return label if label in allowed else None

    async def answer(self, attempt: Attempt, wording: str) -> Decision:
        decision = await super().answer(attempt, wording)
        label = self.label_for(answer_in(decision.text, self.answer_field), attempt.labels[self.lesson])
        if label is None:
            return decision
        return replace(decision, text=with_answer(decision.text, self.answer_field, label))


class Classifier(Labeller):
    """A logistic regression over the student's scores for the labels, the photo's features, or both."""

    title: ClassVar[str] = "classifier"

    scored: tuple[str, ...] = ()
    """The labels that the student scores as its reply. Without any, only the photo counts."""
    sees: bool = False
    """Whether it reads the photo's features."""
    labels: tuple[str, ...]
    weights: str
    """A row for each label, with its bias last, as little-endian float32 in base64."""

    @model_validator(mode="after")
    def _has_a_row_for_each_label(self) -> Self:
        if not self.labels or len(self._numbers()) % len(self.labels):
            raise ValueError("the classifier's labels do not fit its weights. Edit the lesson's labels instead")
        return self

    @staticmethod
    def packed(weights: Vector) -> str:
        return base64.b64encode(weights.astype(_STORED_AS).tobytes()).decode()

    def _numbers(self) -> NDArray[np.float32]:
        return np.frombuffer(base64.b64decode(self.weights), _STORED_AS)

    @property
    def needs(self) -> frozenset[str]:
        return frozenset({"continuations", "features"} if self.sees else {"continuations"})

    def describe(self, prompt: Prompt, whole: bool) -> str:
        inputs = []
        if self.scored:
            inputs.append("the model's score for each label")
        if self.sees:
            inputs.append("the photo's features")
        return f"For {self.lesson}: one of {len(self.labels)} labels is chosen from {' and '.join(inputs)}."

    def request(self, attempt: Attempt, wording: str) -> Request:
        plain = attempt.prompt.request(attempt.question, wording)
        return replace(plain, continuations=self.scored, features=self.sees)

    def inputs(self, reply: Reply) -> Vector:
        """The scores are taken against each other, since all fall where the student would rather say something else."""
        scores = np.array(reply.scores if self.scored else ())
        if scores.size:
            scores = scores - np.logaddexp.reduce(scores)
        return np.concatenate([scores, reply.features if self.sees else ()])

    def decide(self, reply: Reply, allowed: tuple[str, ...]) -> Decision:
        """The likeliest of the `allowed` labels."""
        weights = self._numbers().reshape(len(self.labels), -1)
        inputs = np.append(self.inputs(reply), 1.0)
        if len(inputs) != weights.shape[1]:
            raise CallFailed(Failure("unsupported", "the classifier needs a photo, and the student that it learned on"))
        logits = weights @ inputs
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        choices = [pair for pair in zip(probabilities.tolist(), self.labels, strict=True) if pair[1] in allowed]
        if not choices:
            return Decision("", "empty")
        probability, label = max(choices)
        return Decision(label, probability=probability)

    async def answer(self, attempt: Attempt, wording: str) -> Decision:
        reply = await attempt.dialogue.ask("classify", self.request(attempt, wording))
        return self.decide(reply, attempt.labels[self.lesson])
