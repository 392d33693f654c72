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
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from evaluate.errors import UserError

_ONE_AT_A_TIME = threading.RLock()
"""A process has one Ray session, and its processes end with the thread that started it. So threads take turns."""
_embedded = threading.Event()
_LONGEST_TEMP_PATH = 23
"""A socket's path has at most 107 bytes, and Ray's own folders and names take the rest."""
_OBJECT_STORE_BYTES = 512 * 2**20
"""Only requests and replies pass through the store. By default it would take 30% of the memory."""
_CAUSE_CHARACTERS = 300


def import_ray() -> Any:
    """Imports Ray, and undoes what that leaves behind: a variable, a hook on log records, and advice on widgets."""
    if "ray" not in sys.modules:
        factory = logging.getLogRecordFactory()
        with _environment({}), _quiet(logging.getLogger("ray.widgets")), warnings.catch_warnings(action="ignore"):
            importlib.import_module("ray")
        logging.setLogRecordFactory(factory)
    return importlib.import_module("ray")


def usable_cores() -> int:
    """Counts the cores that taskset or Slurm leave to this process. Ray's own count knows only a container's limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Gives the block a Ray session. One that the user has open is used, and stays open. Any other ends with it."""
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
    """Joins the cluster at `address`, or without one starts an embedded cluster. `undo` ends the session."""
    import ray

    if address:
        _check_reachable(address)
    variables = _keep_from_calling_out(address, undo)
    if not faulthandler.is_enabled():  # Ray enables it
        undo.callback(faulthandler.disable)
    folder = ""
    if not address:
        folder = undo.enter_context(_temporary_folder())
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


def _keep_from_calling_out(address: str | None, undo: ExitStack) -> dict[str, str]:
    """Sets Ray's constants in this process, and returns the variables that do the same in its children.

    Ray reads those variables on import, which in this process may be long past.
    """
    from ray._private import ray_constants

    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    constants = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": False, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True}
    if not address or address.startswith(("127.", "localhost:")):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps to 127.0.0.1
        constants["ENABLE_RAY_CLUSTER"] = False
    undo.enter_context(_replaced(ray_constants, constants))
    return variables


def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    if len(parent) > _LONGEST_TEMP_PATH:
        parent = "/tmp"
    return tempfile.TemporaryDirectory(prefix="vo1", dir=parent, ignore_cleanup_errors=True)


@contextmanager
def _replaced(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Gives attributes of a module or a class other values inside the block.

    One that does not exist raises before any is changed, so that a Ray which has renamed it is never started.
    """
    before = {name: getattr(owner, name) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets variables inside the block.

    It then puts back these and those that Ray sets, but no others, which another thread may have changed.
    """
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
    """Silences a logger, and then restores it. Ray logs what it then raises, and changes its logger for good."""
    level = logger.level
    handlers = logger.handlers
    logger.handlers = []
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def _private_home(folder: Path, undo: ExitStack) -> dict[str, str]:
    """Makes the folder a HOME for an embedded cluster, and returns the variables for that cluster's processes.

    Ray asks the clouds' metadata addresses where it runs, unless its HOME holds ray_bootstrap_config.yaml.
    """
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / ".ray").mkdir(0o700)
    token = folder / ".ray" / "auth_token"
    token.touch(0o600)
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
        options |= {
            "num_cpus": max(1, min(usable_cores(), ray._private.utils.get_num_cpus())),
            "_temp_dir": folder,
            "include_dashboard": False,
            "object_store_memory": _OBJECT_STORE_BYTES,
        }
    try:
        with nullcontext() if address else _only_what_a_run_needs():
            ray.init(address=address or "local", **options)
    except BaseException as error:  # Ray's time-out is a plain Exception
        if folder:
            _kill_half_started_node(folder)
        if not isinstance(error, Exception):
            raise
        raise _could_not_start(error, address, folder) from None


def _kill_half_started_node(folder: str) -> None:
    """Ends the children that name the cluster's folder, of which `ray.shutdown` knows nothing yet."""
    import psutil  # type: ignore[import-untyped]  # Ray brings it

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if any(folder in argument for argument in child.cmdline()):
                child.kill()


def _could_not_start(error: Exception, address: str | None, folder: str) -> UserError:
    message = str(error).strip() or type(error).__name__
    cause = message.splitlines()[0][:_CAUSE_CHARACTERS].rstrip(".")
    if address:
        return UserError(f"ray.address={address} cannot be reached ({cause}). Check it, or leave it out.")
    lacking = f"cores, memory or room in {Path(folder).parent}"
    return UserError(f"Ray did not start ({cause}). The machine may be short of {lacking}. Free some.")


@contextmanager
def _only_what_a_run_needs() -> Iterator[None]:
    """Keeps Ray from starting its autoscaler, dashboard, log monitor and agents, for which it has no setting.

    They take most of its start. And on a busy core, the node gives up waiting for its agents after a fixed time.
    """
    from ray._private import node, services

    start_process = services.start_ray_process

    def start_with_idle_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        _announce_agents_without_ports(command)
        return start_process(_with_idle_agents(command), *arguments, **options)

    def start_nothing(*arguments: Any, **options: Any) -> None:
        pass

    skipped = dict.fromkeys(["start_monitor", "start_api_server", "start_log_monitor"], start_nothing)
    with _replaced(node.Node, skipped), _replaced(services, {"start_ray_process": start_with_idle_agents}):
        yield


def _announce_agents_without_ports(command: list[str]) -> None:
    """If the command starts a node, that waits for each of its agents' ports. -1 tells it that there is none."""
    flags = {}
    for argument in command:
        flag, _, value = argument.partition("=")
        flags[flag] = value
    if "--dashboard_agent_command" not in flags:
        return
    raylet: Any = importlib.import_module("ray._raylet")
    for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
        port_name = getattr(raylet, f"{name}_PORT_NAME")
        raylet.persist_port(flags["--session_dir"], flags["--node_id"], port_name, -1)


def _with_idle_agents(command: list[str]) -> list[str]:
    """Replaces each agent in a command with a program that only waits. The node holds its input until it ends."""
    idle = shlex.join([sys.executable, "-S", "-c", "open(0).read()"])
    arguments = []
    for argument in command:
        flag = argument.partition("=")[0]
        arguments.append(f"{flag}={idle}" if "_agent_command=" in argument else argument)
    return arguments


def _check_loopback(addresses: list[str]) -> None:
    """Raises unless all nodes are on loopback. What keeps them there is private to Ray, and may have changed."""
    for address in addresses:
        if not ipaddress.ip_address(address).is_loopback:
            raise UserError(
                f"Ray started on {address}, where other machines could reach it, so it was stopped. Install the "
                "version of Ray that this package asks for."
            )


def _check_reachable(address: str) -> None:
    """Raises at once where nothing listens at the address. Ray would keep trying for minutes."""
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
