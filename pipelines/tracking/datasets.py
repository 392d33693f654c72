"""Logs a run's rows as its data set."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evaluate.data.sample import Sample
from evaluate.files import digest
from pipelines.tracking.client import alone, connect


def listed(rows: Sequence[Sample]) -> list[dict[str, Any]]:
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


def write(uri: str, run_id: str, counts: dict[str, dict[str, int]]) -> None:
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
