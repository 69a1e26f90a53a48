"""A thread for each piece of long work, so that none queues behind another. A session has at most one at a time."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

CORES = os.cpu_count() or 1
HEAVY_SECONDS = 0.25  # work that has run this long gives way to newer work, if there are more threads than cores
HEAVY_NICENESS = 10  # a tenth of another thread's share of a core


class _Worker:
    idle: "list[_Worker]" = []  # noqa: RUF012
    busy = 0

    def __init__(self) -> None:
        self._thread_id = 0
        self._executor = ThreadPoolExecutor(1, "compute", self._note_thread)
        self._has_given_way = False

    async def run(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        loop = asyncio.get_running_loop()
        _Worker.busy += 1
        self._timer = loop.call_later(HEAVY_SECONDS, self._give_way)
        try:
            return await loop.run_in_executor(self._executor, function, *arguments)
        finally:
            _Worker.busy -= 1
            self._timer.cancel()
            if self._has_given_way or len(self.idle) >= 2 * CORES:  # a thread cannot take its priority back
                self._executor.shutdown(wait=False)
            else:
                self.idle.append(self)

    def _note_thread(self) -> None:
        self._thread_id = threading.get_native_id()

    def _give_way(self) -> None:
        if _Worker.busy <= CORES or not self._thread_id:
            self._timer = asyncio.get_running_loop().call_later(HEAVY_SECONDS, self._give_way)
        elif sys.platform == "linux":  # elsewhere, only a whole process has a niceness
            self._has_given_way = True
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._thread_id, os.nice(0) + HEAVY_NICENESS)


async def on_thread(function: Callable[..., T], *arguments: Any) -> T:
    worker = _Worker.idle.pop() if _Worker.idle else _Worker()
    return await worker.run(function, arguments)
