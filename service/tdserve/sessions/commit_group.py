"""One sitting of a session: the messages that have arrived are learned in order, to be stored by one commit."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from tdserve.learning.model import queries
from tdserve.sessions import workers
from tdserve.sessions.limits import Limits
from tdserve.sessions.stored import Stored
from tdserve.store.records import LearnedBatch
from tdserve.wire import messages
from tdserve_client.batch import Batch, InputSpec
from tdserve_client.errors import Conflict, TdserveError, from_dict
from tdserve_client.results import Reply

Answer = Reply | TdserveError
Body = tuple[bytes, bool]  # a message's bytes, and whether they are MessagePack
Content = Sequence[messages.Transition[Any]] | messages.Columns[Any] | Batch | messages.Question[Any] | TdserveError


class Message(Struct):
    """A decoded message. `digest` identifies its bytes if it has a `seq`."""

    content: Content
    naming: str
    stream: str
    seq: int | None = None
    digest: int = 0


Decoder = Callable[[bytes, bool], Message]


class CommitGroup:
    def __init__(self, name: str, stored: Stored, limits: Limits) -> None:
        self._name, self._model, self._limits = name, stored.model, limits
        self._stored = stored
        self.answers: list[Answer] = []
        self.lessons: list[LearnedBatch] = []

    async def run(self, bodies: Sequence[Body], decode: Decoder) -> None:
        layout, arrived = self._model.settings.spec, []
        for body, binary in bodies:
            if len(body) < workers.LONG_BODY:
                arrived.append(decode(body, binary))
            else:
                arrived.append(await workers.decode(True, _decode_long, decode, body, binary, layout))
        start, alone_until, resumed = 0, 0, time.perf_counter()
        while start < len(arrived):
            stop = start + 1
            try:
                if arrived[start].seq is not None and self._is_duplicate(arrived[start]):
                    self.answers.append(Reply(0, self._model.steps, duplicate=True))
                elif type(arrived[start].content) is messages.Question:
                    await self._predict(arrived[start].content)
                else:
                    if start >= alone_until and stop < len(arrived):
                        stop = self._end_of_run(arrived, start)
                    await self._learn(arrived[start:stop])
            except TdserveError as refusal:
                if stop > start + 1:  # nothing was learned: go through the run one by one, to refuse only the faulty
                    alone_until = stop
                    continue
                self.answers.append(refusal.with_traceback(None))
            start = stop
            if start < len(arrived) and time.perf_counter() > resumed + workers.HOLD_SECONDS:
                await asyncio.sleep(0)
                resumed = time.perf_counter()

    def _next_seq(self, stream: str) -> int:
        known = self._model.streams.get(stream)
        return known.next_seq if known else 0

    def _is_duplicate(self, message: Message) -> bool:
        """Raises unless the message is the stream's next, or one of its last sent again."""
        assert message.seq is not None
        if message.seq == (expected := self._next_seq(message.stream)):
            return False
        known, back = self._model.streams.get(message.stream), expected - message.seq
        if known and 0 < back <= len(known.digests):
            if known.digests[-back] == message.digest:
                return True
            cause = "was used for other data (a restarted sender needs a new stream name)"
        elif known:
            cause = "is too old to recognise" if back > 0 else "is ahead of its stream"
        else:
            cause = "is of a stream that is new or has been forgotten"
        raise Conflict("sequence", f"seq {message.seq} {cause}; the next is {expected}", "seq", expected)

    def _end_of_run(self, arrived: list[Message], start: int) -> int:
        """Lists of transitions that follow one another in one stream are learned as one batch."""
        stream = arrived[start].stream
        expected = self._next_seq(stream)
        for stop in range(start, len(arrived)):
            message = arrived[stop]
            if message.stream != stream or type(message.content) not in (tuple, list):
                return max(stop, start + 1)
            if message.seq is not None:
                if message.seq != expected:
                    return stop
                expected += 1
        return len(arrived)

    async def _predict(self, question: Any) -> None:
        model, layout = self._model, self._model.settings.spec
        row = messages.from_state(question, layout, several=False, prefix="predict.")
        name = f"predict.{layout.row_field}"
        value, _ = await self._stored.predicting.run(
            row.values.nbytes, queries.predict, model, row, False, name, question.fresh, False
        )
        self.answers.append(Reply(0, model.steps, value))

    async def _learn(self, run: list[Message]) -> None:
        model, stream, layout = self._model, run[0].stream, self._model.settings.spec
        content, naming = run[0].content, run[0].naming
        if len(run) == 1:
            counts, digests = None, [] if run[0].seq is None else [run[0].digest]
        else:
            lists: list[Any] = [message.content for message in run]
            content, naming = [one for listed in lists for one in listed], messages.SEVERAL
            counts, digests = list(map(len, lists)), [message.digest for message in run if message.seq is not None]
        if type(content) is not tuple and _listed_rows(content) > workers.LONG_LIST:
            batch = await workers.decode(True, _to_batch, content, naming, layout)
        else:
            batch = _to_batch(content, naming, layout)
        if growth := model.growth(batch, stream, len(digests)):
            self._limits.claim(self._name, model.nbytes + growth)
        steps = model.steps
        predictions = (
            await self._stored.learning.run(batch.nbytes, model.learn, batch, stream, digests, True)
        ).predictions
        self.lessons.append(LearnedBatch(stream, digests, batch))
        done, item = 0, predictions.item
        for count in counts or (len(predictions),):
            done += count
            last = (item(2 * done - 2), item(2 * done - 1)) if count else ()
            self.answers.append(Reply(count, steps + done, *last))


def _listed_rows(content: Content) -> int:
    parts = (content.phi, content.phi_next, content.obs) if isinstance(content, messages.Columns) else (content,)
    return max(len(part) if type(part) is list else 0 for part in parts)


def _to_batch(content: Content, naming: str, layout: InputSpec) -> Batch:
    if isinstance(content, (tuple, list)):
        return messages.from_transitions(content, layout, naming)
    if isinstance(content, messages.Columns):
        return messages.from_columns(content, layout)
    if isinstance(content, Batch):
        return content
    assert isinstance(content, TdserveError)
    raise content


def _decode_long(decode: Decoder, body: bytes, binary: bool, layout: InputSpec) -> Message:
    """Go all the way to a batch, so that the swollen form is gone before the next long message is decoded."""
    message = decode(body, binary)
    try:
        if not isinstance(message.content, messages.Question):
            message.content = _to_batch(message.content, message.naming, layout)
    except TdserveError as refusal:
        message.content = from_dict(refusal.to_dict())  # without the frames that hold that form
    return message
