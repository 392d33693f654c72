"""The worker's jobs on MLflow runs, their data sets and their traces. Each takes the store's address first."""

import hashlib
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evaluate.data.sample import Sample
from evaluate.errors import UserError
from evaluate.files import digest
from evaluate.models.protocol import Usage
from pipelines.tracking.client import alone, connect, create_database, database

_PARAM_LENGTH = 6000
_TAG_LENGTH = 8000
_OPENS_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}
"""Otherwise the UI opens on traces."""
MOST_TRACES = 9


@dataclass(frozen=True, slots=True)
class Run:
    id: str
    experiment_id: str
    is_local: bool
    """Whether the run and its files are on this machine's disk. A server never counts: its port may be a tunnel."""


@dataclass(frozen=True, slots=True)
class Entries:
    """What to add to a run."""

    tags: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    step: int = 0
    texts: Mapping[str, str] = field(default_factory=dict)
    """Artifacts, by their paths in the run."""
    files: Sequence[Path] = ()
    """Files and folders to upload under their own names."""


def open_run(uri: str, experiment: str, name: str, entries: Entries, lock_seconds: float) -> Run:
    """The run with the tag `folder_token` of `entries`, which is made if there is none."""
    file = database(uri)
    with alone(uri, lock_seconds):
        if file and not file.exists():
            create_database(file)
        client = connect(uri)
        experiment_id = _experiment(client, experiment, (file.parent / "mlartifacts").as_uri() if file else None)
    found = client.search_runs([experiment_id], f"tags.folder_token = '{entries.tags['folder_token']}'")
    run = found[0] if found else client.create_run(experiment_id, tags=dict(entries.tags), run_name=name)
    if run.info.status != "FINISHED":
        client.update_run(run.info.run_id, "RUNNING")
    new = {key: value for key, value in entries.params.items() if key not in run.data.params}
    write(uri, run.info.run_id, Entries(params=new))
    files_are_here = urlsplit(run.info.artifact_uri).scheme in ("", "file")
    return Run(run.info.run_id, experiment_id, bool(file) and files_are_here)


def _experiment(client: Any, name: str, location: str | None) -> str:
    from mlflow.exceptions import MlflowException

    if not client.get_experiment_by_name(name):
        try:
            client.create_experiment(name, location, _OPENS_ON_RUNS)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was faster
                raise
    experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage == "deleted":
        raise UserError(f"The MLflow experiment {name} was deleted. Restore it, or choose another mlflow.experiment.")
    return str(experiment.experiment_id)


def end_run(uri: str, run_id: str, status: str) -> None:
    """A run that has finished once keeps its results, and so its status. The children left unfinished end as given."""
    client = connect(uri)
    if status == "FINISHED" or client.get_run(run_id).info.status != "FINISHED":
        client.set_terminated(run_id, status)
    if status != "FINISHED":
        query = f"tags.`mlflow.parentRunId` = '{run_id}' and attributes.status = 'RUNNING'"
        for child in client.search_runs([client.get_run(run_id).info.experiment_id], query):
            client.set_terminated(child.info.run_id, status)


def tags_of(uri: str, run_id: str) -> dict[str, str]:
    return dict(connect(uri).get_run(run_id).data.tags)


def delete_run(uri: str, run_id: str) -> None:
    connect(uri).delete_run(run_id)


def write(uri: str, run_id: str, entries: Entries) -> None:
    from mlflow.entities import Param, RunTag

    client = connect(uri)
    client.log_batch(
        run_id,
        [_metric(name, value, entries.step) for name, value in entries.metrics.items()],
        [Param(_key(name), _fitted(str(value))) for name, value in entries.params.items()],
        [RunTag(name, value[:_TAG_LENGTH]) for name, value in entries.tags.items()],
    )
    for path, text in entries.texts.items():
        client.log_text(run_id, text, path)
    for file in entries.files:
        client.log_artifact(run_id, str(file))  # takes a folder too


def write_curve(uri: str, run_id: str, name: str, values: Sequence[float]) -> None:
    """The steps from 1 on that the run does not have yet."""
    client = connect(uri)
    known = {point.step for point in client.get_metric_history(run_id, name)}
    client.log_batch(run_id, [_metric(name, value, step) for step, value in enumerate(values, 1) if step not in known])


