"""uvicorn's HTTP protocol, changed to pass over offers of other protocols and to give up on peers that stall."""

import asyncio
import logging
import socket
import sys
import time
from typing import Any

import httptools
import msgspec
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tdserve_client.errors import TdserveError, Unavailable

log = logging.getLogger("tdserve")

CONNECTION = "tdserve.connection"  # the ASGI extension under which a handler finds its HttpConnection
_REFUSAL = b"%bcontent-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"


class HttpConnection(HttpToolsProtocol):
    app: Any  # an App, which imports this module
    most = sys.maxsize  # connections at once, which the server sets from its limit on open files
    _complained = -float("inf")

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._is_owed_request = True  # from connecting, or from a request's first byte, to its last
        self._is_offer = False  # whether the request offers a protocol other than WebSocket
        self._silent_seconds = self._idle_seconds = 0
        self._unsent, self._unread_seconds = 0, 0
        self._unstarted: RequestResponseCycle | None = None  # a request whose head is in the data being parsed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self.most:
            if time.monotonic() > HttpConnection._complained + 10:
                HttpConnection._complained = time.monotonic()
                log.warning(
                    "turning connections away: %d are open; raise the limit on open files (ulimit -n)", self.most
                )
            self._refuse(Unavailable("unavailable", "the server has as many connections as its open files allow"))

    def is_connected(self) -> bool:
        """Whether the peer still waits for its answer. It asks the system, as the event loop may not know yet."""
        if self.transport.is_closing():
            return False
        probe = socket.socket(fileno=self.transport.get_extra_info("socket").fileno())
        try:
            probe.setblocking(False)
            return bool(probe.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            probe.detach()

    def check_stall(self, patience: int) -> None:
        """Called once a second. Time in which the server itself keeps the peer waiting does not count."""
        unsent, cycle = self.transport.get_write_buffer_size(), self.cycle
        self._unread_seconds = self._unread_seconds + 1 if 0 < unsent == self._unsent else 0
        self._unsent = unsent
        is_answering = cycle is not None and not cycle.response_complete
        is_held_up = self.flow.read_paused or (is_answering and (cycle.waiting_for_100_continue or not cycle.more_body))
        self._silent_seconds = self._silent_seconds + 1 if self._is_owed_request and not is_held_up else 0
        self._idle_seconds = 0 if self._is_owed_request or is_answering else self._idle_seconds + 1
        if self._unread_seconds >= patience:
            self.transport.abort()
        elif self._idle_seconds > self.timeout_keep_alive:
            self.transport.close()
        elif self._silent_seconds >= patience and not self.transport.is_closing():
            if cycle and cycle.more_body and cycle.response_started:
                self.transport.close()
            else:
                self._refuse(TdserveError("timeout", f"the request stalled for {patience} s"))

    def data_received(self, data: bytes) -> None:
        self._silent_seconds, self._idle_seconds, self._is_owed_request = 0, 0, True
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if self._should_upgrade():
                self.handle_websocket_upgrade()
            elif self._is_offer:
                self._parse_without_offer(data[upgrade.args[0] :])
        self._start()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._unstarted = cycle

    def _start(self) -> None:
        """A request that has come whole may be answered without ASGI."""
        if cycle := self._unstarted:
            self._unstarted = None
            if cycle.more_body or not self.app.take_directly(cycle):
                self.run_app(cycle, self.app)

    def run_app(self, cycle: RequestResponseCycle, app: Any) -> None:
        super()._start_asgi_task(cycle, app)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_owed_request = True
        self.scope["extensions"] = {CONNECTION: self}  # type: ignore[dict-item]

    def on_headers_complete(self) -> None:
        self._is_offer = self.parser.should_upgrade() and self._offers_other_protocol()
        if not self._is_offer:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self._is_offer:
            super().on_message_complete()
            self._is_owed_request = False
            if self.cycle and self.cycle.response_complete and not self.parser.should_upgrade():
                self.cycle.more_body = False  # it was answered before its body ended
                self.flow.resume_reading()

    def on_response_complete(self) -> None:
        """uvicorn would set a timer for idling after each response. `check_stall` counts the seconds instead."""
        if self.pipeline:
            super().on_response_complete()
            self._start()
        elif not self.transport.is_closing():
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unsent = 0

    def _refuse(self, refusal: TdserveError) -> None:
        body = msgspec.json.encode(refusal.to_dict())
        self.transport.write(_REFUSAL % (STATUS_LINE[refusal.status], len(body), body))
        self.transport.close()

    def _offers_other_protocol(self) -> bool:
        return not self._should_upgrade() and self.parser.get_method() != b"CONNECT"

    def _parse_without_offer(self, rest: bytes) -> None:
        """The parser takes what follows an offer, such as Java's of HTTP/2, for that protocol, and skips the body."""
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self.data_received(b"\r\n".join([*lines, b"", rest]))


def connection_of(scope: Scope) -> HttpConnection:
    connection: HttpConnection = scope["extensions"][CONNECTION]
    return connection
