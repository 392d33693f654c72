"""An MLflow store's runs, traces and views. This imports MLflow, so only the worker and the UI import this."""

import json
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from filelock import FileLock, Timeout
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from evaluate.errors import UserError
from evaluate.files import digest
from pipelines.tracking.address import SQLITE, candidates_link, database
from pipelines.tracking.errors import locked
from pipelines.tracking.protocol import LOCK_SECONDS, ChildRun, Run, Span, Trace
from pipelines.tracking.traces import OUR_OWN, write_log

NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")
"""The codes by which the different stores say that they lack something."""

# The most characters that MLflow takes.
_KEY_LENGTH = 250
_PARAM_LENGTH = 6000
_TAG_LENGTH = 8000

_OPENS_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag on an experiment, the UI opens on its traces."""

# The UI's own two columns, which cannot be hidden.
_NAME_COLUMN = "attributes.`Run Name`"
_DATE_COLUMN = "runDateAndNestInfo"

# Widths of columns, in pixels.
_OWN_WIDTHS = {_NAME_COLUMN: 270, _DATE_COLUMN: 40}
_TAG_WIDTHS = {"outcome": 260, "selected": 90}
_MARGIN_WIDTH = 40
_LETTER_WIDTH = 7

_RELEASED_COLUMNS = ("val_rank", "selected", "val_target", "val_general", "val_rows", "val_calls")
"""All that the candidates of the first release have."""
_LEAST_SPAN_NS = 1000
"""Every span lasts at least this long, so that no two start together and the UI keeps their order."""


class Store:
    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._file = database(uri)

    @cached_property
    def client(self) -> Any:
        mlflow.set_tracking_uri(self._uri)  # the prompt registry and traces read the global one
        return mlflow.MlflowClient(self._uri, self._uri)

    @contextmanager
    def _alone(self, seconds: float = LOCK_SECONDS) -> Iterator[None]:
        """Keeps other runs out of a SQLite store, where the first writes of a database, prompt or tag race."""
        try:
            with FileLock(f"{self._file}.lock", seconds) if self._file else nullcontext():
                yield
        except Timeout as error:
            raise locked(self._uri, Path(error.lock_file).name) from None

    def open_run(
        self, experiment: str, name: str, tags: dict[str, str], params: dict[str, str], lock_seconds: float
    ) -> Run:
        """Finds the run with the same tag `folder_token`, or creates it.

        Children that a killed run left unfinished are deleted.
        """
        with self._alone(lock_seconds):
            if self._file and not self._file.exists():
                _create_database(self._file)
            experiment_id = self._experiment(experiment)
        found = self.client.search_runs([experiment_id], f"tags.folder_token = '{tags['folder_token']}'")
        run = found[0] if found else self.client.create_run(experiment_id, tags=tags, run_name=name)
        run_id = run.info.run_id
        if run.info.status != "FINISHED":
            self.client.update_run(run_id, "RUNNING")
        self.write(run_id, params={key: value for key, value in params.items() if key not in run.data.params})
        for child in self._children(run_id, "and attributes.status != 'FINISHED'"):
            self.client.delete_run(child.info.run_id)
        files_are_here = urlsplit(run.info.artifact_uri).scheme in ("", "file")
        return Run(run_id, experiment_id, is_local=bool(self._file) and files_are_here)

    def _experiment(self, name: str) -> str:
        """Returns the experiment's id, and creates the experiment if need be."""
        if not self.client.get_experiment_by_name(name):
            location = (self._file.parent / "mlartifacts").as_uri() if self._file else None
            with ignoring("RESOURCE_ALREADY_EXISTS"):  # on a server, another run may have been faster
                self.client.create_experiment(name, location, _OPENS_ON_RUNS)
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage == "deleted":
            raise UserError(f"The MLflow experiment {name} was deleted. Restore it, or name another mlflow.experiment.")
        return str(experiment.experiment_id)

    def _children(self, run_id: str, condition: str = "") -> list[Any]:
        experiment_id = self.client.get_run(run_id).info.experiment_id
        return list(self.client.search_runs([experiment_id], f"tags.`mlflow.parentRunId` = '{run_id}' {condition}"))

    def end_run(self, run_id: str, status: str) -> None:
        """A run that has finished once keeps its results, and so its status. Unfinished children end as given."""
        for run in (self.client.get_run(run_id), *self._children(run_id, "and attributes.status = 'RUNNING'")):
            if run.info.status != "FINISHED" or status == "FINISHED":
                self.client.set_terminated(run.info.run_id, status)

    def write(
        self,
        run_id: str,
        *,
        metrics: Mapping[str, float] | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
        texts: Mapping[str, str] | None = None,
        files: Sequence[Path] = (),
        step: int = 0,
    ) -> None:
        """`texts` are artifacts, by their paths. `files` may hold folders too."""
        self.client.log_batch(
            run_id,
            [_metric(name, value, step) for name, value in (metrics or {}).items()],
            [Param(_key(name), _fitted(str(value))) for name, value in (params or {}).items()],
            [RunTag(name, value[:_TAG_LENGTH]) for name, value in (tags or {}).items()],
        )
        for path, text in (texts or {}).items():
            self.client.log_text(run_id, text, path)
        for file in files:
            self.client.log_artifact(run_id, str(file))

    def write_curve(self, run_id: str, name: str, values: Sequence[float]) -> None:
        """Writes those steps, counted from 1, that the run does not have yet."""
        known = {point.step for point in self.client.get_metric_history(run_id, name)}
        new = [_metric(name, value, step) for step, value in enumerate(values, 1) if step not in known]
        self.client.log_batch(run_id, new)

    def write_children(self, parent: Run, children: Mapping[str, ChildRun], are_final: bool) -> None:
        """`children` go by name. One that an earlier attempt has finished stays, unless it has turned out otherwise."""
        known = {run.info.run_name: run for run in self._children(parent.id)}
        for name, child in children.items():
            run = known.get(name)
            if run and run.info.status == "FINISHED":
                if not (are_final and _has_changed(run, child)):
                    continue
                self.client.delete_run(run.info.run_id)
                run = None
            if run is None:
                tags = {"mlflow.parentRunId": parent.id}
                run = self.client.create_run(parent.experiment_id, tags=tags, run_name=name)
            self.write(
                run.info.run_id,
                metrics=_not_yet_written(child.metrics, run.data.metrics),
                params=_not_yet_written(child.params, run.data.params),
                tags=_not_yet_written(child.tags, run.data.tags),
                texts=child.texts,
                step=child.step,
            )
            if are_final:
                self.client.set_terminated(run.info.run_id)

    def write_datasets(self, run_id: str, counts: dict[str, dict[str, int]]) -> None:
        """`counts` go by split. Runs on the same rows get the same digests, by which the UI can filter."""
        run = self.client.get_run(run_id).data
        path = run.params.get("data.path", "None")
        name = "rows" if path == "None" else Path(path).name
        source = json.dumps({"uri": path})
        inputs = []
        for split, profile in counts.items():
            version = digest([run.tags.get("data_hash", run_id), split])[:8]
            dataset = Dataset(name, version, "local", source, profile=json.dumps(profile))
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
        with self._alone():
            self.client.log_inputs(run_id, inputs)

    def write_traces(self, run: Run, name: str, traces: Sequence[Trace]) -> int:
        """Returns how many did not arrive, since MLflow raises nothing for a trace that it loses."""
        for trace in self._missing(run, traces):  # a resumed run has some already
            _write_trace(run, name, trace)
        return len(self._missing(run, traces))

    def _missing(self, run: Run, traces: Sequence[Trace]) -> list[Trace]:
        logged = self.client.search_traces(locations=[run.experiment_id], run_id=run.id, include_spans=False)
        logged_rows = {trace.info.tags.get("row") for trace in logged}
        return [trace for trace in traces if trace.tags["row"] not in logged_rows]

    def write_log(self, experiment: str, folder: Path) -> Path:
        """Writes that experiment's traces as a chat log, and returns its file."""
        return write_log(self.client, experiment, folder)

    def download(self, run_id: str, paths: Sequence[str], folder: Path) -> list[Path]:
        """Downloads those of the artifacts that the run has."""
        parents = {path.rpartition("/")[0] or None for path in paths}
        there = {artifact.path for parent in parents for artifact in self.client.list_artifacts(run_id, parent)}
        return [Path(self.client.download_artifacts(run_id, path, str(folder))) for path in paths if path in there]

    def save_view(self, run_id: str, columns: Sequence[str]) -> None:
        """Saves a view of the run's candidates, and links to it from the experiment's description."""
        run = self.client.get_run(run_id).info
        state = json.dumps(_view_state(run_id, columns))
        view = {"name": f"Candidates of {run.run_name}", "createdAt": run.start_time, "state": state}
        self.client.set_experiment_tag(run.experiment_id, f"mlflow.sharedViewState.{run_id}", json.dumps(view))
        note = self.client.get_experiment(run.experiment_id).tags.get("mlflow.note.content", "")
        if not note or note.startswith("[The latest candidates]"):  # a user's own description stays
            note = f"[The latest candidates]({candidates_link(run.experiment_id, run_id)})"
            with self._alone():
                self.client.set_experiment_tag(run.experiment_id, "mlflow.note.content", note)

    def latest_view(self) -> str:
        """Returns the link to the candidates of the newest optimize run, or "" if there is no such run."""
        experiments = {one.experiment_id: one for one in self.client.search_experiments()}
        runs = self.client.search_runs(list(experiments), "tags.command = 'optimize'", max_results=1)
        if not runs:
            return ""
        run = runs[0].info
        if f"mlflow.sharedViewState.{run.run_id}" not in experiments[run.experiment_id].tags:
            self.save_view(run.run_id, _RELEASED_COLUMNS)
        return candidates_link(run.experiment_id, run.run_id)


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    """Suppresses MLflow's errors with these codes."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


def _create_database(file: Path) -> None:
    """It has another name at first, since a database that is killed halfway through its migrations cannot be opened."""
    unfinished = file.with_name(f".{file.name}.{uuid.uuid4().hex}.partial")
    try:
        mlflow.MlflowClient(f"{SQLITE}{unfinished}", f"{SQLITE}{unfinished}").search_experiments(max_results=1)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _has_changed(run: Any, child: ChildRun) -> bool:
    """The first release wrote no digest, so its runs count as unchanged."""
    return run.data.tags.get("digest") not in (None, child.tags["digest"])


def _not_yet_written(values: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Each value that is written takes time."""
    return {name: value for name, value in values.items() if written.get(_key(name)) != value}


