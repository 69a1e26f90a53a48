"""What can be done with a session: learning, reads, and the calls that change it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec

from tdserve.learning import kinds
from tdserve.learning.model import queries
from tdserve.learning.model.model import AnyModel, reserved_bytes
from tdserve.learning.settings.resolved import ResolvedSettings
from tdserve.sessions.budget import Stage
from tdserve.sessions.calls import Call, IsWaiting, abandoned
from tdserve.sessions.commit_group import CommitGroup
from tdserve.sessions.holder import Holder
from tdserve.sessions.inbox import Inbox
from tdserve.sessions.messages import Answer, Body, Decoder
from tdserve.sessions.reads import Prepare, Read
from tdserve.sessions.stored import Stored
from tdserve.sessions.threads import on_thread
from tdserve.sessions.workers import pass_over
from tdserve.store.database import StoreError
from tdserve.store.tables import Lease, Summary
from tdserve_client.errors import Conflict, NotFound, TdserveError

log = logging.getLogger("tdserve")
Deliver = Callable[[Sequence[Answer]], None]
_Action = Callable[[Lease | None], Awaitable[bool]]  # carries a call out, and says whether that changed the session


class Session(Holder):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._inbox: Inbox | None = None
        self._reads: dict[Hashable, Read] = {}  # that can still be joined

    # Learning.

    async def learn(
        self,
        bodies: Sequence[Body],
        decode: Decoder,
        meant_for: int | None,
        is_wanted: IsWaiting | None = None,
        deliver: Deliver | None = None,
    ) -> Sequence[Answer]:
        """Answer the first messages, once what they taught is stored; or none, if they are no longer wanted.

        `meant_for` is a session's id, if any other will not do. `deliver` gets the answers once, before any upkeep.
        """
        answers: list[Answer] = []
        try:
            await self._take_turn(self._learn, bodies, decode, meant_for, is_wanted, deliver, answers)
        except TdserveError as refusal:
            if not answers:  # else only the upkeep failed
                answers += [refusal] * len(bodies)
                if deliver:
                    deliver(answers)
        return answers

    def learn_in_company(
        self, bodies: Sequence[Body], decode: Decoder, meant_for: int | None = None, is_waiting: IsWaiting | None = None
    ) -> asyncio.Future[Sequence[Answer]]:
        """As `learn`, but in one group with other senders' messages that arrive meanwhile.

        If the sender has gone and another node has had the session, they may have been sent there, and are dropped.
        """
        if self._inbox is None:
            self._inbox = Inbox(self.learn, decode, self._close_inbox)
        if not (is_waiting and self._store.shared):
            return self._inbox.add(bodies, meant_for, None)
        lease = self.stored and self.stored.lease
        return self._inbox.add(bodies, meant_for, lambda: (self.stored and self.stored.lease) is lease or is_waiting())

    def _close_inbox(self) -> None:
        self._inbox = None

    async def _learn(
        self,
        bodies: Sequence[Body],
        decode: Decoder,
        meant_for: int | None,
        is_wanted: IsWaiting | None,
        deliver: Deliver | None,
        answers: list[Answer],
    ) -> None:
        def on_stored() -> None:
            answers.extend(group.answers)
            if deliver:
                deliver(answers)

        if answers:  # they were stored, and another node took the session during the upkeep
            return
        stored = self.stored or await self._current()
        if meant_for is not None and meant_for != self.id:
            raise NotFound("not_found", "the session was deleted")
        if is_wanted is None or is_wanted():
            group = CommitGroup(self.name, stored, self.limits)
            await group.run(bodies, decode)
            await stored.commit(on_stored)

    # Reads.

    @property
    def status(self) -> str:
        """Of one that is in memory, without waiting for it."""
        assert self.stored and self.stored.summary.progress
        if self.is_busy:
            return str(msgspec.json.decode(self.stored.summary.progress)["status"])
        return queries.status(self.stored.model)

    async def check_exists(self) -> None:
        if not (self.stored and self.is_busy):  # else it plainly does, and its work may take long
            await self._take_turn(self._current)

    async def describe(self, insist: bool = True) -> Summary:
        """Unless it is insisted on, a description that takes long to make may lag."""
        return await self._take_turn(self._describe, insist)

    async def _describe(self, insist: bool = True) -> Summary:
        stored = await self._current()
        await stored.update_summary(insist)
        return stored.summary

    @asynccontextmanager
    async def read(self, key: Hashable, prepare: Prepare, is_waiting: IsWaiting) -> AsyncIterator[bytes]:
        """The reply, which counts against the budget until the block ends."""
        if (read := self._reads.get(key)) is None:
            read = self._reads[key] = Read(key)
            read.answer = asyncio.create_task(self._answer(read, prepare))
        del prepare  # which may hold a long request
        read.readers.append(is_waiting)
        try:
            yield await read.answer
        finally:
            read.readers.remove(is_waiting)
            if read.claim and not read.readers:
                read.claim.release()

    async def _answer(self, read: Read, prepare: Prepare) -> bytes:
        """Room for the reply is awaited outside the turn, so that others' unread replies hold no learning up."""
        try:
            while (body := await self._take_turn(self._try_to_answer, read, prepare)) is None:
                assert read.claim
                await read.claim.granted
            return body
        finally:
            self._close(read)

    async def _try_to_answer(self, read: Read, prepare: Prepare) -> bytes | None:
        if not any(is_waiting() for is_waiting in read.readers):
            raise abandoned()
        readers, stored, budget = len(read.readers), await self._current(), self._node.budget
        reply = await prepare(stored.model)
        read.claim = read.claim or budget.claim(Stage.REPLY, self.name, reply.nbytes)
        if not read.claim.granted.done():
            return None
        async with budget.claim(Stage.WORK, self.name, reply.workspace):
            body = await on_thread(reply.make)
        self._close(read)
        if len(read.readers) > readers:  # those who joined late must not miss what another node has answered since
            await self._store.verify(stored.lease)
        read.claim.shrink(len(body))
        return body

    def _close(self, read: Read) -> None:
        if self._reads.get(read.key) is read:
            del self._reads[read.key]

    # Calls that change it.

    async def create(self, call: Call, settings: ResolvedSettings) -> tuple[bool, Summary]:
        """Create the session, or join it if it was created with these settings. Say which, and describe it."""

        async def action(lease: Lease | None) -> bool:
            if lease is None:
                return await self._install(call, None, reserved_bytes(settings), partial(kinds.build, settings))
            own = (await self._loaded(lease)).model.settings
            if differences := await pass_over(20 * own.settings_bytes, own.differences, settings):
                named = ", ".join(differences)
                detail = f"the session exists with other settings ({named}); delete it, or use another name"
                raise Conflict("conflict", detail, differences[0])
            return False

        settings.check_size(self.limits.max_features, self.limits.max_matrix_features)
        return await self._take_turn(self._call_and_describe, call, action)

    async def restore(
        self, call: Call, settings: ResolvedSettings, nbytes: int, load: Callable[[], AnyModel], replace: bool
    ) -> Summary:
        async def action(lease: Lease | None) -> bool:
            if lease and not replace:
                raise Conflict("exists", "the session exists; add ?replace=true to overwrite it")
            return await self._install(call, lease, nbytes, load)

        settings.check_size(self.limits.max_features, self.limits.max_matrix_features)
        return (await self._take_turn(self._call_and_describe, call, action))[1]

    async def change(self, call: Call, changes: Any, prediction: str | None) -> Summary:
        async def action(lease: Lease | None) -> bool:
            stored = await self._loaded(lease)
            settings = await on_thread(stored.model.settings.changed, changes, prediction)
            self.limits.claim(self.name, reserved_bytes(settings) + stored.model.streams.nbytes)
            return await self._rewrite(call, stored, partial(stored.model.change, settings))

        return (await self._take_turn(self._call_and_describe, call, action))[1]

    async def reset(self, call: Call) -> Summary:
        async def action(lease: Lease | None) -> bool:
            stored = await self._loaded(lease)
            return await self._rewrite(call, stored, stored.model.reset)

        return (await self._take_turn(self._call_and_describe, call, action))[1]

    async def delete(self, call: Call) -> None:
        async def action(lease: Lease | None) -> bool:
            if lease is None:
                raise self._not_found()
            call.check_waiting()
            await self._store.delete(lease, call.receipt(self.name, True))
            self._identify(None)
            log.info("deleted session %s", self.name)
            return True

        await self._take_turn(self._call, call, action)

    async def _call_and_describe(self, call: Call, action: _Action) -> tuple[bool, Summary]:
        if (changed := await self._earlier_outcome(call)) is not None:
            return changed, await self._describe()
        changed = await self._carry_out(call, action)
        assert self.stored
        await self.stored.update_summary(insist=True)  # with no word to the store, whose failure would repeat the call
        return changed, self.stored.summary

    async def _call(self, call: Call, action: _Action) -> None:
        if await self._earlier_outcome(call) is None:
            await self._carry_out(call, action)

    async def _earlier_outcome(self, call: Call) -> bool | None:
        if call.sender is None:
            return None
        return call.earlier_outcome(await self._store.find_receipt(self.name, call.sender))

    async def _carry_out(self, call: Call, action: _Action) -> bool:
        call.check_waiting()
        try:
            changed = await action(await self._lease())
        except TdserveError as refusal:
            if refusal.code != abandoned().code:
                await self._leave_receipt(call, refusal)
            raise
        if not changed:
            await self._leave_receipt(call, False)
        return changed

    async def _leave_receipt(self, call: Call, outcome: bool | TdserveError) -> None:
        """Of a call that changed nothing, so that a late copy of it does not either."""
        try:
            if receipt := call.receipt(self.name, outcome):
                await self._store.put_receipt(receipt)
        except StoreError:
            if self._store.shared:  # a file's sessions can be joined on a full disk
                raise

    async def _install(self, call: Call, lease: Lease | None, nbytes: int, build: Callable[[], AnyModel]) -> bool:
        share = self.limits.share(self.name)
        self.limits.claim(self.name, max(nbytes, share))
        try:
            async with self._node.budget.claim(Stage.WORK, self.name, nbytes if lease else 0):  # beside the old one
                model = await pass_over(4 * nbytes, build)
            lease = lease or await self._store.reserve(self.name)
            call.check_waiting()
            await self._store_afresh(call, lease, model)
        except BaseException:
            self.limits.settle(self.name, share)
            raise
        log.info("created session %s, with %d features", self.name, model.settings.features)
        return True

    async def _rewrite(self, call: Call, stored: Stored, change: Callable[[], None]) -> bool:
        settings = stored.model.settings
        async with self._node.budget.claim(Stage.WORK, self.name, settings.state_bytes + settings.workspace_bytes):
            call.check_waiting()
            await on_thread(change)
        await self._store_afresh(call, stored.lease, stored.model)
        return True

    async def _store_afresh(self, call: Call, lease: Lease, model: AnyModel) -> None:
        stored = await pass_over(4 * model.nbytes, Stored, self._node, self.name, lease, model)
        await stored.checkpoint(call.receipt(self.name, True))
        self._keep(stored)

    # Upkeep.

    async def checkpoint(self) -> None:
        async def action() -> None:
            if self.stored and self.stored.has_journal:
                await self.stored.checkpoint()

        await self._take_turn(action)

    async def publish(self) -> None:
        async def action() -> None:
            if self.stored:
                await self.stored.publish()

        await self._take_turn(action)
