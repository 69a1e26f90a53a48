"""Reads of a model, whose replies may be long. Identical ones that are under way together are computed once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from tdserve.learning.model.model import AnyModel
from tdserve.sessions.budget import Claim
from tdserve.sessions.calls import IsWaiting


class Reply(NamedTuple):
    """A reply that is still to be made."""

    make: Callable[[], bytes]
    nbytes: int  # about how long it will be, at most
    workspace: int  # that making it takes besides


Prepare = Callable[[AnyModel], Awaitable[Reply]]


class Read:
    """A read under way, and everyone who waits for it."""

    answer: asyncio.Task[bytes]

    def __init__(self, key: Hashable) -> None:
        self.key = key  # equal for reads that have the same answer
        self.readers: list[IsWaiting] = []
        self.claim: Claim | None = None  # for the reply, until the last reader has been sent it