def _view_state(run_id: str, columns: Sequence[str]) -> dict[str, Any]:
    """`columns` are metrics and tags. The candidates go by "place", or else by the first column, highest first."""
    widths = {}
    for name in columns:
        if name in _TAG_WIDTHS:
            widths[f"tags.`{name}`"] = _TAG_WIDTHS[name]
        else:
            widths[f"metrics.`{name}`"] = _MARGIN_WIDTH + _LETTER_WIDTH * len(name)
    has_places = "place" in columns
    return {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{run_id}'",
        "orderByKey": f"metrics.`{'place' if has_places else columns[0]}`",
        "orderByAsc": has_places,
        "selectedColumns": list(widths),
        "columnOrder": [*_OWN_WIDTHS, *widths],
        "columnWidths": _OWN_WIDTHS | widths,
    }


def _write_trace(run: Run, name: str, trace: Trace) -> None:
    """The calls were made earlier, so the spans are laid end to end, to finish about now."""
    seconds = sum(span.usage.seconds for span in trace.spans if span.usage)
    clock = time.time_ns() - int(1e9 * seconds)
    root = mlflow.start_span_no_context(
        name,
        "CHAIN",
        inputs=trace.inputs,
        metadata={"mlflow.sourceRun": run.id},
        tags=trace.tags | {OUR_OWN: "test row"},
        experiment_id=run.experiment_id,
        start_time_ns=clock,
    )
    for span in trace.spans:
        clock = _write_span(root, span, clock)
    root.end({"messages": [{"role": "assistant", "content": trace.answer}]}, end_time_ns=clock)
    if trace.is_right is not None:  # the list of traces has a column for each assessment, and none for a tag
        why = f"The right answer is: {trace.reference}" if trace.reference else None
        with ignoring(*NOT_THERE):  # the trace was lost
            mlflow.log_feedback(trace_id=root.trace_id, name="right", value=trace.is_right, rationale=why)


