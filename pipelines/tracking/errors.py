"""Imports MLflow quietly, and turns its errors into messages that say what to do."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from evaluate.errors import UserError
from pipelines.tracking.address import without_password

OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
"""Without these, MLflow calls its makers' servers."""
_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


@contextmanager
def explaining(uri: str) -> Iterator[None]:
    """Raises MLflow's errors as a `UserError`. Import MLflow only inside this, which first sets its environment."""
    os.environ.update(OFFLINE)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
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
        if isinstance(error, SQLAlchemyError) or "sqlite3." in cause:
            remedy = "Check the store, and that its disk has room. The same command resumes."
        else:
            remedy = "Check it: a store is sqlite:///FILE or a server's http(s) address."
        raise UserError(without_password(f"mlflow.uri={uri}: {cause:.300} {remedy}")) from None


def locked(uri: str, what: str) -> UserError:
    return UserError(
        f"The MLflow store {uri} is locked: another process holds {what}. Close that process or wait for it, and run "
        "the same command again, which resumes. Or choose another mlflow.uri."
    )
