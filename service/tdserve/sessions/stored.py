"""A model together with its place in the store: what to write after each change, and when to start afresh."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter, thread_time

from tdserve.learning.model.model import AnyModel, Learned
from tdserve.learning.values.lone_steps import LoneSteps
from tdserve.sessions import messages
from tdserve.sessions.budget import Stage
from tdserve.sessions.description import Describer
from tdserve.sessions.messages import Lesson
from tdserve.sessions.node import Node
from tdserve.sessions.pace import Pace
from tdserve.sessions.threads import on_thread
from tdserve.sessions.workers import pass_over
from tdserve.store import records
from tdserve.store.database import StoreError
from tdserve.store.receipts import Receipt
from tdserve.store.tables import UNCHANGED, Lease, Summary
from tdserve_client.batch import Batch
from tdserve_client.errors import TdserveError
from tdserve_client.results import Reply

JOURNAL_BYTES, JOURNAL_CHECKPOINTS = 2**18, 4  # a journal may grow to the larger: these bytes, or so many checkpoints
BULK_BYTES = (
    2**26
)  # in place of those bytes while long batches come, whose writing, unlike a checkpoint, holds nothing up
LONE_RECORDS, LONE_BYTES = 256, 2**21  # or so many records, up to these bytes, while a sender waits out each checkpoint
JOURNAL_SECONDS, JOURNAL_WRITES = 0.5, 10  # and until replay would take so long, and as long as so many checkpoints
RECORD_SECONDS, WRITE_SECONDS = 15e-6, 4e-9  # what replaying a record and writing a byte are taken to cost
ROW_BYTES = 32  # that the database adds to a record
AHEAD_BYTES = 2**18  # from here, writing a batch while it is learned saves more than the extra commit costs
SHORT_LOAD = 2**17  # the memory up to which a session without a journal is loaded on the event loop


class Stored:
    """After any method here fails, the model may be ahead of the store and must be dropped.

    Making one describes the model, which may take long. A reset or a change of settings makes a new one.
    """

    def __init__(self, node: Node, name: str, lease: Lease, model: AnyModel) -> None:
        self._node, self._store, self._budget, self._name = node, node.store, node.budget, name
        self.lease, self.model, self._describer = lease, model, Describer(model)
        sizes = model.settings.workspace_bytes, model.settings.state_bytes
        self.learning, self.predicting = Pace(node.budget, name, *sizes), Pace(node.budget, name, *sizes)
        self.steps = model.steps  # as of the last commit
        self.summary = self._describer.whole_now()  # as of a recent one
        self._lags = False  # whether the summary is not all of the last commit
        self.is_published = True  # whether other nodes' listings show all of it
        self._uncommitted: list[records.LearnedBatch] = []
        self._ahead = 0  # of those, the first so many have been written ahead
        self._position: int | None = None  # where they end in the store
        self._unwritten_bytes = 0  # of the rest
        self._state_bytes = model.state_bytes
        self._journal_bytes, self._replay_seconds, self._is_checkpoint_due = 0, 0.0, False
        self._lone_steps = LoneSteps(model) if LoneSteps.suits(model) else None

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

    async def learn(self, batch: Batch, stream: str, digests: list[int], each: bool, group_bytes: int) -> Learned:
        """What is learned is stored only by `commit`, together with messages of about `group_bytes` in all."""
        size, pace, learn = batch.nbytes, self.learning, self.model.learn
        one = records.LearnedBatch(stream, digests, batch)
        if (
            AHEAD_BYTES <= size <= self._state_bytes // 2
            and group_bytes <= self._state_bytes
            and self._store.durable
            and self._ahead == len(self._uncommitted)
        ):
            learning = asyncio.ensure_future(pace.run(size, learn, batch, stream, digests, each))
            learned, size = await self._learn_while_writing(learning, one), 0
        elif pace.is_quick(size):
            learned = pace.time(size, learn, batch, stream, digests, each)
        else:
            learned = await pace.run(size, learn, batch, stream, digests, each)
        self._uncommitted.append(one)
        self._unwritten_bytes += size
        return learned

    async def _learn_while_writing(self, learning: Awaitable[Learned], one: records.LearnedBatch) -> Learned:
        """A long batch takes about as long to write as to learn. If it is refused, what was written is discarded."""
        position, self._position, self._ahead = self._position, None, 0
        self._unwritten_bytes = sum(earlier.batch.nbytes for earlier in self._uncommitted)
        await asyncio.sleep(0)  # for learning to reach its thread
        try:
            record = records.batches([one])
            position = await self._store.write_ahead(self.lease, record, position)
        finally:
            learned = await learning
        self._position, self._ahead, self._unwritten_bytes = position, len(self._uncommitted) + 1, 0
        self._journal_bytes += len(record) + ROW_BYTES
        return learned

    async def commit(self, on_stored: Callable[[], None]) -> None:
        """Store what has been learned: the batches, or the state that they led to if that is shorter.

        `on_stored` is called as soon as that is done, since a sender may be waiting. Upkeep comes after.
        """
        store, model = self._store, self.model
        if not self._uncommitted:
            await store.verify(self.lease)  # a duplicate or a refusal is only right if this copy is
            return on_stored()
        unwritten, position = self._uncommitted[self._ahead :], self._position
        if self._unwritten_bytes > self._state_bytes:
            self._state_bytes = model.state_bytes  # which may have grown
        keeps_batches, summary, record = self._unwritten_bytes <= self._state_bytes, self.summary, b""
        if store.shared:
            summary = self._describer.glance(summary)
        if store.durable:
            record = records.batches(unwritten) if keeps_batches else records.outcome(model, unwritten)
            await store.append(
                self.lease, record, self._for_other_nodes(summary) if store.shared else UNCHANGED, position
            )
        on_stored()

        self.summary = summary
        self._uncommitted, self._unwritten_bytes, self._ahead, self._position = [], 0, 0, None
        self._count_commit(len(record), len(unwritten), keeps_batches, BULK_BYTES if position else JOURNAL_BYTES)
        del record, unwritten
        if self._is_checkpoint_due:
            await self.checkpoint()

    def can_commit_now(self, size: int) -> bool:
        """Whether so many bytes of input can be learned and stored with nothing to wait for."""
        return (
            not self._is_checkpoint_due
            and self.learning.is_quick(size)
            and self._store.can_append_now(self.lease, 2 * size)
        )

    def commit_now(self, lesson: Lesson, size: int, on_stored: Callable[[Reply], None]) -> None:
        """As `learn` and `commit`, for one message, if `can_commit_now`. A checkpoint is left to the next `commit`."""
        model, lone, batch, stream, digests = self.model, self._lone_steps, lesson.batch, lesson.stream, lesson.digests
        steps, record = model.steps, b""
        reply = self.learning.time(size, lone.learn, batch, stream) if lone and not lesson.each else None
        if reply is None:
            learned = self.learning.time(size, model.learn, batch, stream, digests, lesson.each)
            lone, (reply,) = None, messages.replies(model, lesson, learned, steps)
        try:
            if self._store.durable:
                record = records.batches([records.LearnedBatch(stream, digests, batch)])
                self._store.append_now(self.lease, record)
            on_stored(reply)
        finally:
            if lone:
                lone.settle(batch, stream, digests)
        self._count_commit(len(record), 1, True, min(max(JOURNAL_BYTES, LONE_RECORDS * len(record)), LONE_BYTES))

    def _count_commit(self, record_bytes: int, batches: int, keeps_batches: bool, least_bytes: int) -> None:
        model = self.model
        if perf_counter() > self._describer.glance_due:
            self.summary = self._describer.glance(self.summary)
        self._node.transitions += model.steps - self.steps
        self.steps, self._lags = model.steps, True
        seconds, self.learning.seconds = self.learning.seconds, 0.0
        if record_bytes:
            self._journal_bytes += record_bytes + ROW_BYTES
            self._replay_seconds += RECORD_SECONDS * batches + keeps_batches * seconds
            size = self._state_bytes + model.streams.nbytes
            self._is_checkpoint_due = (
                self._journal_bytes > max(least_bytes, JOURNAL_CHECKPOINTS * size)
                or self._replay_seconds > JOURNAL_SECONDS + JOURNAL_WRITES * WRITE_SECONDS * size
            )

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
        self.summary, self._lags, self._is_checkpoint_due = summary, not is_whole, False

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
        self.is_published = self._describer.is_cheap
        return summary if self.is_published else Summary(summary.progress)
