"""One budget for the memory that passes through the server: messages on their way in, replies, and working space.

Claims wait in lanes, by stage and size, and an empty lane takes one claim even if the budget is spent. So small work
never waits for large, and large work is never starved. Nor is there deadlock, as long as whoever holds a claim waits
only for a later stage. The price is that the budget may be exceeded by one claim in each lane.
"""

import asyncio
from collections import Counter
from enum import IntEnum
from typing import Self

SMALL = 2**18  # bytes that need no claim: a connection's own buffers hold as much


class Stage(IntEnum):
    """In the order that they are claimed. A session's turn is taken between the last two."""

    MESSAGE = 0
    REPLY = 1
    WORK = 2


class Claim:
    """Bytes that are its holder's from when `granted` is done until `release`. `async with` sees to both."""

    __slots__ = ("_budget", "granted", "lane", "nbytes", "owner")

    def __init__(self, budget: "Budget", stage: Stage, owner: str, nbytes: int) -> None:
        self._budget, self.owner, self.nbytes = budget, (stage, owner), nbytes
        self.lane = stage, nbytes.bit_length() // 2  # sizes within a factor of four
        self.granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def shrink(self, nbytes: int) -> None:
        """Give back what a granted claim turns out not to need."""
        self._budget.shrink(self, nbytes)

    def release(self) -> None:
        """Give it all back, or stop waiting for it. Safe to repeat."""
        self._budget.release(self)

    async def __aenter__(self) -> Self:
        try:
            await self.granted
        except BaseException:
            self.release()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()


class Budget:
    def __init__(self, total: int) -> None:
        self.total, self.used = total, 0
        self._held: set[Claim] = set()
        self._waiting: list[Claim] = []
        self._in_lane: Counter[tuple[Stage, int]] = Counter()
        self._of_owner: Counter[tuple[Stage, str]] = Counter()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def claim(self, stage: Stage, owner: str, nbytes: int) -> Claim:
        """Ask for memory on behalf of a session."""
        claim = Claim(self, stage, owner, nbytes)
        if nbytes <= SMALL:
            claim.granted.set_result(None)
        elif self._has_room(claim):
            self._grant(claim)
        else:
            self._waiting.append(claim)
        return claim

    def hold(self, stage: Stage, owner: str, nbytes: int) -> Claim:
        """Count memory that is in use already."""
        claim = Claim(self, stage, owner, nbytes)
        self._grant(claim)
        return claim

    def shrink(self, claim: Claim, nbytes: int) -> None:
        if nbytes <= SMALL:
            self.release(claim)
        elif claim in self._held and nbytes < claim.nbytes:
            self.used -= claim.nbytes - nbytes
            claim.nbytes = nbytes
            self._admit()

    def release(self, claim: Claim) -> None:
        if claim in self._held:
            self._held.remove(claim)
            self.used -= claim.nbytes
            self._in_lane[claim.lane] -= 1
            self._of_owner[claim.owner] -= 1
            if not self._of_owner[claim.owner]:
                del self._of_owner[claim.owner]
            self._admit()
        elif claim.nbytes > SMALL and claim in self._waiting:
            self._waiting.remove(claim)
            claim.granted.cancel()

    def _has_room(self, claim: Claim) -> bool:
        """What queues up for one busy session gets only half of the budget. The rest is for other sessions."""
        limit = self.total // 2 if claim.owner in self._of_owner else self.total
        return self.used + claim.nbytes <= limit or not self._in_lane[claim.lane]

    def _grant(self, claim: Claim) -> None:
        self._held.add(claim)
        self.used += claim.nbytes
        self._in_lane[claim.lane] += 1
        self._of_owner[claim.owner] += 1
        claim.granted.set_result(None)

    def _admit(self) -> None:
        """In order of arrival, but first the sessions that hold the least."""
        for claim in sorted(self._waiting, key=lambda claim: self._of_owner[claim.owner]):
            if not claim.granted.cancelled() and self._has_room(claim):
                self._grant(claim)
        self._waiting = [claim for claim in self._waiting if not claim.granted.done()]
