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
from pipelines.cluster.pickling import NotPortable, Pickled
from pipelines.cluster.start import cluster
from pipelines.config.settings import RunSettings, make_model
from pipelines.report.terminal import showing_progress

log = logging.getLogger("pipelines")
_STUDENT_ROLES = ("student", "adapter")
"""A role whose name begins with one of these is the student, with or without an adapter."""


def make_models(settings: RunSettings, own: dict[str, Model], **roles: dict[str, Any] | None) -> dict[str, Model]:
    """Makes a model for each role that is not None, and adds the task's `own`. A missing key or price raises."""
    models = {role: make_model(role, values, settings.cache_dir) for role, values in roles.items() if values}
    models |= own
    for role, model in models.items():
        if isinstance(model, Endpoint):
            if settings.budget.money and not model.priced:
                raise UserError(f"budget.money needs prices. Set the {role}'s {' and '.join(model.price_keys)}.")
            if not settings.dry_run:
                model.key()
    return models


def without_private(samples: Sequence[Sample], models: dict[str, Model]) -> list[Sample]:
    """Returns the rows that these models may see."""
    remote = [role for role, model in models.items() if isinstance(model, Endpoint)]
    rows = [sample for sample in samples if not (remote and sample.private)]
    if not rows:
        raise UserError(f"Every row is private, and the {remote[0]} is remote. Choose a local one.")
    if len(rows) < len(samples):
        log.warning("%d private rows are left out, since the %s is remote.", len(samples) - len(rows), remote[0])
    return rows


@contextmanager
def serving(settings: RunSettings, models: dict[str, Model], calls: int, run: str = "") -> Iterator[ModelPool]:
    """Puts the models behind the cache and the caps: on Ray, or in this process if one of them cannot be pickled.

    `calls` is the most that the first model will get, and `run` marks the replies in the cache. Any thread may call
    this, any number of times. It uses a Ray session that is open, leaves no actor behind, and changes no model.
    """
    served_as = {role: _first_role_of(model, models) for role, model in models.items()}
    distinct = {role: models[role] for role in served_as.values()}
    known_weights = frozenset(role for role, one in models.items() if isinstance(one, LocalModel) or role == "proposer")
    setup = Setup(
        served_as=served_as,
        cache_dir=settings.cache_dir,
        budget=settings.budget,
        refresh=settings.refresh,
        run=run,
        planned_calls=calls,
        known_weights=known_weights,
    )
    with ExitStack() as undo:
        pool = _open_pool(settings, distinct, setup, undo)
        with showing_progress(pool.gateway.count, calls, "calls", "Answering") as progress:
            pool.progress = progress
            pool.gateway.call_endpoints()
            yield pool
            pool.gateway.check_replies()


def _open_pool(settings: RunSettings, models: dict[str, Model], setup: Setup, undo: ExitStack) -> ModelPool:
    try:
        pickled = {role: Pickled(model, f"The {role}") for role, model in models.items()}
        with ExitStack() as attempt:
            attempt.enter_context(cluster(settings.ray.address))
            from pipelines.cluster.actors import pool_on_ray  # only now, so that `cluster` is what imports Ray

            pool = pool_on_ray(models, pickled, setup, attempt)
            undo.enter_context(attempt.pop_all())
            return pool
    except NotPortable as error:
        log.warning("%s, so the models run in this process, without Ray.", error)
    return ModelPool.in_this_process(models, setup, undo)


def _first_role_of(model: Model, models: dict[str, Model]) -> str:
    return next(role for role, other in models.items() if _same(other, model))


def _same(one: Model, other: Model) -> bool:
    """Tells whether two roles can share a model, which is then loaded once."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, LocalModel):
        return vars(one) == vars(other)  # the settings, and not what is loaded
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # they hold arrays or tensors
        return False


def evaluator_of(settings: RunSettings, task: Task, pool: ModelPool, student: str = "student") -> Evaluator:
    return Evaluator(task, pool.models[student], pool.models, pool.executor, settings.max_failed_share)


def cost(tallies: dict[str, Tally], began: float) -> dict[str, Any]:
    """Returns the `cost` of summary.json. The student with an adapter counts as the student."""
    students = [tally for role, tally in tallies.items() if role.startswith(_STUDENT_ROLES)]
    others = {role: tally for role, tally in tallies.items() if not role.startswith(_STUDENT_ROLES)}
    calls = {
        "student_calls": sum(tally.computed for tally in students),
        "cached_calls": sum(tally.cached for tally in students),
        "teacher_calls": 0,  # also in a run that has no teacher
    }
    calls |= {f"{role}_calls": tally.computed for role, tally in others.items()}
    calls |= {f"cached_{role}_calls": tally.cached for role, tally in others.items()}
    return {
        **calls,
        "check_calls": sum(tally.checks for tally in tallies.values()),
        "failed_calls": sum(tally.failed for tally in tallies.values()),
        "prompt_tokens": sum(tally.prompt_tokens for tally in tallies.values()),
        "completion_tokens": sum(tally.completion_tokens for tally in tallies.values()),
        "money": sum(tally.money for tally in tallies.values()),
        "seconds": round(time.monotonic() - began, 1),
    }
