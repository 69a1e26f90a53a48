"""A model together with its place in the store: what to write after each change, and when to start afresh."""

import time
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel
from tdserve.sessions.workers import compute, on_thread
from tdserve.store import records
from tdserve.store.database import StoreError
from tdserve.store.store import Store
from tdserve.store.tables import Lease
from tdserve_client.errors import TdserveError

JOURNAL_BYTES, JOURNAL_CHECKPOINTS = 2**18, 4  # a journal may grow to the larger: these bytes, or so many checkpoints
JOURNAL_SECONDS = 0.5  # and until replay would take this much longer than writing a checkpoint
RECORD_SECONDS, WRITE_SECONDS = 15e-6, 3e-9  # what replaying a record and writing a byte are taken to cost
ROW_BYTES = 32  # that the database adds to a record
QUICK_COUNT = 4096  # up to so many features, counting the non-zero weights costs less than a shared commit


Progress = dict[str, Any]  # a session as of its last commit. Listings read this, and so never wait for a busy session


class Stored:
    """After any method here fails, the model may be ahead of the store and must be dropped."""

    def __init__(self, store: Store, lease: Lease, model: AnyModel) -> None:
        self._store, self.lease, self.model = store, lease, model
        self._journal_bytes, self._replay_seconds = 0, 0.0
        self._nonzero, self._counted_steps, self._counted_at = 0, -1, 0.0
        self.progress, self.config = self._current_progress(), model.settings.config

    @classmethod
    async def load(cls, store: Store, lease: Lease) -> Self:
        stored = await store.read(lease)
        started = time.perf_counter()
        is_short = len(stored) <= 8 and lease.memory < 2**17
        try:
            self = cls(store, lease, records.replay(stored) if is_short else await on_thread(records.replay, stored))
        except (ValueError, TdserveError) as error:
            raise StoreError(f"the stored session cannot be replayed ({error}); delete it, or import over it") from None
        if len(stored) > 1:
            self._journal_bytes, self._replay_seconds = sum(map(len, stored[1:])), time.perf_counter() - started
        return self

    @property
    def has_journal(self) -> bool:
        return self._journal_bytes > 0

    def describe(self) -> dict[str, Any]:
        return {"config": self.config, **self.progress}

    async def append(self, lessons: Sequence[records.LearnedBatch], seconds: float) -> None:
        """Store what was just learned, which took so long."""
        store, model = self._store, self.model
        if store.durable:
            state_bytes, batch_bytes = model.state_bytes, 0
            for lesson in lessons:
                batch_bytes += lesson.batch.nbytes
            self._replay_seconds += RECORD_SECONDS * len(lessons) + (seconds if batch_bytes <= state_bytes else 0)
            checkpoint_bytes = state_bytes + model.streams.nbytes
            if (
                self._journal_bytes > max(JOURNAL_BYTES, JOURNAL_CHECKPOINTS * checkpoint_bytes)
                or self._replay_seconds > JOURNAL_SECONDS + WRITE_SECONDS * checkpoint_bytes
            ):
                return await self.checkpoint()
            record = records.batches(lessons) if batch_bytes <= state_bytes else records.outcome(model, lessons)
            self._journal_bytes += len(record) + ROW_BYTES
            await store.append(self.lease, record, await self._for_listings() if store.shared else None)
        self.progress = self._current_progress()

    async def checkpoint(self) -> None:
        store, model = self._store, self.model
        record = await compute(4 * model.nbytes, records.checkpoint, model) if store.durable else b""
        self._counted_steps, self._counted_at = -1, 0.0
        config = msgspec.json.encode(model.settings.config)
        await store.checkpoint(self.lease, record, model.nbytes, config, await self._for_listings())
        self._journal_bytes, self._replay_seconds = 0, 0.0
        self.progress, self.config = self._current_progress(), model.settings.config

    async def count_nonzero(self) -> None:
        """Bring `progress.nonzero` up to date. That costs O(k), so it is not done for each message."""
        await self._count()
        self.progress = self._current_progress()

    async def _count(self) -> None:
        model = self.model
        if self._counted_steps != model.steps:
            self._nonzero = await compute(100 * model.settings.features, model.nonzero)
            self._counted_steps, self._counted_at = model.steps, time.monotonic()

    async def _for_listings(self) -> bytes:
        if self.model.settings.features <= QUICK_COUNT or time.monotonic() > self._counted_at + 1:
            await self._count()
        return msgspec.msgpack.encode(self._current_progress())

    def _current_progress(self) -> Progress:
        return queries.progress(self.model, self._nonzero)
