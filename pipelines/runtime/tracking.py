"""The MLflow store. Only the driver writes to it, since creating the database and a first registration both race."""

import logging
import os
import re
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from pipelines.runtime.folder import RunFolder
from pipelines.runtime.settings import MlflowSettings

_SQLITE = "sqlite:///"
_PARAM_LENGTH = 6000


def database(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def absolute(uri: str) -> str:
    return f"{_SQLITE}{file}" if (file := database(uri)) else uri


def _without_password(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)


@contextmanager
def explaining(uri: str) -> Iterator[None]:
    """MLflow's errors as the user's to put right."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_MODEL_CATALOG_URI"] = ""
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    warnings.filterwarnings("ignore", module="mlflow|sqlalchemy")
    from mlflow.exceptions import MlflowException

    logging.getLogger("alembic").setLevel(logging.ERROR)
    try:
        yield
    except MlflowException as error:
        shown = _without_password(f"mlflow.uri={uri}: {error.message.splitlines()[0]:.300}")
        raise UserError(f"{shown} Check it: a store is sqlite:///FILE or a server's http(s) address.") from None


def connect(uri: str) -> Any:
    """Call this inside `explaining`."""
    import mlflow

    mlflow.set_tracking_uri(absolute(uri))  # the prompt registry and artifact downloads read the global one
    return mlflow.MlflowClient(absolute(uri), absolute(uri))


class Tracker:
    """A command's parent run. It opens in the background, since MLflow takes as long to start as Ray."""

    def __init__(
        self, settings: MlflowSettings, folder: RunFolder, tags: dict[str, str], params: dict[str, Any]
    ) -> None:
        self._settings = settings
        folder.claim(folder.run_id)
        self._opened = ThreadPoolExecutor(1).submit(self._open, folder, tags, params)

    def _open(self, folder: RunFolder, tags: dict[str, str], params: dict[str, Any]) -> str:
        with explaining(self._settings.uri):
            if file := database(self._settings.uri):
                file.parent.mkdir(parents=True, exist_ok=True)
            self.client = connect(self._settings.uri)
            experiment = self.client.get_experiment_by_name(self._settings.experiment)
            location = (file.parent / "mlartifacts").as_uri() if file else None
            self._experiment_id = (
                experiment.experiment_id
                if experiment
                else self.client.create_experiment(self._settings.experiment, location)
            )
            if folder.run_id and self._find(f"run_id = '{folder.run_id}'"):
                self.client.update_run(folder.run_id, "RUNNING")
                return folder.run_id
            run_id: str = self.client.create_run(self._experiment_id, tags=tags, run_name=folder.path.name).info.run_id
            folder.claim(run_id)
            self.log(run_id, params=params | {"mlflow.uri": _without_password(self._settings.uri)})
            return run_id

    def _find(self, query: str) -> list[Any]:
        return list(self.client.search_runs([self._experiment_id], query))

    @property
    def run_id(self) -> str:
        return self._opened.result()

    def wait(self) -> None:
        """So that a bad store is found before any call is paid for."""
        self._opened.result()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self._opened.exception():
            return  # the error on its way out is the one to show
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        with explaining(self._settings.uri):
            self.client.set_terminated(self.run_id, status)

    def log(self, run_id: str, params: dict[str, Any] | None = None, metrics: dict[str, float] | None = None) -> None:
        from mlflow.entities import Metric, Param

        now = int(time.time() * 1000)
        self.client.log_batch(
            run_id,
            [Metric(re.sub(r"[^\w\-./ ]", "_", name)[:250], value, now, 0) for name, value in (metrics or {}).items()],
            [Param(name, str(value)[:_PARAM_LENGTH]) for name, value in (params or {}).items()],
        )

    def children(self) -> dict[str, str]:
        """The ids of the finished child runs, by name. Those that a killed run left half written are deleted."""
        finished = {}
        for child in self._find(f"tags.`mlflow.parentRunId` = '{self.run_id}'"):
            if child.info.status == "FINISHED":
                finished[child.info.run_name] = child.info.run_id
            else:
                self.client.delete_run(child.info.run_id)
        return finished

    @contextmanager
    def child(self, name: str, tags: dict[str, str]) -> Iterator[str]:
        tags = {**tags, "mlflow.parentRunId": self.run_id}
        run_id = self.client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id
        yield run_id
        self.client.set_terminated(run_id)

    def log_results(self, folder: RunFolder, summary: dict[str, Any]) -> None:
        metrics = {f"cost/{name}": value for name, value in summary["cost"].items()}
        for name, entry in (summary["results"] | summary["baselines"]).items():
            metrics |= {f"{name}/{kind}": scores["score"] for kind, scores in entry.items()}
        with explaining(self._settings.uri):
            self.log(self.run_id, metrics=metrics)
            for name in ("summary.json", "predictions.jsonl", "experience.json", "reflections.jsonl"):
                if (folder.path / name).exists():
                    self.client.log_artifact(self.run_id, str(folder.path / name))