def tables(named: Mapping[str, Sequence[Mapping[str, Any]]]) -> Entries:
    """By their paths, as the UI shows them. `log_table` would append on a resumed run, and turn the id 007 into 7."""
    texts = {
        path: json.dumps({"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}, default=str)
        for path, rows in named.items()
    }
    return Entries(
        {"mlflow.loggedArtifacts": json.dumps([{"path": path, "type": "table"} for path in texts])}, texts=texts
    )


def finished_children(uri: str, parent: Run) -> dict[str, tuple[str, dict[str, str]]]:
    """The id and the tags of each, by name. Those that a killed run left half written are deleted."""
    client, finished = connect(uri), {}
    for child in client.search_runs([parent.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.id}'"):
        if child.info.status == "FINISHED":
            finished[child.info.run_name] = child.info.run_id, child.data.tags
        else:
            client.delete_run(child.info.run_id)
    return finished


def add_child(uri: str, parent: Run, name: str, entries: Entries) -> str:
    tags = {name: value[:_TAG_LENGTH] for name, value in entries.tags.items()} | {"mlflow.parentRunId": parent.id}
    run_id = str(connect(uri).create_run(parent.experiment_id, tags=tags, run_name=name).info.run_id)
    write(uri, run_id, replace(entries, tags={}))
    return run_id


def download(uri: str, run_id: str, paths: Sequence[str], folder: Path) -> list[Path]:
    """Those of the artifacts that the run has."""
    client, found = connect(uri), []
    for path in paths:
        siblings = client.list_artifacts(run_id, path.rpartition("/")[0] or None)
        if path in [artifact.path for artifact in siblings]:
            found.append(Path(client.download_artifacts(run_id, path, str(folder))))
    return found


def _key(name: str) -> str:
    return re.sub(r"[^\w\-./ ]", "_", name)[:250]


def _fitted(value: str) -> str:
    """Two long values that differ only past the cut must still differ in a comparison."""
    if len(value) <= _PARAM_LENGTH:
        return value
    ending = f"... (hash {hashlib.sha256(value.encode()).hexdigest()[:8]})"
    return value[: _PARAM_LENGTH - len(ending)] + ending


def _metric(name: str, value: float, step: int) -> Any:
    from mlflow.entities import Metric

    return Metric(_key(name), value, int(time.time() * 1000), step)


def listed_rows(rows: Sequence[Sample]) -> list[dict[str, Any]]:
    """The rows that are not private. A photo is given by its name and its hash."""
    return [
        {
            "id": row.id,
            "split": row.split,
            "instruction": row.instruction,
            "ambiguous": row.ambiguous,
            "images": [{"name": Path(image.name).name, "sha256": image.digest} for image in row.images],
        }
        for row in rows
        if not row.private
    ]


def profiles(rows: Sequence[Sample]) -> dict[str, dict[str, int]]:
    """The counts of each split."""
    splits: dict[str, list[Sample]] = {}
    for row in rows:
        splits.setdefault(row.split or "all", []).append(row)
    return {
        name: {
            "num_rows": len(members),
            "ambiguous": sum(row.ambiguous for row in members),
            "private": sum(row.private for row in members),
            "groups": len({row.group for row in members}),
        }
        for name, members in splits.items()
    }


def write_datasets(uri: str, run_id: str, counts: dict[str, dict[str, int]]) -> None:
    """The worker's job. Runs on the same rows get the same digests, by which the UI can filter."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    client = connect(uri)
    run = client.get_run(run_id).data
    path = run.params.get("data.path", "None")
    name = "rows" if path == "None" else Path(path).name
    inputs = []
    for split, profile in counts.items():
        version = digest([run.tags.get("data_hash", run_id), split])[:8]
        dataset = Dataset(name, version, "local", json.dumps({"uri": path}), profile=json.dumps(profile))
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
    with alone(uri):
        client.log_inputs(run_id, inputs)


@dataclass(frozen=True, slots=True)
class Span:
    name: str
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    usage: Usage | None = None
    """None for a step that takes no call."""


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    inputs: dict[str, Any]
    answer: str
    tags: dict[str, str]
    spans: list[Span]


def write_traces(uri: str, experiment_id: str, run_id: str, traces: Sequence[Trace]) -> int:
    """The worker's job. Returns how many did not arrive, since MLflow raises nothing for a trace that it loses."""
    import mlflow

    client = connect(uri)

    def missing() -> list[Trace]:
        logged = client.search_traces(locations=[experiment_id], run_id=run_id, include_spans=False)
        rows = {one.info.tags.get("row") for one in logged}
        return [trace for trace in traces if trace.tags["row"] not in rows]

    for trace in missing():  # a resumed run has some
        clock = time.time_ns() - int(1e9 * sum(one.usage.seconds for one in trace.spans if one.usage))
        about = {"tags": trace.tags, "metadata": {"mlflow.sourceRun": run_id}, "experiment_id": experiment_id}
        root = mlflow.start_span_no_context(trace.name, "CHAIN", inputs=trace.inputs, start_time_ns=clock, **about)
        for one in trace.spans:
            span = mlflow.start_span_no_context(
                one.name, "LLM" if one.usage else "TOOL", root, one.inputs, start_time_ns=clock
            )
            if one.usage:
                tokens = {"input_tokens": one.usage.prompt_tokens, "output_tokens": one.usage.completion_tokens}
                span.set_attribute("mlflow.chat.tokenUsage", tokens | {"total_tokens": sum(tokens.values())})
            clock += int(1e9 * one.usage.seconds) + 1000 if one.usage else 1000
            span.end(one.outputs, end_time_ns=clock)
        root.end({"messages": [{"role": "assistant", "content": trace.answer}]}, end_time_ns=clock)
    return len(missing())
