"""The names and values that a run and the process that writes to MLflow both know."""

import re
from dataclasses import dataclass, field
from typing import Any

from evaluate.files import digest
from evaluate.models.protocol import Usage

LOCK_SECONDS = 60.0
"""How long to wait for another run. Creating a store, the longest that one holds the lock for, takes about 5 s."""
CHAMPION = "champion"
USUAL_EXPERIMENT = "visual-o1"


def prompt_name(task: str, experiment: str) -> str:
    """An experiment is one problem of one user, so it has a prompt, and with it a champion, of its own."""
    if experiment == USUAL_EXPERIMENT:
        return f"visual-o1-{task}"
    fits_in_a_name = re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", experiment)
    return f"visual-o1-{task}-{experiment if fits_in_a_name else digest(experiment)[:8]}"


@dataclass(frozen=True, slots=True)
class Call:
    """A call of one of `Registry`'s methods, on the store at `uri`."""

    uri: str
    method: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reply:
    result: Any = None
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class Run:
    id: str
    experiment_id: str
    is_local: bool
    """Whether the run and its files are on this machine's disk. A server never counts: its port may be a tunnel."""


@dataclass(frozen=True, slots=True)
class Found:
    """Where an experience is kept."""

    run_id: str
    """This is empty for a version that was added by hand."""
    file: str = "experience.json"
    version: int | None = None
    prompt: str = ""


@dataclass(frozen=True, slots=True)
class Registered:
    version: Found
    was_known: bool
    """Whether an earlier attempt at the run had already registered it."""


@dataclass(frozen=True, slots=True)
class ChildRun:
    """What is written of one candidate."""

    tags: dict[str, str]
    params: dict[str, str]
    metrics: dict[str, float]
    step: int
    texts: dict[str, str] = field(default_factory=dict)
    """Artifacts, by their paths."""


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    usage: Usage | None = None
    """This is None for a step that takes no call."""


@dataclass(frozen=True, slots=True)
class Trace:
    """How one row was answered. Its tag `row` holds the row's id."""

    inputs: dict[str, Any]
    answer: str
    tags: dict[str, str]
    spans: list[Span]
    is_right: bool | None = None
    """This is None for a row without a score."""
    reference: str = ""
