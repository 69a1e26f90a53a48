"""uvicorn's protocols, changed so that a message costs as few system calls and trips round the event loop as can be."""

from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from tdserve.api.bodies import ENCODERS, MEDIA_TYPES
from tdserve.api.connection import HttpConnection

CYCLE = "tdserve.cycle"  # the ASGI extension that `reply_at_once` needs. Middleware that adds headers must remove it
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n%b"


class QuickReplies(HttpConnection):
    """Lets a handler send a plain 200 in one write, where ASGI would take two and check each header."""

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.scope["extensions"][CYCLE] = cycle  # type: ignore[assignment]
        super()._start_asgi_task(cycle, app)


def reply_at_once(scope: Scope, answer: Any, binary: bool) -> bool:
    """Say whether it was sent. Anything but a healthy connection that stays open is left to ASGI."""
    cycle: RequestResponseCycle | None = scope["extensions"].pop(CYCLE, None)
    if cycle is None or cycle.disconnected or cycle.flow.write_paused or not cycle.keep_alive:
        return False
    body = ENCODERS[binary](answer)
    cycle.transport.write(_OK % (MEDIA_TYPES[binary], len(body), body))
    cycle.response_started = cycle.response_complete = True
    cycle.on_response()
    return True
