"""Starts an embedded Ray cluster that stays on loopback, or joins the user's, and leaves the process as it was."""

import faulthandler
import importlib
import ipaddress
import logging
import os
import secrets
import shlex
import signal
import site
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar, cast
from unittest.mock import Mock, patch

from evaluate.errors import UserError

_ONE_AT_A_TIME = threading.RLock()
"""A process has one Ray session, and its processes end with the thread that started it. So threads take turns."""
_embedded = threading.Event()
T = TypeVar("T")


def import_ray() -> Any:
    """Ray, without what its import leaves behind: a variable, a hook on every log record, and advice on widgets."""
    if "ray" not in sys.modules:
        factory = logging.getLogRecordFactory()
        with _environment({}), _quiet(logging.getLogger("ray.widgets")), warnings.catch_warnings(action="ignore"):
            importlib.import_module("ray")
        logging.setLogRecordFactory(factory)
    return importlib.import_module("ray")


def usable_cores() -> int:
    """Those that taskset or Slurm leave to this process. Ray's own count knows only a container's limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """A Ray session: the one that the user has open, which stays open, or else one that ends with the block."""
    ray = import_ray()
    with _ONE_AT_A_TIME, ExitStack() as undo:
        if not ray.is_initialized():
            _start(address, undo)
        elif address not in (None, "auto"):
            logging.getLogger("pipelines").warning("The open Ray session is used, and not ray.address=%s.", address)
        yield


def is_embedded() -> bool:
    """Whether the open session is a cluster of our own, on this machine."""
    return _embedded.is_set()


def users_session_is_open() -> bool:
    return "ray" in sys.modules and import_ray().is_initialized() and not is_embedded()


def _start(address: str | None, undo: ExitStack) -> None:
    import ray
    from ray._private import ray_constants

    if address:
        _check_reachable(address)
    # Ray reads these on import, which may be long past: this process needs the constants, and its children variables.
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    constants: dict[str, Any] = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True}
    if not address or address.startswith(("127.", "localhost:")):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps to 127.0.0.1
        constants["ENABLE_RAY_CLUSTER"] = False
    undo.enter_context(patch.multiple(ray_constants, **constants))
    if not faulthandler.is_enabled():
        undo.callback(faulthandler.disable)
    folder = ""
    if not address:
        # A socket's path has at most 107 bytes, so a deep TMPDIR will not do.
        short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
        folder = undo.enter_context(tempfile.TemporaryDirectory(prefix="vo1", dir=short, ignore_cleanup_errors=True))
        variables |= _private_home(Path(folder), undo)
        _embedded.set()
        undo.callback(_embedded.clear)
    undo.enter_context(_quiet(logging.getLogger("ray")))
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
    if on_main_thread:
        undo.callback(signal.signal, signal.SIGTERM, handler)
    undo.callback(ray.shutdown)
    with _environment(variables), warnings.catch_warnings(action="ignore", category=FutureWarning):
        _init(address, folder)
    if not address:
        _check_loopback([node["NodeManagerAddress"] for node in ray.nodes()])
    if on_main_thread:  # a scheduler's stop is a Ctrl-C, unless the program has a handler of its own
        signal.signal(signal.SIGTERM, signal.default_int_handler if handler == signal.SIG_DFL else handler)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Puts back these and those that Ray sets, but no others, which another thread may have changed."""
    before = {name: os.environ.get(name) for name in (*variables, "PYTHONBREAKPOINT", "RAY_CLIENT_MODE")}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _quiet(logger: logging.Logger) -> Iterator[None]:
    """Ray logs tracebacks of what it then raises, and `ray.init` changes its logger for good."""
    level, handlers = logger.level, logger.handlers
    logger.handlers = []
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def _private_home(folder: Path, undo: ExitStack) -> dict[str, str]:
    """The variables for an embedded cluster. It asks the clouds' metadata addresses where it runs, unless its HOME
    holds ray_bootstrap_config.yaml."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / ".ray").mkdir(0o700)
    (token := folder / ".ray" / "auth_token").touch(0o600)
    token.write_text(secrets.token_hex(32))  # Ray would make one, and print that it did
    forget_token = AuthenticationTokenLoader.instance().reset_cache  # a process keeps the first that it reads
    forget_token()
    undo.callback(forget_token)
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    return {
        "HOME": str(folder),
        "HF_HOME": os.path.expanduser(os.environ.get("HF_HOME") or str(Path(cache, "huggingface"))),
        "XDG_CACHE_HOME": cache,
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112 - added to the driver's
        "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
        "RAY_enable_metrics_collection": "0",
        "RAY_worker_register_timeout_seconds": "600",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _init(address: str | None, folder: str) -> None:
    import ray

    options: dict[str, Any] = {"configure_logging": False, "log_to_driver": False}
    if not address:
        options |= {"num_cpus": max(1, min(usable_cores(), ray._private.utils.get_num_cpus())), "_temp_dir": folder}
        options |= {"include_dashboard": False, "object_store_memory": 512 * 2**20}
    try:
        with nullcontext() if address else _only_what_a_run_needs():
            ray.init(address=address or "local", **options)
    except BaseException as error:  # Ray's time-out is a plain Exception
        import psutil  # type: ignore[import-untyped]  # Ray brings it

        for child in psutil.Process().children(recursive=True):  # `ray.shutdown` knows nothing of a half-started node
            with suppress(psutil.NoSuchProcess):
                if folder and any(folder in argument for argument in child.cmdline()):
                    child.kill()
        if not isinstance(error, Exception):
            raise
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(".")
        if address:
            raise UserError(f"ray.address={address} cannot be reached ({cause}). Check it, or leave it out.") from None
        lacking = f"cores, memory or room in {Path(folder).parent}"
        raise UserError(f"Ray did not start ({cause}). The machine may be short of {lacking}. Free some.") from None


@contextmanager
def _only_what_a_run_needs() -> Iterator[None]:
    """No autoscaler, dashboard, log monitor or agents. They take most of Ray's start, which has no setting for them.

    On a busy core, the node gives up waiting for its agents after a fixed time.
    """
    from ray._private import node, services

    _raylet: Any = importlib.import_module("ray._raylet")

    def with_idle_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        flags = dict(one.partition("=")[::2] for one in command)
        if "--dashboard_agent_command" in flags:  # the node waits for each agent's port, and -1 says that it has none
            for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
                port = getattr(_raylet, f"{name}_PORT_NAME")
                _raylet.persist_port(flags["--session_dir"], flags["--node_id"], port, -1)
        idle = shlex.join([sys.executable, "-S", "-c", "open(0).read()"])  # the node holds its input until it ends
        command = [f"{one.partition('=')[0]}={idle}" if "_agent_command=" in one else one for one in command]
        return start_process(command, *arguments, **options)

    start_process = services.start_ray_process
    skipped = patch.multiple(node.Node, start_monitor=Mock(), start_api_server=Mock(), start_log_monitor=Mock())
    with skipped, patch.object(services, "start_ray_process", with_idle_agents):
        yield


def _check_loopback(addresses: list[str]) -> None:
    """What keeps the cluster there are private parts of Ray, which another version may have changed."""
    for address in addresses:
        if not ipaddress.ip_address(address).is_loopback:
            raise UserError(
                f"Ray started on {address}, where other machines could reach it, so it was stopped. Install the "
                "version of Ray that this package asks for."
            )


def _check_reachable(address: str) -> None:
    """Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise UserError(
            f"ray.address={address}: the command has to run on one of the cluster's nodes. Start it there with "
            "ray.address=auto, for example through `ray job submit`."
        )
    try:
        if address != "auto":
            socket.create_connection((host, int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(f"ray.address={address} cannot be reached ({error}). Give auto, or HOST:PORT.") from None


class NotPortable(Exception):
    """Something cannot reach Ray's workers, so it has to run in this process. The message says what, and why."""


class Pickled(Generic[T]):
    """Classes and functions from a script or a notebook travel whole. The value itself is left untouched."""

    def __init__(self, value: T, name: str) -> None:
        self._name = name
        try:
            self._content = import_ray().cloudpickle.dumps(value)
        except Exception as error:  # a user's __getstate__ may raise anything
            raise NotPortable(f"{name} cannot be pickled ({error})") from error

    def load(self) -> T:
        try:
            return cast(T, import_ray().cloudpickle.loads(self._content))
        except Exception as error:
            raise NotPortable(f"{self._name} cannot be unpickled on a worker ({error})") from error
