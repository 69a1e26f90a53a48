"""The two routes that learn. They are plain ASGI: FastAPI's machinery would cost more than all else that they do."""

from functools import partial

from starlette.types import Receive, Scope, Send

from tdserve.api import bodies as http
from tdserve.api.access import BEARER
from tdserve.api.metrics import Metrics
from tdserve.api.options import Options
from tdserve.api.protocols import FRAMES, FrameSocket, reply_at_once
from tdserve.sessions.commit_group import Answer, Body
from tdserve.sessions.directory import Directory
from tdserve.sessions.session import Session
from tdserve.wire.decoding import decode_message
from tdserve_client.errors import TdserveError

DELETED, TOO_LARGE = 4404, 1009  # close codes


class Transitions:
    def __init__(self, directory: Directory, options: Options, metrics: Metrics) -> None:
        self._directory, self._options, self._metrics = directory, options, metrics
        self._decode = partial(decode_message, options.max_listed_values)

    async def post(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        upload = http.Upload(scope, receive, self._options, self._directory.budget, name)
        answer: Answer
        try:
            session = self._directory[name]
            async with upload as body:
                (answer,) = await session.learn_in_company(((body, upload.binary),), self._decode)
        except TdserveError as refusal:
            answer = refusal
        self._metrics.count((answer,))
        if isinstance(answer, TdserveError):
            await http.respond(send, answer.status, answer, upload.binary)
        elif not reply_at_once(scope, answer, upload.binary):
            await http.respond(send, 200, answer, upload.binary)

    async def stream(self, name: str, scope: Scope, receive: Receive, send: Send) -> None:
        session = self._directory[name]
        await receive()
        if not (session.stored and session.is_busy):  # else it plainly exists, and its work may take long
            await session.describe()  # which refuses the handshake unless it does
        socket, session_id = scope["extensions"][FRAMES]["socket"], session.id
        await send({"type": "websocket.accept", "subprotocol": BEARER if BEARER in scope["subprotocols"] else None})
        session.watchers.add(socket.wake)
        self._metrics.sockets += 1
        try:
            await self._converse(session, session_id, socket)
        finally:
            self._metrics.sockets -= 1
            session.watchers.discard(socket.wake)

    async def _converse(self, session: Session, session_id: int | None, socket: FrameSocket) -> None:
        always_fits = min(self._options.max_message, self._options.max_json_message)
        while socket.is_open:
            if session.id != session_id:
                return socket.close(DELETED, "the session was deleted")
            await socket.arrival()
            bodies, size = socket.take()
            refusal = self._cut_at_oversized(bodies) if size > always_fits else None
            if bodies:
                learn = session.learn_in_company if session.is_busy else session.learn
                answers = await learn(bodies, self._decode, session_id)
                socket.reply(answers, bodies)
                self._metrics.count(answers)
                bodies.clear()
            if refusal:
                socket.close(TOO_LARGE, refusal.detail)

    def _cut_at_oversized(self, bodies: list[Body]) -> TdserveError | None:
        for position, (body, binary) in enumerate(bodies):
            if len(body) > self._options.message_limit(binary):
                del bodies[position:]
                return http.too_large(self._options, binary)
        return None
