"""Work whose length follows from its size: short work on the event loop, and long work on a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tdserve.sessions.threads import on_thread

T = TypeVar("T")

HOLD_SECONDS = 0.005  # the longest that short pieces of work may keep the event loop in a row
LONG_PASS = 2**22  # bytes that take a millisecond or two to copy
LONG_BODY, LONG_SETTINGS = 2**20, 2**15  # bytes
LONG_LIST = 2048  # rows or transitions, which Python converts one by one

# Decoding swells a message several times over and holds the interpreter, so large ones take turns.
_decoder = ThreadPoolExecutor(1, "decode")


async def pass_over(nbytes: int, function: Callable[..., T], *arguments: Any) -> T:
    """For work that takes about as long as copying so many bytes."""
    return function(*arguments) if nbytes < LONG_PASS else await on_thread(function, *arguments)


async def decode(is_long: bool, function: Callable[..., T], *arguments: Any) -> T:
    if not is_long:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_decoder, function, *arguments)
