"""Exactly once: a named stream of numbered messages, each kept until it is answered and resent as the same bytes."""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from tdserve_client.errors import TdserveError
from tdserve_client.results import Reply
from tdserve_client.rows import plain, too_long
from tdserve_client.transport.links import Link, SessionDeleted
from tdserve_client.transport.retry import Outage, Retry

WINDOW_MESSAGES = 512  # the server recognises a resend of its last 1,024
WINDOW_BYTES = 8 * 2**20

_pack = msgspec.msgpack.Encoder(enc_hook=plain).encode


def encode(fields: dict[str, Any]) -> bytes:
    try:
        return _pack(fields)
    except OverflowError:
        for name, value in fields.items():
            try:
                _pack(value)
            except OverflowError:
                raise too_long(name) from None
        raise


class Message(NamedTuple):
    body: bytes
    transitions: int  # none in a question


class Channel:
    """Hold `lock` to use one. After an error, what was unanswered is dropped and the channel can be used again."""

    def __init__(self, connect: Callable[["Channel"], Link], retry: Retry) -> None:
        self.lock = threading.RLock()
        self.learned = 0  # transitions answered so far
        self.last_reply = Reply(0, 0)
        self._connect = connect
        self._retry = retry
        self._link: Link | None = None
        self._link_has_answered = False
        self._unanswered: deque[Message] = deque()
        self._unanswered_bytes = 0
        self._sent = 0  # how many of the unanswered went out on this link
        self._in_doubt = 0  # how many of them went out on a link since lost
        self._start_stream()

    def send(self, fields: dict[str, Any], transitions: int, wait: bool = False) -> None:
        """Send a message ahead, waiting only while the window is full, or with `wait` for every answer."""
        self._enqueue(fields, transitions)
        self.settle(wait)

    def ask(self, question: dict[str, Any]) -> Reply:
        """Predict for one row. A question changes nothing, so it has no number."""
        self._enqueue({"predict": question}, 0)
        self.settle(wait=True)
        return self.last_reply

    def settle(self, wait: bool) -> None:
        """Take the answers that have come, or with `wait` all of them, reconnecting and resending as needed."""
        try:
            while self._unanswered:
                try:
                    if not self._take_answer(wait):
                        return
                except SessionDeleted:
                    self._start_stream()
                except Outage as failure:
                    self.disconnect()
                    self._retry.pause_after(failure)
        except BaseException as error:
            self.abandon(error)
            raise

    def abandon(self, error: BaseException) -> None:
        """Drop what is unanswered, and with it the stream, whose numbers and trace no longer fit."""
        self._retry.reset()
        if not self._unanswered and isinstance(error, TdserveError):
            return
        self.disconnect()
        doubtful = sum(message.transitions for message in islice(self._unanswered, self._in_doubt))
        if doubtful and isinstance(error, TdserveError):
            error.detail += f"; {doubtful:,} unanswered transitions may or may not have been learned"
        self._unanswered.clear()
        self._start_stream()

    def disconnect(self) -> None:
        """Close the link. The stream goes on over a new one when there is something to send."""
        self._in_doubt, self._sent = max(self._in_doubt, self._sent), 0
        link, self._link, self._link_has_answered = self._link, None, False
        if link is not None:
            link.close()

    def _enqueue(self, fields: dict[str, Any], transitions: int) -> None:
        if transitions:
            fields["stream"], fields["seq"] = self._stream, self._next_seq
        message = Message(encode(fields), transitions)
        self._next_seq += bool(transitions)
        self._unanswered.append(message)
        self._unanswered_bytes += len(message.body)

    def _take_answer(self, wait: bool) -> bool:
        if self._link is not None and not self._sent:
            try:
                self._link.check()
            except Outage:
                self.disconnect()  # with nothing in flight, this is no failure
        if self._link is None:
            self._link = self._connect(self)
        while self._sent < len(self._unanswered):
            self._sent += 1
            self._link.send(self._unanswered[self._sent - 1].body)

        full = self._sent >= WINDOW_MESSAGES or self._unanswered_bytes >= WINDOW_BYTES
        answer = self._link.receive(wait or full, self._retry.patience)
        if answer is None:
            return False
        self._retry.reset()
        if isinstance(answer, Reply):
            self.last_reply, self._link_has_answered = answer, True
            answer.applied = self._pop().transitions  # a duplicate's too: they were applied, and the reply was lost
            self.learned += answer.applied
        else:
            self._refused(answer)
        return True

    def _pop(self) -> Message:
        message = self._unanswered.popleft()
        self._unanswered_bytes -= len(message.body)
        self._sent -= 1
        self._in_doubt = max(self._in_doubt - 1, 0)
        return message

    def _refused(self, error: TdserveError) -> None:
        """The oldest message was refused, and so will those behind it be."""
        # The server has forgotten the stream, or, as it never went away, someone has put an older snapshot in place.
        if error.code == "sequence" and not self._in_doubt and (error.expected == 0 or self._link_has_answered):
            self._start_stream()
            return
        if error.code != "sequence":
            self._in_doubt = 0
            if len(self._unanswered) == 1:  # no gap in the data, so the stream and its trace go on
                self._next_seq -= bool(self._pop().transitions)
        self._sent = 0
        raise error

    def _start_stream(self) -> None:
        """Take a new name, and number what is unanswered from 0."""
        self.disconnect()
        self._stream, self._next_seq = secrets.token_hex(12), 0
        messages, self._unanswered = self._unanswered, deque()
        self._unanswered_bytes = self._in_doubt = 0
        for message in messages:
            self._enqueue(msgspec.msgpack.decode(message.body), message.transitions)
