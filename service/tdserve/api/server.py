"""Starting and stopping the server."""

import gc
import logging
import os
import signal
import socket
import sys
from typing import NoReturn

import uvicorn

from tdserve.api.access import is_loopback
from tdserve.api.app import App
from tdserve.api.options import Options
from tdserve.api.protocols import FrameSocket, QuickReplies
from tdserve.learning.kernels import jit
from tdserve.sessions.directory import Directory
from tdserve.sessions.limits import Limits
from tdserve.store.database import UnusableStoreError
from tdserve.store.store import open_store
from tdserve_client.errors import TdserveError, Unavailable

log = logging.getLogger("tdserve")

DRAIN_SECONDS = 3  # at shutdown, for requests under way and clients that are slow to read
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that the two never race to close it


class _Server(uvicorn.Server):
    def __init__(self, directory: Directory, options: Options) -> None:
        config = uvicorn.Config(
            App(directory, options),
            interface="asgi3",
            http=QuickReplies,
            ws=FrameSocket,
            workers=1,  # whatever WEB_CONCURRENCY says: a second process would split the learners
            lifespan="off",
            ws_max_size=max(options.max_message, options.max_json_message),
            ws_per_message_deflate=False,
            ws_ping_interval=None,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            access_log=False,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)
        self._directory, self._options = directory, options

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await self._directory.open()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        store = "PostgreSQL" if self._directory.store.shared else self._options.store
        log.info("ready at http://%s:%d, storing in %s", f"[{host}]" if ":" in host else host, port, store)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._directory.close()
        log.info("stopped")
        _exit()


def run(options: Options) -> None:
    if not (options.token or options.no_auth or is_loopback(options.host)):
        detail = f"anyone who can reach {options.host} could use the server; set TDSERVE_TOKEN, or pass --no-auth"
        raise TdserveError("unsafe", detail)
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(options.log_level.upper())
    listener = _bind(options.host, options.port)
    try:
        store = open_store(options.store, options.sync_always)
    except UnusableStoreError as error:
        raise Unavailable("unavailable", str(error)) from None
    signal.signal(signal.SIGTERM, lambda *_: _exit())  # until uvicorn takes over; a container's first process needs it
    log.info("loading the kernels (the very first start compiles them, in about 15 s)")
    jit.compile_all()
    limits = Limits(options.max_memory, options.max_features, options.max_matrix_features)
    server = _Server(Directory(store, limits), options)
    bytes(2**24)  # freeing a block this large tells glibc to keep smaller ones, not to map fresh pages for each message
    sys.setswitchinterval(0.001)  # how long a thread that runs Python may keep the event loop waiting
    gc.freeze()  # so that collections do not walk numba's many objects
    server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Bind early, so that a port in use is known at once. Connections are refused until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # there are no pings to find peers that vanished
    try:
        listener.bind((host, port))
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


def _exit() -> NoReturn:
    """Without waiting for a kernel that may still be working on a message that will never be answered."""
    sys.stdout.flush()
    os._exit(0)
