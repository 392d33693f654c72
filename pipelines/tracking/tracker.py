"""A command's run in the MLflow store. Only the driver writes to it."""

import html
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import csv_text, json_lines
from evaluate.results import Outcome
from optimize.experience import FILES
from pipelines.config.settings import MlflowSettings
from pipelines.report import figures
from pipelines.report.names import KINDS, label
from pipelines.report.overview import answers, deciding_contest, subject
from pipelines.tracking import worker
from pipelines.tracking.folder import DOUBTFUL, OUTPUTS, RunFolder
from pipelines.tracking.worker import Run, candidates_link, open_store, without_password

_LEAD = ("points", "interval low", "interval high")
_WITHOUT_ROWS = (*FILES.values(), "adapter", DOUBTFUL)
"""Nothing is learned from a private row."""
log = logging.getLogger("pipelines")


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
        whole, rewritten = list[Path](), dict[str, str]()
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

    def __init__(self, settings: MlflowSettings, folder: RunFolder, task: str, params: dict[str, Any]) -> None:
        self.experiment, self.folder, self.private = settings.experiment, folder, PrivateRows()
        self.background = ThreadPoolExecutor(1)
        """For writing that the run does not wait for."""
        with ExitStack() as held:
            held.callback(folder.claim().release)
            self.store = held.enter_context(open_store(settings.uri))
            params = {k: str(one) for k, one in (params | {"mlflow.uri": without_password(settings.uri)}).items()}
            run = self.experiment, folder.path.absolute().name, {"tags": folder.tags | {"task": task}, "params": params}
            self._opened = self.background.submit(self.store.open_run, *run, worker.LOCK_SECONDS)
            self._held = held.pop_all()

    @property
    def run(self) -> Run:
        """Waits until it is open, so that a bad store is found before any call is paid for."""
        return self._opened.result()

    @property
    def link(self) -> str:
        return candidates_link(self.run.experiment_id, self.run.id)

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, leaving: BaseException | None, _: object) -> None:
        status = "FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED"
        with self._held:
            self.background.shutdown()
            try:
                self.store.end_run(self.run.id, status)
            except (UserError, OSError) as error:
                if kind is None:
                    raise
                if not self._opened.exception() and str(error) != str(leaving):  # one message for one cause
                    log.warning("The MLflow run is not marked as ended: %s", error)

    def shown(self, value: Any) -> Any:
        """As the store may have it."""
        return value if self.run.is_local else self.private.hidden(value)

    def log_data(self, rows: Sequence[Sample]) -> None:
        """All of the run's rows, as its data set. Of the private ones, only the count is logged."""
        self.private.add(rows)
        counts, lines = {}, []
        for split in dict.fromkeys(row.split for row in rows):
            members = [row for row in rows if row.split == split]
            marked = {name: sum(getattr(row, name) for row in members) for name in ("ambiguous", "private")}
            counts[split or "all"] = {"num_rows": len(members), **marked, "groups": len({row.group for row in members})}
        for row in (row for row in rows if not row.private):
            images = [{"name": Path(image.name).name, "sha256": image.digest} for image in row.images]
            lines.append({k: getattr(row, k) for k in ("id", "split", "instruction", "ambiguous")} | {"images": images})
        self.store.write_datasets(self.run.id, counts)
        self.store.write(self.run.id, texts={"data.jsonl": json_lines(lines)})

    def log_results(self, summary: dict[str, Any], rows: Sequence[dict[str, Any]] = (), **metrics: float) -> None:
        """The summary's figures, the folder's files, and `rows`, none of them private, as a table for the UI."""
        folder, summary = self.folder.path.absolute(), self.shown(summary)
        files = [*filter(Path.exists, (folder / name for name in (*OUTPUTS, "adapter"))), *folder.glob("submission-*")]
        files, texts = (files, {}) if self.run.is_local else self.private.shareable(files)
        columns = ("id", "text", "frozen", "status", "source")
        lessons = [{name: one[name] for name in columns} | one["evidence"] for one in summary.get("lessons", [])]
        tables = {"rows.json": rows, "lessons.json": lessons, **_mistake_tables(summary)}
        tables = {path: found for path, found in tables.items() if found}
        for path, found in tables.items():  # `log_table` would append on a resumed run, and turn the id 007 into 7
            texts[path] = json.dumps({"columns": [*found[0]], "data": [[*row.values()] for row in found]}, default=str)
        tags = {"mlflow.loggedArtifacts": json.dumps([{"path": path, "type": "table"} for path in tables])}
        tags |= summary.get("models", {}) | (self._verdict_tags(summary) if "verdict" in summary else {})
        self.store.write(self.run.id, files=files, tags=tags, metrics=metrics | _figures(summary), texts=texts)

    def _verdict_tags(self, summary: dict[str, Any]) -> dict[str, str]:
        lines = [f"**{question}** {_as_markdown(answer)}" for question, answer in answers(summary).items()]
        lines += [f"- {_as_markdown(one['text'])}" for one in summary.get("lessons", []) if one["frozen"]]
        if "candidates" in summary:
            lines.insert(0, f"[The candidates, best first]({self.link})")  # further down, the UI covers it
        if summary.get("diagnosis"):
            lines.append(f"**Where does it go wrong?** {_as_markdown(summary['diagnosis'])}")
        tags = {"gain": summary["verdict"]["gain"], "action": action_in_words(summary["verdict"])}
        return tags | {"verdict": summary["verdict"]["advice"], "mlflow.note.content": "\n\n".join(lines)}


