"""Sending one transition at a time without waiting for the server."""

import threading
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any, Self

from tdserve_client import inputs, records
from tdserve_client.errors import Conflict, TdserveError
from tdserve_client.inputs.batches import either
from tdserve_client.results import Reply
from tdserve_client.sender import Sender
from tdserve_client.transport import forks

LINGER = 0.01  # seconds for which a transition waits for company


class Stream:
    """Buffers transitions and sends them ahead. Leaving the `with` block, or `close`, waits for every reply.

    A bad transition is refused by its own `send`, and the stream goes on. A refusal by the server comes later, from
    `send`, `flush` or `close`; it says how many transitions were learned, and it ends the stream.
    """

    def __init__(self, sender: Sender, on_close: Callable[["Stream"], None]) -> None:
        self._sender = sender
        self._channel = sender.channel
        self._spec = sender.spec
        self._on_close = on_close
        self.before_close: Callable[[], None] = lambda: None  # for an owner that holds a step back to send it
        self._buffer: list[records.Record] = []  # only appended to outside the channel's lock, so `send` needs no lock
        self._room = sender.message_size  # bytes until the buffer is sent: a guide, which threads may race for
        self._continuing = False  # whether the next observation ends a step
        self._due = 0.0
        self._error: TdserveError | None = None
        self._error_is_new = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._tend, name="tdserve-stream", daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs as a worker of multiprocessing ends, and only in the process that made it.
        self._at_exit = Finalize(None, self.close, exitpriority=0)
        forks.watch(self)

    @property
    def learned(self) -> int:
        """How many of this stream's transitions the server has answered."""
        return self._channel.learned

    def send(
        self,
        phi: Any = None,
        reward: Any = None,
        phi_next: Any = None,
        rho: Any = 1.0,
        terminated: bool = False,
        truncated: bool = False,
        gamma: Any = None,
        *,
        obs: Any = None,
        obs_next: Any = None,
    ) -> None:
        """Copy one transition into the buffer. The arguments are those of `Session.learn`."""
        spec = self._spec
        if obs is not None or obs_next is not None or spec.signals:
            phi, phi_next = either(spec, phi, phi_next, obs, obs_next)
        record = records.transition(spec, phi, reward, phi_next, rho, terminated, truncated, gamma)
        self._continuing = False
        self._buffer.append(record)
        self._room -= len(record) if type(record) is bytes else record[1]
        if self._room <= 0 or self._error is not None:
            self._overflow()

    def observe(
        self, row: Any, reward: Any = None, *, rho: Any = 1.0, gamma: Any = None, terminated: Any = False,
        truncated: Any = False, time: Any = None,
    ) -> None:  # fmt: skip
        """Copy one observation into the buffer. The arguments are those of `Session.observe`."""
        batch = inputs.observation(self._spec, row, reward, rho, terminated, truncated, gamma, time)
        record, self._continuing = records.observation(self._spec, batch, self._continuing)
        self._buffer.append(record)
        self._room -= record.size
        if self._room <= 0 or self._error is not None:
            self._overflow()

    def flush(self) -> Reply:
        """Wait until everything sent so far is learned and stored, and return the last reply."""
        self._drain(wait=True)
        self._raise_error()
        return self._sender.last_reply()

    def close(self) -> None:
        """Flush and end the stream. An error that has been raised before is not raised again."""
        self._stopping.set()
        try:
            if self._error is None:
                self.before_close()
            self._drain(wait=True)
        finally:
            with self._channel.lock:
                self._error = self._error or Conflict("closed", "the stream is closed")
                self._channel.disconnect()
            self._thread.join()
            self._at_exit.cancel()
            self._on_close(self)
        if self._error_is_new:
            self._raise_error()

    def settle(self) -> None:
        """Wait for every reply, and keep a refusal for a later call to raise."""
        self._drain(wait=True)

    def forget_observation(self) -> None:
        """The server has dropped the last row, so the next observation begins an episode."""
        self._channel.forget_observation()
        self._continuing = False

    def start_afresh(self) -> None:
        """In a forked child, what is buffered is still the parent's to send."""
        detail = "this stream belongs to the process that opened it; after a fork, open another with session.stream()"
        self._error, self._error_is_new = Conflict("forked", detail), False
        self._stopping = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _overflow(self) -> None:
        self._drain(wait=False)
        self._raise_error()

    def _tend(self) -> None:
        """Send the buffer, take replies and resend while the caller is busy elsewhere."""
        while self._error is None and not self._stopping.wait(max(self._due - time.monotonic(), 0.001)):
            if time.monotonic() >= self._due:
                self._drain(wait=False)

    def _drain(self, wait: bool) -> None:
        with self._channel.lock:
            self._due, self._room = time.monotonic() + LINGER, self._sender.message_size
            try:
                buffered = self._buffer[:]
                del self._buffer[: len(buffered)]
                if self._error is None:
                    self._transmit(buffered, wait)
            except TdserveError as error:
                error.learned = self.learned
                error.detail += f"; the stream's first {self.learned:,} transitions were learned"
                self._error, self._error_is_new = error, True
            except BaseException as error:  # Ctrl-C, say: what was on its way is lost, so nothing may follow it
                detail = f"the stream was interrupted by {error!r} after {self.learned:,} answered transitions"
                self._error = Conflict("closed", detail)
                self._error.learned = self.learned
                self._error_is_new = threading.current_thread() is self._thread
                raise

    def _transmit(self, buffered: list[records.Record], wait: bool) -> None:
        for batch in records.joined(self._spec, buffered):
            # The buffer is sent just after it passes the size, which should not make a second, tiny message.
            self._sender.send(batch, self._sender.message_size * 5 // 4)
        if wait or not buffered:
            self._channel.settle(wait)

    def _raise_error(self) -> None:
        if self._error is not None:
            self._error_is_new = False
            raise self._error
