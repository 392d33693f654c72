"""The way to an MLflow store: its address, and a process of its own in which MLflow runs.

MLflow keeps its store, its experiment, the destination of traces and its telemetry switch in globals and in the
environment, and importing it changes the logging. So the user's process, which may have an MLflow run open, never
imports it on our behalf.
"""

import gc
import logging
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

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
if TYPE_CHECKING:
    from pipelines.tracking.store import Registry

_USERS_OWN = re.compile(
    r"_?MLFLOW_(TRACKING_URI|REGISTRY_URI|RUN_\w+|EXPERIMENT_\w+|ACTIVE_MODEL_ID|TRACING_\w+|TRACE_\w+|\w*ASYNC\w+"
    r"|USE_DEFAULT_TRACER_PROVIDER)|OTEL_\w+"
)
"""Variables that say where the user's own runs and traces go. Those that hold credentials are passed on."""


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


class Worker:
    """Calls the methods of a `Registry` one after another. It ends when its parent does, however that happens."""

    _shared: ClassVar["Worker | None"] = None
    _users: ClassVar[int] = 0
    _lock: ClassVar = threading.Lock()

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not _USERS_OWN.fullmatch(name)}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment["MLFLOW_ENABLE_ASYNC_TRACE_LOGGING"] = "false"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `_close`)
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # after Ctrl-C, it still has to mark the run as killed
        )
        self._queue = ThreadPoolExecutor(1)

    @classmethod
    @contextmanager
    def shared(cls) -> Iterator["Worker"]:
        """The one worker of this process, which takes seconds to start. It ends when its last user leaves."""
        with cls._lock:
            worker = cls._shared = cls._shared or cls()
            cls._users += 1
        try:
            yield worker
        finally:
            with cls._lock:
                cls._users -= 1
                if not cls._users:
                    cls._shared = None
                    worker._close()

    def call(self, uri: str, method: str, *arguments: Any, **options: Any) -> Any:
        """From a thread of its own, so that Ctrl-C leaves no exchange half done. Any path must be absolute."""
        return self._queue.submit(self._exchange, pickle.dumps((uri, method, arguments, options))).result()

    def _exchange(self, request: bytes) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"The process that writes to MLflow ended with status {self._process.wait()}. {last_words:.300}\n"
                "If memory ran out, free some. The same command resumes."
            ) from None
        if error:
            raise error
        return result

    def _close(self) -> None:
        self._process.kill()
        self._queue.shutdown(cancel_futures=True)
        with suppress(BrokenPipeError), self._log, self._process:
            pass  # leaving closes the pipes, and waits for the process


@contextmanager
def open_store(uri: str) -> Iterator["Registry"]:
    with Worker.shared() as worker:
        yield cast("Registry", Remote(partial(worker.call, absolute(uri))))


def _serve() -> None:
    gc.set_threshold(100_000)  # MLflow's import makes many lasting objects, and the collector would walk them often
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not reach the replies
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        reply: tuple[Any, Exception | None]
        try:
            uri, method, arguments, options = pickle.loads(request)
            with explaining(uri):
                store = import_module("pipelines.tracking.store").Registry(uri)
                reply = getattr(store, method)(*arguments, **options), None
        except (UserError, OSError) as error:
            reply = None, error
        except Exception:  # not every exception can be pickled
            reply = None, RuntimeError(f"In the process that writes to MLflow:\n{traceback.format_exc()}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
