"""Finds an earlier run's experience and files, by a path, `latest`, an alias or a run's id."""

import atexit
import os
import re
import shutil
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluate.errors import UserError
from optimize.advice import FILES
from optimize.experience import Experience
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.client import Found, database
from pipelines.tracking.worker import open_store

if TYPE_CHECKING:
    from pipelines.tracking.prompts import Registry

_RESULTS = ("summary.json", "predictions.jsonl")


def load_experience(
    reference: Any, settings: MlflowSettings, task: str | None = None, selected: bool = False
) -> Experience:
    """A run stands for what its verdict advises, or with `selected` for the candidate that it selected.

    MLflow is started only for what is not a path. Without `task`, an alias is of the latest run's task.
    """
    if _is_path(reference):
        is_folder = selected and os.path.isdir(reference)
        return Experience.load(Path(reference, FILES["selected"]) if is_folder else reference)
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
        for file in store.download(found.run_id, [found.file], Path(scratch)):
            return Experience.load(file)
    raise UserError(f"Run {found.run_id} has no experience. Choose a finished optimize run, or one of its candidates.")


def fetch_run_files(reference: str, settings: MlflowSettings, task: str | None = None) -> Path:
    """A folder with the summary.json and predictions.jsonl of an optimize or evaluate run.

    A download lasts until the process ends. From a remote store it lacks the private rows.
    """
    if not _is_path(reference):
        atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="visual-o1-run-")), ignore_errors=True)
        with _opened(reference, settings) as store:
            found = store.find(settings.experiment, reference, task, ["optimize", "evaluate"])
            store.download_run(found.run_id, _RESULTS, folder)
    elif not (folder := Path(reference)).exists():
        raise UserError(f"{folder} does not exist. Give a run's folder, its id, an alias or latest.")
    folder = folder.parent if folder.is_file() and folder.name in _RESULTS else folder
    if missing := [name for name in _RESULTS if not (folder / name).is_file()]:
        raise UserError(f"{reference} has no {missing[0]}. Choose a finished run of optimize or evaluate.")
    return folder


def _is_path(reference: str | os.PathLike[str]) -> bool:
    """A path that exists wins. What cannot be an alias is a path too, so that a mistyped one is refused at once."""
    return os.path.exists(reference) or not re.fullmatch(r"[\w-]+", os.fspath(reference))


def _opened(wanted: str, settings: MlflowSettings) -> AbstractContextManager["Registry"]:
    if (file := database(settings.uri)) and not file.is_file():
        remedy = "Run optimize first, or set mlflow.uri as it was for that run."
        raise UserError(f"{wanted} does not exist as a file or a folder, and there are no runs in {file}. {remedy}")
    return open_store(settings.uri)
