"""A student's answer as a typed value, and the calls that led to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from evaluate.models.protocol import Usage

Status = Literal["answered", "declined", "empty", "cut off"]


@dataclass(frozen=True, slots=True)
class Step:
    """One call to a model."""

    name: str
    text: str
    cut_off: bool = False
    logprob: float | None = None
    usage: Usage = field(default_factory=Usage)
    role: str = "student"
    """Of the model that took the call."""


@dataclass(frozen=True, slots=True)
class Decision:
    """An answer, or the reason that there is none."""

    text: str
    status: Status = "answered"
    probability: float | None = None
    """Of the text, where the model gives log-probabilities."""
    confidence: float | None = None
    """The calibrated chance that the student's answer is right, from an experience that has learned to decline."""
    guess: str = ""
    """Where the status is "declined", the text is the user's reply, and this is the answer that was held back."""
    by_field: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a text in JSON, the probability of each field's value by itself."""


def status_of(prediction: Any, steps: Sequence[Step], decision: Decision | None) -> Status:
    """A strategy that returns plain text records no decision, so its last step has to tell."""
    if decision and decision.text == prediction:
        return decision.status
    if prediction != "":
        return "answered"
    return "cut off" if steps and steps[-1].cut_off else "empty"
