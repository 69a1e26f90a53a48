"""The two routes that learn. They are plain ASGI: FastAPI's machinery would cost more than all else that they do."""

import asyncio
from collections.abc import Sequence
from functools import partial

from starlette.types import Receive, Scope, Send

from tdserve.api import exchange
from tdserve.api.access import BEARER
from tdserve.api.decoding import decode_message
from tdserve.api.metrics import Metrics
from tdserve.api.options import Options
from tdserve.api.protocols import FRAMES, FrameSocket
from tdserve.sessions.directory import Directory
from tdserve.sessions.session import Parcel, Session
from tdserve.sessions.sitting import Answer, Body
from tdserve_client.errors import TdserveError

UNANSWERED_MESSAGES, UNANSWERED_BYTES = 1024, 2**22  # at either, a socket is not read until answers go out
DELETED, TOO_LARGE = 4404, 1009  # close codes


class Transitions:
    def __init__(self, directory: Directory, options: Options, metrics: Metrics) -> None:
        self._directory, self._options, self._metrics = directory, options, metrics
        self._large_bodies = asyncio.Semaphore(exchange.LARGE_BODIES)

    async def post(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        binary, length = exchange.describe_body(scope)
        answer: Answer
        try:
            if length is None or exchange.LARGE_BODY < length <= self._options.message_limit(binary):
                async with self._large_bodies:
                    answer = await self._learn(name, receive, binary, length)
            else:
                answer = await self._learn(name, receive, binary, length)
        except TdserveError as refusal:
            answer = refusal
        self._metrics.count((answer,))
        await exchange.respond(send, answer.status if isinstance(answer, TdserveError) else 200, answer, binary)

    async def stream(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        session = self._directory[name]
        await receive()
        await session.describe()  # which refuses the handshake unless the session exists
        socket: FrameSocket = scope["extensions"][FRAMES]["socket"]
        feed = _Feed(session, socket, self._options, self._metrics)
        session.watchers.add(feed.session_deleted)
        self._metrics.sockets += 1
        try:
            await send({"type": "websocket.accept", "subprotocol": BEARER if BEARER in scope["subprotocols"] else None})
            socket.listen(feed.take)
            await receive()  # until it disconnects
        finally:
            self._metrics.sockets -= 1
            session.watchers.discard(feed.session_deleted)

    async def _learn(self, name: str, receive: Receive, binary: bool, length: int | None) -> Answer:
        session = self._directory[name]
        body = await exchange.read_body(receive, self._options, binary, length)
        answered: asyncio.Future[Sequence[Answer]] = asyncio.get_running_loop().create_future()
        session.submit(Parcel(((body, binary),), len(body), partial(_resolve, answered)), decode_message)
        return (await answered)[0]


def _resolve(answered: asyncio.Future[Sequence[Answer]], answers: Sequence[Answer]) -> None:
    if not answered.cancelled():
        answered.set_result(answers)


class _Feed:
    """One socket's messages on their way to its session, and their answers on the way back."""

    def __init__(self, session: Session, socket: FrameSocket, options: Options, metrics: Metrics) -> None:
        self._session, self._session_id = session, session.id
        self._socket, self._options, self._metrics = socket, options, metrics
        self._always_fits = min(options.max_message, options.max_json_message)
        self._messages = self._bytes = 0  # unanswered
        self._ending: tuple[int, str] | None = None  # how to close, once all before has been answered

    def take(self, bodies: list[Body]) -> None:
        if self._ending:
            return
        size = sum([len(body) for body, _ in bodies])
        if size > self._always_fits:
            bodies = self._within_limits(bodies)
        if bodies:
            self._messages, self._bytes = self._messages + len(bodies), self._bytes + size
            parcel = Parcel(bodies, size, partial(self._deliver, bodies, size), self._session_id)
            self._session.submit(parcel, decode_message)
        self._steer()

    def session_deleted(self) -> None:
        self._ending = DELETED, "the session was deleted"
        self._steer()

    def _within_limits(self, bodies: list[Body]) -> list[Body]:
        for position, (body, binary) in enumerate(bodies):
            if len(body) > self._options.message_limit(binary):
                self._ending = TOO_LARGE, exchange.too_large(self._options, binary).detail
                return bodies[:position]
        return bodies

    def _deliver(self, bodies: list[Body], size: int, answers: Sequence[Answer]) -> None:
        encoders = exchange.ENCODERS
        self._socket.reply([(encoders[binary](a), binary) for a, (_, binary) in zip(answers, bodies, strict=True)])
        self._metrics.count(answers)
        self._messages, self._bytes = self._messages - len(bodies), self._bytes - size
        self._steer()

    def _steer(self) -> None:
        if self._ending and not self._messages:
            self._socket.close(*self._ending)
        self._socket.hold(self._messages >= UNANSWERED_MESSAGES or self._bytes >= UNANSWERED_BYTES)
