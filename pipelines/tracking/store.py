"""A command's run in the MLflow store. Only the driver writes to it."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from evaluate.data.delimited import csv_text
from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import json_lines
from evaluate.results import Outcome
from optimize.advice import FILES
from pipelines.config.settings import MlflowSettings
from pipelines.report.overview import KINDS, answers, deciding_lead, label, subject
from pipelines.tracking import client, runs, views
from pipelines.tracking.client import absolute, without_password
from pipelines.tracking.folder import OUTPUTS, RunFolder
from pipelines.tracking.worker import Worker

_LEAD = ("points", "interval low", "interval high")
_WITHOUT_ROWS = (*FILES.values(), "adapter")
"""Nothing is learned from a private row."""
log = logging.getLogger("pipelines")
T = TypeVar("T")


class PrivateRows:
    """What a run knows of them."""

    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._messages: set[str] = set()

    def add(self, rows: Sequence[Sample], outcomes: Iterable[Mapping[str, Outcome]] = ()) -> None:
        """A failure's message may quote the row or name its photo, and notes and verdicts quote such messages."""
        self.ids |= {row.id for row in rows if row.private}
        for found in outcomes:
            failures = [found[key].failure for key in self.ids & found.keys()]
            self._messages |= {failure.message for failure in failures if failure and failure.message}

    def hidden(self, value: Any) -> Any:
        """A text, or any JSON value, without those messages."""
        if isinstance(value, dict):
            return {key: self.hidden(one) for key, one in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(one) for one in value]
        if isinstance(value, str):
            for message in sorted(self._messages, key=len, reverse=True):
                value = value.replace(message, "on a private row")
        return value

    def shareable(self, files: Sequence[Path]) -> tuple[list[Path], dict[str, str]]:
        """Of a run's files: those that may go as they are, and by name the text to send for some of the others.

        A file that is not known here, such as a submission, stays behind if the run has a private row.
        """
        whole: list[Path] = []
        rewritten: dict[str, str] = {}
        for file in files:
            if file.name == "screened.jsonl":
                lines = [line for line in _lines(file) if not line.get("private") and line["id"] not in self.ids]
                rewritten |= {"screened.jsonl": json_lines(lines), "screened.csv": csv_text(lines)}
            elif file.name == "screened.csv":
                continue
            elif not self.ids or file.name in _WITHOUT_ROWS:
                whole.append(file)
            elif file.name == "summary.json":
                rewritten[file.name] = json.dumps(self.hidden(json.loads(file.read_bytes())), indent=1)
            elif key := {"predictions.jsonl": "id", "reflections.jsonl": "sample_id"}.get(file.name):
                rewritten[file.name] = json_lines(line for line in _lines(file) if line[key] not in self.ids)
        return whole, rewritten


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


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
        self.call(runs.write_datasets, self.run_id, runs.profiles(rows))
        self.call(runs.write, self.run_id, runs.Entries(texts={"data.jsonl": json_lines(runs.listed_rows(rows))}))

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
        metrics = {**(metrics or {}), **_figures(summary)}
        self.call(runs.write, self.run_id, runs.Entries(self._tags(summary), {}, metrics, texts=texts, files=files))
        lessons = [
            {name: one[name] for name in ("id", "text", "frozen", "status", "source")} | one["evidence"]
            for one in summary.get("lessons", [])
        ]
        if named := {path: found for path, found in (("rows.json", rows), ("lessons.json", lessons)) if found}:
            self.call(runs.write, self.run_id, runs.tables(named))

    def _tags(self, summary: dict[str, Any]) -> dict[str, str]:
        tags = dict(summary.get("models", {}))
        if verdict := summary.get("verdict"):
            lines = [f"**{question}** {views.as_markdown(answer)}" for question, answer in answers(summary).items()]
            lines += [f"- {views.as_markdown(one['text'])}" for one in summary.get("lessons", []) if one["frozen"]]
            if "candidates" in summary:
                lines.insert(0, f"[The candidates, best first]({self.link})")  # further down, the UI covers it
            tags |= {"verdict": verdict["advice"]} | {
                "gain": verdict["gain"],
                "action": verdict["action"],
                "mlflow.note.content": "\n\n".join(lines),
            }
        return tags


def _figures(summary: dict[str, Any]) -> dict[str, float]:
    """Scores are in points. The UI lists names with a capital first, and cuts long ones short."""
    metrics: dict[str, float] = {}
    rows = "test" if "candidates" in summary else "scored"
    if "verdict" in summary:
        evidence, rival = deciding_lead(summary["verdict"])
        for kind, one in summary["results"][subject(summary)].items():
            metrics |= {f"{rows.title()} score/{KINDS[kind]}": round(100 * one["score"], 1)}
            metrics |= {f"{rows.title()} rows/{KINDS[kind]}": one["n"]}
        for name, lead in evidence["over"].items():
            title = f"{rows.title()} lead" if name == rival else f"{rows} lead/over {label(name)}"
            figures = dict(zip(_LEAD, (lead["difference"], *(lead["ci"] or ())), strict=False))
            metrics |= {f"{title}/{part}": round(100 * value, 1) for part, value in figures.items()}
    metrics |= {f"cost/{name}": value for name, value in summary["cost"].items()}
    for name, entry in (summary.get("results", {}) | summary.get("baselines", {})).items():
        for kind, one in entry.items():
            metrics[f"{rows} score/{label(name)}/{KINDS[kind]}"] = round(100 * one["score"], 1)
    for name, entry in summary.get("comparison", {}).items():
        metrics |= {f"per 1000/{label(name)}/{key}": 1000 * entry[key] for key in ("calls", "tokens", "money")}
    if "lessons" in summary:
        frozen = [one for one in summary["lessons"] if one["frozen"]]
        metrics |= {"lessons/tried": len(summary["lessons"]), "lessons/frozen": len(frozen)}
        metrics |= {f"lessons/{name}": sum(one["evidence"][name] for one in frozen) for name in ("fixed", "broke")}
    return metrics
