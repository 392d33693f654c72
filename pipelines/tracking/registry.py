"""Puts an optimize run's candidates and winner into MLflow, and finds them again."""

import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from evaluate.errors import UserError
from optimize.experience import Experience
from optimize.learning.protocol import Findings
from optimize.selection.leaderboard import Candidate
from pipelines.tracking.store import Tracker

CHAMPION = "champion"


def log_candidates(tracker: Tracker, findings: Findings, freeze: Callable[[Candidate], Experience]) -> None:
    """A child run for each. Its metrics are on validation, since test is for the winner alone."""
    logged = tracker.children()
    for candidate in findings.leaderboard.candidates:
        if candidate.name in logged:
            continue
        standing, experience = findings.leaderboard.standing(candidate), freeze(candidate)
        tags = {"kind": candidate.kind, "selected": str(candidate is findings.selected).lower(), "note": standing.note}
        params = {"prompt": experience.text(), "strategy": candidate.strategy.name}
        params |= {"seed": str(candidate.seed), "round": str(candidate.round)}
        metrics = {f"val_{name}": value for name, value in standing.scores().items()}
        if reflection := candidate.reflection:
            tags |= {"reflection": reflection.status, "rejections": "; ".join(reflection.reasons)[:8000]}
            params |= {"experience": reflection.after, "before_summary": reflection.before_summary or ""}
            metrics["experience_characters"] = len(reflection.after)
            metrics |= (
                {"characters_before_summary": len(reflection.before_summary)} if reflection.before_summary else {}
            )
        with tracker.child(candidate.name, tags) as run_id:
            tracker.log(run_id, params, metrics)
            tracker.client.log_text(run_id, experience.model_dump_json(indent=1), "experience.json")
            if reflection:
                tracker.client.log_dict(run_id, asdict(reflection), "reflection.json")


def register(tracker: Tracker, experience: Experience, verdict: str, champion: bool) -> str:
    """A version in the prompt registry, once for each run. A resumed run does not take the alias back."""
    client, name = tracker.client, f"visual-o1-{experience.task}"
    known: str | None = client.get_run(tracker.run_id).data.tags.get("prompt")
    if known:
        return known
    # The registry would read {{ and {% in a user's text as its own syntax. experience.json has the exact text.
    template = re.sub(r"\{(?=[{%])", "{\u200b", experience.text())[:100_000]
    with tracker.alone():
        versions = client.search_prompt_versions(name) if client.get_prompt(name) else []
        left = next((one for one in versions if one.tags.get("run_id") == tracker.run_id), None)  # by a killed run
        version = left or client.register_prompt(
            name, template, commit_message=verdict, tags={"run_id": tracker.run_id}
        )
        if champion:
            client.set_prompt_alias(name, CHAMPION, version.version)
    client.link_prompt_version_to_run(tracker.run_id, f"prompts:/{name}/{version.version}")
    client.set_tag(tracker.run_id, "prompt", f"prompts:/{name}/{version.version}")
    return f"prompts:/{name}/{version.version}"


def find_run(client: Any, experiment_name: str, wanted: str, task: str | None) -> str:
    """The id of the run that `latest`, an alias or an id stands for."""
    from mlflow.exceptions import MlflowException

    if re.fullmatch(r"[0-9a-f]{32}", wanted):
        try:
            return str(client.get_run(wanted).info.run_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise UserError(f"There is no run {wanted}. Check the id, and mlflow.uri.") from None
    experiment = client.get_experiment_by_name(experiment_name)
    query = "tags.command = 'optimize' and attributes.status = 'FINISHED'" + f" and tags.task = '{task}'" * bool(task)
    runs = experiment and client.search_runs(
        [experiment.experiment_id], query, max_results=1, order_by=["end_time DESC"]
    )
    if not runs:
        raise UserError(f"No such run has finished in the experiment {experiment_name}. Run optimize first.")
    if wanted == "latest":
        return str(runs[0].info.run_id)
    name = f"visual-o1-{runs[0].data.tags['task']}"
    if not (version := client.load_prompt(f"prompts:/{name}@{wanted}", allow_missing=True, cache_ttl_seconds=0)):
        why = ", since no run has proven a gain" * (wanted == CHAMPION)
        raise UserError(f"{name} has no alias {wanted}{why}. Use run=latest, or a run's whole id.")
    return str(version.tags["run_id"])
