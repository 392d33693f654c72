"""A command's run in the MLflow store. Only the driver writes to it."""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import json_lines
from pipelines.config.settings import MlflowSettings
from pipelines.tracking.address import candidates_link, without_password
from pipelines.tracking.folder import RunFolder
from pipelines.tracking.private import Artifacts, PrivateRows
from pipelines.tracking.protocol import LOCK_SECONDS, Run
from pipelines.tracking.summaries import metrics_of, tables_of, verdict_tags
from pipelines.tracking.worker import open_store

log = logging.getLogger("pipelines")


class Tracker:
    """A command's parent run, for use in `with`. It opens in the background, since MLflow starts as slowly as Ray.

    It changes nothing in this process: MLflow runs in the worker.
    """

    def __init__(self, settings: MlflowSettings, folder: RunFolder, task: str, params: dict[str, Any]) -> None:
        self.experiment = settings.experiment
        self.folder = folder
        self.private = PrivateRows()
        self.background = ThreadPoolExecutor(1)
        """This thread does the writing that the run does not wait for."""
        params = params | {"mlflow.uri": without_password(settings.uri)}
        with ExitStack() as held:
            held.callback(folder.claim().release)
            self.store = held.enter_context(open_store(settings.uri))
            self._opened = self.background.submit(
                self.store.open_run,
                experiment=self.experiment,
                name=folder.path.absolute().name,
                tags=folder.tags | {"task": task},
                params={key: str(value) for key, value in params.items()},
                lock_seconds=LOCK_SECONDS,
            )
            self._held = held.pop_all()

    @property
    def run(self) -> Run:
        """This waits until the run is open, so that a bad store is found before any call is paid for."""
        return self._opened.result()

    @property
    def link(self) -> str:
        return candidates_link(self.run.experiment_id, self.run.id)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: BaseException | None, _: object) -> None:
        with self._held:
            self.background.shutdown()
            try:
                self.store.end_run(self.run.id, _status(kind))
            except (UserError, OSError) as error:
                if kind is None:
                    raise
                is_already_told = self._opened.exception() or str(error) == str(leaving)
                if not is_already_told:
                    log.warning("The MLflow run is not marked as ended: %s", error)

    def shown(self, value: Any) -> Any:
        """Returns a text, or any JSON value, as the store may have it. A remote one gets nothing of private rows."""
        return value if self.run.is_local else self.private.hidden(value)

    def log_data(self, rows: Sequence[Sample]) -> None:
        """Logs all of the run's rows as its data set. Of the private ones, only the count is logged."""
        self.private.add(rows)
        splits = dict.fromkeys(row.split for row in rows)
        counts = {split or "all": _counts([row for row in rows if row.split == split]) for split in splits}
        lines = [_line(row) for row in rows if not row.private]
        self.store.write_datasets(self.run.id, counts)
        self.store.write(self.run.id, texts={"data.jsonl": json_lines(lines)})

    def log_results(self, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = (), **metrics: float) -> None:
        """Logs the summary's figures, the folder's files, and `rows`, none of them private, as a table for the UI."""
        summary = self.shown(summary)
        files = self.folder.outputs()
        artifacts = Artifacts(files, texts={}) if self.run.is_local else self.private.shareable(files)
        tables = tables_of(summary, rows)
        tags = {"mlflow.loggedArtifacts": json.dumps([{"path": path, "type": "table"} for path in tables])}
        tags |= summary.get("models", {})
        if "verdict" in summary:
            tags |= verdict_tags(summary, self.link)
        self.store.write(
            self.run.id,
            metrics=metrics | metrics_of(summary),
            tags=tags,
            texts=artifacts.texts | tables,
            files=artifacts.files,
        )


def _status(leaving_with: type[BaseException] | None) -> str:
    if leaving_with is None:
        return "FINISHED"
    return "KILLED" if leaving_with is KeyboardInterrupt else "FAILED"


def _counts(rows: Sequence[Sample]) -> dict[str, int]:
    return {
        "num_rows": len(rows),
        "ambiguous": sum(row.ambiguous for row in rows),
        "private": sum(row.private for row in rows),
        "groups": len({row.group for row in rows}),
    }


def _line(row: Sample) -> dict[str, Any]:
    return {
        "id": row.id,
        "split": row.split,
        "instruction": row.instruction,
        "ambiguous": row.ambiguous,
        "images": [{"name": Path(image.name).name, "sha256": image.digest} for image in row.images],
    }
