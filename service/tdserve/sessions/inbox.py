"""Messages from several senders that wait for a session, to be learned in one sitting and stored by one commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from tdserve.sessions.commit_group import Answer, Body, Decoder

SITTING_BYTES = 2**20  # of messages, past which the rest wait for the next sitting
Learn = Callable[[Sequence[Body], Decoder, int | None], Awaitable[Sequence[Answer]]]


class _Parcel(NamedTuple):
    bodies: Sequence[Body]
    meant_for: int | None
    answered: asyncio.Future[Sequence[Answer]]


class Inbox:
    """It lasts until it is empty, and then calls `on_empty`."""

    def __init__(self, learn: Learn, decode: Decoder, on_empty: Callable[[], None]) -> None:
        self._parcels: deque[_Parcel] = deque()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._empty(learn, decode, on_empty))

    def add(self, bodies: Sequence[Body], meant_for: int | None) -> Awaitable[Sequence[Answer]]:
        answered = self._loop.create_future()
        self._parcels.append(_Parcel(bodies, meant_for, answered))
        return answered

    async def _empty(self, learn: Learn, decode: Decoder, on_empty: Callable[[], None]) -> None:
        waiting = self._parcels
        while waiting:
            parcels: list[_Parcel] = []
            size, meant_for = 0, waiting[0].meant_for
            while waiting and size < SITTING_BYTES and waiting[0].meant_for == meant_for:
                parcels.append(waiting.popleft())
                for body, _ in parcels[-1].bodies:
                    size += len(body)
            answers = await learn([body for parcel in parcels for body in parcel.bodies], decode, meant_for)
            start = 0
            for parcel in parcels:
                if not parcel.answered.cancelled():
                    parcel.answered.set_result(answers[start : start + len(parcel.bodies)])
                start += len(parcel.bodies)
            if waiting:
                await asyncio.sleep(0)
        on_empty()
