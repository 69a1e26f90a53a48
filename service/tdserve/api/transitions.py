"""The two routes that learn. They are plain ASGI: FastAPI's machinery would cost more than all else that they do."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter

import msgspec
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tdserve.api import bodies as http
from tdserve.api.access import BEARER
from tdserve.api.connection import connection_of
from tdserve.api.frames import DELETED
from tdserve.api.metrics import Metrics
from tdserve.api.options import Options
from tdserve.api.websocket import HANDSHAKE, WAITING_MESSAGES, FrameSocket
from tdserve.sessions.at_once import AtOnce
from tdserve.sessions.budget import SMALL, Claim, Stage
from tdserve.sessions.calls import IsWaiting
from tdserve.sessions.commit_group import GROUP_PREDICTIONS
from tdserve.sessions.directory import Directory
from tdserve.sessions.messages import Answer, Body
from tdserve.sessions.session import Session
from tdserve.wire.encoding import ENCODERS
from tdserve.wire.forms import REPLY_VALUES
from tdserve.wire.messages import decode_messages
from tdserve_client.errors import TdserveError

NUMBER_BYTES = 24  # of a reply, in JSON
DIRECT_BYTES = 2**16  # the longest POST that is taken without ASGI
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"


class Transitions:
    def __init__(self, directory: Directory, options: Options, metrics: Metrics) -> None:
        self._directory, self._options, self._metrics = directory, options, metrics
        self._budget = directory.budget
        self._decode = partial(decode_messages, options.max_listed_values)
        self._direct_bytes = min(DIRECT_BYTES, options.max_message, options.max_json_message)

    async def post(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        upload = http.Upload(scope, receive, self._options, self._budget, name)
        try:
            session = self._directory[name]
            async with upload as body:
                (answer,) = await self._learn_in_company(
                    session, ((body, upload.binary),), None, connection_of(scope).is_connected
                )
                del body
        except TdserveError as refusal:
            answer = refusal
        self._metrics.count((answer,))
        if isinstance(answer, TdserveError):
            await http.respond(send, answer.status, answer, upload.binary)
        elif answer.values is None and type(answer.value) is float:
            cycle = getattr(send, "__self__", None)  # unless middleware stands between
            if not (type(cycle) is RequestResponseCycle and _reply_in_one_write(cycle, answer, upload.binary)):
                await http.respond(send, 200, answer, upload.binary)
        else:
            reply = msgspec.Raw(ENCODERS[upload.binary](answer))
            del answer
            async with self._budget.hold(Stage.REPLY, name, 2 * len(reply)):  # until the peer has read it
                await http.respond(partial(http.send_in_slices, send), 200, reply, upload.binary)

    def post_directly(self, name: str, cycle: RequestResponseCycle) -> bool:
        """Take a short message to a quick session. ASGI's task would be a good part of its cost."""
        session, body = self._directory.held.get(name), cycle.body
        if not (session and session.stored and session.stored.can_commit_now(len(body))) or session.is_busy:
            return False
        binary, _, compression = http.describe_body(cycle.scope)  # type: ignore[arg-type]
        may_have_long_reply = session.stored.model.settings.spec.predictions or b"each" in body
        if compression or len(body) > self._direct_bytes or may_have_long_reply:
            return False
        answered = session.learn_in_company(((bytes(body), binary),), self._decode)
        answered.add_done_callback(partial(self._respond_directly, cycle, binary))
        return True

    def _respond_directly(
        self, cycle: RequestResponseCycle, binary: bool, answered: asyncio.Future[Sequence[Answer]]
    ) -> None:
        (answer,) = answers = answered.result()
        self._metrics.count(answers)
        status = answer.status if isinstance(answer, TdserveError) else 200
        if status != 200 or not _reply_in_one_write(cycle, answer, binary):
            connection = connection_of(cycle.scope)  # type: ignore[arg-type]
            connection.run_app(cycle, lambda _scope, _receive, send: http.respond(send, status, answer, binary))

    async def stream(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        session = self._directory[name]
        await receive()
        await session.check_exists()
        session_id, protocol = session.id, BEARER if BEARER in scope["subprotocols"] else None
        await send({"type": "websocket.accept", "subprotocol": protocol})
        socket = FrameSocket(scope["extensions"].pop(HANDSHAKE)["protocol"], self._options, self._budget, name)
        at_once = AtOnce(session, self._decode, partial(self._reply_to_one, socket))
        socket.answer_at_once = partial(self._answer_at_once, session, socket, at_once)
        session.watchers.add(socket.wake)
        self._metrics.sockets += 1
        try:
            await self._converse(session, session_id, socket)
        finally:
            self._metrics.sockets -= 1
            session.watchers.discard(socket.wake)
            socket.answer_at_once = None
            await socket.close()

    async def _converse(self, session: Session, session_id: int | None, socket: FrameSocket) -> None:
        while socket.is_open:
            if session.id != session_id:
                return socket.end(DELETED, "the session was deleted")
            await socket.arrival()
            if not socket.is_ready:
                continue
            bodies = socket.messages[:WAITING_MESSAGES]
            if session.is_busy or _reply_bytes(session, bodies) > SMALL:
                self._reply(socket, bodies, await self._learn_in_company(session, bodies, session_id))
            else:
                await session.learn(bodies, self._decode, session_id, None, partial(self._reply, socket, bodies))
            del bodies

    def _answer_at_once(self, session: Session, socket: FrameSocket, at_once: AtOnce) -> bool:
        bodies = socket.messages
        return _reply_bytes(session, bodies) <= SMALL and at_once.answer(bodies[0])

    def _learn_in_company(
        self, session: Session, bodies: Sequence[Body], meant_for: int | None, is_waiting: IsWaiting | None = None
    ) -> Awaitable[Sequence[Answer]]:
        if (nbytes := _reply_bytes(session, bodies)) <= SMALL:
            return session.learn_in_company(bodies, self._decode, meant_for, is_waiting)
        room = self._budget.claim(Stage.REPLY, session.name, nbytes)
        return _within(room, partial(session.learn_in_company, bodies, self._decode, meant_for, is_waiting))

    def _reply(self, socket: FrameSocket, bodies: Sequence[Body], answers: Sequence[Answer]) -> None:
        """Each answer in the form of its message."""
        stop = 0
        for binary, same_form in groupby(bodies[: len(answers)], itemgetter(1)):
            start, stop = stop, stop + len(list(same_form))
            socket.reply(list(map(ENCODERS[binary], answers[start:stop])), binary)
        self._metrics.count(answers)

    def _reply_to_one(self, socket: FrameSocket, answer: Answer) -> None:
        binary = socket.messages[0][1]
        socket.reply((ENCODERS[binary](answer),), binary)
        self._metrics.count((answer,))


async def _within(room: Claim, learn: Callable[[], Awaitable[Sequence[Answer]]]) -> Sequence[Answer]:
    try:
        await room.granted
        return await learn()
    finally:
        asyncio.get_running_loop().call_soon(room.release)  # once the caller has counted the replies' true size


def _reply_in_one_write(cycle: RequestResponseCycle, reply: Answer, binary: bool) -> bool:
    """ASGI takes two, and so wakes the peer twice. Closing connections are left to it."""
    if cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    body = ENCODERS[binary](reply)
    cycle.transport.write(_OK % (http.MEDIA_TYPES[binary], len(body), body))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True


def _reply_bytes(session: Session, bodies: Sequence[Body]) -> int:
    """At most. With many predictions, replies may be far longer than their messages, so they too wait for memory."""
    if not (predictions := session.stored and session.stored.model.settings.spec.predictions):
        return 0
    rows = sum([len(body) for body, _ in bodies if b"each" in body])
    return NUMBER_BYTES * (
        2 * min(predictions * len(bodies), GROUP_PREDICTIONS) + min(predictions * rows, REPLY_VALUES)
    )
