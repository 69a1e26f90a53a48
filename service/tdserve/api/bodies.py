"""Reading an HTTP request's body within its limit, and encoding what is sent back."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
import numpy as np
from starlette.types import Receive, Scope, Send

from tdserve.api.options import Options
from tdserve_client.errors import InvalidInput, TdserveError

MSGPACK = b"application/msgpack"
MEDIA_TYPES = (b"application/json", MSGPACK)  # indexed, like ENCODERS, by whether the form is binary
SILENT_SECONDS = 30  # that a body may stall half way
LARGE_BODY, LARGE_BODIES = 2**22, 4  # only so many bodies over this size are held at once
_ARRAY_CHUNK = 2**16


def _plain(value: Any) -> Any:
    if isinstance(value, TdserveError):
        return value.to_dict()
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim > 1 else value.tolist()
    raise NotImplementedError(type(value))


def _plain_json(value: Any) -> Any:
    """A long vector goes in chunks: as Python numbers all at once, it would take four times its memory."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and len(value) > _ARRAY_CHUNK:
        chunks = (value[start : start + _ARRAY_CHUNK].tolist() for start in range(0, len(value), _ARRAY_CHUNK))
        return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(chunk)[1:-1] for chunk in chunks))
    return _plain(value)


ENCODERS = msgspec.json.Encoder(enc_hook=_plain_json).encode, msgspec.msgpack.Encoder(enc_hook=_plain).encode


def describe_body(scope: Scope) -> tuple[bool, int | None]:
    """Whether the body is MessagePack, and its length if that is declared."""
    binary, length = False, None
    for name, value in scope["headers"]:
        if name == b"content-type":
            binary = value[:19].lower() == MSGPACK
        elif name == b"content-length":
            length = int(value)
    return binary, length


def too_large(options: Options, binary: bool) -> TdserveError:
    form, option = ("MessagePack", "--max-message") if binary else ("JSON", "--max-json-message")
    limit = options.message_limit(binary)
    size = f"{limit // 2**20} MiB" if limit % 2**20 == 0 else f"{limit} bytes"
    return InvalidInput("too_large", f"a {form} message is at most {size} ({option}); split it")


async def chunks(receive: Receive, limit: int, refusal: TdserveError) -> AsyncIterator[bytes]:
    """The rest of a body. Past `limit` bytes, raise `refusal`."""
    more = True
    while more:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                event = await receive()
        except TimeoutError:
            raise TdserveError("timeout", f"the body stalled for {SILENT_SECONDS} s") from None
        if event["type"] != "http.request":
            raise TdserveError("incomplete", "the connection closed before the body was whole")
        limit -= len(event["body"])
        if limit < 0:
            raise refusal
        more = event["more_body"]
        yield event["body"]


class Upload:
    """A request's body, for the length of an `async with`. Only LARGE_BODIES large ones are held at once."""

    __slots__ = ("_has_slot", "_length", "_options", "_receive", "binary")
    _slots = asyncio.Semaphore(LARGE_BODIES)

    def __init__(self, scope: Scope, receive: Receive, options: Options) -> None:
        self.binary, self._length = describe_body(scope)
        self._receive, self._options, self._has_slot = receive, options, False

    async def __aenter__(self) -> bytes:
        limit, length, parts = self._options.message_limit(self.binary), self._length, [b""]
        if length is not None and length > limit:
            raise too_large(self._options, self.binary)
        if length is not None and length <= LARGE_BODY:  # usually here in one event, and then no timer is needed
            parts[0] = (await self._receive()).get("body", b"")
            if len(parts[0]) == length:
                return parts[0]
        size = len(parts[0])
        try:
            async for chunk in chunks(self._receive, limit - size, too_large(self._options, self.binary)):
                parts.append(chunk)
                size += len(chunk)
                if size > LARGE_BODY and not self._has_slot:
                    self._has_slot = await self._slots.acquire()
            return b"".join(parts)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._has_slot:
            self._slots.release()


async def respond(send: Send, status: int, content: Any, binary: bool = False, prefix: str = "") -> None:
    """`prefix` is "websocket." where this refuses a handshake."""
    body = ENCODERS[binary](content)
    headers = [(b"content-type", MEDIA_TYPES[binary]), (b"content-length", b"%d" % len(body))]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": f"{prefix}http.response.start", "status": status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": body})
