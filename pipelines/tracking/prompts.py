"""The worker's jobs on the prompt registry. Each takes the store's address first."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from evaluate.files import digest
from optimize.advice import FILES
from pipelines.tracking.client import alone, connect
from pipelines.tracking.runs import download

CHAMPION = "champion"
_USUAL_EXPERIMENT = "visual-o1"
_MESSAGE_LENGTH = 5000
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


@dataclass(frozen=True, slots=True)
class Found:
    """Where an experience is kept."""

    run_id: str
    """Empty for a version that was added by hand."""
    file: str = "experience.json"
    version: int | None = None
    prompt: str = ""


@dataclass(frozen=True, slots=True)
class Version:
    experiment: str
    task: str
    template: str | list[dict[str, str]]
    message: str
    tags: dict[str, str]
    """They hold `run_id`, and `file`, the artifact of that run with the whole experience."""


@dataclass(frozen=True, slots=True)
class Registered:
    version: int
    champion: Found | None
    """The version that has the alias now."""
    was_known: bool
    """Whether an earlier attempt at the run had registered it."""


def prompt_name(task: str, experiment: str) -> str:
    """An experiment is one problem of one user, and has a champion of its own."""
    if experiment == _USUAL_EXPERIMENT:
        return f"visual-o1-{task}"
    is_plain = re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", experiment)
    return f"visual-o1-{task}-{experiment if is_plain else digest(experiment)[:8]}"


def aliased(uri: str, experiment: str, task: str, alias: str) -> Found | None:
    """Earlier releases put every experiment's versions into the usual one's prompt."""
    client, shared = connect(uri), prompt_name(task, _USUAL_EXPERIMENT)
    own = client.get_experiment_by_name(experiment)
    places = [(prompt_name(task, experiment), alias), (shared, alias)]
    places += [(shared, f"{alias}-of-{own.experiment_id}")] if own else []
    for name, spelled in dict.fromkeys(places):
        if not (version := _version(client, name, spelled)):
            continue
        run = _run_of(client, version)
        is_ours = own and run.info.experiment_id == own.experiment_id if run else experiment == _USUAL_EXPERIMENT
        if is_ours or name != shared:
            file = version.tags.get("file", FILES["selected"])
            return Found(version.tags.get("run_id", ""), file, version.version, name)
    return None


def is_from_demo(uri: str, found: Found) -> bool:
    """Whether it was learned on a built-in set, by a release that gave such a run the alias."""
    run = found.run_id and _run(connect(uri), found.run_id)
    if not run or run.data.params.get("data.path") != "None":
        return False
    with tempfile.TemporaryDirectory() as scratch:
        files = download(uri, found.run_id, ["summary.json"], Path(scratch))
        return all(json.loads(file.read_bytes()).get("synthetic", True) for file in files)


def download_run(uri: str, run_id: str, folder: Path) -> str:
    """Its summary and its experiences. Returns the id of the candidate that it selected."""
    client = connect(uri)
    download(uri, run_id, ["summary.json", *FILES.values()], folder)
    run = client.get_run(run_id)
    if run.data.tags.get("action") == "deploy frame" and not (folder / FILES["framed"]).exists():
        name, number = run.data.tags.get("prompt", "//").split("/")[-2:]  # a release kept the frame there alone
        for file in download(uri, run_id, [_version(client, name, number).tags["file"]] if name else [], folder):
            file.rename(folder / FILES["framed"])
    query = f"tags.`mlflow.parentRunId` = '{run_id}' and tags.selected = 'true'"
    return next((one.info.run_id for one in client.search_runs([run.info.experiment_id], query)), "CANDIDATE_ID")


def _run_of(client: Any, version: Any) -> Any:
    """None for a version that was added by hand."""
    return _run(client, version.tags["run_id"]) if version.tags.get("run_id") else None


def _run(client: Any, run_id: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code not in _NOT_THERE:
            raise
        return None


def _version(client: Any, name: str, number_or_alias: str) -> Any:
    """Or None. `load_prompt` would write to the store, which a reader may not be allowed to."""
    from mlflow.exceptions import MlflowException

    try:
        return client.get_prompt_version(name, number_or_alias)
    except MlflowException as error:
        if error.error_code not in _NOT_THERE:
            raise
        return None


def find(uri: str, experiment: str, wanted: str, task: str | None, commands: Sequence[str]) -> Found:
    """What a run's id, an alias or `latest` stands for. `latest` is the last finished run of one of the commands."""
    client = connect(uri)
    if re.fullmatch(r"[0-9a-f]{32}", wanted):
        if not _run(client, wanted):
            raise UserError(f"There is no run {wanted}. Check the id, and mlflow.uri.")
        return Found(wanted)
    if wanted == "latest":
        return Found(_latest(client, experiment, task, commands).info.run_id)
    task = task or _latest(client, experiment, None, ["optimize"]).data.tags["task"]
    if found := aliased(uri, experiment, task, wanted):
        return found
    name = prompt_name(task, experiment)
    if wanted == CHAMPION:
        raise UserError(
            f"{name} has no alias {CHAMPION}, since no run of the experiment {experiment} has proven a gain on your "
            "own rows. Use latest or a run's whole id, or check mlflow.experiment."
        )
    raise UserError(
        f"{wanted} does not exist as a file or a folder, and {name} has no alias {wanted}. "
        "Use a path, champion, latest, or a run's whole id."
    )


