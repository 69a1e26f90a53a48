"""What the FastAPI routes need of a request, and the ways that they answer it."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from fastapi import Path, Query, Request, Response

from tdserve.api import bodies, schema
from tdserve.api.connection import connection_of
from tdserve.api.options import Options
from tdserve.sessions import reads, workers
from tdserve.sessions.budget import Stage
from tdserve.sessions.calls import Call
from tdserve.sessions.description import to_description
from tdserve.sessions.directory import NAME_PATTERN, Directory
from tdserve.store.tables import Summary
from tdserve.wire import decoding
from tdserve_client.errors import InvalidInput

T = TypeVar("T")
Name = Annotated[str, Path(json_schema_extra={"pattern": f"^{NAME_PATTERN}$"}, openapi_examples=schema.NAME_EXAMPLES)]
Prediction = Annotated[str | None, Query(description="The name of one of the session's `predictions`.")]

UNTIL_SENT = "tdserve.until_sent"  # in a request's scope: an exit stack that closes when the response is gone
_KEY = re.compile(r"([ -~]{1,200}?)(?::([0-9]{1,18}))?")


class Exchange:
    """A request about one session."""

    def __init__(self, request: Request, name: str) -> None:
        _check_query(request)
        self._request, self._until_sent = request, until_sent(request)
        self._is_waiting = connection_of(request.scope).is_connected
        directory: Directory = request.app.state.directory
        self.options: Options = request.app.state.options
        self.session, self.budget = directory[name], directory.budget
        self.binary = False  # whether the body, and so the reply, is MessagePack
        self._digest = xxhash.xxh3_64(f"{request.method} {request.scope['path']}?".encode(errors="replace"))
        self._digest.update(request.scope["query_string"])

    @asynccontextmanager
    async def body(self) -> AsyncIterator[bytes]:
        upload = bodies.Upload(self._request.scope, self._request.receive, self.options, self.budget, self.session.name)
        async with upload as body:
            self.binary = upload.binary
            self.note(body)
            yield body

    async def settings(self, parse: Callable[[Any], T]) -> T:
        async with self.body() as body:
            most = self.options.max_listed_values
            return await workers.decode(len(body), lambda: parse(decoding.decode(most, body, self.binary)))

    def note(self, part: bytes) -> None:
        """Take a part of the body into what identifies the request."""
        self._digest.update(part)

    def call(self) -> Call:
        """Once the body is read."""
        if (key := self._request.headers.get("idempotency-key")) is None:
            return Call(self._is_waiting)
        if not (parts := _KEY.fullmatch(key)):
            detail = "Idempotency-Key must be 1 to 200 printable ASCII characters, and may end in :NUMBER"
            raise InvalidInput("bad_parameter", detail, "Idempotency-Key")
        return Call(self._is_waiting, parts[1], int(parts[2] or 0), self._digest.intdigest() >> 1)

    async def describe(self, summary: Summary, status: int = 200) -> Response:
        size = sum(len(part) for part in summary if part)
        await self._until_sent.enter_async_context(self.budget.claim(Stage.REPLY, self.session.name, size))
        body = msgspec.json.encode(to_description(self.session.name, summary))
        return respond(msgspec.msgpack.encode(msgspec.json.decode(body)) if self.binary else body, self.binary, status)

    async def read(self, prepare: reads.Prepare) -> bytes:
        """The reply that `prepare` leads to, made once for identical requests."""
        key = self._digest.intdigest(), self.binary
        return await self._until_sent.enter_async_context(self.session.read(key, prepare, self._is_waiting))


def _check_query(request: Request) -> None:
    """A reset with a `prediction`, or a PATCH with that word misspelled, would change more than was meant."""
    if request.method != "GET" and request.scope["query_string"]:
        known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
        for name in request.query_params.keys() - known:
            takes = " and ".join(known) or "none"
            raise InvalidInput("bad_parameter", f"unknown query parameter {name[:40]!r}; this takes {takes}", name[:40])


def until_sent(request: Request) -> AsyncExitStack:
    stack: AsyncExitStack = request.scope[UNTIL_SENT]
    return stack


def respond(body: bytes, binary: bool = False, status: int = 200) -> Response:
    return Response(body, status, media_type=bodies.MEDIA_TYPES[binary].decode())
