"""One name's learner. Its work takes turns, and a turn ends only when its changes are stored.

So no read sees what is not stored. When storing fails, the copy in memory is dropped, and the next turn loads it anew.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tdserve.learning import kinds
from tdserve.learning.model.model import AnyModel, reserved_bytes
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.sessions.commit_group import Answer, Body, CommitGroup, Decoder
from tdserve.sessions.inbox import Inbox
from tdserve.sessions.stored import Stored
from tdserve.sessions.workers import compute
from tdserve.store.database import StoreError
from tdserve.store.tables import Lease, StaleError
from tdserve_client.errors import Conflict, NotFound, TdserveError, Unavailable

if TYPE_CHECKING:
    from tdserve.sessions.directory import Directory

T = TypeVar("T")
log = logging.getLogger("tdserve")

ATTEMPTS = 10  # at a turn, while another node keeps taking the session away


class Session:
    """There is one for every name in use, whether or not a session of that name exists."""

    def __init__(self, name: str, directory: "Directory") -> None:
        self.name = name
        self.stored: Stored | None = None
        self.id: int | None = None  # of the stored session that last had this name
        self.watchers: set[Callable[[], None]] = set()  # called when it is deleted
        self._directory, self._store, self._limits = directory, directory.store, directory.limits
        self._turn = asyncio.Lock()
        self._inbox: Inbox | None = None

    @property
    def is_busy(self) -> bool:
        return self._turn.locked()

    async def learn(self, bodies: Sequence[Body], decode: Decoder, meant_for: int | None) -> Sequence[Answer]:
        """Answer messages, once what they taught is stored. `meant_for` is a session's id, if any other will not do."""
        try:
            return await self._take_turn(self._learn, bodies, decode, meant_for)
        except TdserveError as refusal:
            return [refusal] * len(bodies)

    def learn_in_company(
        self, bodies: Sequence[Body], decode: Decoder, meant_for: int | None = None
    ) -> Awaitable[Sequence[Answer]]:
        """As `learn`, but in one sitting with other senders' messages that arrive meanwhile."""
        if self._inbox is None:
            self._inbox = Inbox(self.learn, decode, self._close_inbox)
        return self._inbox.add(bodies, meant_for)

    async def read(self, reader: Callable[[AnyModel], T], work: Callable[[AnyModel], float]) -> T:
        async def action() -> T:
            model = (await self._current()).model
            return await compute(work(model), reader, model)

        return await self._take_turn(action)

    async def describe(self) -> dict[str, Any]:
        async def action() -> dict[str, Any]:
            return await self._description(await self._current())

        return await self._take_turn(action)

    async def create(self, plan: ResolvedSettings) -> tuple[bool, dict[str, Any]]:
        """Create the session, or join it if it was created with these settings. Say which, and describe it."""

        async def action() -> tuple[bool, dict[str, Any]]:
            lease = await self._lease()
            if lease is None:
                return True, await self._install(None, reserved_bytes(plan), lambda: kinds.build(plan))
            stored = await self._loaded(lease)
            if differences := stored.model.settings.differences(plan):
                detail = (
                    f"the session exists with other settings ({', '.join(differences)}); delete it, or use another name"
                )
                raise Conflict("conflict", detail, differences[0])
            return False, await self._description(stored)

        plan.check_size(self._limits.max_features, self._limits.max_matrix_features)
        return await self._take_turn(action)

    async def restore(
        self, plan: ResolvedSettings, nbytes: int, load: Callable[[], AnyModel], replace: bool
    ) -> dict[str, Any]:
        async def action() -> dict[str, Any]:
            lease = await self._lease()
            if lease and not replace:
                raise Conflict("exists", "the session exists; add ?replace=true to overwrite it")
            return await self._install(lease, nbytes, load)

        plan.check_size(self._limits.max_features, self._limits.max_matrix_features)
        return await self._take_turn(action)

    async def change(self, changes: Any) -> dict[str, Any]:
        async def action() -> dict[str, Any]:
            stored = await self._current()
            plan = await compute(1000 * stored.model.settings.features, stored.model.settings.changed, changes)
            self._limits.claim(self.name, reserved_bytes(plan) + stored.model.streams.nbytes)
            return await self._rewrite(stored, stored.model.change, plan)

        return await self._take_turn(action)

    async def reset(self) -> dict[str, Any]:
        async def action() -> dict[str, Any]:
            stored = await self._current()
            return await self._rewrite(stored, stored.model.reset)

        return await self._take_turn(action)

    async def delete(self) -> None:
        async def action() -> None:
            lease = await self._lease()
            if lease is None:
                raise self._not_found()
            await self._store.delete(lease)
            self._identify(None)
            log.info("deleted session %s", self.name)

        await self._take_turn(action)

    async def checkpoint(self) -> None:
        async def action() -> None:
            if self.stored and self.stored.has_journal:
                await self.stored.checkpoint()

        await self._take_turn(action)

    async def recheck(self) -> None:
        """Let go of a session that another node has taken or deleted, without taking it back."""

        async def action() -> None:
            lease = await self._store.look(self.name)
            self._identify(lease)
            if lease and self.stored and lease.epoch != self.stored.lease.epoch:
                self._drop()

        await self._take_turn(action)

    def _close_inbox(self) -> None:
        self._inbox = None

    async def _learn(self, bodies: Sequence[Body], decode: Decoder, meant_for: int | None) -> list[Answer]:
        stored = self.stored or await self._current()
        if meant_for not in (None, self.id):
            raise NotFound("not_found", "the session was deleted")
        sitting = CommitGroup(self.name, stored.model, self._limits)
        await sitting.run(bodies, decode)
        if sitting.lessons:
            steps = stored.progress["steps"]
            await stored.append(sitting.lessons, sitting.seconds)
            self._directory.transitions += stored.progress["steps"] - steps
        else:
            await self._store.verify(stored.lease)  # a duplicate or a refusal is only right if this copy is
        return sitting.answers

    async def _take_turn(self, action: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Raises only TdserveError, which an action may raise only while memory and store agree."""
        async with self._turn:
            for attempt in range(ATTEMPTS):
                try:
                    return await action(*arguments)
                except TdserveError:
                    raise
                except BaseException as failure:
                    self._drop()
                    if not isinstance(failure, StaleError):
                        raise as_refusal(failure) from None
                finally:
                    if self.stored:
                        self._limits.settle(self.name, self.stored.model.nbytes)
                await asyncio.sleep(random.uniform(0, 0.005 * attempt**2))
        raise Unavailable("unavailable", "another node keeps taking this session; send the request again")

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
            self._limits.claim(self.name, max(lease.memory, self._limits.share(self.name)))
            self.stored = await Stored.load(self._store, lease)
            self._directory.held[self.name] = self
        return self.stored

    async def _current(self) -> Stored:
        return await self._loaded(await self._lease())

    async def _install(self, lease: Lease | None, nbytes: int, build: Callable[[], AnyModel]) -> dict[str, Any]:
        share = self._limits.share(self.name)
        self._limits.claim(self.name, max(nbytes, share))
        try:
            model = await compute(4 * nbytes, build)
            stored = Stored(self._store, lease or await self._store.reserve(self.name), model)
            await stored.checkpoint()
        except BaseException:
            self._limits.settle(self.name, share)
            raise
        self._identify(stored.lease)
        self.stored, self._directory.held[self.name] = stored, self
        log.info(
            "created session %s: %s on %d features",
            self.name,
            model.settings.config.get("algorithm", "signals"),
            model.settings.features,
        )
        return await self._description(stored)

    async def _rewrite(self, stored: Stored, change: Callable[..., None], *arguments: Any) -> dict[str, Any]:
        await compute(4 * stored.model.nbytes, change, *arguments)
        await stored.checkpoint()
        return await self._description(stored)

    async def _description(self, stored: Stored) -> dict[str, Any]:
        await stored.count_nonzero()
        return {"name": self.name, **stored.describe()}

    def _drop(self) -> None:
        """Let go of the copy in memory. A file's sessions keep their share of memory, since they will be back."""
        if self._store.durable:
            self.stored = None
            self._directory.held.pop(self.name, None)
        if self._store.shared:
            self._limits.settle(self.name, 0)

    def _identify(self, lease: Lease | None) -> None:
        """Note which stored session has this name now. If that is another than before, the old one has ended."""
        stored_id = lease.id if lease else None
        if self.id not in (None, stored_id):
            self.stored = None
            self._directory.held.pop(self.name, None)
            self._limits.settle(self.name, 0)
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
