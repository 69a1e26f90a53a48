"""Where computing is done: short work on the event loop, long work on a thread, so that the server keeps answering."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LONG_WORK = 2e7  # multiply-adds: a millisecond or two
LONG_BODY = 2**20  # bytes, of a message that is not raw numbers

# More threads than cores, so that short jobs do not queue behind a few very long ones.
_computers = ThreadPoolExecutor(max(16, 2 * (os.cpu_count() or 1)), "compute")
# Decoding swells a message several times over, so large ones take turns.
_decoder = ThreadPoolExecutor(1, "decode")


async def compute(work: float, function: Callable[..., T], *arguments: Any) -> T:
    if work < LONG_WORK:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_computers, function, *arguments)


async def decode(size: int, function: Callable[..., T], *arguments: Any) -> T:
    if size < LONG_BODY:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_decoder, function, *arguments)
