"""The gateway that every call of a run passes, and the run's handle on it. Neither needs Ray."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.meter import MeteredModel, Tally
from evaluate.models.protocol import Model, ModelInfo, Request, Result
from evaluate.models.spending import SpendingCap
from optimize.scoring import Spread, in_turn
from pipelines.config.settings import Budget


@dataclass(frozen=True, slots=True)
class Setup:
    """How a run uses its models."""

    served_as: dict[str, str]
    """For each role, the first role that has the same model."""
    cache_dir: Path
    budget: Budget
    refresh: bool = False


class Gateway:
    """The one place where calls are counted and cached, so that a cap holds across workers. Threads share it."""

    def open(self, models: dict[str, Model], setup: Setup) -> dict[str, ModelInfo]:
        """`models` holds each model once, under its first role. Calls none of them."""
        self._store, budget = ReplyStore(setup.cache_dir), setup.budget
        self.cached = {role: CachedModel(model, self._store, setup.refresh) for role, model in models.items()}
        self._spending = SpendingCap(budget.tokens, budget.money) if budget.tokens or budget.money else None
        caps = {"student": budget.student_calls, "teacher": budget.teacher_calls}
        self._meters = {
            role: MeteredModel(self.cached[first], caps.get(role), self._spending, role)
            for role, first in setup.served_as.items()
        }
        return {role: meter.info() for role, meter in self._meters.items()}

    def complete(self, role: str, requests: Sequence[Request]) -> list[Result]:
        return self._meters[role].complete(requests)

    def limit_student(self, calls: int | None, kept: int) -> None:
        self._meters["student"].cap = calls
        if self._spending:
            self._spending.reserved_calls = kept

    def calls_left(self) -> float:
        affordable = self._spending.calls_left() if self._spending else math.inf
        return min(next(iter(self._meters.values())).calls_left(), affordable)

    def tallies(self) -> dict[str, Tally]:
        return {role: meter.tally() for role, meter in self._meters.items()}

    def close(self) -> None:
        for model in self.cached.values():
            model.close()
        self._store.close()


@dataclass(frozen=True, slots=True)
class _RoleModel:
    gateway: Gateway
    role: str
    known: ModelInfo

    def info(self) -> ModelInfo:
        return self.known

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return self.gateway.complete(self.role, requests)


class Served:
    """A run's models by role, behind a gateway in this process, which `undo` closes."""

    models: dict[str, Model]
    spread: Spread
    """Runs jobs that use `models`."""

    def __init__(self, models: dict[str, Model], setup: Setup, undo: ExitStack) -> None:
        self._gateway = Gateway()
        infos = self._gateway.open(models, setup)
        undo.callback(self._gateway.close)
        self.models = {role: _RoleModel(self._gateway, role, info) for role, info in infos.items()}
        self.spread = in_turn

    def _call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._gateway, method)(*arguments)

    def tallies(self) -> dict[str, Tally]:
        """The calls so far."""
        return self._gateway.tallies()

    def calls_left(self) -> float:
        """For the first model, under all caps."""
        return float(self._call("calls_left"))

    def limit_student(self, calls: int | None, kept: int = 0) -> None:
        """`kept` calls' worth of tokens and money is held back."""
        self._call("limit_student", calls, kept)
