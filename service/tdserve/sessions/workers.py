"""Where computing is done: short work on the event loop, long work on a thread, so that the server keeps answering."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

LONG_WORK = 2e7  # multiply-adds: a millisecond or two
LONG_BODY, LONG_SETTINGS = 2**20, 2**15  # bytes
HOLD_SECONDS = 0.005  # the longest that short pieces of work may keep the event loop in a row
LONG_LIST = 2048  # rows or transitions, which Python converts one by one

# More threads than cores, so that short jobs do not queue behind a few very long ones.
_computers = ThreadPoolExecutor(max(16, 2 * (os.cpu_count() or 1)), "compute")
# Decoding swells a message several times over, so large ones take turns.
_decoder = ThreadPoolExecutor(1, "decode")


async def compute(work: float, function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments) if work < LONG_WORK else await on_thread(function, *arguments)


async def on_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_computers, function, *arguments)


async def decode(is_long: bool, function: Callable[..., T], *arguments: Any) -> T:
    if not is_long:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(_decoder, function, *arguments)
