"""The MLflow store. Only the driver writes to it."""

import logging
import os
import re
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from filelock import FileLock

from evaluate.errors import UserError
from pipelines.config.compose import flattened
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.folder import OUTPUTS, RunFolder

_SQLITE = "sqlite:///"
_PARAM_LENGTH = 6000
_OPENS_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}
"""Otherwise the UI opens on traces, of which there are none."""


def database(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def absolute(uri: str) -> str:
    return f"{_SQLITE}{file}" if (file := database(uri)) else uri


def without_password(text: str) -> str:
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
    from sqlalchemy.exc import SQLAlchemyError

    logging.getLogger("alembic").setLevel(logging.ERROR)
    try:
        yield
    except MlflowException as error:
        shown = without_password(f"mlflow.uri={uri}: {error.message.splitlines()[0]:.300}")
        raise UserError(f"{shown} Check it: a store is sqlite:///FILE or a server's http(s) address.") from None
    except SQLAlchemyError as error:
        shown = without_password(f"mlflow.uri={uri}: {str(error).splitlines()[0]:.300}")
        raise UserError(f"{shown} Check the store, and that its disk has room. The same command resumes.") from None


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
        self._settings, self._folder, self._lock = settings, folder, folder.lock()
        folder.claim()
        self._opened = ThreadPoolExecutor(1).submit(self._open, tags | {"folder_token": folder.token}, params)

    def _open(self, tags: dict[str, str], params: dict[str, Any]) -> str:
        with explaining(self._settings.uri), self.alone():
            if (file := database(self._settings.uri)) and not file.exists():
                _create_database(file)
            self.client = connect(self._settings.uri)
            self._experiment_id = self._experiment((file.parent / "mlartifacts").as_uri() if file else None)
            found = self._find(f"tags.folder_token = '{self._folder.token}'")
            name = self._folder.path.name
            run = found[0] if found else self.client.create_run(self._experiment_id, tags=tags, run_name=name)
            self.client.update_run(run.info.run_id, "RUNNING")
            params = params | {"mlflow.uri": without_password(self._settings.uri)}
            self.log(run.info.run_id, {key: value for key, value in params.items() if key not in run.data.params})
            return str(run.info.run_id)

    def _experiment(self, location: str | None) -> str:
        from mlflow.exceptions import MlflowException

        if not self.client.get_experiment_by_name(self._settings.experiment):
            try:
                self.client.create_experiment(self._settings.experiment, location, _OPENS_ON_RUNS)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was faster
                    raise
        return str(self.client.get_experiment_by_name(self._settings.experiment).experiment_id)

    def alone(self) -> AbstractContextManager[Any]:
        """Keeps other runs out of a SQLite store, where creating the database and a first registration both race."""
        if not (file := database(self._settings.uri)):
            return nullcontext()
        file.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{file}.lock")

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
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        try:
            with explaining(self._settings.uri):
                run_id = self.run_id
                self.client.set_terminated(run_id, status)
        except (UserError, OSError) as error:
            if kind is None:
                raise
            if not self._opened.exception():  # the error on its way out is the one to end with
                logging.getLogger("pipelines").warning("The MLflow run is not marked as ended: %s", error)
        finally:
            self._lock.release()

    def log(self, run_id: str, params: dict[str, Any] | None = None, metrics: dict[str, float] | None = None) -> None:
        from mlflow.entities import Param

        self.client.log_batch(
            run_id,
            [_metric(name, value, 0) for name, value in (metrics or {}).items()],
            [Param(name, str(value)[:_PARAM_LENGTH]) for name, value in (params or {}).items()],
        )

    def log_curve(self, name: str, values: Sequence[float]) -> None:
        """The steps from 1 on that the run does not have yet."""
        with explaining(self._settings.uri):
            known = {point.step for point in self.client.get_metric_history(self.run_id, name)}
            points = [_metric(name, value, step) for step, value in enumerate(values, 1) if step not in known]
            self.client.log_batch(self.run_id, points)

    def ranking(self) -> str:
        """The address, inside the UI, of this run's candidates from the best down."""
        view = {
            "searchFilter": f"tags.`mlflow.parentRunId` = '{self.run_id}'",
            "orderByKey": "metrics.`val_rank`",
        }
        return f"#/experiments/{self._experiment_id}/runs?{urlencode(view, quote_via=quote)}"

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
        tags = {**tags, "mlflow.parentRunId": self.run_id, "run": self._folder.path.name}
        run_id = self.client.create_run(self._experiment_id, tags=tags, run_name=name).info.run_id
        yield run_id
        self.client.set_terminated(run_id)

    def log_results(
        self, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = (), metrics: Mapping[str, float] | None = None
    ) -> None:
        """The summary's figures, the folder's files, and the rows as a table that the UI can show."""
        metrics = {**(metrics or {}), **{f"cost/{name}": value for name, value in summary["cost"].items()}}
        for name, entry in (summary.get("results", {}) | summary.get("baselines", {})).items():
            metrics |= {f"{name}/{kind}": scores["score"] for kind, scores in entry.items()}
        for name, entry in summary.get("comparison", {}).items():
            figures = dict(flattened(entry, f"comparison/{name}/"))
            metrics |= {key: value for key, value in figures.items() if isinstance(value, int | float)}
        with explaining(self._settings.uri):
            self.log(self.run_id, metrics=metrics)
            if verdict := summary.get("verdict"):
                self.client.set_tag(self.run_id, "gain", verdict["gain"])
                link = f"\n\n[The candidates, best first]({self.ranking()})" * ("candidates" in summary)
                note = f"{verdict['text']} {verdict['advice']}"[:4000] + link
                self.client.set_tag(self.run_id, "mlflow.note.content", note)
            for file in [*(self._folder.path / name for name in OUTPUTS), *self._folder.path.glob("submission-*")]:
                if file.exists():
                    self.client.log_artifact(self.run_id, str(file))
            if (adapter := self._folder.path / "adapter").is_dir():
                self.client.log_artifacts(self.run_id, str(adapter), "adapter")
            if rows:
                self._log_table(rows)

    def _log_table(self, rows: Sequence[dict[str, Any]]) -> None:
        """`log_table` would append on a resumed run, and turn the id 007 into 7."""
        columns = list(rows[0])
        table = {"columns": columns, "data": [[row[name] for name in columns] for row in rows]}
        self.client.log_dict(self.run_id, table, "rows.json")
        self.client.set_tag(self.run_id, "mlflow.loggedArtifacts", '[{"path": "rows.json", "type": "table"}]')


def _metric(name: str, value: float, step: int) -> Any:
    from mlflow.entities import Metric

    return Metric(re.sub(r"[^\w\-./ ]", "_", name)[:250], value, int(time.time() * 1000), step)


def _create_database(file: Path) -> None:
    """Under another name at first, since one that is killed halfway through its migrations cannot be opened."""
    import mlflow

    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}.partial")
    try:
        mlflow.MlflowClient(f"{_SQLITE}{partial}", f"{_SQLITE}{partial}").search_experiments(max_results=1)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
