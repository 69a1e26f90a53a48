"""This node's hold on one name. Its work takes turns, and a turn ends only when its changes are stored.

So no read sees what is not stored. When storing fails, the copy in memory is dropped, and the next turn loads it anew.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tdserve.sessions.node import Node
from tdserve.sessions.stored import Stored
from tdserve.store.database import StoreError
from tdserve.store.tables import Lease, StaleError
from tdserve_client.errors import NotFound, TdserveError, Unavailable

T = TypeVar("T")
log = logging.getLogger("tdserve")

ATTEMPTS = 10  # at a turn, while another node keeps taking the session away


class Holder:
    """There is one for every name in use, whether or not a session of that name exists."""

    def __init__(self, name: str, node: Node, held: dict[str, Any]) -> None:
        """It is in `held` while its session is in memory."""
        self.name = name
        self.stored: Stored | None = None
        self.id: int | None = None  # of the stored session that last had this name
        self.watchers: set[Callable[[], None]] = set()  # called when it is deleted
        self._node, self._store, self.limits, self._held = node, node.store, node.limits, held
        self.is_busy = False  # whether something has the turn
        self._waiting: list[asyncio.Future[None]] = []  # for it, in order. An asyncio.Lock costs short messages more
        self._onlookers: list[asyncio.Future[Stored | None]] = []  # who wait for it to be loaded, and for no turn

    async def once_loaded(self) -> Stored | None:
        """Of a busy session: the copy in memory as soon as there is one, or None if this turn ends without."""
        if self.stored:
            return self.stored
        self._onlookers.append(asyncio.get_running_loop().create_future())
        return await self._onlookers[-1]

    def _tell_onlookers(self) -> None:
        while self._onlookers:
            if not (onlooker := self._onlookers.pop()).cancelled():
                onlooker.set_result(self.stored)

    async def recheck(self) -> None:
        """Let go of a session that another node has taken or deleted, without taking it back."""

        async def action() -> None:
            lease = await self._store.look(self.name)
            self._identify(lease)
            if lease and self.stored and lease.epoch != self.stored.lease.epoch:
                self.drop()

        await self._take_turn(action)

    async def _take_turn(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Raises only TdserveError, which an action may raise only while memory and store agree."""
        if self.is_busy:
            await self._wait_for_turn()
        self.is_busy = True
        try:
            for attempt in range(ATTEMPTS):
                try:
                    return await action(*arguments)
                except TdserveError:
                    raise
                except BaseException as failure:
                    self.drop()
                    if not isinstance(failure, StaleError):
                        raise as_refusal(failure) from None
                await asyncio.sleep(random.uniform(0, 0.005 * attempt**2))
        finally:
            if self.stored:
                self.limits.settle(self.name, self.stored.model.nbytes)
            if self._onlookers:
                self._tell_onlookers()
            self._pass_turn()
        raise Unavailable("unavailable", "another node keeps taking this session; send the request again")

    async def _wait_for_turn(self) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # it had been given the turn
                self._pass_turn()
            raise

    def _pass_turn(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.pop(0)).cancelled():
                return turn.set_result(None)
        self.is_busy = False

    async def _lease(self) -> Lease | None:
        """Hold the session, if it exists, without loading it."""
        if self.stored:
            await self._store.verify(self.stored.lease)
            return self.stored.lease
        lease = await self._store.take(self.name)
        self._identify(lease)
        return lease

    async def _loaded(self, lease: Lease | None) -> Stored:
        if lease is None:
            raise self._not_found()
        if self.stored is None:
            self.limits.claim(self.name, max(lease.memory, self.limits.share(self.name)))
            return self._keep(await Stored.load(self._node, self.name, lease))
        return self.stored

    async def _current(self) -> Stored:
        return await self._loaded(await self._lease())

    def _keep(self, stored: Stored) -> Stored:
        self._identify(stored.lease)
        self.stored, self._held[self.name] = stored, self
        self._tell_onlookers()
        return stored

    def drop(self) -> None:
        """Let go of the copy in memory. A file's sessions keep their share of memory, since they will be back."""
        if self._store.durable:
            self.stored = None
            self._held.pop(self.name, None)
        if self._store.shared:
            self.limits.settle(self.name, 0)

    def _identify(self, lease: Lease | None) -> None:
        """Note which stored session has this name now. If that is another than before, the old one has ended."""
        stored_id = lease.id if lease else None
        if self.id not in (None, stored_id):
            self.stored = None
            self._held.pop(self.name, None)
            self.limits.settle(self.name, 0)
            for watcher in list(self.watchers):
                watcher()
        self.id = stored_id

    def _not_found(self) -> TdserveError:
        return NotFound("not_found", f"there is no session named {self.name}; create it first")


def as_refusal(failure: BaseException) -> BaseException:
    if isinstance(failure, StoreError):
        return Unavailable("unavailable", f"the store cannot be used: {failure}")
    if isinstance(failure, MemoryError):
        return TdserveError("out_of_memory", "the server has run out of memory; nothing was changed")
    if isinstance(failure, Exception):
        log.error("a request failed unexpectedly", exc_info=failure)
        return TdserveError("internal", "the server failed; its log has the cause")
    return failure
