"""Starts an embedded Ray cluster that stays on loopback, or joins the user's."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evaluate.errors import UserError


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """Ray must not have been imported before this, since it reads the variables below on import."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    os.environ["RAY_DISABLE_IMPORT_WARNING"] = "1"
    if address:
        _check_reachable(address)
    if not address or address.startswith(("127.", "localhost:")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this keeps to 127.0.0.1
    import ray

    # A socket's path has at most 107 bytes, so a deep TMPDIR will not do.
    short = tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="vo1", dir=short, ignore_cleanup_errors=True) as folder:
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                _join(address) if address else _embed(Path(folder))
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop is a Ctrl-C, not a crash
            yield
        finally:
            ray.shutdown()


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


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(f"ray.address={address} cannot be reached ({error}). Check it, or leave it out.") from None


def _embed(folder: Path) -> None:
    """Ray asks the clouds' metadata addresses where it runs, unless its HOME holds this file."""
    import joblib
    import ray

    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / ".ray").mkdir(0o700)
    (token := folder / ".ray" / "auth_token").touch(0o600)
    token.write_text(secrets.token_hex(32))  # Ray would make one, and print that it did
    cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
    private = {
        "HOME": str(folder),
        "HF_HOME": os.path.expanduser(os.environ.get("HF_HOME") or str(Path(cache, "huggingface"))),
        "XDG_CACHE_HOME": cache,
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112 - added to the driver's
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }
    before = {name: os.environ.get(name) for name in private}
    os.environ.update(private)
    try:
        ray.init(
            address="local",
            num_cpus=joblib.cpu_count(),  # Ray's own count ignores the affinity
            include_dashboard=False,
            object_store_memory=512 * 2**20,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=str(folder),
        )
    finally:
        for name, value in before.items():
            os.environ.pop(name)
            os.environ.update({} if value is None else {name: value})
