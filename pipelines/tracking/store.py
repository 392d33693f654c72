"""An MLflow store: runs, traces, views and the prompt registry. Only the worker and the UI import this."""

import json
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from filelock import FileLock, Timeout
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from evaluate.errors import UserError
from evaluate.files import digest, read_json, write_json
from optimize.experience import FILES
from pipelines.tracking.traces import OUR_OWN, write_log
from pipelines.tracking.worker import (
    CHAMPION,
    LOCK_SECONDS,
    SQLITE,
    USUAL_EXPERIMENT,
    Found,
    Run,
    candidates_link,
    database,
    locked,
    prompt_name,
)

_PARAM_LENGTH, _TAG_LENGTH = 6000, 8000
_OPENS_ON_RUNS = {"mlflow.experimentKind": "custom_model_development"}
"""Otherwise the UI opens on traces."""
_TAG_WIDTHS = {"outcome": 260, "selected": 90}
_NAME, _DATE = "attributes.`Run Name`", "runDateAndNestInfo"
"""The UI's own columns, which cannot be hidden."""
_RELEASED_COLUMNS = ("val_rank", "selected", "val_target", "val_general", "val_rows", "val_calls")
"""All that the candidates of the first release have."""
Entries = Mapping[str, Any]
"""The arguments of `Store.write`."""
_MESSAGE_LENGTH = 5000
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


