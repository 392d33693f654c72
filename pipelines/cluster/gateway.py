"""The actor that every call passes through. Import this only inside `cluster()`.

tasks -> Gateway (caps, cache, endpoints) -> Replicas (a local model)
"""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray

from evaluate.models.cache import CachedModel, ReplyStore
from evaluate.models.coalesce import CoalescedModel
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import MeteredModel, Tally
from evaluate.models.protocol import Model, ModelInfo, Request, Result
from evaluate.models.purse import Purse
from pipelines.cluster.placement import place
from pipelines.cluster.remote import Warnings, fetch, nodes, on_node, this_node
from pipelines.cluster.replicas import Replicas
from pipelines.config.settings import Budget


class Gateway:
    """The one place where calls are counted and cached, so that a cap holds across workers."""

    def open(
        self, models: list[Model], roles: dict[str, int], cache_dir: Path, budget: Budget, keys: dict[str, str]
    ) -> dict[str, ModelInfo]:
        os.environ.update(keys)  # an existing cluster's workers do not have the driver's environment
        self._warnings, store = Warnings(), ReplyStore(cache_dir)
        cached = [CachedModel(model, store) for model in models]
        for model, front in zip(models, cached, strict=True):
            if isinstance(model, Replicas) and front.is_cold():
                model.load()
        # Each request to an endpoint travels alone, so there is nothing to gain by waiting for others.
        shared = [model if model.info().concurrency > 1 else CoalescedModel(model) for model in cached]
        self._purse = Purse(budget.tokens, budget.money) if budget.tokens or budget.money else None
        caps = {"student": budget.student_calls, "teacher": budget.teacher_calls}
        self._meters = {role: MeteredModel(shared[i], caps.get(role), self._purse, role) for role, i in roles.items()}
        return {role: meter.info() for role, meter in self._meters.items()}

    def complete(self, role: str, requests: list[Request]) -> list[Result]:
        return self._meters[role].complete(requests)

    def limit_student(self, calls: int | None, kept: int) -> None:
        self._meters["student"].cap = calls
        if self._purse:
            self._purse.kept_calls = kept

    def calls_left(self) -> float:
        meter = next(iter(self._meters.values()))
        counted = math.inf if meter.cap is None else meter.cap - meter.tally().calls
        return min(counted, self._purse.calls_left()) if self._purse else counted

    def status(self) -> tuple[dict[str, Tally], list[str]]:
        return {role: meter.tally() for role, meter in self._meters.items()}, self._warnings.take()


class RemoteModel:
    """One role's model, for the driver and for tasks."""

    def __init__(self, gateway: Any, role: str, info: ModelInfo) -> None:
        self._gateway, self._role, self._info = gateway, role, info

    def info(self) -> ModelInfo:
        return self._info

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        return list(fetch(self._gateway.complete.remote(self._role, list(requests))))


class Served:
    """The models of a run, by role. A model with two roles is loaded once."""

    def __init__(self, models: dict[str, Model], cache_dir: Path, budget: Budget) -> None:
        first = {role: next(name for name, one in models.items() if one == model) for role, model in models.items()}
        distinct = {role: models[role] for role in first.values()}
        local = {role: model for role, model in distinct.items() if not isinstance(model, Endpoint)}
        self._replicas = {role: Replicas(local[role], places) for role, places in place(local, nodes()).items()}
        actor = ray.remote(Gateway).options(num_cpus=0, max_concurrency=16, scheduling_strategy=on_node(this_node()))
        self._gateway: Any = actor.remote()
        roles = {role: list(distinct).index(name) for role, name in first.items()}
        keys = {m.key_variable: m.key() for m in models.values() if isinstance(m, Endpoint) and m.key_variable}
        held = list((distinct | self._replicas).values())
        infos = fetch(self._gateway.open.remote(held, roles, cache_dir, budget, keys))
        self.models = {role: RemoteModel(self._gateway, role, info) for role, info in infos.items()}

    def tallies(self) -> dict[str, Tally]:
        """The calls so far. Shows the actors' warnings too."""
        tallies, warnings = fetch(self._gateway.status.remote())
        for warning in warnings:
            logging.getLogger("pipelines").warning("%s", warning)
        return dict(tallies)

    def calls_left(self) -> float:
        """For the first model, under all caps."""
        return float(fetch(self._gateway.calls_left.remote()))

    def limit_student(self, calls: int | None, kept: int = 0) -> None:
        """`kept` calls' worth of tokens and money is held back."""
        fetch(self._gateway.limit_student.remote(calls, kept))

    def close(self) -> None:
        """Frees the models' memory."""
        for replicas in self._replicas.values():
            replicas.close()
