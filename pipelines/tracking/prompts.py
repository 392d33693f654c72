"""The prompt registry of an MLflow store, and what an id or an alias stands for. Only the worker imports this."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlflow

from evaluate.errors import UserError
from evaluate.files import read_json, write_json
from optimize.advice import FILES
from pipelines.tracking.client import CHAMPION, USUAL_EXPERIMENT, Found, prompt_name
from pipelines.tracking.store import Entries, Store, unless

_MESSAGE_LENGTH = 5000
_NOT_THERE = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE", "NOT_FOUND")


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