class Store:
    def __init__(self, uri: str) -> None:
        self._uri, self._file = uri, database(uri)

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

    def open_run(self, experiment: str, name: str, entries: Entries, lock_seconds: float) -> Run:
        """The run with the tag `folder_token` of `entries`. Children that a killed run left unfinished are deleted."""
        with self._alone(lock_seconds):
            if self._file and not self._file.exists():
                _create_database(self._file)
            experiment_id = self._experiment(experiment)
        found = self.client.search_runs([experiment_id], f"tags.folder_token = '{entries['tags']['folder_token']}'")
        run = found[0] if found else self.client.create_run(experiment_id, tags=entries["tags"], run_name=name)
        if run.info.status != "FINISHED":
            self.client.update_run(run.info.run_id, "RUNNING")
        self.write(run.info.run_id, params={k: one for k, one in entries["params"].items() if k not in run.data.params})
        for child in self._children(run.info.run_id, "and attributes.status != 'FINISHED'"):
            self.client.delete_run(child.info.run_id)
        files_are_here = urlsplit(run.info.artifact_uri).scheme in ("", "file")
        return Run(run.info.run_id, experiment_id, bool(self._file) and files_are_here)

    def _experiment(self, name: str) -> str:
        if not self.client.get_experiment_by_name(name):
            location = (self._file.parent / "mlartifacts").as_uri() if self._file else None
            unless(["RESOURCE_ALREADY_EXISTS"], self.client.create_experiment, name, location, _OPENS_ON_RUNS)
        if (experiment := self.client.get_experiment_by_name(name)).lifecycle_stage == "deleted":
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

    def write(self, run_id: str, step: int = 0, files: Sequence[Path] = (), **entries: Mapping[str, Any]) -> None:
        """`entries` may be `metrics`, `params`, `tags`, and `texts`, which are artifacts by their paths."""
        self.client.log_batch(
            run_id,
            [_metric(name, value, step) for name, value in entries.get("metrics", {}).items()],
            [Param(_key(name), _fitted(str(value))) for name, value in entries.get("params", {}).items()],
            [RunTag(name, value[:_TAG_LENGTH]) for name, value in entries.get("tags", {}).items()],
        )
        for path, text in entries.get("texts", {}).items():
            self.client.log_text(run_id, text, path)
        for file in files:
            self.client.log_artifact(run_id, str(file))  # takes a folder too

    def write_curve(self, run_id: str, name: str, values: Sequence[float]) -> None:
        """The steps from 1 on that the run does not have yet."""
        known = {point.step for point in self.client.get_metric_history(run_id, name)}
        self.client.log_batch(run_id, [_metric(name, one, at) for at, one in enumerate(values, 1) if at not in known])

    def write_children(self, parent: Run, children: Mapping[str, Entries], are_final: bool) -> None:
        """By name. One that an earlier attempt has finished stays, unless its final tag `digest` is another."""
        known = {run.info.run_name: run for run in self._children(parent.id)}
        for name, entries in children.items():
            if (run := known.get(name)) and run.info.status == "FINISHED":
                if not are_final or run.data.tags.get("digest") in (None, entries["tags"]["digest"]):
                    continue  # the first release wrote none
                self.client.delete_run(run.info.run_id)
                run = None
            run = run or self.client.create_run(parent.experiment_id, None, {"mlflow.parentRunId": parent.id}, name)
            had = run.data.to_dictionary()  # each value that is written takes time
            new = {kind: {k: one for k, one in entries[kind].items() if had[kind].get(_key(k)) != one} for kind in had}
            self.write(run.info.run_id, **{**entries, **new})
            if are_final:
                self.client.set_terminated(run.info.run_id)

    def write_datasets(self, run_id: str, counts: dict[str, dict[str, int]]) -> None:
        """Runs on the same rows get the same digests, by which the UI can filter."""
        run, inputs = self.client.get_run(run_id).data, []
        path = run.params.get("data.path", "None")
        name, source = "rows" if path == "None" else Path(path).name, json.dumps({"uri": path})
        for split, profile in counts.items():
            version = digest([run.tags.get("data_hash", run_id), split])[:8]
            dataset = Dataset(name, version, "local", source, profile=json.dumps(profile))
            inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
        with self._alone():
            self.client.log_inputs(run_id, inputs)

    def write_traces(self, run: Run, name: str, traces: Sequence[dict[str, Any]]) -> int:
        """Returns how many did not arrive, since MLflow raises nothing for a trace that it loses.

        A span is a name, inputs, outputs and a `Usage`, which is None for a step that takes no call.
        """

        def missing() -> list[dict[str, Any]]:
            logged = self.client.search_traces(locations=[run.experiment_id], run_id=run.id, include_spans=False)
            return [one for one in traces if one["tags"]["row"] not in [had.info.tags.get("row") for had in logged]]

        start, about = mlflow.start_span_no_context, {"metadata": {"mlflow.sourceRun": run.id}}
        for trace in missing():  # a resumed run has some
            clock = time.time_ns() - int(1e9 * sum(usage.seconds for *_, usage in trace["spans"] if usage))
            own = {
                "tags": trace["tags"] | {OUR_OWN: "test row"},
                "experiment_id": run.experiment_id,
                "start_time_ns": clock,
            }
            root = start(name, "CHAIN", inputs=trace["inputs"], **about, **own)
            for step, inputs, outputs, usage in trace["spans"]:
                span = start(step, "LLM" if usage else "TOOL", root, inputs, start_time_ns=clock)
                if usage:
                    tokens = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
                    span.set_attribute("mlflow.chat.tokenUsage", tokens | {"total_tokens": usage.tokens})
                clock += int(1e9 * usage.seconds) + 1000 if usage else 1000
                span.end(outputs, end_time_ns=clock)
            root.end({"messages": [{"role": "assistant", "content": trace["answer"]}]}, end_time_ns=clock)
            if "is_right" in trace:  # the list of traces has a column for each assessment, and none for a tag
                why = f"The right answer is: {trace['reference']}" if trace["reference"] else None
                unless(
                    _NOT_THERE,
                    partial(
                        mlflow.log_feedback,
                        trace_id=root.trace_id,
                        name="right",
                        value=trace["is_right"],
                        rationale=why,
                    ),
                )
        return len(missing())

    def write_log(self, experiment: str, folder: Path) -> Path:
        """The file to which that experiment's traces are written."""
        return write_log(self.client, experiment, folder)

    def download(self, run_id: str, paths: Sequence[str], folder: Path) -> list[Path]:
        """Those of the artifacts that the run has."""
        folders = {path.rpartition("/")[0] or None for path in paths}
        there = {artifact.path for one in folders for artifact in self.client.list_artifacts(run_id, one)}
        return [Path(self.client.download_artifacts(run_id, path, str(folder))) for path in paths if path in there]

    def save_view(self, run_id: str, columns: Sequence[str]) -> None:
        """Of its candidates. `columns` are metrics and tags. The order is by "place", or else by the first one."""
        run, widths = self.client.get_run(run_id).info, {}
        for name in columns:
            kind = "tags" if name in _TAG_WIDTHS else "metrics"
            widths[f"{kind}.`{name}`"] = _TAG_WIDTHS.get(name, 40 + 7 * len(name))
        state = {
            "searchFilter": f"tags.`mlflow.parentRunId` = '{run_id}'",
            "orderByKey": f"metrics.`{'place' if 'place' in columns else columns[0]}`",
            "orderByAsc": "place" in columns,
            "selectedColumns": list(widths),
            "columnOrder": [_NAME, _DATE, *widths],
            "columnWidths": {_NAME: 270, _DATE: 40, **widths},
        }
        view = {"name": f"Candidates of {run.run_name}", "createdAt": run.start_time, "state": json.dumps(state)}
        self.client.set_experiment_tag(run.experiment_id, f"mlflow.sharedViewState.{run_id}", json.dumps(view))
        note = self.client.get_experiment(run.experiment_id).tags.get("mlflow.note.content", "")
        if not note or note.startswith("[The latest candidates]"):  # a user's own description stays
            note = f"[The latest candidates]({candidates_link(run.experiment_id, run_id)})"
            with self._alone():
                self.client.set_experiment_tag(run.experiment_id, "mlflow.note.content", note)

    def latest_view(self) -> str:
        """The link to the candidates of the newest optimize run, or nothing."""
        experiments = {one.experiment_id: one for one in self.client.search_experiments()}
        for run in self.client.search_runs(list(experiments), "tags.command = 'optimize'", max_results=1):
            if f"mlflow.sharedViewState.{run.info.run_id}" not in experiments[run.info.experiment_id].tags:
                self.save_view(run.info.run_id, _RELEASED_COLUMNS)
            return candidates_link(run.info.experiment_id, run.info.run_id)
        return ""


