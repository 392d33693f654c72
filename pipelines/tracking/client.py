"""A store's address, its errors, and what both sides of the worker know of it."""

import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evaluate.errors import UserError
from evaluate.files import digest

SQLITE = "sqlite:///"
DEFAULT = f"{SQLITE}artifacts/runs/mlflow.db"
"""As in conf/store.yaml."""
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
"""Without these, MLflow calls its makers' servers."""
LOCK_SECONDS = 60.0
"""How long to wait for another run. Creating a store, the longest that one holds the lock for, takes about 5 s."""
CHAMPION = "champion"
USUAL_EXPERIMENT = "visual-o1"


class Run(NamedTuple):
    id: str
    experiment_id: str
    is_local: bool
    """Whether the run and its files are on this machine's disk. A server never counts: its port may be a tunnel."""


class Found(NamedTuple):
    """Where an experience is kept."""

    run_id: str
    """Empty for a version that was added by hand."""
    file: str = "experience.json"
    version: int | None = None
    prompt: str = ""


@dataclass(frozen=True)
class Remote:
    """Stands for an object in another process. `call` takes the name of one of its methods, and the arguments."""

    call: Callable[..., Any]

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_") or method == "call":  # which pickle asks for before the field is set
            raise AttributeError(method)
        return partial(self.call, method)


def database(uri: str) -> Path | None:
    """The file of a SQLite store, and None for any other."""
    return Path(absolute(uri).removeprefix(SQLITE).partition("?")[0]) if uri.startswith(SQLITE) else None


def candidates_link(experiment_id: str, run_id: str) -> str:
    """Inside the UI. Without the workflow type, the UI's menu is the one for traces, which has no runs."""
    return f"#/experiments/{experiment_id}/runs?viewStateShareKey={run_id}&workflowType=machine_learning"


def absolute(uri: str) -> str:
    return f"{SQLITE}{Path(uri.removeprefix(SQLITE)).absolute()}" if uri.startswith(SQLITE) else uri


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
            raise locked(uri, "its database") from None
        remedy = "Check it: a store is sqlite:///FILE or a server's http(s) address."
        if isinstance(error, SQLAlchemyError) or "sqlite3." in cause:
            remedy = "Check the store, and that its disk has room. The same command resumes."
        raise UserError(without_password(f"mlflow.uri={uri}: {cause:.300} {remedy}")) from None


def locked(uri: str, what: str) -> UserError:
    return UserError(
        f"The MLflow store {uri} is locked: another process holds {what}. Close that process or wait for it, and run "
        "the same command again, which resumes. Or choose another mlflow.uri."
    )


def prompt_name(task: str, experiment: str) -> str:
    """An experiment is one problem of one user, and has a champion of its own."""
    own = experiment if re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", experiment) else digest(experiment)[:8]
    return f"visual-o1-{task}" if experiment == USUAL_EXPERIMENT else f"visual-o1-{task}-{own}"
