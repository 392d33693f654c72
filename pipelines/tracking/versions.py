"""An MLflow store's prompt registry: versions, aliases, and the runs behind them. Only the worker imports this."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlflow

from evaluate.errors import UserError
from evaluate.files import read_json, write_json
from optimize.experience import FILES
from pipelines.tracking.protocol import CHAMPION, USUAL_EXPERIMENT, Found, Registered, prompt_name
from pipelines.tracking.store import NOT_THERE, Store, ignoring

_MESSAGE_LENGTH = 5000
"""The most characters that MLflow takes for a version's message."""


class _Alias(NamedTuple):
    prompt: str
    name: str


class Registry(Store):
    def _run(self, run_id: str | None) -> Any:
        """Returns None where there is no such run, as for a version that was added by hand."""
        if run_id:
            with ignoring(*NOT_THERE):
                return self.client.get_run(run_id)
        return None

    def _version(self, name: str, number_or_alias: str) -> Any:
        """Returns None where there is no such version. `load_prompt` would write, which a reader may not do."""
        with ignoring(*NOT_THERE):
            return self.client.get_prompt_version(name, number_or_alias)
        return None

    def aliased(self, experiment: str, task: str, alias: str) -> Found | None:
        """Finds the version that has the alias in this experiment.

        Earlier releases put every experiment's versions into the usual experiment's prompt, so it looks there too.
        """
        own = self.client.get_experiment_by_name(experiment)
        shared_prompt = prompt_name(task, USUAL_EXPERIMENT)
        places = [_Alias(prompt_name(task, experiment), alias), _Alias(shared_prompt, alias)]
        if own:
            places.append(_Alias(shared_prompt, f"{alias}-of-{own.experiment_id}"))
        for place in dict.fromkeys(places):
            version = self._version(place.prompt, place.name)
            if not version:
                continue
            run_id = version.tags.get("run_id", "")
            if place.prompt != shared_prompt or self._belongs_to(run_id, experiment, own):
                return Found(run_id, version.tags.get("file", FILES["selected"]), version.version, place.prompt)
        return None

    def _belongs_to(self, run_id: str, name: str, experiment: Any) -> bool:
        """A version in the shared prompt belongs to its run's experiment. One without a run is the usual one's."""
        run = self._run(run_id)
        if not run:
            return name == USUAL_EXPERIMENT
        return bool(experiment) and run.info.experiment_id == experiment.experiment_id

    def is_from_demo(self, found: Found) -> bool:
        """Tells whether a version was learned on a built-in set, by a release that gave such a run the alias."""
        run = self._run(found.run_id)
        if not run or run.data.params.get("data.path") != "None":
            return False
        with tempfile.TemporaryDirectory() as scratch:
            files = self.download(found.run_id, ["summary.json"], Path(scratch))
            return all(read_json(file).get("synthetic", True) for file in files)

    def download_run(self, run_id: str, names: Sequence[str], folder: Path) -> str:
        """Downloads those files, and writes the data's hash to run.json. Returns the id of the selected candidate."""
        self.download(run_id, names, folder)
        tags = self.client.get_run(run_id).data.tags
        if "data_hash" in tags and "predictions.jsonl" in names:
            write_json(folder / "run.json", {"identity": {"data_hash": tags["data_hash"]}})
        frame = folder / FILES["framed"]
        if tags.get("action") == "deploy frame" and "prompt" in tags and not frame.exists():
            self._download_registered(run_id, tags["prompt"], frame)  # one release kept the frame there alone
        selected = self._children(run_id, "and tags.selected = 'true'")
        return selected[0].info.run_id if selected else "CANDIDATE_ID"

    def _download_registered(self, run_id: str, address: str, target: Path) -> None:
        """`address` is such as prompts:/NAME/NUMBER."""
        name, number = address.split("/")[-2:]
        if version := self._version(name, number):
            for file in self.download(run_id, [version.tags["file"]], target.parent):
                file.rename(target)

    def find(self, experiment: str, wanted: str, task: str | None, commands: Sequence[str]) -> Found:
        """`wanted` is a run's id, an alias, or `latest`, which is the last finished run of one of the commands."""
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
        query = "attributes.status = 'FINISHED'"
        if task:
            query += f" and tags.task = '{task}'"
        runs = []
        if experiment := self.client.get_experiment_by_name(name):
            for command in commands:
                runs += self.client.search_runs(
                    [experiment.experiment_id],
                    f"{query} and tags.command = '{command}'",
                    max_results=1,
                    order_by=["end_time DESC"],
                )
        if not runs:
            raise UserError(f"No such run has finished in the experiment {name}. Run optimize first.")
        return max(runs, key=lambda run: run.info.end_time)

    def add_version(self, experiment: str, task: str, template: Any, message: str, tags: dict[str, str]) -> Registered:
        """`tags` hold `run_id`, and `file`, which is an artifact of that run. A resumed run adds no second version."""
        name = prompt_name(task, experiment)
        run = self.client.get_run(tags["run_id"])
        linked_address = run.data.tags.get("prompt", "")
        mlflow.set_experiment(experiment_id=run.info.experiment_id)  # whose list of prompts then has it
        with self._alone():
            if not self.client.get_prompt(name):  # or else it would keep its first version's message as its description
                self.client.create_prompt(name, f"What Visual-O1 has learned in the experiment {experiment}.")
            version = self._from_earlier_attempt(name, linked_address, tags)
            if not version:
                version = self.client.register_prompt(name, template, message[:_MESSAGE_LENGTH], dict(tags))
            for key in self.client.get_prompt(name).tags.keys() & tags.keys():  # they would head every version's page
                self.client.delete_prompt_tag(name, key)
        self.client.link_prompt_version_to_run(tags["run_id"], version)
        found = Found(tags["run_id"], tags["file"], version.version, name)
        return Registered(found, was_known=_address(found) == linked_address)

    def _from_earlier_attempt(self, name: str, linked_address: str, tags: dict[str, str]) -> Any:
        """That attempt may have been killed before it linked its version. The first release wrote no tag `file`."""
        versions = list(self.client.search_prompt_versions(name))
        if linked_address:
            versions.append(self._version(name, linked_address.rpartition("/")[2]))
        own = [one for one in versions if one and one.tags.get("run_id") == tags["run_id"]]
        return next((one for one in own if one.tags.get("file") in (None, tags["file"])), None)

    def settle_alias(self, experiment: str, task: str, new: Found, promote: bool, holder: Found | None) -> Found | None:
        """Returns the champion. With `promote` that is the new version, unless the alias has left `holder` since."""
        with self._alone():
            if promote and self.aliased(experiment, task, CHAMPION) == holder:
                self._keep_other_experiments_champion(new)
                self.client.set_prompt_alias(new.prompt, CHAMPION, new.version)
            self.client.set_tag(new.run_id, "prompt", _address(new))
            return self.aliased(experiment, task, CHAMPION)

    def _keep_other_experiments_champion(self, new: Found) -> None:
        """In the prompt that earlier releases shared, the alias may be another experiment's. That gets its own."""
        before = self._version(new.prompt, CHAMPION)
        owner = self._run(before.tags.get("run_id")) if before else None
        if owner and owner.info.experiment_id != self._run(new.run_id).info.experiment_id:
            self.client.set_prompt_alias(new.prompt, f"{CHAMPION}-of-{owner.info.experiment_id}", before.version)


def _address(found: Found) -> str:
    return f"prompts:/{found.prompt}/{found.version}"
