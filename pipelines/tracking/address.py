"""The address of an MLflow store, and of a page in its UI."""

import re
from pathlib import Path

SQLITE = "sqlite:///"
DEFAULT = f"{SQLITE}artifacts/runs/mlflow.db"
"""The same as in conf/store.yaml."""


def absolute(uri: str) -> str:
    """Makes the path of a SQLite store absolute. Any other address stays as it is."""
    if not uri.startswith(SQLITE):
        return uri
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}"


def database(uri: str) -> Path | None:
    """Returns the file of a SQLite store, and None for any other store."""
    if not uri.startswith(SQLITE):
        return None
    path, _, _options = absolute(uri).removeprefix(SQLITE).partition("?")
    return Path(path)


def without_password(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)


def candidates_link(experiment_id: str, run_id: str) -> str:
    """The link is relative to the UI. Without the workflow type, its menu is the one for traces, which has no runs."""
    return f"#/experiments/{experiment_id}/runs?viewStateShareKey={run_id}&workflowType=machine_learning"
