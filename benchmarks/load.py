"""Load for a server, from bytes made beforehand, so that the generator is not the limit."""

import select
import socket
import time
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import NamedTuple

from websockets.frames import Frame, Opcode

SECONDS = 0.4
Counter = Callable[[bytearray], int]  # takes the whole replies out of a buffer, and counts them


class Run(NamedTuple):
    answered: int
    seconds: float
    busy: float  # the share of that time for which the generator used its core


class _Clock:
    def __init__(self) -> None:
        self._started, self._used = time.perf_counter(), time.process_time()
        self.deadline = self._started + SECONDS

    def stop(self, answered: int) -> Run:
        elapsed = time.perf_counter() - self._started
        return Run(answered, elapsed, (time.process_time() - self._used) / elapsed)


def connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def open_socket(port: int, name: str) -> socket.socket:
    connection = connect(port)
    connection.sendall(
        f"GET /v1/sessions/{name}/stream HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n".encode()
    )
    answer = connection.recv(4096)
    assert answer.startswith(b"HTTP/1.1 101"), answer
    return connection


def frame(body: bytes, binary: bool = False) -> bytes:
    return Frame(Opcode.BINARY if binary else Opcode.TEXT, body).serialize(mask=True)


def request(name: str, body: bytes, route: str = "transitions", method: str = "POST") -> bytes:
    head = f"{method} /v1/sessions/{name}{route and '/'}{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: */*\r\n"
    return f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def count_frames(buffer: bytearray) -> int:
    count = start = 0
    last = len(buffer) - 2
    while start <= last and start + (size := buffer[start + 1]) <= last:
        assert size < 126, buffer[start : start + 200]  # only a refusal is that long
        start += 2 + size
        count += 1
    del buffer[:start]
    return count


def count_lines(buffer: bytearray) -> int:
    count = buffer.count(b"\n")
    buffer.clear()
    return count


def ahead(
    connection: socket.socket, block: bytes | list[bytes], messages: int, blocks: int, count: Counter = count_frames
) -> Run:
    """Send a block of so many messages again and again, or each of a list once, with at most `blocks` unanswered."""
    connection.setblocking(False)
    remaining = iter(block) if isinstance(block, list) else repeat(block)
    unsent, replies, sent, answered, clock = memoryview(b""), bytearray(), 0, 0, _Clock()
    while True:
        if not unsent and sent - answered < blocks * messages and time.perf_counter() < clock.deadline:
            unsent = memoryview(next(remaining, b""))
            sent += messages if unsent else 0
        if answered == sent:
            return clock.stop(answered)
        readable, writable, _ = select.select([connection], [connection] if unsent else [], [], 60)
        assert readable or writable, "the server has stalled"
        if writable:
            unsent = unsent[connection.send(unsent) :]
        if readable:
            replies += connection.recv(2**18)
            answered += count(replies)


def waiting(connection: socket.socket, frames: Sequence[bytes]) -> Run:
    replies, answered, clock = bytearray(), 0, _Clock()
    while time.perf_counter() < clock.deadline:
        connection.sendall(frames[answered % len(frames)])
        while not count_frames(replies):
            replies += connection.recv(4096)
        answered += 1
    return clock.stop(answered)


def posts(port: int, requests: Sequence[bytes], connections: int = 16, once: bool = False) -> Run:
    """Each connection waits for its reply before it sends again. With `once`, send each request exactly once."""
    by_number = {connection.fileno(): connection for connection in (connect(port) for _ in range(connections))}
    poller, clock = select.poll(), _Clock()
    sent = answered = 0
    for number, connection in by_number.items():
        poller.register(number, select.POLLIN)
        connection.sendall(requests[sent % len(requests)])
        sent += 1
    while answered < sent:
        events = poller.poll(60_000)
        assert events, "the server has stalled"
        for number, _ in events:
            reply = by_number[number].recv(2**16)
            assert reply.startswith(b"HTTP/1.1 2") or not reply.startswith(b"HTTP"), reply
            if reply.endswith(b"}"):
                answered += 1
                if sent < len(requests) if once else time.perf_counter() < clock.deadline:
                    by_number[number].sendall(requests[sent % len(requests)])
                    sent += 1
    for connection in by_number.values():
        connection.close()
    return clock.stop(answered)
