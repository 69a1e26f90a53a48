"""The WebSocket. uvicorn does the handshake, through ASGI, and a FrameSocket then takes the connection over."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request

from tdserve.api import frames
from tdserve.api.bodies import too_large
from tdserve.api.options import Options
from tdserve.sessions.budget import SMALL, Budget, Claim, Stage

HANDSHAKE = "tdserve.handshake"  # the ASGI extension under which a handler finds its Handshake
OWN_BYTES = 2**16  # of unanswered messages that a socket may hold without a claim on the budget
# What it claims, if memory is plentiful, once its peer sends faster, for larger commit groups. The second is for long
# messages, and holds two groups, so that one is read while the other is learned.
READ_AHEAD, LONG_READ_AHEAD = 2**22, 2**24
WAITING_MESSAGES = 1024  # at which reading stops, however short they are
PROMPT_SECONDS = 150e-6  # a peer is prompt if its last message came within this long of the reply before
# Polling that loses the core for so long rests for so many times as long: a sleeper would have been woken first.
CROWDED_SECONDS, CROWDED_REST = 0.001, 20
CLOSING_SECONDS = 10  # that a peer has to read the close frame and hang up
_yield_core = getattr(os, "sched_yield", lambda: None)
_received = memoryview(bytearray(2**18))  # shared, since each read is used up before the next


class Handshake(WebSocketsSansIOProtocol):
    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.transport.pause_reading()
            self.scope["extensions"][HANDSHAKE] = {"protocol": self}


class FrameSocket(asyncio.BufferedProtocol):
    """Gathers all the messages that have arrived in `messages`, where they stay until `reply` answers them.

    It reads only what it has room for, and only while the peer reads its replies.
    """

    def __init__(self, handshake: Handshake, options: Options, budget: Budget, session: str) -> None:
        self._transport, self._connections, self._loop = handshake.transport, handshake.connections, handshake.loop
        self._options, self._budget, self._session = options, budget, session
        self._always_fits = min(options.max_message, options.max_json_message)
        self._reader = frames.FrameReader()
        self.messages = self._reader.messages
        self.answer_at_once: Callable[[], bool] | None = None  # tried for a lone message, before `arrival` is done
        self._held, self._room = 0, OWN_BYTES  # bytes read and not answered, and how many those may be
        self._readable = OWN_BYTES  # how many the next read may take
        self._claim: Claim | None = None
        self._claim_is_ending = False  # whether it lasts only until the next whole message is answered
        self._unread: Claim | None = None  # of replies, while the peer lags
        self._waiter: asyncio.Future[None] | None = None
        self._idle_since, self._is_prompt, self._is_polling = 0.0, False, False
        self._crowded_until = 0.0
        self._stalled_checks = self._unsent = 0
        self._is_closing, self._lost = False, self._loop.create_future()
        if self._transport.is_closing():
            self.connection_lost(None)
            return
        self._connections.discard(handshake)
        self._connections.add(self)  # type: ignore[arg-type]
        self._transport.set_protocol(self)
        self._transport.set_write_buffer_limits(SMALL)
        self._transport.resume_reading()

    @property
    def is_open(self) -> bool:
        """Whether there may be more to answer. Messages that came before the peer's close frame are answered."""
        return not self._is_closing and (not self._reader.ending or bool(self.messages))

    @property
    def is_ready(self) -> bool:
        return bool(self.messages) and self._unread is None

    def arrival(self) -> Awaitable[None]:
        """Done when it may be ready or closed, or on `wake`."""
        self._waiter = self._loop.create_future()
        if self.is_ready:  # after other connections have had their turn
            self._loop.call_soon(self.wake)
        else:
            self._go_idle()
        return self._waiter

    def wake(self, *_: object) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def reply(self, replies: Sequence[bytes], binary: bool) -> None:
        """Answer the oldest messages, in one write."""
        self._write(frames.frames(frames.BINARY if binary else frames.TEXT, replies))
        if len(replies) < len(self.messages):
            self._held -= sum([len(body) for body, _ in self.messages[: len(replies)]])
        del self.messages[: len(replies)]
        if self._claim_is_ending and not self.messages and self._reader.can_shrink:
            self._give_back()
        self._steer()

    def end(self, code: int, reason: str) -> None:
        """Answer nothing more."""
        self.messages.clear()
        self._reader.ending = code, reason
        self.wake()

    async def close(self) -> None:
        """Send the close frame, then discard what still comes: closing over unread data could destroy that frame."""
        self._write(frames.close_frame(*self._reader.ending or (frames.INTERNAL_ERROR, "")))
        self._is_closing, self._readable = True, len(_received)
        self.messages.clear()
        self._give_back()
        if not self._transport.is_closing():
            self._transport.write_eof()
            self._transport.resume_reading()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._lost, CLOSING_SECONDS)
        self._transport.abort()

    # What the event loop calls.

    def get_buffer(self, sizehint: int) -> memoryview:
        return _received[: self._readable]

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_closing:
            return
        reader, known = self._reader, len(self.messages)
        self._held += nbytes
        self._stalled_checks = 0
        reader.feed(_received[:nbytes])
        if self._held > self._always_fits:
            self._cut_at_oversized(known)
        if reader.ping is not None:
            self._write(frames.frames(frames.PONG, [reader.ping]))
            reader.ping = None
        if self._held >= self._room and not self._claim_is_ending:
            self._read_ahead()
        elif self._room > READ_AHEAD and self._claim_is_ending and len(self.messages) > known and reader.can_shrink:
            reader.shrink()  # or its buffer would hold the message a second time while that is learned
        if self.messages:
            self._is_prompt = time.perf_counter() < self._idle_since + PROMPT_SECONDS
        is_lone = len(self.messages) == 1 and not (reader.unfinished or reader.ending or self._unread)
        if is_lone and self._held <= SMALL and self._is_awaited and self.answer_at_once and self.answer_at_once():
            return self._go_idle()
        self._steer()
        if self.messages or reader.ending:
            self.wake()

    def pause_writing(self) -> None:
        self._unread = self._budget.hold(Stage.REPLY, self._session, self._transport.get_write_buffer_size())
        self._steer()

    def resume_writing(self) -> None:
        if self._unread:
            self._unread.release()
        self._unread = None
        self._steer()
        self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_closing = True
        self._connections.discard(self)
        self.resume_writing()
        if not self._lost.done():
            self._lost.set_result(None)

    # What the server calls.

    def check_stall(self, patience: int) -> None:
        """Called once a second. Drop a peer that has stopped half way through a message, or does not read."""
        unsent = self._transport.get_write_buffer_size()
        half_way = self._held and not self.messages and self._transport.is_reading()
        is_stalled = unsent == self._unsent if self._unread else half_way
        self._stalled_checks, self._unsent = self._stalled_checks + 1 if is_stalled else 0, unsent
        if self._stalled_checks > patience:
            self._write(frames.close_frame(frames.POLICY, f"the connection stalled for {patience} s"))
            self._transport.abort()
        elif self._claim and not self._is_closing:  # others may be waiting for the room to read ahead
            self._claim_is_ending = True
            if not self._held:
                self._give_back()
            self._steer()

    def shutdown(self) -> None:
        self._write(frames.close_frame(frames.RESTART, ""))
        self._transport.close()

    def retire(self, within: float) -> None:
        """A WebSocket cannot ask its peer to reconnect."""

    def _write(self, data: bytes) -> None:
        if not (self._is_closing or self._transport.is_closing()):
            self._transport.write(data)

    @property
    def _is_awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def _go_idle(self) -> None:
        self._idle_since = time.perf_counter()
        if self._is_prompt and not self._is_polling:
            self._is_polling = True
            self._loop.call_soon(self._stay_awake)

    def _stay_awake(self) -> None:
        """Keep the event loop polling while a prompt peer's next message is due: waking takes as long as learning."""
        now = time.perf_counter()
        self._is_polling = self._is_awaited and self._crowded_until < now < self._idle_since + PROMPT_SECONDS
        if self._is_polling:
            _yield_core()  # let the peer run, should it share this core
            if (away := time.perf_counter() - now) > CROWDED_SECONDS:
                self._crowded_until = now + CROWDED_REST * away
            self._loop.call_soon(self._stay_awake)

    def _steer(self, *_: Any) -> None:
        """Decide how much to read next, if anything."""
        if self._is_closing or self._transport.is_closing():
            return
        reader = self._reader
        if not self.messages:
            self._held = reader.unfinished + len(reader.fragments or b"")
            if self._held:
                self._make_room()
        readable = self._room - self._held
        if reader.ending or self._unread or len(self.messages) >= WAITING_MESSAGES:
            readable = 0
        elif self._claim and self._claim_is_ending:  # frame by frame, and past the message's end only for pings
            is_done = self.messages and reader.is_in_message
            readable = 0 if is_done or not self._claim.granted.done() else min(readable, reader.missing)
        if (readable > 0) != (self._readable > 0):
            (self._transport.resume_reading if readable > 0 else self._transport.pause_reading)()
        self._readable = readable

    def _cut_at_oversized(self, start: int) -> None:
        for position, (body, binary) in enumerate(self.messages[start:], start):
            if len(body) > self._options.message_limit(binary):
                del self.messages[position:]
                self._reader.ending = frames.TOO_LARGE, too_large(self._options, binary).detail
                return

    def _read_ahead(self) -> None:
        budget, room = self._budget, LONG_READ_AHEAD if self._claim else READ_AHEAD
        if room > self._room and budget.used + room <= budget.total // 4 and not budget.waiting:
            if self._claim:
                self._claim.release()
            self._claim, self._room = budget.hold(Stage.MESSAGE, self._session, room), room

    def _make_room(self) -> None:
        """Refuse the message that is under way if it is too large, or else claim all that it needs."""
        reader = self._reader
        size, binary = reader.message_size, reader.is_binary
        limit = self._options.message_limit(binary)
        if size > limit:
            self.end(frames.TOO_LARGE, too_large(self._options, binary).detail)
        elif size + frames.OVERHEAD > self._room:
            if self._claim:
                self._claim.release()
            self._room = max(limit if reader.is_fragmented else size, SMALL) + frames.OVERHEAD
            self._claim, self._claim_is_ending = self._budget.claim(Stage.MESSAGE, self._session, self._room), True
            self._claim.granted.add_done_callback(self._steer)

    def _give_back(self) -> None:
        if self._claim:
            self._claim.release()
            self._reader.shrink()
        self._claim, self._claim_is_ending, self._room = None, False, OWN_BYTES
