"""A run's models: makes them, keeps private rows from the remote ones, and serves them on the cluster."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import LocalModel, Model
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import Tally
from evaluate.tasks.protocol import Task
from optimize.scoring import Evaluator
from pipelines.cluster.gateway import ModelPool, Setup
from pipelines.cluster.start import NotPortable, Pickled, cluster
from pipelines.config.settings import RunSettings, make_model
from pipelines.report.terminal import showing_progress

log = logging.getLogger("pipelines")


def make_models(settings: RunSettings, own: dict[str, Model], **roles: dict[str, Any] | None) -> dict[str, Model]:
    """The roles that are not None, and then the task's `own` models."""
    models = {role: make_model(role, values, settings.cache_dir) for role, values in roles.items() if values} | own
    for role, model in models.items():
        if isinstance(model, Endpoint):
            if settings.budget.money and not model.priced:
                raise UserError(f"budget.money needs prices. Set the {role}'s {' and '.join(model.price_keys)}.")
            if not settings.dry_run:
                model.key()
    return models


def without_private(samples: Sequence[Sample], models: dict[str, Model]) -> list[Sample]:
    """The rows that these models may see."""
    remote = [role for role, model in models.items() if isinstance(model, Endpoint)]
    rows = [sample for sample in samples if not (remote and sample.private)]
    if not rows:
        raise UserError(f"Every row is private, and the {remote[0]} is remote. Choose a local one.")
    if len(rows) < len(samples):
        log.warning("%d private rows are left out, since the %s is remote.", len(samples) - len(rows), remote[0])
    return rows


@contextmanager
def serving(settings: RunSettings, models: dict[str, Model], calls: int, run: str = "") -> Iterator[ModelPool]:
    """The models behind the cache and the caps: on Ray, or in this process if one of them cannot be pickled.

    `calls` is the most that the first model will get, and `run` marks the replies in the cache. Any thread may call
    this, any number of times. It uses a Ray session that is open, leaves no actor behind, and changes no model.
    """
    served_as = {role: next(n for n, one in models.items() if _same(one, model)) for role, model in models.items()}
    distinct = {role: models[role] for role in served_as.values()}
    known_weights = frozenset(role for role, one in models.items() if isinstance(one, LocalModel) or role == "proposer")
    setup = Setup(served_as, settings.cache_dir, settings.budget, settings.refresh, run, calls, known_weights)
    with ExitStack() as undo:
        pool = _open_pool(settings, distinct, setup, undo)
        with showing_progress(pool.gateway.count, calls, "calls", "Answering") as pool.progress:
            pool.gateway.call_endpoints()
            yield pool
            pool.gateway.check_replies()


def _open_pool(settings: RunSettings, models: dict[str, Model], setup: Setup, undo: ExitStack) -> ModelPool:
    try:
        pickled = {role: Pickled(model, f"The {role}") for role, model in models.items()}
        with ExitStack() as attempt:
            attempt.enter_context(cluster(settings.ray.address))
            from pipelines.cluster.actors import pool_on_ray

            pool = pool_on_ray(models, pickled, setup, attempt)
            undo.enter_context(attempt.pop_all())
            return pool
    except NotPortable as error:
        log.warning("%s, so the models run in this process, without Ray.", error)
    return ModelPool.in_this_process(models, setup, undo)


def _same(one: Model, other: Model) -> bool:
    """Whether two roles can share a model, which is then loaded once."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, LocalModel):
        return vars(one) == vars(other)  # the settings, and not what is loaded
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # they hold arrays or tensors
        return False


def evaluator_of(settings: RunSettings, task: Task, pool: ModelPool, student: str = "student") -> Evaluator:
    return Evaluator(task, pool.models[student], pool.models, pool.executor, settings.max_failed_share)


def cost(tallies: dict[str, Tally], began: float) -> dict[str, Any]:
    """The `cost` of summary.json. The student with an adapter counts as the student."""
    students = [tally for role, tally in tallies.items() if role.startswith(("student", "adapter"))]
    others = {role: tally for role, tally in tallies.items() if not role.startswith(("student", "adapter"))}
    sums = ("prompt_tokens", "completion_tokens", "money")
    return {
        "student_calls": sum(tally.computed for tally in students),
        "cached_calls": sum(tally.cached for tally in students),
        **{f"{role}_calls": tally.computed for role, tally in ({"teacher": Tally()} | others).items()},
        **{f"cached_{role}_calls": tally.cached for role, tally in others.items()},
        "check_calls": sum(tally.checks for tally in tallies.values()),
        "failed_calls": sum(tally.failed for tally in tallies.values()),
        **{name: sum(getattr(tally, name) for tally in tallies.values()) for name in sums},
        "seconds": round(time.monotonic() - began, 1),
    }
