"""Running the application under uvicorn."""

import asyncio
import logging.config
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import connection, parent_process
from pathlib import Path
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.supervisors import Multiprocess

from agcn_core.config.loader import load_config
from agcn_core.config.root import Config
from agcn_core.errors import AgcnError
from agcn_service.engine.supervisor import run_engines
from agcn_service.http.app import create_app
from agcn_service.http.auth import API_KEY_VARIABLE, AccessPolicy, is_loopback
from agcn_service.http.protocol import KEEP_ALIVE_SECONDS, LimitedHttpProtocol
from agcn_service.observability.logging import build_logging_config, logger
from agcn_service.observability.multiprocess import share_metrics_across_workers
from agcn_service.worker import validate_startup

DRAIN_TIMEOUT_SECONDS = 20


def bind_listener(host: str, port: int) -> socket.socket:
    """Bind a socket for `serve`. It accepts no connection until a worker has warmed up.

    Args:
        host: The host name or address to bind.
        port: The TCP port, or 0 for any free port.

    Returns:
        The bound socket, which is not listening yet.

    Raises:
        AgcnError: If binding fails, or if `host` is not a loopback address and `AGCN_API_KEY` is not set.
    """
    if not is_loopback(host) and API_KEY_VARIABLE not in AccessPolicy().keys:
        raise AgcnError(f"Other machines could reach {host or 'that address'}, so set {API_KEY_VARIABLE} first.")
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise AgcnError(f"Cannot listen on {host}:{port}: {error}") from None
    return listener


def format_listener_url(listener: socket.socket) -> str:
    """Return the base URL of a bound socket, such as `http://127.0.0.1:8000`."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create_worker_app(config_path: Path, store_url: str, engine_sockets: list[str]) -> ASGIApp:
    """uvicorn's application factory. Under a supervisor, a worker that fails to start exits and is replaced."""
    parent = parent_process()
    if parent is None:
        return create_app(load_config(config_path), store_url, engine_sockets)
    threading.Thread(target=_terminate_with_parent, args=(parent.sentinel,), daemon=True).start()
    try:
        app = create_app(load_config(config_path), store_url, engine_sockets)
    except AgcnError as error:
        _exit_for_restart(str(error))

    async def run_supervised_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def intercept_startup_failure(message: Message) -> None:
            if message["type"] == "lifespan.startup.failed":
                _exit_for_restart(message["message"].strip().rpartition("\n")[2])
            await send(message)

        await app(scope, receive, intercept_startup_failure if scope["type"] == "lifespan" else send)

    return run_supervised_app


def _exit_for_restart(cause: str) -> NoReturn:
    """Exit without reporting a startup failure, so that the supervisor starts a replacement.

    uvicorn stops every worker when one fails to start, but replaces one that exits. A worker that starts while the
    store is down, or while a model directory is invalid, must not stop the others.
    """
    logger.error("A worker cannot start, and will try again: %s", cause)
    time.sleep(1)
    os._exit(1)


def _terminate_with_parent(parent_sentinel: int) -> None:
    """Terminate this worker when its supervisor exits. An orphaned worker would keep the port bound."""
    connection.wait([parent_sentinel])
    os.kill(os.getpid(), signal.SIGTERM)


class _NotifyingServer(uvicorn.Server):
    """A single-process server that calls `on_ready` in a thread once it accepts connections."""

    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            threading.Thread(target=self._on_ready, daemon=True).start()


def serve(
    config: Config,
    store_url: str,
    listener: socket.socket,
    worker_count: int,
    log_requests: bool,
    on_ready: Callable[[], None] | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in flight.

    Args:
        config: The project's configuration. Each worker reads its file again.
        store_url: The URL of the store.
        listener: A socket from `bind_listener`.
        worker_count: The number of worker processes. With 1, this process serves.
        log_requests: Whether to log a line for each scoring request.
        on_ready: Called in a thread once the server accepts connections. It is ignored with several workers.

    Raises:
        AgcnError: If the service cannot start, for example because no graph is loaded.
    """
    logging.config.dictConfig(build_logging_config(log_requests))
    # A failure here is reported in one line. In a worker it would cause a traceback, or a restart loop.
    asyncio.run(validate_startup(config, store_url))
    # uvicorn raises the signal again once it has drained. This handler lets the embedded store shut down cleanly.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with run_engines(config, store_url) as engine_sockets:
        create_worker_app = partial(_create_worker_app, config.file, store_url, engine_sockets)
        _run_workers(create_worker_app, listener, worker_count, log_requests, on_ready)


def _run_workers(
    create_worker_app: Callable[[], ASGIApp],
    listener: socket.socket,
    worker_count: int,
    log_requests: bool,
    on_ready: Callable[[], None] | None,
) -> None:
    server_config = uvicorn.Config(
        create_worker_app,
        factory=True,
        workers=worker_count,
        loop="uvloop",
        http=LimitedHttpProtocol,
        ws="none",
        lifespan="on",
        log_config=build_logging_config(log_requests),
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
        timeout_worker_healthcheck=60,  # A worker that compiles its kernels is slow to respond.
    )
    log_listener_url = partial(logger.info, "Serving on %s", format_listener_url(listener))
    with share_metrics_across_workers(worker_count):
        if worker_count > 1:
            logger.info("Starting %d workers on %s", worker_count, format_listener_url(listener))
            Multiprocess(server_config, sockets=[listener]).run()
            return
        server = _NotifyingServer(server_config, on_ready or log_listener_url)
        server.run([listener])
        if not server.started:
            raise AgcnError("The service did not start; the log above has the cause.")
