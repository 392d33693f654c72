"""Listens, and runs the application until a signal asks it to stop."""

import signal
import socket

import uvicorn
from fastapi import FastAPI

from evaluate.errors import UserError

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients and load balancers keep an idle connection, so that they are the ones to close it."""


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before `run` wait for it."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Change host or port.") from None
    # asyncio sets this only on sockets that it made. Without it, a response's body waits 40 ms behind its head.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def make_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
    )


def run(app: FastAPI, listener: socket.socket) -> None:
    """SIGTERM or Ctrl-C closes the port and lets the open requests finish. A second Ctrl-C does not wait."""
    server = make_server(app)
    # uvicorn raises the signal again once it has shut down, which would make a clean stop look like a crash.
    before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        server.run([listener])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