def unless(codes: Sequence[str], call: Callable[..., Any], *arguments: Any) -> Any:
    """The call's result, or None after one of these errors."""
    try:
        return call(*arguments)
    except MlflowException as error:
        if error.error_code not in codes:
            raise
        return None


def _create_database(file: Path) -> None:
    """Under another name at first, since one that is killed halfway through its migrations cannot be opened."""
    unfinished = file.with_name(f".{file.name}.{uuid.uuid4().hex}.partial")
    try:
        mlflow.MlflowClient(f"{SQLITE}{unfinished}", f"{SQLITE}{unfinished}").search_experiments(max_results=1)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _key(name: str) -> str:
    return re.sub(r"[^\w\-./ ]", "_", name)[:250]


def _fitted(value: str) -> str:
    """Two long values that differ only past the cut must still differ in a comparison."""
    ending = f"... (hash {digest(value)[:8]})"
    return value if len(value) <= _PARAM_LENGTH else value[: _PARAM_LENGTH - len(ending)] + ending


def _metric(name: str, value: float, step: int) -> Any:
    return Metric(_key(name), value, int(time.time() * 1000), step)


class Registry(Store):
    def _run(self, run_id: str | None) -> Any:
        """Or None, as for a version that was added by hand."""
        return unless(_NOT_THERE, self.client.get_run, run_id) if run_id else None

    def _version(self, name: str, number_or_alias: str) -> Any:
        """Or None. `load_prompt` would write to the store, which a reader may not be allowed to."""
        return unless(_NOT_THERE, self.client.get_prompt_version, name, number_or_alias)

    def aliased(self, experiment: str, task: str, alias: str) -> Found | None:
        """Earlier releases put every experiment's versions into the usual one's prompt."""
        own, shared = self.client.get_experiment_by_name(experiment), prompt_name(task, USUAL_EXPERIMENT)
        places = [(prompt_name(task, experiment), alias), (shared, alias)]
        places += [(shared, f"{alias}-of-{own.experiment_id}")] if own else []
        for name, spelled in dict.fromkeys(places):
            if version := self._version(name, spelled):
                run = self._run(run_id := version.tags.get("run_id", ""))
                is_ours = run and own and run.info.experiment_id == own.experiment_id
                if is_ours or name != shared or (not run and experiment == USUAL_EXPERIMENT):
                    return Found(run_id, version.tags.get("file", FILES["selected"]), version.version, name)
        return None

    def is_from_demo(self, found: Found) -> bool:
        """Whether it was learned on a built-in set, by a release that gave such a run the alias."""
        if not (run := self._run(found.run_id)) or run.data.params.get("data.path") != "None":
            return False
        with tempfile.TemporaryDirectory() as scratch:
            files = self.download(found.run_id, ["summary.json"], Path(scratch))
            return all(read_json(file).get("synthetic", True) for file in files)

    def download_run(self, run_id: str, names: Sequence[str], folder: Path) -> str:
        """Those files, and the data's hash in run.json. Returns the id of the candidate that it selected."""
        self.download(run_id, names, folder)
        tags, frame = self.client.get_run(run_id).data.tags, folder / FILES["framed"]
        if "data_hash" in tags and "predictions.jsonl" in names:
            write_json(folder / "run.json", {"identity": {"data_hash": tags["data_hash"]}})
        if tags.get("action") == "deploy frame" and "prompt" in tags and not frame.exists():
            version = self._version(*tags["prompt"].split("/")[-2:])  # a release kept the frame there alone
            for file in self.download(run_id, [version.tags["file"]] if version else [], folder):
                file.rename(frame)
        return next((one.info.run_id for one in self._children(run_id, "and tags.selected = 'true'")), "CANDIDATE_ID")

    def find(self, experiment: str, wanted: str, task: str | None, commands: Sequence[str]) -> Found:
        """What a run's id, an alias or `latest` stands for. That is the last finished run of one of the commands."""
        if re.fullmatch(r"[0-9a-f]{32}", wanted):
            if not self._run(wanted):
                raise UserError(f"There is no run {wanted}. Check the id, and mlflow.uri.")
            return Found(wanted)
        if wanted == "latest":
            return Found(self._latest(experiment, task, commands).info.run_id)
        task = task or self._latest(experiment, None, ["optimize"]).data.tags["task"]
        if found := self.aliased(experiment, task, wanted):
            return found
        name = prompt_name(task, experiment)
        if wanted == CHAMPION:
            raise UserError(
                f"{name} has no alias {CHAMPION}, since no run of the experiment {experiment} has proven a gain on "
                "your own rows. Use latest or a run's whole id, or check mlflow.experiment."
            )
        remedy = "Use a path, champion, latest, or a run's whole id."
        raise UserError(f"{wanted} does not exist as a file or a folder, and {name} has no alias {wanted}. {remedy}")

    def _latest(self, name: str, task: str | None, commands: Sequence[str]) -> Any:
        runs, experiment = [], self.client.get_experiment_by_name(name)
        query = "attributes.status = 'FINISHED'" + (f" and tags.task = '{task}'" if task else "")
        for command in commands if experiment else ():
            wanted = [experiment.experiment_id], f"{query} and tags.command = '{command}'"
            runs += self.client.search_runs(*wanted, max_results=1, order_by=["end_time DESC"])
        if not runs:
            raise UserError(f"No such run has finished in the experiment {name}. Run optimize first.")
        return max(runs, key=lambda run: run.info.end_time)

    def add_version(self, experiment: str, task: str, template: Any, message: str, tags: Entries) -> tuple[Found, bool]:
        """And whether an earlier attempt at the run had done so. `tags` hold `run_id`, and its artifact `file`."""
        client, name, run = self.client, prompt_name(task, experiment), self.client.get_run(tags["run_id"])
        linked = run.data.tags.get("prompt", "")
        mlflow.set_experiment(experiment_id=run.info.experiment_id)  # whose list of prompts then has it
        with self._alone():
            if not client.get_prompt(name):  # or else it would keep its first version's message as its description
                client.create_prompt(name, f"What Visual-O1 has learned in the experiment {experiment}.")
            # That attempt may have been killed before it linked its version. The first release wrote no `file`.
            known = [*client.search_prompt_versions(name), linked and self._version(name, linked.rpartition("/")[2])]
            own = [one for one in known if one and one.tags.get("run_id") == tags["run_id"]]
            version = next((one for one in own if one.tags.get("file") in (None, tags["file"])), None)
            version = version or client.register_prompt(name, template, message[:_MESSAGE_LENGTH], dict(tags))
            for key in client.get_prompt(name).tags.keys() & tags.keys():  # which would head every version's page
                client.delete_prompt_tag(name, key)
        client.link_prompt_version_to_run(tags["run_id"], version)
        address = f"prompts:/{name}/{version.version}"
        return Found(tags["run_id"], tags["file"], version.version, name), address == linked

    def settle_alias(self, experiment: str, task: str, new: Found, promote: bool, holder: Found | None) -> Found | None:
        """The champion. With `promote`, the new version takes the alias, unless that has left `holder` meanwhile."""
        with self._alone():
            if promote and self.aliased(experiment, task, CHAMPION) == holder:
                before = self._version(new.prompt, CHAMPION)
                owner = before and self._run(before.tags.get("run_id"))
                if owner and (theirs := owner.info.experiment_id) != self._run(new.run_id).info.experiment_id:
                    self.client.set_prompt_alias(new.prompt, f"{CHAMPION}-of-{theirs}", before.version)
                self.client.set_prompt_alias(new.prompt, CHAMPION, new.version)
            self.client.set_tag(new.run_id, "prompt", f"prompts:/{new.prompt}/{new.version}")
            return self.aliased(experiment, task, CHAMPION)
