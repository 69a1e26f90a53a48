"""Batches on their way into one stream."""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np

from tdserve_client import inputs, messages
from tdserve_client.batch import TERMINATED, Batch, Floats, InputSpec
from tdserve_client.errors import TdserveError
from tdserve_client.results import Reply
from tdserve_client.transport.channel import Channel, Fields


@dataclass
class _Answered:
    """How far a call's replies have come. They fill `values`, if there are any."""

    values: Floats | None
    rows: int = 0

    def take(self, count: int, reply: Reply) -> None:
        if self.values is not None and reply.values is not None:
            self.values[self.rows : self.rows + count] = messages.array(reply.values).reshape(count, -1)
        self.rows += count

    def locate(self, field: str) -> str:
        """A field of the refused message, as the caller would name it."""
        return re.sub(r"^columns\.(\w+)\[(\d+)\]", lambda found: f"{found[1]}[{int(found[2]) + self.rows}]", field)


class Sender:
    def __init__(self, channel: Channel, spec: InputSpec, message_size: int) -> None:
        self.channel = channel
        self.spec = spec
        self.message_size = message_size

    def learn_one(self, batch: Batch) -> Reply:
        """The server checks the numbers, and learns all or nothing."""
        channel, spec = self.channel, self.spec
        with channel.lock:
            transitions, memory = self._outlook(batch) if batch.observed else (1, None)
            channel.send(messages.one(batch, spec), transitions, memory, wait=True)
            return self.last_reply()

    def learn_many(self, batch: Batch, each: bool = False) -> tuple[Reply, Floats | None]:
        """Check everything, send it and wait. With `each`, also give every row's values: NaN where a reply was lost."""
        channel, spec = self.channel, self.spec
        values = np.full((len(batch), spec.predictions or 1), np.nan) if each else None
        with channel.lock:
            # Only the server knows for sure whether an episode is open, so it judges the rows that depend on that.
            steps = ~(batch.episode_starts(True)[0] | batch.episode_starts(False)[0]) if batch.observed else None
            inputs.check(batch, spec, steps)
            before, answered = channel.learned, _Answered(values)
            try:
                self.send(batch, self.message_size, answered)
                channel.settle(wait=True)
            except BaseException as error:
                channel.abandon(error)
                if isinstance(error, TdserveError) and error.field:
                    error.field = answered.locate(error.field)
                if isinstance(error, TdserveError) and channel.learned > before:
                    error.learned = channel.learned - before
                    error.detail += f"; the first {error.learned:,} of {len(batch):,} transitions were learned"
                raise
            last = self.last_reply()
            reply = Reply(channel.learned - before, last.steps, last.value, last.td_error, last.duplicate)
        return reply, values if values is None or spec.predictions else values[:, 0]

    def send(self, batch: Batch, size: int, answered: _Answered | None = None) -> None:
        """Send a checked batch ahead, in messages of about `size` bytes."""
        each = answered is not None and answered.values is not None
        for piece, fields in messages.split(batch, self.spec, size, each):
            transitions, memory = self._outlook(piece) if piece.observed else (len(piece), None)
            self.channel.send(fields, transitions, memory, partial(answered.take, len(piece)) if answered else None)

    def last_reply(self) -> Reply:
        reply = self.channel.last_reply
        if self.spec.predictions:
            reply.value, reply.td_error = messages.array(reply.value), messages.array(reply.td_error)
        return reply

    def _outlook(self, batch: Batch) -> tuple[int, Fields | None]:
        """How many transitions these observations make, and what the stream remembers after them."""
        continuing = self.channel.memory is not None
        if len(batch) == 1 and not (batch.outcomes.item(TERMINATED) or batch.outcomes.item(-1)):
            return int(continuing), messages.last_observation(batch, self.spec)
        starts, continuing = batch.episode_starts(continuing)
        return len(batch) - int(starts.sum()), messages.last_observation(batch, self.spec) if continuing else None
