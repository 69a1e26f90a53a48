"""Starting and stopping the server."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import uvicorn

from tdserve.api.access import is_loopback
from tdserve.api.app import App
from tdserve.api.connection import HttpConnection
from tdserve.api.options import Options
from tdserve.api.websocket import Handshake
from tdserve.learning.kernels import jit
from tdserve.sessions.directory import Directory
from tdserve.sessions.limits import Limits
from tdserve.store.database import UnusableStoreError
from tdserve.store.store import open_store
from tdserve_client.errors import TdserveError, Unavailable

log = logging.getLogger("tdserve")

DRAIN_SECONDS = 3  # at shutdown, for requests under way and clients that are slow to read
STALL_SECONDS, CROWDED_STALL_SECONDS = 30, 10  # that a peer may stall; the second while others wait for memory
SPARE_FILES = 48  # kept from connections, for the store, the event loop and the dashboard's files
IDLE_SECONDS = 75  # longer than clients keep an idle connection, so that the two never race to close it


class _Server(uvicorn.Server):
    def __init__(self, directory: Directory, options: Options) -> None:
        config = uvicorn.Config(
            App(directory, options),
            interface="asgi3",
            http=HttpConnection,
            ws=Handshake,
            workers=1,  # whatever WEB_CONCURRENCY says: a second process would split the learners
            lifespan="off",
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

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            patience = CROWDED_STALL_SECONDS if self._directory.budget.waiting else STALL_SECONDS
            for connection in list(self.server_state.connections):
                if hasattr(connection, "check_stall"):  # one in a WebSocket's handshake has none
                    connection.check_stall(patience)
        return await super().on_tick(counter)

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
    with _naming_address(options):
        listener = _bind(options.host, options.port)
    try:
        store = open_store(options.store, options.sync_always)
    except UnusableStoreError as error:
        raise Unavailable("unavailable", str(error)) from None
    signal.signal(signal.SIGTERM, lambda *_: _exit())  # until uvicorn takes over; a container's first process needs it
    log.info("loading the kernels (the very first start compiles them, which may take a minute)")
    jit.compile_all()
    limits = Limits(options.max_memory, options.max_features, options.max_matrix_features)
    server = _Server(Directory(store, limits), options)
    bytes(2**24)  # freeing a block this large tells glibc to keep smaller ones, not to map fresh pages for each message
    sys.setswitchinterval(0.001)  # how long a thread that runs Python may keep the event loop waiting
    gc.freeze()  # so that collections do not walk numba's many objects
    HttpConnection.most = _raise_file_limit() - SPARE_FILES
    with _naming_address(options):
        listener.listen()  # two servers that start together can both bind, and one learns of it here
    server.run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Bind early, so that a port in use is known at once. Connections are refused until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")  # Windows would share the port
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # there are no pings to find peers that vanished
    listener.bind((host, port))
    return listener


@contextmanager
def _naming_address(options: Options) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from None


def _raise_file_limit() -> int:
    """The usual soft limit of 1,024 open files is for programs that use select(). Give the new limit."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 10_240) if sys.platform == "darwin" else hard)  # macOS refuses more than OPEN_MAX
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def _exit() -> NoReturn:
    """Without waiting for a kernel that may still be working on a message that will never be answered."""
    sys.stdout.flush()
    os._exit(0)
