"""All sessions by name. A stored session is loaded when it is first used."""

import asyncio
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from tdserve.sessions.description import to_description
from tdserve.sessions.holder import as_refusal
from tdserve.sessions.limits import Limits
from tdserve.sessions.node import Node
from tdserve.sessions.session import Session
from tdserve.sessions.workers import HOLD_SECONDS
from tdserve.store.database import StoreError
from tdserve.store.store import Store
from tdserve.store.tables import Summary
from tdserve_client.errors import InvalidInput, TdserveError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
SWEEP_SECONDS = 2.0
PRUNING_SECONDS = 600
CLOSING_SECONDS = 3.0  # for checkpoints at shutdown, which only shorten the next start


class Directory:
    def __init__(self, store: Store, limits: Limits) -> None:
        self.node = Node(store, limits)
        self.store, self.limits, self.budget = store, limits, self.node.budget
        self.held: dict[str, Session] = {}  # those that are in memory
        self._in_use: WeakValueDictionary[str, Session] = WeakValueDictionary()

    def __getitem__(self, name: str) -> Session:
        session = self.held.get(name) or self._in_use.get(name)
        if session is None:
            if not re.fullmatch(NAME_PATTERN, name):
                detail = (
                    "a session's name is 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit"
                )
                raise InvalidInput("bad_name", detail, "name")
            session = self._in_use[name] = Session(name, self.node, self.held)
        return session

    async def open(self) -> None:
        if not self.store.shared:
            await self.store.clear_unborn()
            for name, lease in (await self.store.census()).items():
                self.limits.settle(name, lease.memory)
        chores = self._prune(), self._sweep() if self.store.shared else self.store.keep_synced()
        self._chores = list(map(asyncio.create_task, chores))

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        with suppress(TimeoutError, TdserveError):
            async with asyncio.timeout(CLOSING_SECONDS):
                for session in list(self.held.values()):
                    await asyncio.sleep(0)
                    if not session.is_busy:
                        await session.checkpoint()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.store.close(), 2)

    async def page_bytes(self, after: str, limit: int, brief: bool) -> int:
        """About how long that page is."""
        with _refusing():
            return await self.store.page_bytes(after, limit, brief)

    async def page(self, after: str, limit: int, brief: bool) -> dict[str, Any]:
        """Sessions in name order, as last stored. It waits for no busy session and takes none from another node."""
        with _refusing():
            rows = await self.store.page(after, limit + 1, brief)
        described, resumed = [], time.perf_counter()
        for name, summary in rows[:limit]:
            described.append(await self._describe(name, summary, brief))
            if time.perf_counter() > resumed + HOLD_SECONDS:
                await asyncio.sleep(0)
                resumed = time.perf_counter()
        return {"sessions": described, "next": rows[limit - 1][0] if len(rows) > limit else None}

    async def _describe(self, name: str, in_store: Summary, brief: bool) -> dict[str, Any]:
        """A file has a summary only of each checkpoint, so a session's own is the later."""
        if not self.store.shared:
            session = self[name]
            if session.is_busy:
                stored = await session.once_loaded()
            else:
                with suppress(TdserveError):  # one that cannot be loaded must not hide the others
                    await session.describe(insist=False)
                stored = session.stored
            if stored:
                return to_description(name, stored.summary, brief, stored.steps)
        return to_description(name, in_store, brief)

    async def _prune(self) -> None:
        while True:
            with suppress(StoreError):
                await self.store.prune_receipts()
            await asyncio.sleep(PRUNING_SECONDS)

    async def _sweep(self) -> None:
        """Free the memory, and close the sockets, of sessions that other nodes have taken or deleted."""
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            with suppress(StoreError, TdserveError):
                leases = await self.store.census() if self._in_use else {}
                for session in [session for session in self._in_use.values() if session.id is not None]:
                    lease, stored = leases.get(session.name), session.stored
                    moved = not lease or lease.id != session.id or (stored and stored.lease.epoch != lease.epoch)
                    if moved and not session.is_busy:
                        await session.recheck()
                    elif stored and not (stored.is_published or session.is_busy):
                        await session.publish()


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except StoreError as failure:
        raise as_refusal(failure) from None
