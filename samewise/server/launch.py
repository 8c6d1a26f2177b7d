"""Runs the server, from claiming the port to the drain."""

import asyncio
import contextlib
import gc
import logging
import resource
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from samewise.args import ServerArgs
from samewise.contracts.errors import ConfigError
from samewise.engine import Frontend

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 120
_PREPARING_THREADS = 32  # enough that a few slow grammars keep no other request waiting
_IDLE_CONNECTION_SECONDS = 75  # longer than clients and proxies keep theirs, so they close first


def serve(args: ServerArgs) -> None:
    # While it serves, uvicorn takes these signals, drains, and then raises them again.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    with contextlib.suppress(ValueError):  # each client is a file, and the usual limit is 1,024
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _claim_port(args.host, args.port) as listener:
        frontend = Frontend(args, own_process=True)
        try:
            import uvloop

            uvloop.run(_serve(frontend, listener))
        finally:
            frontend.close()


def _claim_port(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot listen on {host} port {port}: {error.strerror}. Choose another --port or --host."
    )


async def _serve(frontend: Frontend, listener: socket.socket) -> None:
    server = _http_server(frontend)  # while the scheduler loads
    await frontend.start()
    args = frontend.context.args
    frontend.capacity = args.max_queued_requests
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server was loading on the same port
        raise _cannot_listen(host, port, error) from None
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_PREPARING_THREADS))
    gc.freeze()  # a full collection of what was imported would hold up every stream

    def stop(_: object) -> None:
        server.should_exit = True

    watcher = asyncio.create_task(frontend.ended.wait())
    watcher.add_done_callback(stop)
    logger.info("serving %s on http://%s:%d", args.served_model_name, host, port)
    await server.serve([listener])
    frontend.check_alive()


def _http_server(frontend: Frontend) -> Any:
    import uvicorn

    from samewise.server.app import create_app

    config = uvicorn.Config(
        create_app(frontend),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)
