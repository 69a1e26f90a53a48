"""Messages from several senders that wait for a session, to be learned as one group and stored by one commit."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from msgspec import Struct

from tdserve.sessions.calls import IsWaiting, abandoned
from tdserve.sessions.messages import Answer, Body, Decoder

GROUP_BYTES = 2**20  # of messages, past which the rest wait for the next group
Learn = Callable[[Sequence[Body], Decoder, int | None, IsWaiting], Awaitable[Sequence[Answer]]]


class _Delivery(Struct):
    """One sender's messages."""

    bodies: Sequence[Body]
    meant_for: int | None
    is_wanted: IsWaiting | None
    answered: asyncio.Future[Sequence[Answer]]


class Inbox:
    """It lasts until it is empty, and then calls `on_empty`."""

    def __init__(self, learn: Learn, decode: Decoder, on_empty: Callable[[], None]) -> None:
        self._waiting: deque[_Delivery] = deque()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._empty(learn, decode, on_empty))

    def add(
        self, bodies: Sequence[Body], meant_for: int | None, is_wanted: IsWaiting | None
    ) -> asyncio.Future[Sequence[Answer]]:
        """Gives the answers to at least the first of them."""
        answered = self._loop.create_future()
        self._waiting.append(_Delivery(bodies, meant_for, is_wanted, answered))
        return answered

    async def _empty(self, learn: Learn, decode: Decoder, on_empty: Callable[[], None]) -> None:
        while self._waiting:
            if group := self._next_group():
                bodies = [body for delivery in group for body in delivery.bodies]
                self._hand_out(group, await learn(bodies, decode, group[0].meant_for, partial(_are_wanted, group)))
                del bodies, group
            if self._waiting:
                await asyncio.sleep(0)
        on_empty()

    def _next_group(self) -> list[_Delivery]:
        waiting, group = self._waiting, []
        size, meant_for = 0, waiting[0].meant_for
        while waiting and size < GROUP_BYTES and waiting[0].meant_for == meant_for:
            delivery = waiting.popleft()
            if delivery.is_wanted and not delivery.is_wanted():
                _answer(delivery, [abandoned()] * len(delivery.bodies))
                continue
            group.append(delivery)
            for body, _ in delivery.bodies:
                size += len(body)
        return group

    def _hand_out(self, group: list[_Delivery], answers: Sequence[Answer]) -> None:
        """Senders that the group did not reach keep their places."""
        start = 0
        for position, delivery in enumerate(group):
            if start >= len(answers):
                return self._waiting.extendleft(reversed(group[position:]))
            _answer(delivery, answers[start : start + len(delivery.bodies)])
            start += len(delivery.bodies)


def _are_wanted(group: list[_Delivery]) -> bool:
    return all(delivery.is_wanted() for delivery in group if delivery.is_wanted)


def _answer(delivery: _Delivery, answers: Sequence[Answer]) -> None:
    if not delivery.answered.cancelled():
        delivery.answered.set_result(answers)
