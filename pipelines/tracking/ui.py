"""Starts MLflow's UI, and opens it on the candidates of the latest run. Other options go to `mlflow ui`."""

import argparse
import os
import socket
import sys
import threading
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluate.errors import UserError
from pipelines.tracking.address import DEFAULT, absolute, database
from pipelines.tracking.errors import explaining

_SIGNS_OF_A_SCREEN = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
_KEEP_THE_VIEW = """<script>{
const [page, query] = location.hash.split("?");
const given = new URLSearchParams(query), key = given.get("viewStateShareKey");
if (key && given.get("searchFilter")?.includes(key))
    history.replaceState(null, "", `${page}?viewStateShareKey=${key}&workflowType=machine_learning`);
}</script>"""
"""The UI writes a saved view's filter into the address, and takes no columns from the view at such an address."""


def create_app() -> Any:
    """Returns MLflow's own server, with a page that keeps its view on a reload. `mlflow.app` points here."""
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    page = Path(pages.static_folder, "index.html").read_text(encoding="utf-8")
    pages.view_functions["serve"] = lambda: page.replace("<head>", f"<head>{_KEEP_THE_VIEW}")
    return app


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipelines.tracking.ui", description=__doc__, allow_abbrev=False)
    parser.add_argument("--backend-store-uri", default=DEFAULT, help="the run's mlflow.uri")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", "-p", type=int, default=5000)
    options, others = parser.parse_known_args()
    uri = absolute(options.backend_store_uri)
    try:
        link = _latest_view(uri)
    except UserError as error:
        sys.exit(f"error: {error}")
    from mlflow.cli import cli

    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    host = "127.0.0.1" if options.host == "0.0.0.0" else options.host
    threading.Thread(target=_open_when_ready, args=(host, options.port, link), daemon=True).start()
    address = [f"--host={options.host}", f"--port={options.port}"]
    cli(["server", "--workers=1", "--app-name=visual-o1", f"--backend-store-uri={uri}", *address, *others])


def _latest_view(uri: str) -> str:
    """Returns the link to the latest candidates, or "". It creates no store."""
    file = database(uri)
    with explaining(uri):
        from pipelines.tracking.store import Store

        return "" if file and not file.exists() else Store(uri).latest_view()


def _open_when_ready(host: str, port: int, link: str) -> None:
    while True:
        with suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            break
        time.sleep(0.5)
    address = f"http://{host}:{port}/{link}"
    title = "The latest candidates" if link else "No optimize run yet"
    print(f"\n{title}: {address}\nCtrl-C stops the UI.", flush=True)
    has_screen = sys.platform != "linux" or any(os.environ.get(name) for name in _SIGNS_OF_A_SCREEN)
    if has_screen and sys.stdout.isatty():  # or else a text browser would take over the terminal
        webbrowser.open(address)


if __name__ == "__main__":
    main()
