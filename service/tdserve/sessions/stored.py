"""A model together with its place in the store: what to write after each change, and when to start afresh."""

from collections.abc import Sequence
from time import perf_counter, thread_time

from tdserve.learning.model.model import AnyModel
from tdserve.sessions.budget import Stage
from tdserve.sessions.description import Describer
from tdserve.sessions.node import Node
from tdserve.sessions.pace import Pace
from tdserve.sessions.threads import on_thread
from tdserve.sessions.workers import pass_over
from tdserve.store import records
from tdserve.store.database import StoreError
from tdserve.store.receipts import Receipt
from tdserve.store.tables import UNCHANGED, Lease, Summary
from tdserve_client.errors import TdserveError

JOURNAL_BYTES, JOURNAL_CHECKPOINTS = 2**18, 4  # a journal may grow to the larger: these bytes, or so many checkpoints
JOURNAL_SECONDS, JOURNAL_WRITES = 0.5, 10  # and until replay would take so long, and as long as so many checkpoints
RECORD_SECONDS, WRITE_SECONDS = 15e-6, 4e-9  # what replaying a record and writing a byte are taken to cost
ROW_BYTES = 32  # that the database adds to a record
SHORT_LOAD = 2**17  # the memory up to which a session without a journal is loaded on the event loop


class Stored:
    """After any method here fails, the model may be ahead of the store and must be dropped.

    Making one describes the model, which may take long. A reset or a change of settings makes a new one.
    """

    def __init__(self, node: Node, name: str, lease: Lease, model: AnyModel) -> None:
        self._store, self._budget, self._name = node.store, node.budget, name
        self.lease, self.model, self._describer = lease, model, Describer(model)
        sizes = model.settings.workspace_bytes, model.settings.state_bytes
        self.learning, self.predicting = Pace(node.budget, name, *sizes), Pace(node.budget, name, *sizes)
        self.steps = model.steps  # as of the last commit
        self.summary = self._describer.whole_now()  # as of a recent one
        self._lags = False  # whether the summary is not all of the last commit
        self.is_published = True  # whether other nodes' listings show all of it
        self._state_bytes = model.state_bytes
        self._journal_bytes, self._replay_seconds = 0, 0.0

    @classmethod
    async def load(cls, node: Node, name: str, lease: Lease) -> "Stored":
        def replay(stored: list[bytearray]) -> Stored:
            started = thread_time()
            self = cls(node, name, lease, records.replay(stored))
            if len(stored) > 1:
                self._journal_bytes, self._replay_seconds = sum(map(len, stored[1:])), thread_time() - started
            return self

        async with node.budget.claim(Stage.WORK, name, 2 * lease.memory):  # for its records, and solves in replay
            stored = await node.store.read(lease)
            try:
                is_short = len(stored) == 1 and lease.memory < SHORT_LOAD
                return replay(stored) if is_short else await on_thread(replay, stored)
            except (ValueError, TdserveError) as error:
                detail = f"the stored session cannot be replayed ({error}); delete it, or import over it"
                raise StoreError(detail) from None

    @property
    def has_journal(self) -> bool:
        return self._journal_bytes > 0

    async def append(self, learned: Sequence[records.LearnedBatch]) -> None:
        """Store what was just learned: the batches, or the state that they led to if that is shorter."""
        store, model, describer = self._store, self.model, self._describer
        summary = self.summary
        if store.shared or perf_counter() > describer.glance_due:
            summary = describer.glance(summary)
        if store.durable:
            batch_bytes = 0
            for one in learned:
                batch_bytes += one.batch.nbytes
            if batch_bytes > self._state_bytes:
                self._state_bytes = model.state_bytes  # which may have grown
            keeps_batches = batch_bytes <= self._state_bytes
            self._lags = True
            self._replay_seconds += RECORD_SECONDS * len(learned) + keeps_batches * self.learning.seconds
            self.learning.seconds = 0.0
            if self._is_checkpoint_due():
                return await self.checkpoint()
            record = records.batches(learned) if keeps_batches else records.outcome(model, learned)
            self._journal_bytes += len(record) + ROW_BYTES
            await store.append(self.lease, record, self._for_other_nodes(summary) if store.shared else UNCHANGED)
            self.is_published = describer.is_cheap or not store.shared
        self.steps, self.summary, self._lags = model.steps, summary, True

    async def checkpoint(self, receipt: Receipt | None = None) -> None:
        store, model, describer = self._store, self.model, self._describer
        self._state_bytes, is_whole = model.state_bytes, True
        if not self._lags:
            summary = self.summary
        elif is_whole := describer.is_due:
            summary = await describer.whole()
        else:
            summary = describer.glance(self.summary)
        size = self._state_bytes + model.streams.nbytes + model.settings.settings_bytes
        async with self._budget.claim(Stage.WORK, self._name, size):
            record = await pass_over(size, records.checkpoint, model) if store.durable else b""
            await store.checkpoint(self.lease, record, model.nbytes, summary, receipt)
        self._journal_bytes, self._replay_seconds, self.is_published = 0, 0.0, is_whole or not store.shared
        self.steps, self.summary, self._lags = model.steps, summary, not is_whole

    async def update_summary(self, insist: bool) -> None:
        """Unless it is insisted on, one that takes long is made only now and then."""
        if self._lags and (insist or self._describer.is_due):
            self.summary, self._lags = await self._describer.whole(), False

    async def publish(self) -> None:
        await self.update_summary(insist=False)
        if not self._lags:
            await self._store.publish(self.lease, self.summary)
            self.is_published = True

    def _for_other_nodes(self, summary: Summary) -> Summary:
        return summary if self._describer.is_cheap else Summary(summary.progress)

    def _is_checkpoint_due(self) -> bool:
        size = self._state_bytes + self.model.streams.nbytes
        return (
            self._journal_bytes > max(JOURNAL_BYTES, JOURNAL_CHECKPOINTS * size)
            or self._replay_seconds > JOURNAL_SECONDS + JOURNAL_WRITES * WRITE_SECONDS * size
        )
