"""All sessions by name. A stored session is loaded when it is first used."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from tdserve.sessions.budget import Budget
from tdserve.sessions.limits import Limits
from tdserve.sessions.session import Session, as_refusal
from tdserve.sessions.workers import HOLD_SECONDS
from tdserve.store.database import StoreError
from tdserve.store.store import Store
from tdserve_client.errors import InvalidInput, TdserveError

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"
SWEEP_SECONDS = 2.0
CLOSING_SECONDS = 3.0  # for checkpoints at shutdown, which only shorten the next start


class Directory:
    def __init__(self, store: Store, limits: Limits) -> None:
        self.store, self.limits = store, limits
        self.budget = Budget(limits.budget_bytes)
        self.held: dict[str, Session] = {}  # those that are in memory
        self.transitions = 0  # learned since the server started
        self._in_use: WeakValueDictionary[str, Session] = WeakValueDictionary()

    def __getitem__(self, name: str) -> Session:
        session = self.held.get(name) or self._in_use.get(name)
        if session is None:
            if not re.fullmatch(NAME_PATTERN, name):
                detail = (
                    "a session's name is 1 to 128 letters, digits, '.', '_' or '-', starting with a letter or digit"
                )
                raise InvalidInput("bad_name", detail, "name")
            session = self._in_use[name] = Session(name, self)
        return session

    async def open(self) -> None:
        if not self.store.shared:
            await self.store.clear_unborn()
            for name, lease in (await self.store.census()).items():
                self.limits.settle(name, lease.memory)
        self._chore = asyncio.create_task(self._sweep() if self.store.shared else self.store.keep_synced())

    async def close(self) -> None:
        self._chore.cancel()
        with suppress(TimeoutError, TdserveError):
            async with asyncio.timeout(CLOSING_SECONDS):
                for session in list(self.held.values()):
                    await asyncio.sleep(0)
                    if not session.is_busy:
                        await session.checkpoint()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.store.close(), 2)

    async def page(self, after: str, limit: int) -> dict[str, Any]:
        """Sessions in name order, as last stored. It waits for no busy session and takes none from another node."""
        try:
            rows = await self.store.page(after, limit + 1)
        except StoreError as failure:
            raise as_refusal(failure) from None
        described, resumed = [], time.perf_counter()
        for name, config, progress in rows[:limit]:
            description = None if self.store.shared else await self._describe(self[name])
            if description is None:
                stored = msgspec.msgpack.decode(progress)
                description = {"name": name, "config": msgspec.Raw(config), **stored}
            described.append(description)
            if time.perf_counter() > resumed + HOLD_SECONDS:
                await asyncio.sleep(0)
                resumed = time.perf_counter()
        return {"sessions": described, "next": rows[limit - 1][0] if len(rows) > limit else None}

    async def _describe(self, session: Session) -> dict[str, Any] | None:
        if session.stored and session.is_busy:
            return {"name": session.name, **session.stored.describe()}
        with suppress(TdserveError):  # one that cannot be loaded must not hide the others
            return await session.describe()
        return None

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
