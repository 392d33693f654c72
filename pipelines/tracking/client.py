"""A store's address, and MLflow's client, which changes its process and so is left to the worker."""

import logging
import os
import re
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evaluate.errors import UserError

SQLITE = "sqlite:///"
DEFAULT = f"{SQLITE}artifacts/runs/mlflow.db"
"""As in conf/store.yaml."""
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
"""Without these, MLflow calls its makers' servers."""
LOCK_SECONDS = 60.0
"""How long to wait for another run. Creating a store, the longest that one holds the lock for, takes about 5 s."""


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


@contextmanager
def explaining(uri: str) -> Iterator[None]:
    """MLflow's errors as the user's to put right."""
    os.environ.update(OFFLINE)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    warnings.filterwarnings("ignore", module="mlflow|sqlalchemy")
    from mlflow.exceptions import MlflowException
    from sqlalchemy.exc import SQLAlchemyError

    logging.getLogger("alembic").setLevel(logging.ERROR)
    try:
        yield
    except (MlflowException, SQLAlchemyError) as error:
        cause = str(error).partition("\n")[0]
        if "database is locked" in cause:
            raise _locked(uri, "its database") from None
        remedy = "Check it: a store is sqlite:///FILE or a server's http(s) address."
        if isinstance(error, SQLAlchemyError) or "sqlite3." in cause:
            remedy = "Check the store, and that its disk has room. The same command resumes."
        raise UserError(without_password(f"mlflow.uri={uri}: {cause:.300} {remedy}")) from None


def connect(uri: str) -> Any:
    """Call this inside `explaining`."""
    import mlflow

    mlflow.set_tracking_uri(absolute(uri))  # the prompt registry and traces read the global one
    return mlflow.MlflowClient(absolute(uri), absolute(uri))


@contextmanager
def alone(uri: str, seconds: float = LOCK_SECONDS) -> Iterator[None]:
    """Keeps other runs out of a SQLite store, where the first writes of a database, prompt, data set or tag race."""
    if not (file := database(uri)):
        yield
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(f"{file}.lock").acquire(timeout=seconds)
    except Timeout:
        raise _locked(uri, f"{file.name}.lock") from None
    with held:
        yield


def _locked(uri: str, what: str) -> UserError:
    return UserError(
        f"The MLflow store {uri} is locked: another process holds {what}. Close that process or wait for it, and run "
        "the same command again, which resumes. Or choose another mlflow.uri."
    )


def create_database(file: Path) -> None:
    """Under another name at first, since one that is killed halfway through its migrations cannot be opened."""
    import mlflow

    partial = file.with_name(f".{file.name}.{uuid.uuid4().hex}.partial")
    try:
        mlflow.MlflowClient(f"{SQLITE}{partial}", f"{SQLITE}{partial}").search_experiments(max_results=1)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
