"""A command's run in the MLflow store. Only the driver writes to it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import json_lines
from pipelines.config.compose import flattened
from pipelines.config.settings import MlflowSettings
from pipelines.tracking import client, datasets, runs, views
from pipelines.tracking.address import absolute, without_password
from pipelines.tracking.folder import OUTPUTS, RunFolder
from pipelines.tracking.privacy import PrivateRows
from pipelines.tracking.worker import Worker

log = logging.getLogger("pipelines")
T = TypeVar("T")


class Tracker:
    """A command's parent run, for use in `with`. It opens in the background, since MLflow starts as slowly as Ray.

    It changes nothing in this process: MLflow runs in the worker.
    """

    def __init__(
        self, settings: MlflowSettings, folder: RunFolder, tags: dict[str, str], params: dict[str, Any]
    ) -> None:
        self.uri, self.experiment, self.folder = absolute(settings.uri), settings.experiment, folder
        self.private = PrivateRows()
        self.background = ThreadPoolExecutor(1)
        """For writing that the run does not wait for. What has not begun when the run ends is dropped."""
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

    @property
    def link(self) -> str:
        """To the run's candidates, inside the UI."""
        return views.link(self.run.experiment_id, self.run_id)

    def wait(self) -> None:
        """So that a bad store is found before any call is paid for."""
        self._opened.result()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: BaseException | None, _: object) -> None:
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        with self._held:
            self.background.shutdown(cancel_futures=True)
            try:
                self.call(runs.end_run, self.run_id, status)
            except (UserError, OSError) as error:
                if kind is None:
                    raise
                if not self._opened.exception() and str(error) != str(leaving):  # one message for one cause
                    log.warning("The MLflow run is not marked as ended: %s", error)

    def log_data(self, rows: Sequence[Sample]) -> None:
        """All of the run's rows, as its data set. Of the private ones, only the count is logged."""
        self.private.add(rows)
        self.call(datasets.write, self.run_id, datasets.profiles(rows))
        self.call(runs.write, self.run_id, runs.Entries(texts={"data.jsonl": json_lines(datasets.listed(rows))}))

    def log_curve(self, name: str, values: Sequence[float]) -> None:
        """The steps from 1 on that the run does not have yet."""
        self.call(runs.write_curve, self.run_id, name, values)

    def log_results(
        self, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = (), metrics: Mapping[str, float] | None = None
    ) -> None:
        """The summary's figures, the folder's files, and `rows`, none of them private, as a table for the UI."""
        folder = self.folder.path.absolute()
        files = [*(folder / name for name in (*OUTPUTS, "adapter")), *folder.glob("submission-*")]
        files, texts = [file for file in files if file.exists()], dict[str, str]()
        if not self.run.is_local:
            files, texts = self.private.shareable(files)
            summary = self.private.hidden(summary)
        figures = {**(metrics or {}), **_figures(summary)}
        self.call(runs.write, self.run_id, runs.Entries(self._tags(summary), {}, figures, texts=texts, files=files))
        lessons = [
            {name: one[name] for name in ("id", "text", "frozen", "status", "source")} | one["evidence"]
            for one in summary.get("lessons", [])
        ]
        if named := {path: found for path, found in (("rows.json", rows), ("lessons.json", lessons)) if found}:
            self.call(runs.write, self.run_id, runs.tables(named))

    def _tags(self, summary: dict[str, Any]) -> dict[str, str]:
        tags = dict(summary.get("models", {}))
        if verdict := summary.get("verdict"):
            lines = [f"**{views.as_markdown(verdict['advice'])}**", views.as_markdown(verdict["text"])]
            lines += [f"- {views.as_markdown(one['text'])}" for one in summary.get("lessons", []) if one["frozen"]]
            if "candidates" in summary:
                lines.insert(0, f"[The candidates, best first]({self.link})")  # further down, the UI covers it
            tags |= {"gain": verdict["gain"], "action": verdict["action"], "mlflow.note.content": "\n\n".join(lines)}
        return tags


def _figures(summary: dict[str, Any]) -> dict[str, float]:
    metrics = {f"cost/{name}": value for name, value in summary["cost"].items()}
    for name, entry in (summary.get("results", {}) | summary.get("baselines", {})).items():
        metrics |= {f"{name}/{kind}": scores["score"] for kind, scores in entry.items()}
    for name, entry in summary.get("comparison", {}).items():
        figures = dict(flattened(entry, f"comparison/{name}/"))
        metrics |= {key: value for key, value in figures.items() if isinstance(value, int | float)}
    if "lessons" in summary:
        frozen = [one for one in summary["lessons"] if one["frozen"]]
        metrics |= {"lessons/tried": len(summary["lessons"]), "lessons/frozen": len(frozen)}
        metrics |= {f"lessons/{name}": sum(one["evidence"][name] for one in frozen) for name in ("fixed", "broke")}
    return metrics