def _write_span(root: Any, span: Span, start_ns: int) -> int:
    """Returns the time at which the span ends."""
    kind = "LLM" if span.usage else "TOOL"
    written = mlflow.start_span_no_context(span.name, kind, root, span.inputs, start_time_ns=start_ns)
    end_ns = start_ns + _LEAST_SPAN_NS
    if span.usage:
        tokens = {
            "input_tokens": span.usage.prompt_tokens,
            "output_tokens": span.usage.completion_tokens,
            "total_tokens": span.usage.tokens,
        }
        written.set_attribute("mlflow.chat.tokenUsage", tokens)
        end_ns += int(1e9 * span.usage.seconds)
    written.end(span.outputs, end_time_ns=end_ns)
    return end_ns


def _key(name: str) -> str:
    return re.sub(r"[^\w\-./ ]", "_", name)[:_KEY_LENGTH]


def _fitted(value: str) -> str:
    """Two long values that differ only past the cut must still differ in a comparison."""
    if len(value) <= _PARAM_LENGTH:
        return value
    ending = f"... (hash {digest(value)[:8]})"
    return value[: _PARAM_LENGTH - len(ending)] + ending


def _metric(name: str, value: float, step: int) -> Any:
    return Metric(_key(name), value, int(time.time() * 1000), step)
