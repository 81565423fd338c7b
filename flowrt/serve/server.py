"""Run an app under uvicorn until a signal, and then finish the requests under way."""

import gc
import ipaddress
import logging
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from flowrt.errors import Fail

# Longer than load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
# A client that has stopped reading must not keep the server from exiting.
_SHUTDOWN_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Claim the address before the models load. Connections are refused until `run`."""
    try:
        (family, kind, protocol, _, address), *_ = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise Fail(f"cannot listen on port {port} of {host!r}: {error.strerror}") from error
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(app: ASGIApp, listener: socket.socket, *, access_log: bool) -> None:
    config = uvicorn.Config(
        app,
        log_level="info" if access_log else "warning",
        access_log=access_log,
        lifespan="on",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped. A clean stop should exit with 0.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    # Otherwise each full collection walks the models' graphs, and delays every request under way.
    gc.collect()
    gc.freeze()
    listener.listen(config.backlog)
    logging.getLogger("flowrt").info("Listening on %s", _url(listener))
    server.run([listener])
