"""WebSocket frames to messages and back, with no input or output. picows parses and unmasks them."""

import logging
import struct
from collections.abc import Sequence
from typing import Any

from picows import WSAutoPingStrategy, WSFrame, WSListener, WSMsgType, WSTransport
from picows.picows import WSProtocol  # type: ignore[attr-defined]

from tdserve.sessions.messages import Body

TEXT, BINARY, CLOSE, PING, PONG = WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.CLOSE, WSMsgType.PING, WSMsgType.PONG
# Close codes.
NORMAL, PROTOCOL_ERROR, POLICY, TOO_LARGE, INTERNAL_ERROR, RESTART, DELETED = 1000, 1002, 1008, 1009, 1011, 1012, 4404
OVERHEAD = 256  # more than a header and a ping between fragments take

_SHORTEST_HEADER, _LONGEST_HEADER = 6, 14
_IS_BINARY = {TEXT: False, BINARY: True}
_FINAL = 0x80
_SHORT_HEADERS = {kind: [bytes((_FINAL | kind.value, size)) for size in range(126)] for kind in WSMsgType}
_SILENT = logging.Logger("picows", logging.CRITICAL)  # a peer's broken frame is no news for the server's log
_HANDSHAKE = (
    b"GET / HTTP/1.1\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


class FrameReader(WSListener):
    """`feed` it bytes. It adds to `messages`, and notes what else the peer asks for."""

    def __init__(self) -> None:
        self.messages: list[Body] = []
        self.ping: bytes | None = None  # the last one that has no answer
        self.ending: tuple[int, str] | None = None  # the code and reason to close with; later frames are ignored
        self.fragments: bytearray | None = None  # of a message that is not whole yet
        self.unfinished = 0  # bytes of a frame that is not whole yet
        self._header = b""  # its first bytes
        self._fragments_are_binary = False
        self._last: WSFrame | None = None
        self.shrink()

    def shrink(self) -> None:
        """Start again with a small buffer, as picows only ever grows one. Unless `can_shrink`, a frame is lost."""
        self._parser = WSProtocol(
            host_port=None,
            ws_path=None,
            is_client_side=False,
            ws_listener_factory=lambda _: self,
            logger=_SILENT,
            disconnect_on_exception=True,
            websocket_handshake_timeout=None,
            enable_auto_ping=False,
            auto_ping_idle_timeout=None,
            auto_ping_reply_timeout=None,
            auto_ping_strategy=WSAutoPingStrategy.PING_WHEN_IDLE,
            enable_auto_pong=False,
            max_frame_size=2**63 - 1,  # it would drop the frame before one that is too large
            extra_headers=None,
            read_buffer_init_size=0,
        )
        self._parser.connection_made(_Nowhere())
        start = _HANDSHAKE + self._header
        self._parser.get_buffer(0)[: len(start)] = start
        self._parser.buffer_updated(len(start))

    def feed(self, data: memoryview) -> None:
        parser = self._parser
        while data and not self.ending:
            buffer = parser.get_buffer(0)
            piece, data = data[: len(buffer)], data[len(buffer) :]
            size = len(piece)
            buffer[:size] = piece
            parser.buffer_updated(size)
            if self._last is not None:
                self.unfinished, self._last = self._last.tail_size, None
                self._header = bytes(piece[size - self.unfinished :][:_LONGEST_HEADER]) if self.unfinished else b""
            else:
                self.unfinished += size
                self._header += piece[: _LONGEST_HEADER - len(self._header)]
            if parser.transport.is_close_frame_sent:
                broken = parser.transport.close_handshake.sent
                self.ending = self.ending or (int(broken.code), broken.reason)

    @property
    def can_shrink(self) -> bool:
        return self.unfinished == len(self._header) and self.fragments is None

    @property
    def message_size(self) -> int:
        """The least that the message that is under way can come to."""
        return len(self.fragments or b"") + (0 if self._is_in_control_frame else self._payload_size)

    @property
    def is_in_message(self) -> bool:
        return self.fragments is not None or (self.unfinished > 0 and not self._is_in_control_frame)

    @property
    def missing(self) -> int:
        """At least so many bytes are still to come before a frame is whole."""
        return _SHORTEST_HEADER + self._length_bytes + self._payload_size - self.unfinished

    @property
    def is_binary(self) -> bool:
        """Of the message that is under way."""
        return self._fragments_are_binary if self.fragments is not None else self._header[0] & 0x0F == BINARY.value

    @property
    def is_fragmented(self) -> bool:
        return self.fragments is not None or not self._header[0] & _FINAL

    @property
    def _is_in_control_frame(self) -> bool:
        return self.unfinished > 0 and self._header[0] & 0x0F >= CLOSE.value

    @property
    def _payload_size(self) -> int:
        """Of the unfinished frame, as far as its header has come."""
        return int.from_bytes(self._header[2 : 2 + self._length_bytes]) if self._length_bytes else self._short_length

    @property
    def _short_length(self) -> int:
        return self._header[1] & 0x7F if len(self._header) > 1 else 0

    @property
    def _length_bytes(self) -> int:
        return {126: 2, 127: 8}.get(self._short_length, 0)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        self._last = frame
        binary = _IS_BINARY.get(frame.msg_type)
        if self.ending or frame.rsv1 or frame.rsv2 or frame.rsv3:
            self.ending = self.ending or (PROTOCOL_ERROR, "no extension was agreed")
        elif binary is not None and frame.fin and self.fragments is None:
            self.messages.append((frame.get_payload_as_bytes(), binary))
        else:
            self._on_other_frame(frame, binary)

    def _on_other_frame(self, frame: WSFrame, binary: bool | None) -> None:
        if frame.msg_type is PING:
            self.ping = frame.get_payload_as_bytes()
        elif frame.msg_type is CLOSE:
            self.ending = int.from_bytes(frame.get_payload_as_bytes()[:2]) or NORMAL, ""
        elif frame.msg_type is PONG:
            pass
        elif (binary is None) == (self.fragments is None):
            self.ending = PROTOCOL_ERROR, "fragments are out of order"
        elif self.fragments is None:
            self.fragments, self._fragments_are_binary = bytearray(frame.get_payload_as_memoryview()), bool(binary)
        else:
            self.fragments += frame.get_payload_as_memoryview()
            if frame.fin:
                self.messages.append((bytes(self.fragments), self._fragments_are_binary))
                self.fragments = None


class _Nowhere:
    """Stands in for picows's transport and socket, so that it only parses. What it writes is dropped."""

    def get_extra_info(self, _name: str) -> "_Nowhere":
        return self

    def _nothing(self, *_: Any) -> int:
        return -1

    write = close = fileno = getsockopt = setsockopt = get_write_buffer_size = _nothing


def frames(kind: WSMsgType, payloads: Sequence[bytes]) -> bytes:
    """One frame for each payload, ready for one write. picows would make a system call for each."""
    if len(payloads) == 1:
        return _header(kind, len(payloads[0])) + payloads[0]
    parts = [b""] * (2 * len(payloads))
    parts[1::2] = payloads
    try:
        parts[::2] = map(_SHORT_HEADERS[kind].__getitem__, map(len, payloads))
    except IndexError:
        parts[::2] = [_header(kind, len(payload)) for payload in payloads]
    return b"".join(parts)


def close_frame(code: int, reason: str) -> bytes:
    return frames(CLOSE, [code.to_bytes(2) + reason.encode("ascii", "replace")[:123]])


def _header(kind: WSMsgType, size: int) -> bytes:
    if size < 126:
        return _SHORT_HEADERS[kind][size]
    first = _FINAL | kind.value
    return struct.pack(">BBH", first, 126, size) if size < 2**16 else struct.pack(">BBQ", first, 127, size)
