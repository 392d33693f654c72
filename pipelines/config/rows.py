"""Loads the rows that a command's settings name, from a file or from MLflow."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evaluate.data.dataset import Dataset, Photos, load
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.tasks.protocol import Task
from pipelines.config.settings import DataSettings
from pipelines.tracking.address import absolute, database
from pipelines.tracking.worker import open_store

_TRACES = "mlflow:"


def load_rows(
    settings: DataSettings, task: Task, photos: Photos = "needed", in_memory: Iterable[Any] | None = None
) -> Dataset:
    """The rows `in_memory` take the place of data.path."""
    spec = settings.data
    if str(spec.path).startswith(_TRACES) and in_memory is None:
        spec = spec.model_copy(update={"path": _log_of_traces(settings)})
    return load(task, spec, settings.seed, settings.cache_dir, photos, in_memory)


def _log_of_traces(settings: DataSettings) -> Path:
    """Writes an experiment's traces to the cache as a chat log, and returns that file."""
    path = settings.data.path
    uri = settings.mlflow.uri
    file = database(uri)
    if file and not file.is_file():
        raise UserError(f"data.path={path}: {file} does not exist. Set mlflow.uri to your application's store.")
    experiment = str(path).removeprefix(_TRACES)
    folder = settings.cache_dir / "traces" / digest([absolute(uri), experiment])[:16]
    with open_store(uri) as store:
        return store.write_log(experiment, folder)
