"""Finds an earlier run's experience and files, by a path, `latest`, an alias or a run's id."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from evaluate.errors import UserError
from evaluate.files import read_json, write_json
from optimize.advice import FILES
from optimize.experience import Experience
from pipelines.config.settings import MlflowSettings
from pipelines.tracking import prompts, runs
from pipelines.tracking.client import database
from pipelines.tracking.worker import Worker

Reference = str | os.PathLike[str]
"""A path, `latest`, an alias such as `champion`, or the id of a run or a candidate. A path that exists wins."""

_RESULTS = ("summary.json", "predictions.jsonl")


def load_experience(
    reference: Reference, settings: MlflowSettings, task: str | None = None, selected: bool = False
) -> Experience:
    """A run stands for what its verdict advises, or with `selected` for the candidate that it selected.

    MLflow is started only for what is not a path. Without `task`, an alias is of the latest run's task.
    """
    if _is_path(reference):
        return Experience.load(
            Path(reference, FILES["selected"]) if selected and os.path.isdir(reference) else reference
        )
    with Worker.shared() as worker:
        found = _find(worker, str(reference), settings, task, ["optimize"])
        if selected or found.version is not None:
            return stored_experience(worker, settings.uri, found)
        with tempfile.TemporaryDirectory() as scratch:
            candidate = worker.submit(settings.uri, prompts.download_run, found.run_id, Path(scratch)).result()
            if not Path(scratch, FILES["selected"]).exists():
                raise _no_experience(found)
            return Experience.advised(Path(scratch), f"Run {found.run_id}", candidate)


def stored_experience(worker: Worker, uri: str, found: prompts.Found) -> Experience:
    if not found.run_id:
        raise UserError(
            f"Version {found.version} was not registered by optimize, so it has no experience. "
            "Put the alias on a version with the tag run_id."
        )
    with tempfile.TemporaryDirectory() as scratch:
        files = worker.submit(uri, runs.download, found.run_id, [found.file], Path(scratch)).result()
        if not files:
            raise _no_experience(found)
        return Experience.load(files[0])


def _no_experience(found: prompts.Found) -> UserError:
    return UserError(f"Run {found.run_id} has no experience. Choose a finished optimize run, or one of its candidates.")


def fetch_run_files(reference: Reference, settings: MlflowSettings, task: str | None = None) -> Path:
    """A folder with the summary.json and predictions.jsonl of an optimize or evaluate run.

    A download lasts until the process ends. From a remote store it lacks the private rows.
    """
    if _is_path(reference):
        folder = Path(reference)
        if not folder.exists():
            raise UserError(f"{folder} does not exist. Give a run's folder, its id, an alias or latest.")
        if folder.is_file() and folder.name in _RESULTS:
            folder = folder.parent
    else:
        folder = Path(tempfile.mkdtemp(prefix="visual-o1-run-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        with Worker.shared() as worker:
            found = _find(worker, str(reference), settings, task, ["optimize", "evaluate"])
            worker.submit(settings.uri, runs.download, found.run_id, _RESULTS, folder).result()
            tags = worker.submit(settings.uri, runs.tags_of, found.run_id).result()
        write_json(folder / "run.json", {"identity": {"data_hash": tags.get("data_hash")}})
    for name in _RESULTS:
        if not (folder / name).is_file():
            raise UserError(f"{reference} has no {name}. Choose a finished run of optimize or evaluate.")
    return folder


def data_hash_of(folder: Path) -> str | None:
    """Of a folder from `fetch_run_files`."""
    state = read_json(folder / "run.json") if (folder / "run.json").is_file() else {}
    found: str | None = state.get("identity", {}).get("data_hash")
    return found


def _is_path(reference: Reference) -> bool:
    """What cannot be an alias is a path too, so that a mistyped one is refused at once."""
    return os.path.exists(reference) or not re.fullmatch(r"[\w-]+", os.fspath(reference))


def _find(
    worker: Worker, wanted: str, settings: MlflowSettings, task: str | None, commands: Sequence[str]
) -> prompts.Found:
    if (file := database(settings.uri)) and not file.is_file():
        raise UserError(
            f"{wanted} does not exist as a file or a folder, and there are no runs in {file}. "
            "Run optimize first, or set mlflow.uri as it was for that run."
        )
    return worker.submit(settings.uri, prompts.find, settings.experiment, wanted, task, commands).result()
