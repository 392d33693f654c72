"""What the MLflow UI opens on: a saved view of one run's candidates."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pipelines.tracking.client import alone, connect

PLACE = "place"
OUTCOME = "outcome"
_TAG_WIDTHS = {OUTCOME: 260, "selected": 90}
_NAME, _DATE = "attributes.`Run Name`", "runDateAndNestInfo"
"""The UI's own columns, which cannot be hidden."""
_RELEASED_COLUMNS = ("val_rank", "selected", "val_target", "val_general", "val_rows", "val_calls")
"""All that the candidates of the first release have."""


def link(experiment_id: str, run_id: str) -> str:
    """Inside the UI. Without the workflow type, the UI's menu is the one for traces, which has no runs."""
    return f"#/experiments/{experiment_id}/runs?viewStateShareKey={run_id}&workflowType=machine_learning"


def save(uri: str, run_id: str, columns: Sequence[str]) -> None:
    """`columns` are metrics and tags, from the left. The order is by `PLACE`, or else by the first, downwards."""
    client = connect(uri)
    run = client.get_run(run_id).info
    widths = {}
    for name in columns:
        if name in _TAG_WIDTHS:
            widths[f"tags.`{name}`"] = _TAG_WIDTHS[name]
        else:
            widths[f"metrics.`{name}`"] = 40 + 7 * len(name)
    state = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{run_id}'",
        "orderByKey": f"metrics.`{PLACE if PLACE in columns else columns[0]}`",
        "orderByAsc": PLACE in columns,
        "selectedColumns": list(widths),
        "columnOrder": [_NAME, _DATE, *widths],
        "columnWidths": {_NAME: 270, _DATE: 40, **widths},
    }
    view = {"name": f"Candidates of {run.run_name}", "createdAt": run.start_time, "state": json.dumps(state)}
    client.set_experiment_tag(run.experiment_id, _tag(run_id), json.dumps(view))
    note = client.get_experiment(run.experiment_id).tags.get("mlflow.note.content", "")
    if not note or note.startswith("[The latest candidates]"):  # a user's own description stays
        note = f"[The latest candidates]({link(run.experiment_id, run_id)})"
        with alone(uri):
            client.set_experiment_tag(run.experiment_id, "mlflow.note.content", note)


def latest(uri: str) -> str:
    """The link to the candidates of the store's newest optimize run, or nothing."""
    client = connect(uri)
    experiments: dict[str, Any] = {one.experiment_id: one for one in client.search_experiments()}
    found = client.search_runs(list(experiments), "tags.command = 'optimize'", max_results=1)
    if not found:
        return ""
    run = found[0].info
    if _tag(run.run_id) not in experiments[run.experiment_id].tags:
        save(uri, run.run_id, _RELEASED_COLUMNS)
    return link(run.experiment_id, run.run_id)


def as_markdown(text: str) -> str:
    """A description is Markdown, and a user's or a model's text must stay text in it."""
    return re.sub(r"[\\`*_\[\]#|]", r"\\\g<0>", text.replace("&", "&amp;").replace("<", "&lt;"))


def _tag(run_id: str) -> str:
    return f"mlflow.sharedViewState.{run_id}"
