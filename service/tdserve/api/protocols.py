"""uvicorn's protocols, changed so that a message costs as few system calls and trips round the event loop as can be."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State

from tdserve.sessions.sitting import Body

FRAMES = "tdserve.frames"  # the ASGI extension under which a handler finds its FrameSocket
UNREAD_BYTES = 2**18  # of replies, beyond the system's buffers, at which reading stops: room for 1,024 of them


class HeadWithBody(HttpToolsProtocol):
    """Sends a response's head and body in one write."""

    def _start_asgi_task(self, cycle: Any, app: Any) -> None:
        if not cycle.waiting_for_100_continue and cycle.scope["method"] == "POST":
            cycle.transport = _HeadHolder(self.transport)
        super()._start_asgi_task(cycle, app)


class _HeadHolder:
    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class FrameSocket(WebSocketsSansIOProtocol):
    """Hands over all the messages of one read together, as bytes, and sends many replies in one write.

    The handshake and the closing go through ASGI as usual.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._arrived: list[Body] = []
        self._listener: Callable[[list[Body]], None] | None = None
        self._held = False

    def listen(self, listener: Callable[[list[Body]], None]) -> None:
        self._listener = listener
        self.transport.set_write_buffer_limits(UNREAD_BYTES)
        self._hand_over()
        self._steer()

    def hold(self, held: bool) -> None:
        """Stop or resume reading. It also stops while the peer is not reading its replies."""
        if held != self._held:
            self._held = held
            self._steer()

    def reply(self, bodies: Iterable[Body]) -> None:
        if self._is_open:
            for body, binary in bodies:
                self.conn.send_frame(Frame(Opcode.BINARY if binary else Opcode.TEXT, body))
            self.transport.write(b"".join(self.conn.data_to_send()))

    def close(self, code: int, reason: str) -> None:
        if self._is_open:
            self.conn.send_close(code, reason)
            self._finish()

    @property
    def _is_open(self) -> bool:
        return self.conn.state is State.OPEN and not self.transport.is_closing()

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][FRAMES] = {"socket": self}

    def handle_events(self) -> None:
        super().handle_events()
        self._hand_over()

    def send_receive_event_to_app(self) -> None:
        frames, self.frames = self.frames, []
        if not self.close_sent:
            self._arrived.append((b"".join(frames), self.curr_msg_data_type == "bytes"))

    def handle_parser_exception(self) -> None:
        if not self.close_sent:
            self._finish()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._steer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._steer()

    def _hand_over(self) -> None:
        if self._arrived and self._listener:
            arrived, self._arrived = self._arrived, []
            self._listener(arrived)
        elif self._arrived:  # sent before the handshake was answered
            self._steer()

    def _finish(self) -> None:
        """Send the close frame, then discard what still comes: closing over unread data could destroy that frame."""
        self.close_sent = True
        self.transport.write(b"".join(self.conn.data_to_send()))
        if self.conn.eof_sent:
            self.transport.write_eof()
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.abort)
        self._steer()

    def _steer(self) -> None:
        if self.transport.is_closing():
            return
        if not self.close_sent and (self._held or not self._listener or not self.writable.is_set()):
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()
