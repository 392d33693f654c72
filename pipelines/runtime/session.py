"""Brings up the cluster and the models for a run, and shows its progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from evaluate.models import HostedModel, Model
from evaluate.models.meter import Tally
from evaluate.tasks.protocol import Task
from optimize.scoring import Bench
from pipelines.runtime.cluster import cluster
from pipelines.runtime.settings import RunSettings, make_model
from pipelines.runtime.terminal import progress

if TYPE_CHECKING:
    from pipelines.runtime.actors import Served


def make_models(settings: RunSettings, task: Task, **roles: dict[str, Any]) -> dict[str, Model]:
    roles |= {"judge": settings.judge} if task.needs_judge else {}
    return {role: make_model(role, values, settings.cache_dir) for role, values in roles.items()}


def model_lines(models: dict[str, Model]) -> dict[str, str]:
    """For the plan: what each model is, and where it runs."""
    lines = {}
    for role, model in models.items():
        lines[role] = getattr(model, "name", type(model).__name__)
        if isinstance(model, HostedModel):
            lines[role] += f", at {urlsplit(model.url).netloc}, which is sent text{' and photos' * model.images}"
    return lines


@contextmanager
def serving(
    settings: RunSettings, task: Task, models: dict[str, Model], calls: int
) -> Iterator[tuple[Bench, "Served"]]:
    """`calls` is the most that the run will make."""
    with cluster(settings.ray.address):
        from pipelines.runtime.actors import Served, in_tasks

        served = Served(models, settings.cache_dir)
        student, judge = served.models.get("student") or served.models["judge"], served.models.get("judge")
        counted = "student" if "student" in models else "judge"
        with progress(lambda: served.tallies()[counted].calls, calls):
            yield Bench(task, student, judge, in_tasks, settings.max_failed_share), served


def cost(tallies: dict[str, Tally], seconds: float) -> dict[str, Any]:
    """The `cost` of summary.json."""
    student, teacher, judge = (tallies.get(role, Tally()) for role in ("student", "teacher", "judge"))
    return {
        "student_calls": student.computed,
        "cached_calls": student.cached,
        "teacher_calls": teacher.computed,
        "cached_teacher_calls": teacher.cached,
        "judge_calls": judge.computed,
        "failed_calls": sum(tally.failed for tally in tallies.values()),
        "prompt_tokens": sum(tally.prompt_tokens for tally in tallies.values()),
        "completion_tokens": sum(tally.completion_tokens for tally in tallies.values()),
        "seconds": round(seconds, 1),
    }