def action_in_words(verdict: dict[str, Any]) -> str:
    """On a run or a version, "keep" would read as advice to keep that one."""
    return "do not deploy" if verdict["action"] == "keep" else str(verdict["action"])


def _mistake_tables(summary: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """By their paths: the kinds of request, and a confusion matrix for each that has labels."""
    tables = {"mistakes.json": figures.mistake_table(summary)}
    for place, entry in enumerate(summary.get("mistakes", []), 1):
        if "confusion" in entry:
            tables[_metric_name("confusion", f"{place} {entry['kind']}") + ".json"] = figures.confusion_table(entry)
    return {
        path: [dict(zip([header[0] or "kind", *header[1:]], row, strict=True)) for row in rows]
        for path, (header, rows) in tables.items()
    }


def _as_markdown(text: str) -> str:
    """A description is Markdown, and a user's or a model's text must stay text in it."""
    return re.sub(r"[\\`*_\[\]#|]", r"\\\g<0>", html.escape(text, quote=False))


def _metric_name(*parts: str) -> str:
    """MLflow takes a name for a path, so a part of the user's own may hold no slash and be no mere dots."""
    return "/".join(re.sub(r"[^\w. -]|^\.", "_", part.replace('"', ""))[:80] or "_" for part in parts)


def _figures(summary: dict[str, Any]) -> dict[str, float]:
    """Scores are in points. The UI lists names with a capital first, and cuts long ones short."""
    metrics: dict[str, float] = {}
    rows = "test" if "candidates" in summary else "scored"
    if "verdict" in summary:
        contest = deciding_contest(summary["verdict"])
        for kind, one in summary["results"][subject(summary)].items():
            metrics |= {f"{rows.title()} score/{KINDS[kind]}": round(100 * one["score"], 1)}
            metrics |= {f"{rows.title()} rows/{KINDS[kind]}": one["n"]}
        for name, lead in contest.evidence["over"].items():
            title = f"{rows.title()} lead" if name == contest.rival else f"{rows} lead/over {label(name)}"
            parts = dict(zip(_LEAD, (lead["difference"], *(lead["ci"] or ())), strict=False))
            metrics |= {f"{title}/{part}": round(100 * value, 1) for part, value in parts.items()}
    metrics |= {f"cost/{name}": value for name, value in summary["cost"].items()}
    for name, entry in (summary.get("results", {}) | summary.get("baselines", {})).items():
        for kind, one in entry.items():
            metrics[f"{rows} score/{label(name)}/{KINDS[kind]}"] = round(100 * one["score"], 1)
            for field, scores in one.get("by_field", {}).items():
                metrics[_metric_name("field", field, label(name), KINDS[kind])] = round(100 * scores["score"], 1)
    for name, entry in summary.get("comparison", {}).items():
        metrics |= {f"per 1000/{label(name)}/{key}": 1000 * entry[key] for key in ("calls", "tokens", "money")}
    for entry in summary.get("mistakes", []):
        metrics[_metric_name("by kind", entry["kind"])] = round(100 * entry["score"], 1)
    if "lessons" in summary:
        frozen = [one for one in summary["lessons"] if one["frozen"]]
        metrics |= {"lessons/tried": len(summary["lessons"]), "lessons/frozen": len(frozen)}
        metrics |= {f"lessons/{name}": sum(one["evidence"][name] for one in frozen) for name in ("fixed", "broke")}
    return metrics
