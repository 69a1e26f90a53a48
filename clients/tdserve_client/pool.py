"""A client's open sockets and streams, so that they stay few and are all closed with it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from tdserve_client.batch import InputSpec
from tdserve_client.sender import Sender
from tdserve_client.stream import Stream
from tdserve_client.transport import forks
from tdserve_client.transport.channel import Channel
from tdserve_client.transport.endpoint import Endpoint
from tdserve_client.transport.links import Link
from tdserve_client.transport.retry import Retry

KEPT_LINKS = 64  # for `learn` and `learn_many`, over all sessions; each open stream has one more


class Pool:
    def __init__(self, endpoint: Endpoint, link_type: Callable[[Endpoint, str], Link], message_size: int) -> None:
        self.endpoint = endpoint
        self.message_size = message_size
        self._link_type = link_type
        self.start_afresh()
        forks.watch(self)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._linked: dict[Channel, None] = {}  # oldest first
        self._streams: dict[Stream, str] = {}  # with their sessions' paths

    def channel(self, path: str, stream: str | None) -> Channel:
        """A channel whose link may be closed, while it is idle, to make room for another's."""

        def connect(channel: Channel) -> Link:
            self._make_room(channel)
            return self._connect(path)

        return Channel(connect, self._retry(), stream)

    def stream(self, path: str, spec: InputSpec) -> Stream:
        self.endpoint.check_open()
        channel = Channel(lambda _: self._connect(path), self._retry())
        stream = Stream(Sender(channel, spec, self.message_size), self._drop)
        self._streams[stream] = path
        return stream

    def streams_of(self, path: str) -> list[Stream]:
        return [stream for stream, own in self._streams.copy().items() if own == path]

    def close(self) -> None:
        """Flush the streams, then close everything, whatever fails."""
        with ExitStack() as closing:
            closing.callback(self._disconnect_all)
            closing.callback(self.endpoint.close)
            for stream in list(self._streams):
                closing.callback(stream.close)

    def _drop(self, stream: Stream) -> None:
        self._streams.pop(stream, None)

    def _retry(self) -> Retry:
        return Retry(self.endpoint.url, self.endpoint.retry_for)

    def _connect(self, path: str) -> Link:
        self.endpoint.check_open()
        return self._link_type(self.endpoint, path)

    def _make_room(self, newcomer: Channel) -> None:
        with self._lock:
            self._linked.pop(newcomer, None)
            for channel in list(self._linked):
                if len(self._linked) >= KEPT_LINKS and channel.lock.acquire(blocking=False):
                    try:
                        channel.disconnect()
                    finally:
                        channel.lock.release()
                    del self._linked[channel]
            self._linked[newcomer] = None

    def _disconnect_all(self) -> None:
        for channel in list(self._linked):
            with channel.lock:
                channel.disconnect()
