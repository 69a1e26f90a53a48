"""Work whose length follows from its size: short work on the event loop, and long work on a thread."""

import asyncio
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tdserve.sessions.threads import on_thread

T = TypeVar("T")

HOLD_SECONDS = 0.005  # the longest that short pieces of work may keep the event loop in a row
LONG_PASS = 2**22  # bytes that take a millisecond or two to copy
LONG_BODY = 2**15  # bytes, from which decoding may take milliseconds

# Decoding swells a body many times over, so long ones take turns: in lanes by size, lest short ones wait for the
# longest. All from 2 MiB share the last lane, so that the others add little to the memory that it takes.
_LANE_ENDS = (2**17, 2**19, 2**21)
_lanes = [ThreadPoolExecutor(1, "decode") for _ in range(len(_LANE_ENDS) + 1)]


async def pass_over(nbytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """For work that takes about as long as copying so many bytes."""
    return function(*arguments) if nbytes < LONG_PASS else await on_thread(function, *arguments)


async def decode(nbytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """For work that decodes a body of so many bytes."""
    if nbytes < LONG_BODY:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_lanes[bisect(_LANE_ENDS, nbytes)], function, *arguments)