def _latest(client: Any, name: str, task: str | None, commands: Sequence[str]) -> Any:
    runs = []
    if experiment := client.get_experiment_by_name(name):
        for command in commands:
            query = f"tags.command = '{command}' and attributes.status = 'FINISHED'"
            if task:
                query += f" and tags.task = '{task}'"
            runs += client.search_runs([experiment.experiment_id], query, max_results=1, order_by=["end_time DESC"])
    if not runs:
        raise UserError(f"No such run has finished in the experiment {name}. Run optimize first.")
    return max(runs, key=lambda run: run.info.end_time)


def add_version(uri: str, new: Version, promote: bool, holder: Found | None) -> Registered:
    """With `promote` it takes the alias, unless that has left `holder` in the meantime."""
    import mlflow

    client, name, run_id = connect(uri), prompt_name(new.task, new.experiment), new.tags["run_id"]
    run = client.get_run(run_id)
    linked = run.data.tags.get("prompt", "")
    mlflow.set_experiment(experiment_id=run.info.experiment_id)  # whose list of prompts then has it
    with alone(uri):
        if not client.get_prompt(name):  # or else it would keep its first version's message as its description
            client.create_prompt(name, f"What Visual-O1 has learned in the experiment {new.experiment}.")
        version = _own_version(client, name, new, linked)
        version = version or client.register_prompt(name, new.template, new.message[:_MESSAGE_LENGTH], dict(new.tags))
        for key in client.get_prompt(name).tags.keys() & new.tags.keys():  # which would head every version's page
            client.delete_prompt_tag(name, key)
        address = f"prompts:/{name}/{version.version}"
        if promote and address != linked and aliased(uri, new.experiment, new.task, CHAMPION) == holder:
            before = _version(client, name, CHAMPION)
            if (owner := before and _run_of(client, before)) and owner.info.experiment_id != run.info.experiment_id:
                client.set_prompt_alias(name, f"{CHAMPION}-of-{owner.info.experiment_id}", before.version)
            client.set_prompt_alias(name, CHAMPION, version.version)
        champion = aliased(uri, new.experiment, new.task, CHAMPION)
    client.link_prompt_version_to_run(run_id, version)
    client.set_tag(run_id, "prompt", address)
    return Registered(version.version, champion, address == linked)


def _own_version(client: Any, name: str, new: Version, linked: str) -> Any:
    """That of an earlier attempt at the run, which may have been killed before it could link it."""
    versions = list(client.search_prompt_versions(name))
    if linked:
        versions.append(_version(client, name, linked.rpartition("/")[2]))
    for version in filter(None, versions):
        same_file = version.tags.get("file") in (None, new.tags["file"])  # the first release wrote none
        if version.tags.get("run_id") == new.tags["run_id"] and same_file:
            return version
    return None
