"""The store as the event loop sees it: calls that wait without blocking, and commits that are shared."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tdserve.store import receipts, tables
from tdserve.store.database import Database, StoreError, UnusableStoreError
from tdserve.store.receipts import Receipt
from tdserve.store.sqlite import Sqlite
from tdserve.store.tables import DONE, WITHIN_COMMIT, WITHIN_RECORD, Lease, StaleError, Summary, Write

T = TypeVar("T")
log = logging.getLogger("tdserve")

PIECE_BYTES = 2**20  # a longer record takes several transactions, so that other sessions' commits fit between
SHARED_PIECES = 4  # long writes that one transaction takes, beside all the short ones
QUICK_BYTES = 2**19  # up to here, a quick database is used right on the event loop
KEPT_MEMORY = 2**21  # a larger session's old generation is deleted, and does not wait to be overwritten
SYNC_SECONDS = 0.5
SHARED_PATIENCE = 8.0  # seconds to wait for a database that neither answers nor fails


def open_store(location: str, sync_always: bool) -> "Store":
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from tdserve.store.postgres import Postgres
        except ImportError:
            raise UnusableStoreError('PostgreSQL needs an extra: in the checkout, pip install ".[postgres]"') from None
        return Store(Postgres(location))
    if "://" in location or not location:
        raise UnusableStoreError("--store must be a file, a postgresql:// URL, or memory")
    return Store(Sqlite(None if location in ("memory", ":memory:") else Path(location).expanduser(), sync_always))


class Store:
    """A failure raises StoreError; a lease that another node has overtaken, StaleError."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._errors: tuple[type[Exception], ...] = (*database.errors, TimeoutError)
        self.shared, self.durable = database.shared, database.durable
        self._thread = ThreadPoolExecutor(1, "store")
        self._on_thread = 0
        self._waiting: list[tuple[Write, asyncio.Future[None]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._unsynced = False
        self._complained = -float("inf")

    async def take(self, name: str) -> Lease | None:
        return await self._call(0, tables.take, name)

    async def look(self, name: str) -> Lease | None:
        return await self._call(0, tables.look, name)

    async def reserve(self, name: str) -> Lease:
        return await self._call(0, tables.reserve, name)

    async def read(self, lease: Lease) -> list[bytearray]:
        """The session's whole records, the checkpoint first. The lease moves to where the next one goes."""
        records, record, whole, position, is_damaged = [], bytearray(), 0, 0, False
        while not is_damaged and (pieces := await self._call(lease.memory, tables.read_pieces, lease, position)):
            is_damaged = None in pieces
            for more, data in filter(None, pieces):
                record += data
                position += 1
                if more != WITHIN_RECORD:
                    records.append(record)
                    record = bytearray()
                if more == DONE:
                    whole, lease.position = len(records), position
        await self.verify(lease)  # another node's checkpoint may have replaced the pieces meanwhile
        if is_damaged or not whole:
            raise StoreError("the stored session is damaged; delete it, or import a snapshot over it")
        return records[:whole]

    async def verify(self, lease: Lease) -> None:
        if self.shared:
            await self._call(0, tables.verify, lease)

    async def page(self, after: str, limit: int, brief: bool) -> list[tuple[str, Summary]]:
        return await self._call(100 * limit, tables.page, after, limit, brief)

    async def page_bytes(self, after: str, limit: int, brief: bool) -> int:
        return await self._call(100 * limit, tables.page_bytes, after, limit, brief)

    async def find_receipt(self, name: str, sender: str) -> Receipt | None:
        return await self._call(0, receipts.find, name, sender)

    async def put_receipt(self, receipt: Receipt) -> None:
        """For a call that changed nothing. One that did has its receipt in the same commit as its change."""
        if not await self._call(0, receipts.put_alone, receipt):
            raise StaleError

    async def prune_receipts(self) -> None:
        await self._call(QUICK_BYTES + 1, receipts.prune)

    async def clear_unborn(self) -> None:
        """Only where no other node may be in the middle of creating one."""
        with suppress(StoreError):
            await self._call(0, tables.clear_unborn)

    async def census(self) -> dict[str, Lease]:
        return await self._call(QUICK_BYTES + 1, tables.census)

    async def append(self, lease: Lease, record: bytes, summary: Summary, position: int | None = None) -> None:
        """With the `position` that `write_ahead` gave, those records count too. Without, they are discarded."""
        assert lease.generation is not None
        if self.can_append_now(lease, len(record)):
            return self.append_now(lease, record)
        last = Write(lease, [], 0, summary)
        await self._write(lease, lease.generation, position or lease.position, record, DONE, last)

    def can_append_now(self, lease: Lease, size: int) -> bool:
        return lease.tidy and self._is_quick(size)

    def append_now(self, lease: Lease, record: bytes) -> None:
        """The usual case on a file: one statement, with no lease to check and no company to wait for."""
        assert lease.generation is not None
        try:
            self._unsynced = True
            self._database.execute(*tables.put_piece(lease, lease.generation, lease.position, DONE, record))
        except self._errors as error:
            raise self._failure(error) from None
        lease.position += 1

    async def write_ahead(self, lease: Lease, record: bytes, position: int | None) -> int:
        """Write a record that does not count yet, after any others such. Give the position for the next."""
        assert lease.generation is not None
        last = Write(lease, [], QUICK_BYTES)  # which keeps it off the event loop
        return await self._write(lease, lease.generation, position or lease.position, record, WITHIN_COMMIT, last)

    async def checkpoint(
        self, lease: Lease, record: bytes, memory: int, summary: Summary, receipt: Receipt | None
    ) -> None:
        """Start a generation with this record. A small session's last one stays, to be overwritten by the next."""
        generation = (lease.generation or 0) + 1
        kept = lease.position if lease.memory <= KEPT_MEMORY else 0
        switch = [
            tables.switch_to(lease, generation, memory, summary),
            tables.clear_from(lease, generation - 1, kept),
        ]
        await self._write(lease, generation, 0, record, DONE, Write(lease, switch, lease.memory, receipt=receipt))
        lease.generation, lease.memory = generation, memory

    async def publish(self, lease: Lease, summary: Summary) -> None:
        """Bring other nodes' listings up to date."""
        await self._commit(Write(lease, [], 0, summary))

    async def delete(self, lease: Lease, receipt: Receipt | None) -> None:
        await self._commit(Write(lease, tables.delete_session(lease), lease.memory, receipt=receipt))

    async def keep_synced(self) -> None:
        """Run for as long as the server does."""
        with ThreadPoolExecutor(1, "sync") as thread:
            while True:
                await asyncio.sleep(SYNC_SECONDS)
                if self._unsynced:
                    self._unsynced = False
                    try:
                        await asyncio.wrap_future(thread.submit(self._database.sync))
                    except OSError as error:
                        log.error("cannot sync the store: %s", error)

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._database.close))

    async def _write(self, lease: Lease, generation: int, position: int, record: bytes, more: int, last: Write) -> int:
        """Write a record piece by piece, the last piece together with `last`. Give the position after it."""
        is_continued = generation == lease.generation and position > lease.position
        first = [] if lease.tidy or is_continued else self._clear_unfinished(lease)
        rest = memoryview(record)
        lease.tidy = False
        try:
            while len(rest) > PIECE_BYTES:
                piece = tables.put_piece(lease, generation, position, WITHIN_RECORD, rest[:PIECE_BYTES])
                await self._commit(Write(lease, [*first, piece], PIECE_BYTES))
                first, position, rest = [], position + 1, rest[PIECE_BYTES:]
        except StoreError:
            with suppress(StoreError, StaleError):  # give a full disk its room back
                await self._commit(Write(lease, self._clear_unfinished(lease), len(record)))
            raise
        last.statements[:0] = *first, tables.put_piece(lease, generation, position, more, rest)
        last.size += len(rest)
        await self._commit(last)
        if more == DONE:
            lease.position, lease.tidy = position + 1, True
        return position + 1

    @staticmethod
    def _clear_unfinished(lease: Lease) -> list[tables.Statement]:
        """Delete the pieces of a record or a checkpoint that a crash or a failure cut short."""
        current = lease.generation or 0
        own_tail = [tables.clear_from(lease, current, lease.position)] if lease.position else []
        return [*own_tail, tables.clear_from(lease, current + 1)]

    async def _commit(self, write: Write) -> None:
        """Writes that must wait for the store's thread share one transaction."""
        if self._is_quick(write.size):
            if await self._call(write.size, tables.commit, [write]):
                raise StaleError
            return
        done = asyncio.get_running_loop().create_future()
        self._waiting.append((write, done))
        self._committer = self._committer or asyncio.create_task(self._commit_waiting())
        await done

    async def _commit_waiting(self) -> None:
        while self._waiting:
            long = [entry for entry in self._waiting if entry[0].size > QUICK_BYTES]
            group = [entry for entry in self._waiting if entry[0].size <= QUICK_BYTES] + long[:SHARED_PIECES]
            self._waiting = long[SHARED_PIECES:]
            writes = [write for write, _ in group]
            failures: dict[int, Exception]
            try:
                stale = await self._call(sum(write.size for write in writes), tables.commit, writes)
                failures = {id(write): StaleError() for write in stale}
            except Exception as error:
                failures = dict.fromkeys(map(id, writes), error)
            for write, done in group:
                if done.cancelled():
                    continue
                if id(write) in failures:
                    done.set_exception(failures[id(write)])
                else:
                    done.set_result(None)
        self._committer = None

    def _is_quick(self, size: int) -> bool:
        return self._database.quick and size <= QUICK_BYTES and not self._on_thread

    async def _call(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        try:
            if self._is_quick(size):
                self._unsynced = True
                return function(self._database, *arguments)
            return await self._call_on_thread(size, function, arguments)
        except self._errors as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> StoreError:
        if time.monotonic() > self._complained + 10:
            self._complained = time.monotonic()
            cause = " ".join(str(error).split()) or "no answer"
            log.error("the store failed, and requests that need it get 503: %s", cause)
        return StoreError(self._database.explain(error))

    async def _call_on_thread(self, size: int, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        loop, job = asyncio.get_running_loop(), self._thread.submit(function, self._database, *arguments)
        self._on_thread += 1  # until the thread is done with it, even if this task stops waiting
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(self._leave_thread))
        async with asyncio.timeout(SHARED_PATIENCE + size / 1e7 if self.shared else None):
            return await asyncio.wrap_future(job)

    def _leave_thread(self) -> None:
        self._on_thread -= 1
        self._unsynced = True
