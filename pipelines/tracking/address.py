"""What the `mlflow.uri` of a store says about it."""

import re
from pathlib import Path

SQLITE = "sqlite:///"
DEFAULT = f"{SQLITE}artifacts/runs/mlflow.db"
"""As in conf/store.yaml."""


def database(uri: str) -> Path | None:
    """The file of a SQLite store, and None for any other."""
    if not uri.startswith(SQLITE):
        return None
    return Path(uri.removeprefix(SQLITE).partition("?")[0]).absolute()


def absolute(uri: str) -> str:
    if not uri.startswith(SQLITE):
        return uri
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}"


def without_password(text: str) -> str:
    return re.sub(r"//[^/@\s]+@", "//", text)
