"""The way to an MLflow store: a process of its own, in which MLflow runs.

MLflow keeps its store, its experiment, the destination of traces and its telemetry switch in globals and in the
environment, and importing it changes the logging. So the user's process, which may have an MLflow run open, never
imports it on our behalf.
"""

import gc
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

from evaluate.errors import UserError
from pipelines.tracking.address import absolute
from pipelines.tracking.errors import OFFLINE, explaining
from pipelines.tracking.protocol import Call, Reply

if TYPE_CHECKING:
    from pipelines.tracking.versions import Registry

_USERS_OWN = re.compile(
    r"_?MLFLOW_(TRACKING_URI|REGISTRY_URI|RUN_\w+|EXPERIMENT_\w+|ACTIVE_MODEL_ID|TRACING_\w+|TRACE_\w+|\w*ASYNC\w+"
    r"|USE_DEFAULT_TRACER_PROVIDER)|OTEL_\w+"
)
"""Variables that say where the user's own runs and traces go. Those that hold credentials are passed on."""


@dataclass(frozen=True)
class Remote:
    """Stands for an object in another process. `call` takes the name of one of its methods, and the arguments."""

    call: Callable[..., Any]

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_") or method == "call":  # which pickle asks for before the field is set
            raise AttributeError(method)
        return partial(self.call, method)


class Worker:
    """Calls the methods of a `Registry` one after another. It ends when its parent does, however that happens."""

    _shared: ClassVar["Worker | None"] = None
    _users: ClassVar[int] = 0
    _lock: ClassVar = threading.Lock()

    def __init__(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not _USERS_OWN.fullmatch(name)}
        environment |= OFFLINE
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
        """Yields the one worker of this process, which takes seconds to start. It ends when its last user leaves."""
        with cls._lock:
            if cls._shared is None:
                cls._shared = cls()
            worker = cls._shared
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
        """A thread of its own makes the call, so that Ctrl-C leaves none half done. Any path must be absolute."""
        request = pickle.dumps(Call(uri, method, arguments, options))
        return self._queue.submit(self._exchange, request).result()

    def _exchange(self, request: bytes) -> Any:
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            reply: Reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UserError(
                f"The process that writes to MLflow ended with status {self._process.wait()}. {last_words:.300}\n"
                "If memory ran out, free some. The same command resumes."
            ) from None
        if reply.error:
            raise reply.error
        return reply.result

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
        pickle.dump(_reply_to(request), replies)
        replies.flush()


def _reply_to(request: bytes) -> Reply:
    """A request is pickled twice, so that one which cannot be loaded still leaves the pipe in order."""
    try:
        call: Call = pickle.loads(request)
        with explaining(call.uri):
            from pipelines.tracking.versions import Registry

            method = getattr(Registry(call.uri), call.method)
            return Reply(result=method(*call.arguments, **call.options))
    except (UserError, OSError) as error:
        return Reply(error=error)
    except Exception:  # not every exception can be pickled
        return Reply(error=RuntimeError(f"In the process that writes to MLflow:\n{traceback.format_exc()}"))


if __name__ == "__main__":
    _serve()
