"""The worker's jobs on the prompt registry. Each takes the store's address first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluate.errors import UserError
from pipelines.tracking.client import alone, connect

CHAMPION = "champion"
_LENGTH = 100_000
_MESSAGE_LENGTH = 5000
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


@dataclass(frozen=True, slots=True)
class Found:
    """Where an experience is kept."""

    run_id: str
    """Empty for a version that was added by hand."""
    file: str = "experience.json"
    version: int | None = None


@dataclass(frozen=True, slots=True)
class Version:
    task: str
    text: str
    message: str
    tags: dict[str, str]
    """They hold `run_id`, and `file`, the artifact of that run with the whole experience."""


@dataclass(frozen=True, slots=True)
class Registered:
    version: int
    champion: int | None
    """The version that has the alias now."""
    was_known: bool
    """Whether an earlier attempt at the run had registered it."""


def prompt_name(task: str) -> str:
    return f"visual-o1-{task}"


def aliased(uri: str, task: str, alias: str) -> Found | None:
    if not (version := _version(connect(uri), prompt_name(task), alias)):
        return None
    return Found(version.tags.get("run_id", ""), version.tags.get("file", "experience.json"), version.version)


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
        return Found(_existing(client, wanted))
    if wanted == "latest":
        return Found(_latest(client, experiment, task, commands).info.run_id)
    task = task or _latest(client, experiment, None, ["optimize"]).data.tags["task"]
    if found := aliased(uri, task, wanted):
        return found
    if wanted == CHAMPION:
        raise UserError(
            f"{prompt_name(task)} has no alias {CHAMPION}, since no run has proven a gain. "
            "Use latest, or a run's whole id."
        )
    raise UserError(
        f"{wanted} does not exist as a file or a folder, and {prompt_name(task)} has no alias {wanted}. "
        "Use a path, champion, latest, or a run's whole id."
    )


def _existing(client: Any, run_id: str) -> str:
    from mlflow.exceptions import MlflowException

    try:
        return str(client.get_run(run_id).info.run_id)
    except MlflowException as error:
        if error.error_code not in _NOT_THERE:
            raise
        raise UserError(f"There is no run {run_id}. Check the id, and mlflow.uri.") from None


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

    client, name, run_id = connect(uri), prompt_name(new.task), new.tags["run_id"]
    # The registry would read {{ and {% in a user's text as its own syntax. The file has the exact text.
    template = re.sub(r"\{(?=[{%])", "{\u200b", new.text)[:_LENGTH]
    run = client.get_run(run_id)
    linked = run.data.tags.get("prompt", "")
    mlflow.set_experiment(experiment_id=run.info.experiment_id)  # whose list of prompts then has it
    with alone(uri):
        version = _own_version(client, name, new, linked)
        version = version or client.register_prompt(name, template, new.message[:_MESSAGE_LENGTH], dict(new.tags))
        address = f"prompts:/{name}/{version.version}"
        if promote and address != linked and aliased(uri, new.task, CHAMPION) == holder:
            client.set_prompt_alias(name, CHAMPION, version.version)
        champion = aliased(uri, new.task, CHAMPION)
    client.link_prompt_version_to_run(run_id, version)
    client.set_tag(run_id, "prompt", address)
    return Registered(version.version, champion.version if champion else None, address == linked)


def _own_version(client: Any, name: str, new: Version, linked: str) -> Any:
    """That of an earlier attempt at the run, which may have been killed before it could link it."""
    if not client.get_prompt(name):
        return None
    versions = list(client.search_prompt_versions(name))
    if linked:
        versions.append(_version(client, name, linked.rpartition("/")[2]))
    for version in filter(None, versions):
        same_file = version.tags.get("file") in (None, new.tags["file"])  # the first release wrote none
        if version.tags.get("run_id") == new.tags["run_id"] and same_file:
            return version
    return None
