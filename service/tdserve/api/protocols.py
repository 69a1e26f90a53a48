"""uvicorn's protocols, changed so that a message costs as few system calls and trips round the event loop as can be."""

import asyncio
import os
import time
from collections.abc import Awaitable, Iterable
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State

from tdserve.api.bodies import ENCODERS, MEDIA_TYPES
from tdserve.api.connection import HttpConnection
from tdserve.sessions.commit_group import Body

FRAMES = "tdserve.frames"  # the ASGI extension under which a handler finds its FrameSocket
CYCLE = "tdserve.cycle"  # and the one that `reply_at_once` needs. Middleware that adds headers must remove it
UNREAD_BYTES = 2**18  # of replies, beyond the system's buffers, at which reading stops: room for 1,024 of them
WAITING_MESSAGES, WAITING_BYTES = 1024, 2**22  # at either, reading stops until the handler takes them
PROMPT_SECONDS = 150e-6  # a peer is prompt if its last message came within this long of the reply before
_yield_core = getattr(os, "sched_yield", lambda: None)
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"
_OPCODES = Opcode.TEXT, Opcode.BINARY


class QuickReplies(HttpConnection):
    """Lets a handler send a plain 200 in one write, where ASGI would take two and check each header."""

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.scope["extensions"][CYCLE] = cycle  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)


def reply_at_once(scope: Scope, answer: Any, binary: bool) -> bool:
    """Say whether it was sent. Anything but a healthy connection that stays open is left to ASGI."""
    cycle: RequestResponseCycle | None = scope["extensions"].pop(CYCLE, None)
    if cycle is None or cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    body = ENCODERS[binary](answer)
    cycle.transport.write(_OK % (MEDIA_TYPES[binary], len(body), body))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True


class FrameSocket(WebSocketsSansIOProtocol):
    """Hands over all the messages that have arrived together, as bytes, and sends many replies in one write.

    It stops reading while too much is waiting, or while the peer does not read. The handshake goes through ASGI.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._arrived: list[Body] = []
        self._arrived_bytes = 0
        self._idle_since, self._is_prompt = 0.0, False
        self._waiter: asyncio.Future[None] | None = None

    def arrival(self) -> Awaitable[None]:
        """Done when there may be something to take, when the connection is lost, or on `wake`."""
        self._waiter = self.loop.create_future()
        if self._arrived:  # after other connections have had their turn
            self.loop.call_soon(self.wake)
        else:
            self._idle_since = time.perf_counter()
            if self._is_prompt:
                self.loop.call_soon(self._stay_awake, self._waiter)
        return self._waiter

    def _stay_awake(self, waiter: asyncio.Future[None]) -> None:
        """Keep the event loop polling while a prompt peer's next message is due: waking takes as long as learning."""
        if not waiter.done() and time.perf_counter() < self._idle_since + PROMPT_SECONDS:
            _yield_core()  # let the peer run, should it share this core
            self.loop.call_soon(self._stay_awake, waiter)

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def take(self) -> tuple[list[Body], int]:
        """The messages that have arrived, and their size."""
        taken = self._arrived, self._arrived_bytes
        self._arrived, self._arrived_bytes = [], 0
        if self.read_paused:
            self._steer()
        return taken

    def reply(self, answers: Iterable[Any], asked: Iterable[Body]) -> None:
        """Send each answer in the form of its message."""
        if self.is_open:
            for answer, (_, binary) in zip(answers, asked, strict=True):
                self.conn.send_frame(Frame(_OPCODES[binary], ENCODERS[binary](answer)))
            self.transport.write(b"".join(self.conn.data_to_send()))

    def close(self, code: int, reason: str) -> None:
        if self.is_open:
            self.conn.send_close(code, reason)
            self._finish()

    @property
    def is_open(self) -> bool:
        return self.conn.state is State.OPEN and not self.transport.is_closing()

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][FRAMES] = {"socket": self}
            self.transport.set_write_buffer_limits(UNREAD_BYTES)

    def handle_events(self) -> None:
        for event in self.conn.events_received():
            if type(event) is Frame and event.fin and event.opcode in _OPCODES:
                self._arrive(event.data, event.opcode is Opcode.BINARY)
            else:  # uvicorn sees to handshakes, pings, fragments and closing
                self.conn.events.append(event)
                super().handle_events()
        if self._is_full():
            self._steer()
        if self._arrived:
            self._is_prompt = time.perf_counter() < self._idle_since + PROMPT_SECONDS
            self.wake()

    def send_receive_event_to_app(self) -> None:
        fragments, self.frames = self.frames, []
        self._arrive(b"".join(fragments), self.curr_msg_data_type == "bytes")

    def handle_parser_exception(self) -> None:
        if not self.close_sent:
            self._finish()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.wake()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._steer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._steer()

    def _arrive(self, data: Any, binary: bool) -> None:
        if not self.close_sent:
            self._arrived.append((data, binary))
            self._arrived_bytes += len(data)

    def _finish(self) -> None:
        """Send the close frame, then discard what still comes: closing over unread data could destroy that frame."""
        self.close_sent = True
        self.transport.write(b"".join(self.conn.data_to_send()))
        if self.conn.eof_sent:
            self.transport.write_eof()
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.abort)
        self._steer()

    def _is_full(self) -> bool:
        return self._arrived_bytes >= WAITING_BYTES or len(self._arrived) >= WAITING_MESSAGES

    def _steer(self) -> None:
        self.read_paused = not self.close_sent and (self._is_full() or not self.writable.is_set())
        if not self.transport.is_closing():
            (self.transport.pause_reading if self.read_paused else self.transport.resume_reading)()
