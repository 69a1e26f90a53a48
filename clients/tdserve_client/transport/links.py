"""Two ways to carry a session's messages. Both give one answer a message, in order, and neither has a thread."""

import selectors
import socket
import ssl
import time
from collections import deque
from contextlib import ExitStack
from typing import Protocol

import msgspec
from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import parse_uri

from tdserve_client.errors import InvalidInput, TdserveError
from tdserve_client.results import Reply
from tdserve_client.transport.endpoint import MSGPACK, Endpoint
from tdserve_client.transport.retry import CONNECT_TIMEOUT, Absent, Outage, Silent, http_refusal, refusal

SESSION_DELETED = 4404
PING_AFTER = 0.5  # seconds of silence
NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

decode_reply = msgspec.msgpack.Decoder(Reply).decode


class SessionDeleted(Exception):
    """The session behind a socket is gone. Another may have taken its name."""


class Link(Protocol):
    def send(self, message: bytes) -> None:
        """Queue a message. It travels during `receive`."""

    def receive(self, wait: bool, patience: float) -> Reply | TdserveError | None:
        """The next answer, or None if there is none yet and `wait` is false."""

    def check(self) -> None:
        """Raise if the link was lost while it lay idle."""

    def close(self) -> None: ...

    def drop(self) -> None:
        """Let go of the link without a word to the server: it is another process's."""


class HttpLink:
    """A POST for each message."""

    def __init__(self, endpoint: Endpoint, path: str) -> None:
        self._endpoint = endpoint
        self._path = f"{path}/transitions"
        self._messages: deque[bytes] = deque()

    def send(self, message: bytes) -> None:
        self._messages.append(message)

    def receive(self, wait: bool, patience: float) -> Reply | TdserveError:
        body = self._messages.popleft()
        try:
            return Reply(**self._endpoint.try_once("POST", self._path, patience, content=body, headers=MSGPACK))
        except TdserveError as error:
            return error

    def check(self) -> None:
        """The endpoint keeps the connections."""

    def close(self) -> None:
        self._messages.clear()

    drop = close


class WebSocketLink:
    """The websockets protocol on a non-blocking socket: a reader thread would cost a hand-off for every reply."""

    def __init__(self, endpoint: Endpoint, path: str) -> None:
        uri = parse_uri(f"ws{str(endpoint.address).removeprefix('http')}{path}/stream")
        self._protocol = ClientProtocol(uri, max_size=None)
        self._outgoing: deque[memoryview] = deque()
        self._replies: deque[bytes] = deque()
        self._fragments = b""
        self._awaited = 0
        self._quiet_since = 0.0
        self._pinged = self._has_spoken = False
        with ExitStack() as resources:
            try:
                self._socket = resources.enter_context(socket.create_connection((uri.host, uri.port), CONNECT_TIMEOUT))
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if uri.secure:
                    secured = endpoint.tls.wrap_socket(self._socket, server_hostname=uri.host)
                    self._socket = resources.enter_context(secured)
                self._shake_hands(endpoint)
                self._socket.setblocking(False)
                self._selector = resources.enter_context(selectors.DefaultSelector())
                self._selector.register(self._socket, selectors.EVENT_READ)
            except OSError as error:
                raise Absent(str(error)) from None
            self._resources = resources.pop_all()
        self._ping()  # ahead of any message, so that even a server about to be very busy shows that it lives

    def send(self, message: bytes) -> None:
        if not self._awaited:
            self._quiet_since = time.monotonic()
        self._awaited += 1
        if self._protocol.state is State.OPEN:
            self._protocol.send_binary(message)
            self._write()

    def receive(self, wait: bool, patience: float) -> Reply | TdserveError | None:
        while not self._replies:
            self._raise_if_closed()
            if not self._transfer(PING_AFTER if wait else 0):
                self._mind_silence(patience)
                if not wait:
                    return None
        self._awaited -= 1
        reply = self._replies.popleft()
        try:
            return decode_reply(reply)
        except msgspec.ValidationError:
            return refusal(msgspec.msgpack.decode(reply))

    def check(self) -> None:
        if time.monotonic() - self._quiet_since > 0.05:  # no server restarts faster
            while self._protocol.state is State.OPEN and self._transfer(0):
                pass
        self._raise_if_closed()

    def close(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._write()
        self.drop()

    def drop(self) -> None:
        self._resources.close()

    def _shake_hands(self, endpoint: Endpoint) -> None:
        request = self._protocol.connect()
        request.headers.update(endpoint.headers)
        self._protocol.send_request(request)
        self._socket.sendall(b"".join(self._protocol.data_to_send()))
        while self._protocol.state is State.CONNECTING and self._protocol.handshake_exc is None:
            try:
                self._take(self._socket.recv(65536))
            except TimeoutError:
                raise endpoint.explain_silence() from None
        if self._protocol.handshake_exc is not None:
            raise Outage(f"no WebSocket: {self._protocol.handshake_exc}")

    def _transfer(self, timeout: float) -> bool:
        """Write and read what the socket allows. Return whether it allowed anything."""
        self._selector.modify(self._socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._outgoing else 0))
        ready = self._selector.select(timeout)
        if not ready:
            return False
        self._quiet_since, self._pinged = time.monotonic(), False
        if ready[0][1] & selectors.EVENT_READ:
            try:
                self._take(self._socket.recv(65536))
            except NOT_READY:
                pass
            except OSError:
                self._take(b"")
        self._write()
        return True

    def _write(self) -> None:
        for data in self._protocol.data_to_send():
            self._outgoing.append(memoryview(data))
        while self._outgoing:
            try:
                written = self._socket.send(self._outgoing[0])
            except NOT_READY:
                return
            except OSError:
                self._outgoing.clear()  # reading will find the last replies, and the reason
                return
            if rest := self._outgoing.popleft()[written:]:
                self._outgoing.appendleft(rest)

    def _take(self, data: bytes) -> None:
        if data:
            self._protocol.receive_data(data)
        else:
            self._protocol.receive_eof()
        for event in self._protocol.events_received():
            if isinstance(event, Frame):
                self._has_spoken = True
                if event.opcode in (Opcode.BINARY, Opcode.CONT):
                    self._fragments += event.data
                    if event.fin:
                        self._replies.append(self._fragments)
                        self._fragments = b""
            elif isinstance(event, Response) and event.status_code != 101:
                content_type = ",".join(event.headers.get_all("Content-Type"))
                raise http_refusal(event.status_code, content_type, bytes(event.body))

    def _ping(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_ping(b"")
            self._write()

    def _mind_silence(self, patience: float) -> None:
        """A busy server answers a ping, unless it has stopped reading; a paused one never does."""
        silence = time.monotonic() - self._quiet_since
        if silence >= patience and self._pinged:
            raise (Silent if self._has_spoken else Outage)("no answer")
        if silence >= PING_AFTER and not self._pinged:
            self._quiet_since, self._pinged = time.monotonic() - PING_AFTER, True
            self._ping()

    def _raise_if_closed(self) -> None:
        if self._protocol.state is State.OPEN:
            return
        close = self._protocol.close_rcvd
        if close and close.code == SESSION_DELETED:
            raise SessionDeleted
        if close and close.code == CloseCode.MESSAGE_TOO_BIG:
            detail = "a message is over the server's --max-message: raise that, or lower the client's message_size"
            raise InvalidInput("too_large", detail)
        raise Outage(f"it closed the socket with {close}" if close else "the connection was lost")
