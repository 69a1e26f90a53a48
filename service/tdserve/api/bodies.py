"""Reading an HTTP request's body within its limit, and encoding what is sent back."""

from collections.abc import AsyncIterator
from io import BytesIO
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from tdserve.api.options import Options
from tdserve.sessions.budget import SMALL, Budget, Claim, Stage
from tdserve.wire.encoding import ENCODERS
from tdserve_client.errors import InvalidInput, TdserveError

MSGPACK = b"application/msgpack"
MEDIA_TYPES = (b"application/json", MSGPACK)  # indexed, like ENCODERS, by whether the form is binary
_MSGPACK_TYPES = (MSGPACK, b"application/vnd.msgpack", b"application/x-msgpack")


def describe_body(scope: Scope) -> tuple[bool, int | None, bytes | None]:
    """Whether the body is MessagePack, its length if that is declared, and its compression if it has any."""
    binary, length, compression = False, None, None
    for name, value in scope["headers"]:
        if name == b"content-type":
            binary = value.lower().startswith(_MSGPACK_TYPES)
        elif name == b"content-length":
            length = int(value)
        elif name == b"content-encoding" and value.lower() != b"identity":
            compression = value
    return binary, length, compression


def compressed(compression: bytes) -> TdserveError:
    detail = f"the body is compressed (Content-Encoding: {compression[:40].decode('latin-1')}); send it uncompressed"
    return InvalidInput("unsupported_encoding", detail)


def too_large(options: Options, binary: bool) -> TdserveError:
    form, option = ("MessagePack", "--max-message") if binary else ("JSON", "--max-json-message")
    limit = options.message_limit(binary)
    size = f"{limit // 2**20} MiB" if limit % 2**20 == 0 else f"{limit} bytes"
    return InvalidInput("too_large", f"a {form} message is at most {size} ({option}); split it")


async def chunks(receive: Receive, limit: int, refusal: TdserveError) -> AsyncIterator[bytes]:
    """The rest of a body. Past `limit` bytes, raise `refusal`."""
    more = True
    while more:
        event = await receive()
        if event["type"] != "http.request":
            raise TdserveError("incomplete", "the connection closed before the body was whole")
        limit -= len(event["body"])
        if limit < 0:
            raise refusal
        more = event["more_body"]
        yield event["body"]


class Upload:
    """A request's body, for the length of an `async with`. A large one is read once the budget has room for it."""

    __slots__ = ("_budget", "_claim", "_compression", "_length", "_name", "_options", "_receive", "binary")

    def __init__(self, scope: Scope, receive: Receive, options: Options, budget: Budget, name: str) -> None:
        self.binary, self._length, self._compression = describe_body(scope)
        self._receive, self._options, self._budget, self._name = receive, options, budget, name
        self._claim: Claim | None = None

    async def __aenter__(self) -> bytes:
        if self._compression:
            raise compressed(self._compression)
        limit, length, start = self._options.message_limit(self.binary), self._length, b""
        if length is not None and length > limit:
            raise too_large(self._options, self.binary)
        if length is not None and length <= SMALL:  # usually here in one event
            start = bytes((await self._receive()).get("body", b""))
            if len(start) == length:
                return start
        try:
            return await self._read_rest(start, length or limit)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._claim:
            self._claim.release()

    async def _read_rest(self, start: bytes, most: int) -> bytes:
        """The claim waits for the first bytes, so that a peer that sends none holds no one up."""
        body = BytesIO()  # which grows in place, and gives its bytes up without a copy
        body.write(start)
        async for chunk in chunks(self._receive, most - len(start), too_large(self._options, self.binary)):
            body.write(chunk)
            if body.tell() > SMALL and not self._claim:
                self._claim = self._budget.claim(Stage.MESSAGE, self._name, most)
                await self._claim.granted
        if self._claim:
            self._claim.shrink(body.tell())
        return body.getvalue()


async def send_in_slices(send: Send, event: Message) -> None:
    """Hand a long body over as fast as the peer reads it, so that whoever made it knows when it is gone."""
    body = event.get("body", b"")
    if len(body) <= SMALL:
        return await send(event)
    for start in range(0, len(body), SMALL):
        more = start + SMALL < len(body) or event.get("more_body", False)
        await send({**event, "body": bytes(body[start : start + SMALL]), "more_body": more})


async def respond(send: Send, status: int, content: Any, binary: bool = False, prefix: str = "") -> None:
    """`prefix` is "websocket." where this refuses a handshake."""
    body = ENCODERS[binary](content)
    headers = [(b"content-type", MEDIA_TYPES[binary]), (b"content-length", b"%d" % len(body))]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": f"{prefix}http.response.start", "status": status, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": body})
