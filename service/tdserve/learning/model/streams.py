"""What a session remembers of each stream that feeds it."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tdserve.learning.model.arrays import State
from tdserve_client.errors import InvalidInput

DEFAULT_STREAM = "default"
MAX_STREAMS = 4096
MAX_STREAM_NAME = 128
RESEND_WINDOW = 1024  # how many of a stream's last messages are recognised when sent again
FORGOTTEN_FIRSTS = 2**16  # how many forgotten streams' first messages are
STREAM_BYTES, ARRAY_BYTES = 512, 256  # the Python objects of a stream, and of each of its arrays


def stream_bytes(arrays: int, array_bytes: int, numbered: int) -> int:
    """A stream's size in memory."""
    return STREAM_BYTES + ARRAY_BYTES * arrays + array_bytes + 8 * min(numbered, RESEND_WINDOW)


@dataclass(slots=True, eq=False)
class Stream:
    state: State  # what passes from one of its messages to the next, such as its trace
    next_seq: int = 0
    digests: "array[int]" = field(default_factory=lambda: array("Q"))  # of the last numbered messages, oldest first
    nbytes: int = 0  # as last measured


class Streams:
    """A session's streams by name. The least recently used past MAX_STREAMS are forgotten."""

    def __init__(self, forgotten: int = 0, firsts: bytes = b"") -> None:
        self._streams: OrderedDict[str, Stream] = OrderedDict()
        self.get = self._streams.get
        self.forgotten = forgotten
        self.forgotten_firsts = array("Q", firsts)  # their digests, oldest first
        self._nbytes = 0
        self._unmeasured: set[Stream] = set()

    def __iter__(self) -> Iterator[tuple[str, Stream]]:
        return iter(self._streams.items())

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def nbytes(self) -> int:
        while self._unmeasured:
            stream = self._unmeasured.pop()
            size = stream_bytes(len(stream.state), sum([a.nbytes for a in stream.state.values()]), stream.next_seq)
            self._nbytes += size - stream.nbytes
            stream.nbytes = size
        return self._nbytes + 8 * len(self.forgotten_firsts)

    def add(self, name: str, stream: Stream) -> Stream:
        self._streams[name] = stream
        self._unmeasured.add(stream)
        if len(self._streams) > MAX_STREAMS:
            _, oldest = self._streams.popitem(last=False)
            self._unmeasured.discard(oldest)
            self._nbytes -= oldest.nbytes
            self.forgotten += 1
            if 0 < oldest.next_seq <= len(oldest.digests):
                self.forgotten_firsts.append(oldest.digests[0])
                del self.forgotten_firsts[:-FORGOTTEN_FIRSTS]
        return stream

    def advance(self, name: str, state: State, digests: Sequence[int] = ()) -> None:
        """Record that the stream was learned from, and the digests of the numbered messages among those."""
        stream = self._streams.get(name) or self.add(name, Stream(state))
        self._streams.move_to_end(name)
        stream.state = state
        self._unmeasured.add(stream)
        if digests:
            stream.next_seq += len(digests)
            stream.digests.extend(digests)
            del stream.digests[:-RESEND_WINDOW]


def check_stream_name(name: object) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_STREAM_NAME):
        raise InvalidInput("bad_name", f"stream must be text of 1 to {MAX_STREAM_NAME} characters", "stream")
