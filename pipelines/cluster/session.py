"""A run's models: makes them, keeps private rows from the remote ones, and serves them on the cluster."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.models import Model
from evaluate.models.endpoint import Endpoint
from evaluate.models.meter import Tally
from evaluate.tasks.protocol import Task
from optimize.scoring import Evaluator
from pipelines.cluster.start import cluster
from pipelines.config.settings import RunSettings, make_model
from pipelines.report.terminal import progress

if TYPE_CHECKING:
    from pipelines.cluster.gateway import Served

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
def serving(settings: RunSettings, models: dict[str, Model], calls: int) -> Iterator["Served"]:
    """`calls` is the most that the first model will get."""
    with cluster(settings.ray.address), served_here(settings, models, calls) as served:
        yield served


@contextmanager
def served_here(settings: RunSettings, models: dict[str, Model], calls: int) -> Iterator["Served"]:
    """The same, on a cluster that is up."""
    from pipelines.cluster.gateway import Served

    served = Served(models, settings.cache_dir, settings.budget)
    with progress(lambda: next(iter(served.tallies().values())).calls, calls):
        yield served
    served.close()


def evaluator_of(settings: RunSettings, task: Task, served: "Served", student: str = "student") -> Evaluator:
    from pipelines.cluster.remote import in_tasks

    return Evaluator(task, served.models[student], served.models, in_tasks, settings.max_failed_share)


def cost(tallies: dict[str, Tally], seconds: float) -> dict[str, Any]:
    """The `cost` of summary.json. The student with an adapter counts as the student."""
    students = [tally for role, tally in tallies.items() if role.startswith(("student", "adapter"))]
    others = {role: tally for role, tally in tallies.items() if not role.startswith(("student", "adapter"))}
    return {
        "student_calls": sum(tally.computed for tally in students),
        "cached_calls": sum(tally.cached for tally in students),
        **{f"{role}_calls": tally.computed for role, tally in ({"teacher": Tally()} | others).items()},
        **{f"cached_{role}_calls": tally.cached for role, tally in others.items()},
        "failed_calls": sum(tally.failed for tally in tallies.values()),
        "prompt_tokens": sum(tally.prompt_tokens for tally in tallies.values()),
        "completion_tokens": sum(tally.completion_tokens for tally in tallies.values()),
        "money": sum(tally.money for tally in tallies.values()),
        "seconds": round(seconds, 1),
    }
