"""The two routes that learn. They are plain ASGI: FastAPI's machinery would cost more than all else that they do."""

from functools import partial
from itertools import groupby
from operator import itemgetter

from starlette.types import Receive, Scope, Send

from tdserve.api import bodies as http
from tdserve.api.access import BEARER
from tdserve.api.connection import connection_of
from tdserve.api.frames import DELETED
from tdserve.api.metrics import Metrics
from tdserve.api.options import Options
from tdserve.api.websocket import HANDSHAKE, WAITING_MESSAGES, FrameSocket
from tdserve.sessions.directory import Directory
from tdserve.sessions.messages import Answer
from tdserve.sessions.session import Session
from tdserve.wire.encoding import ENCODERS
from tdserve.wire.messages import decode_messages
from tdserve_client.errors import TdserveError

_form = itemgetter(1)


class Transitions:
    def __init__(self, directory: Directory, options: Options, metrics: Metrics) -> None:
        self._directory, self._options, self._metrics = directory, options, metrics
        self._decode = partial(decode_messages, options.max_listed_values)

    async def post(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        upload = http.Upload(scope, receive, self._options, self._directory.budget, name)
        answer: Answer
        try:
            session = self._directory[name]
            async with upload as body:
                (answer,) = await session.learn_in_company(
                    ((body, upload.binary),), self._decode, None, connection_of(scope).is_connected
                )
        except TdserveError as refusal:
            answer = refusal
        self._metrics.count((answer,))
        await http.respond(send, answer.status if isinstance(answer, TdserveError) else 200, answer, upload.binary)

    async def stream(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        session = self._directory[name]
        await receive()
        await session.check_exists()
        session_id, protocol = session.id, BEARER if BEARER in scope["subprotocols"] else None
        await send({"type": "websocket.accept", "subprotocol": protocol})
        socket = FrameSocket(
            scope["extensions"].pop(HANDSHAKE)["protocol"], self._options, self._directory.budget, name
        )
        session.watchers.add(socket.wake)
        self._metrics.sockets += 1
        try:
            await self._converse(session, session_id, socket)
        finally:
            self._metrics.sockets -= 1
            session.watchers.discard(socket.wake)
            await socket.close()

    async def _converse(self, session: Session, session_id: int | None, socket: FrameSocket) -> None:
        while socket.is_open:
            if session.id != session_id:
                return socket.end(DELETED, "the session was deleted")
            await socket.arrival()
            if socket.is_ready:
                bodies = socket.messages[:WAITING_MESSAGES]
                learn = session.learn_in_company if session.is_busy else session.learn
                answers = await learn(bodies, self._decode, session_id)
                self._metrics.count(answers)
                done = 0
                for binary, same_form in groupby(bodies[: len(answers)], _form):
                    start, done = done, done + len(list(same_form))
                    socket.reply(list(map(ENCODERS[binary], answers[start:done])), binary)
                del bodies, answers
