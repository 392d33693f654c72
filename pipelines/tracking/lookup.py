"""Finds an earlier run's experience or its files, from a path, a run's id, an alias or `latest`."""

import atexit
import os
import re
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluate.errors import UserError
from optimize.experience import FILES, Experience
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.address import database
from pipelines.tracking.protocol import Found
from pipelines.tracking.worker import open_store

if TYPE_CHECKING:
    from pipelines.tracking.versions import Registry

_RESULTS = ("summary.json", "predictions.jsonl")


def load_experience(
    reference: Any, settings: MlflowSettings, task: str | None = None, selected: bool = False
) -> Experience:
    """A run stands for what its verdict advises, or with `selected` for the candidate that it selected.

    MLflow is started only for what is not a path. Without `task`, an alias is of the latest run's task.
    """
    if _is_path(reference):
        if selected and os.path.isdir(reference):
            return Experience.load(Path(reference, FILES["selected"]))
        return Experience.load(reference)
    with _opened(reference, settings) as store, tempfile.TemporaryDirectory() as scratch:
        found = store.find(settings.experiment, reference, task, ["optimize"])
        if not selected and found.version is None:
            candidate = store.download_run(found.run_id, ["summary.json", *FILES.values()], Path(scratch))
            if Path(scratch, FILES["selected"]).exists():
                return Experience.advised(Path(scratch), f"Run {found.run_id}", candidate)
        return stored_experience(store, found)


def stored_experience(store: "Registry", found: Found) -> Experience:
    if not found.run_id:
        raise UserError(f"Version {found.version} was not registered by optimize. Give the alias to one that was.")
    with tempfile.TemporaryDirectory() as scratch:
        if files := store.download(found.run_id, [found.file], Path(scratch)):
            return Experience.load(files[0])
    raise UserError(f"Run {found.run_id} has no experience. Choose a finished optimize run, or one of its candidates.")


def fetch_run_files(reference: str, settings: MlflowSettings, task: str | None = None) -> Path:
    """Returns a folder with the summary.json and predictions.jsonl of an optimize or evaluate run."""
    folder = _local_folder(Path(reference)) if _is_path(reference) else _download(reference, settings, task)
    for name in _RESULTS:
        if not (folder / name).is_file():
            raise UserError(f"{reference} has no {name}. Choose a finished run of optimize or evaluate.")
    return folder


def _local_folder(path: Path) -> Path:
    """One of a run's results stands for its folder."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run's folder, its id, an alias or latest.")
    return path.parent if path.is_file() and path.name in _RESULTS else path


def _download(reference: str, settings: MlflowSettings, task: str | None) -> Path:
    """The folder lasts until the process ends. From a remote store it lacks the private rows."""
    folder = Path(tempfile.mkdtemp(prefix="visual-o1-run-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with _opened(reference, settings) as store:
        found = store.find(settings.experiment, reference, task, ["optimize", "evaluate"])
        store.download_run(found.run_id, _RESULTS, folder)
    return folder


def _is_path(reference: str | os.PathLike[str]) -> bool:
    """A path that exists wins. What cannot be an alias is a path too, so that a mistyped one is refused at once."""
    return os.path.exists(reference) or not re.fullmatch(r"[\w-]+", os.fspath(reference))


def _opened(wanted: str, settings: MlflowSettings) -> AbstractContextManager["Registry"]:
    file = database(settings.uri)
    if file and not file.is_file():
        remedy = "Run optimize first, or set mlflow.uri as it was for that run."
        raise UserError(f"{wanted} does not exist as a file or a folder, and there are no runs in {file}. {remedy}")
    return open_store(settings.uri)
