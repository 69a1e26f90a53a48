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
from tdserve_client.transport import forks
from tdserve_client.transport.links import Link, SessionDeleted
from tdserve_client.transport.retry import Outage, Retry

WINDOW_MESSAGES = 512  # the server recognises a resend of its last 1,024
WINDOW_BYTES = 16 * 2**20
UNKNOWN_SEQ = 2**52  # no stream gets this far, so the server refuses it and says which it expects

Fields = dict[str, Any]
encode = msgspec.msgpack.Encoder().encode


class Message(NamedTuple):
    body: bytes
    transitions: int | None  # how many it should teach; None in a question
    memory: Fields | None  # the observation that the stream remembers after it
    on_reply: Callable[[Reply], None] | None


class Channel:
    """Hold `lock` to use one. After an error, what was unanswered is dropped and the channel can be used again.

    Where a stream has to go on under a new name, it first repeats the observation that the old one remembered, so that
    the step from that row is not lost. A stream that is given a `name` keeps it, and asks the server where it stands.
    """

    def __init__(self, connect: Callable[["Channel"], Link], retry: Retry, name: str | None = None) -> None:
        self.learned = 0  # transitions answered so far
        self.last_reply = Reply(0, 0)
        self._connect = connect
        self._retry = retry
        self._link: Link | None = None
        self._begin(name)
        forks.watch(self)

    def start_afresh(self) -> None:
        self._begin(None)

    def _begin(self, name: str | None) -> None:
        self._given_name = name
        self.lock = threading.RLock()
        if self._link is not None:
            self._link.drop()
        self._link = None
        self._link_has_answered = False
        self._unanswered: deque[Message] = deque()
        self._unanswered_bytes = 0
        self._sent = 0  # how many of the unanswered went out on this link
        self._in_doubt = 0  # how many of them went out on a link since lost
        self._memory: Fields | None = None  # as of the last answer
        self._retry.reset()
        self._start_stream()

    @property
    def memory(self) -> Fields | None:
        """The observation that the stream will remember once everything sent is learned."""
        return self._unanswered[-1].memory if self._unanswered else self._memory

    def forget_observation(self) -> None:
        with self.lock:
            self._memory = None

    def send(
        self, fields: Fields, transitions: int, memory: Fields | None = None,
        on_reply: Callable[[Reply], None] | None = None, wait: bool = False,
    ) -> None:  # fmt: skip
        """Send a message ahead, waiting only while the window is full, or with `wait` for every answer."""
        self._enqueue(fields, transitions, memory, on_reply)
        self.settle(wait)

    def ask(self, question: Fields) -> Reply:
        """Predict for one row. A question changes nothing, so it has no number."""
        self._enqueue({"predict": question}, None, self.memory)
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
        doubtful = sum(message.transitions or 0 for message in islice(self._unanswered, self._in_doubt))
        if doubtful and isinstance(error, TdserveError):
            error.detail += f"; {doubtful:,} unanswered transitions may or may not have been learned"
        self._unanswered.clear()
        self._memory = None
        self._start_stream()

    def disconnect(self) -> None:
        """Close the link. The stream goes on over a new one when there is something to send."""
        self._in_doubt, self._sent = max(self._in_doubt, self._sent), 0
        link, self._link, self._link_has_answered = self._link, None, False
        if link is not None:
            link.close()

    def _enqueue(
        self, fields: Fields, transitions: int | None, memory: Fields | None,
        on_reply: Callable[[Reply], None] | None = None,
    ) -> None:  # fmt: skip
        if transitions is not None and not self._next_seq and self._memory is not None:
            remembered, self._memory = self._memory, None
            self._enqueue(dict(remembered), 0, remembered)
        if transitions is not None:
            fields["stream"], fields["seq"] = self._stream, self._next_seq
        message = Message(encode(fields), transitions, memory, on_reply)
        self._next_seq += transitions is not None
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
            message = self._pop()
            if answer.duplicate:  # they were applied, and the reply was lost
                answer.applied = message.transitions or 0
            self.learned += answer.applied
            self._memory = message.memory
            if message.on_reply is not None:
                message.on_reply(answer)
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
        if error.code == "sequence" and self._next_seq >= UNKNOWN_SEQ:
            self._renumber(error.expected or 0)
            return
        # The server has forgotten the stream, or, as it never went away, someone has put an older snapshot in place.
        if error.code == "sequence" and not self._in_doubt and (error.expected == 0 or self._link_has_answered):
            self._start_stream()
            return
        if error.code != "sequence":
            self._in_doubt = 0
            if len(self._unanswered) == 1:  # no gap in the data, so the stream and its trace go on
                self._next_seq -= self._pop().transitions is not None
            else:  # none of them is learned, so the remembered observation still holds
                self._unanswered.clear()
                self._start_stream()
        self._sent = 0
        raise error

    def _start_stream(self) -> None:
        self._stream = self._given_name or secrets.token_hex(12)
        self._renumber(UNKNOWN_SEQ if self._given_name else 0)

    def _renumber(self, first: int) -> None:
        """Number what is unanswered from `first`."""
        self.disconnect()
        messages, self._unanswered = self._unanswered, deque()
        self._next_seq, self._unanswered_bytes, self._in_doubt = first, 0, 0
        for message in messages:
            self._enqueue(msgspec.msgpack.decode(message.body), *message[1:])
