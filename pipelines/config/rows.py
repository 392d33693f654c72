"""Loads the rows that a command's settings name, from a file or from MLflow."""

from collections.abc import Iterable
from typing import Any

from evaluate.data.dataset import Dataset, Photos, load
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task
from pipelines.config.settings import DataSettings
from pipelines.tracking.worker import absolute, database, open_store

_TRACES = "mlflow:"


def load_rows(
    settings: DataSettings, task: Task, photos: Photos = "needed", in_memory: Iterable[Any] | None = None
) -> Dataset:
    """Traces are written to the cache as a chat log, and are read from there."""
    spec, uri = settings.data, settings.mlflow.uri
    if str(spec.path).startswith(_TRACES) and in_memory is None:
        experiment = str(spec.path).removeprefix(_TRACES)
        if (file := database(uri)) and not file.is_file():
            raise UserError(
                f"data.path={spec.path}: {file} does not exist. Set mlflow.uri to your application's store."
            )
        folder = settings.cache_dir / "traces" / digest([absolute(uri), experiment])[:16]
        with open_store(uri) as store:
            spec = spec.model_copy(update={"path": store.write_log(experiment, folder)})
    return load(task, spec, settings.seed, settings.cache_dir, photos, in_memory)
