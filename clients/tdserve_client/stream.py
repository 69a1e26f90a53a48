"""Sending one transition at a time without waiting for the server."""

import atexit
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from tdserve_client.columns import cut, to_message
from tdserve_client.errors import Conflict, TdserveError
from tdserve_client.records import Record, Recorder
from tdserve_client.results import Reply
from tdserve_client.rows import Layout
from tdserve_client.transport.channel import Channel

LINGER = 0.01  # seconds for which a transition waits for company


class Stream:
    """Buffers transitions and sends them ahead. Leaving the `with` block, or `close`, waits for every reply.

    A bad transition is refused by its own `send`, and the stream goes on. A refusal by the server comes later, from
    `send`, `flush` or `close`; it says how many transitions were learned, and it ends the stream.
    """

    def __init__(
        self, channel: Channel, layout: Layout, message_size: int, on_close: Callable[["Stream"], None]
    ) -> None:
        self._channel = channel
        self._layout = layout
        self._message_size = message_size
        self._on_close = on_close
        self._recorder = Recorder(layout)
        self._record = self._recorder.record
        self._buffer: list[Record] = []  # only appended to outside the channel's lock, so `send` needs no lock
        self._room = message_size  # bytes until the buffer is sent: a guide, which threads may race for
        self._due = 0.0
        self._error: TdserveError | None = None
        self._error_is_new = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._tend, name="tdserve-stream", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    @property
    def learned(self) -> int:
        """How many of this stream's transitions the server has answered."""
        return self._channel.learned

    def send(
        self,
        phi: Any = None,
        reward: Any = None,
        phi_next: Any = None,
        rho: float = 1.0,
        terminated: bool = False,
        truncated: bool = False,
        gamma: float | None = None,
        *,
        obs: Any = None,
        obs_next: Any = None,
    ) -> None:
        """Copy one transition into the buffer. The arguments are those of `Session.learn`."""
        if obs is not None or obs_next is not None:
            phi, phi_next = self._layout.either(phi, phi_next, obs, obs_next)
        record = self._record(phi, reward, phi_next, rho, terminated, truncated, gamma)
        self._buffer.append(record)
        self._room -= len(record) if isinstance(record, bytes) else sum(map(len, record))
        if self._room <= 0 or self._error is not None:
            self._drain(wait=False)
            self._raise_error()

    def flush(self) -> Reply:
        """Wait until everything sent so far is learned and stored, and return the last reply."""
        self._drain(wait=True)
        self._raise_error()
        return self._channel.last_reply

    def close(self) -> None:
        """Flush and end the stream. An error that has been raised before is not raised again."""
        self._stopping.set()
        try:
            self._drain(wait=True)
        finally:
            with self._channel.lock:
                self._error = self._error or Conflict("closed", "the stream is closed")
                self._channel.disconnect()
            self._thread.join()
            atexit.unregister(self.close)
            self._on_close(self)
        if self._error_is_new:
            self._raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tend(self) -> None:
        """Send the buffer, take replies and resend while the caller is busy elsewhere."""
        while self._error is None and not self._stopping.wait(max(self._due - time.monotonic(), 0.001)):
            if time.monotonic() >= self._due:
                self._drain(wait=False)

    def _drain(self, wait: bool) -> None:
        with self._channel.lock:
            self._due, self._room = time.monotonic() + LINGER, self._message_size
            try:
                records = self._buffer[:]
                del self._buffer[: len(records)]
                if self._error is None:
                    self._transmit(records, wait)
            except TdserveError as error:
                error.detail += f"; the stream's first {self.learned:,} transitions were learned"
                self._error, self._error_is_new = error, True
            except BaseException as error:  # Ctrl-C, say: what was on its way is lost, so nothing may follow it
                detail = f"the stream was interrupted by {error!r} after {self.learned:,} answered transitions"
                self._error = Conflict("closed", detail)
                self._error_is_new = threading.current_thread() is self._thread
                raise

    def _transmit(self, records: list[Record], wait: bool) -> None:
        if records:
            # The buffer is sent just after it passes the size, which should not make a second, tiny message.
            for _, piece in cut(self._recorder.columns(records), self._message_size * 5 // 4):
                self._channel.send(to_message(piece, self._layout), len(piece["reward"]))
        if wait or not records:
            self._channel.settle(wait)

    def _raise_error(self) -> None:
        if self._error is not None:
            self._error_is_new = False
            raise self._error
