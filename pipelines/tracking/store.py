"""A command's run in the MLflow store. Only the driver writes to it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, TypeVar

from evaluate.errors import UserError
from pipelines.config.compose import flattened
from pipelines.config.settings import MlflowSettings
from pipelines.tracking import client, runs
from pipelines.tracking.address import absolute, database, without_password
from pipelines.tracking.client import connect, explaining
from pipelines.tracking.folder import OUTPUTS, RunFolder
from pipelines.tracking.worker import Worker

__all__ = ["Tracker", "absolute", "connect", "database", "explaining", "without_password"]

log = logging.getLogger("pipelines")
T = TypeVar("T")


class Tracker:
    """A command's parent run, for use in `with`. It opens in the background, since MLflow starts as slowly as Ray.

    It changes nothing in this process: MLflow runs in the worker.
    """

    def __init__(
        self, settings: MlflowSettings, folder: RunFolder, tags: dict[str, str], params: dict[str, Any]
    ) -> None:
        self.uri, self.folder = absolute(settings.uri), folder
        with ExitStack() as held:
            held.callback(folder.lock().release)
            folder.claim()
            self.worker = held.enter_context(Worker.shared())
            params = params | {"mlflow.uri": without_password(settings.uri)}
            entries = runs.Entries(tags | {"folder_token": folder.token}, {k: str(v) for k, v in params.items()})
            name = folder.path.absolute().name
            self._opened = self.submit(runs.open_run, settings.experiment, name, entries, client.LOCK_SECONDS)
            self._held = held.pop_all()

    def submit(self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        """Starts one of the worker's jobs on this store."""
        return self.worker.submit(self.uri, job, *arguments)

    def call(self, job: Callable[..., T], *arguments: Any) -> T:
        return self.submit(job, *arguments).result()

    @property
    def run(self) -> runs.Run:
        return self._opened.result()

    @property
    def run_id(self) -> str:
        return self.run.id

    def wait(self) -> None:
        """So that a bad store is found before any call is paid for."""
        self._opened.result()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: BaseException | None, _: object) -> None:
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        with self._held:
            try:
                self.call(runs.end_run, self.run_id, status)
            except (UserError, OSError) as error:
                if kind is None:
                    raise
                if not self._opened.exception() and str(error) != str(leaving):  # one message for one cause
                    log.warning("The MLflow run is not marked as ended: %s", error)

    def log_curve(self, name: str, values: Sequence[float]) -> None:
        """The steps from 1 on that the run does not have yet."""
        self.call(runs.write_curve, self.run_id, name, values)

    def log_results(
        self, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = (), metrics: Mapping[str, float] | None = None
    ) -> None:
        """The summary's figures, the folder's files, and the rows as a table that the UI can show."""
        tags = {}
        if verdict := summary.get("verdict"):
            tags = {"gain": verdict["gain"], "mlflow.note.content": f"{verdict['text']} {verdict['advice']}"[:4000]}
        folder = self.folder.path.absolute()
        files = [*(folder / name for name in (*OUTPUTS, "adapter")), *folder.glob("submission-*")]
        entries = runs.Entries(
            tags, metrics={**(metrics or {}), **_figures(summary)}, files=[file for file in files if file.exists()]
        )
        self.call(runs.write, self.run_id, entries)
        if rows:
            self.call(runs.write, self.run_id, runs.table(rows))


def _figures(summary: dict[str, Any]) -> dict[str, float]:
    metrics = {f"cost/{name}": value for name, value in summary["cost"].items()}
    for name, entry in (summary.get("results", {}) | summary.get("baselines", {})).items():
        metrics |= {f"{name}/{kind}": scores["score"] for kind, scores in entry.items()}
    for name, entry in summary.get("comparison", {}).items():
        figures = dict(flattened(entry, f"comparison/{name}/"))
        metrics |= {key: value for key, value in figures.items() if isinstance(value, int | float)}
    return metrics
