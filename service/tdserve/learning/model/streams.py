"""What a session remembers of each stream that feeds it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tdserve.learning.algorithms.base import Carry
from tdserve_client.batch import NO_INDICES, NO_VALUES
from tdserve_client.errors import InvalidInput

DEFAULT_STREAM = "default"
MAX_STREAMS = 4096
MAX_STREAM_NAME = 128
RESEND_WINDOW = 1024  # how many of a stream's last messages are recognised when sent again

RETURNS = 4  # from here on, the running returns of the diagnostics
CARRY_SCALARS = 24


FRESH = Carry(np.zeros(CARRY_SCALARS), NO_INDICES, NO_VALUES)


def stream_bytes(trace_entries: int, numbered: int) -> int:
    """A stream's size in memory."""
    return 1024 + 12 * trace_entries + 8 * min(numbered, RESEND_WINDOW)


@dataclass(slots=True)
class Stream:
    carry: Carry = FRESH
    next_seq: int = 0
    digests: "array[int]" = field(default_factory=lambda: array("Q"))  # of the last numbered messages, oldest first

    @property
    def nbytes(self) -> int:
        return stream_bytes(len(self.carry.trace_values), self.next_seq)


class Streams:
    """A session's streams by name. The least recently used past MAX_STREAMS are forgotten."""

    def __init__(self) -> None:
        self._streams: OrderedDict[str, Stream] = OrderedDict()
        self.get = self._streams.get
        self.nbytes = 0

    def __iter__(self) -> Iterator[tuple[str, Stream]]:
        return iter(self._streams.items())

    def __len__(self) -> int:
        return len(self._streams)

    def add(self, name: str, stream: Stream) -> Stream:
        self._streams[name] = stream
        self.nbytes += stream.nbytes
        if len(self._streams) > MAX_STREAMS:
            self.nbytes -= self._streams.popitem(last=False)[1].nbytes
        return stream

    def advance(self, name: str, carry: Carry, digests: Sequence[int]) -> None:
        """Record that the stream was learned from, and the digests of the numbered messages among those."""
        stream = self._streams.get(name) or self.add(name, Stream())
        self._streams.move_to_end(name)
        if not digests and carry.trace_values is stream.carry.trace_values:
            stream.carry = carry  # its size stays
            return
        self.nbytes -= stream.nbytes
        stream.carry = carry
        stream.next_seq += len(digests)
        stream.digests.extend(digests)
        del stream.digests[:-RESEND_WINDOW]
        self.nbytes += stream.nbytes

    def end_episodes(self) -> None:
        for stream in self._streams.values():
            stream.carry = FRESH
        self.nbytes = sum(stream.nbytes for stream in self._streams.values())


def check_stream_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_STREAM_NAME):
        raise InvalidInput("bad_name", f"stream must be text of 1 to {MAX_STREAM_NAME} characters", "stream")
