"""Where a session's learning is done, judged by timing it: quick work on the event loop, and the rest on a thread."""

from collections.abc import Callable
from time import thread_time
from typing import Any, TypeVar

from tdserve.sessions.budget import SMALL, Budget, Stage
from tdserve.sessions.threads import on_thread
from tdserve.sessions.workers import HOLD_SECONDS

T = TypeVar("T")

# Past these, one cheap row may set off a solve, or a pass over the state, that no earlier timing foretold.
QUICK_WORKSPACE, QUICK_STATE = 2**23, 2**25
CALL_BYTES = 2**12  # a call takes about as long as so many bytes of input


class Pace:
    """Times one kind of work of one session, in processor time, which a crowded machine does not stretch.

    A `size` is the work's input in bytes.
    """

    __slots__ = ("_budget", "_is_small", "_name", "_remembered", "_workspace", "_worst", "seconds")

    def __init__(self, budget: Budget, name: str, workspace_bytes: int, state_bytes: int) -> None:
        self._budget, self._name, self._workspace = budget, name, workspace_bytes
        self._is_small = workspace_bytes <= QUICK_WORKSPACE and state_bytes <= QUICK_STATE
        self._worst = 0.0  # seconds for a byte, recently; 0 until the first timing
        self._remembered = 0.999 if workspace_bytes > SMALL else 0.8  # of that, at each call: solves come back
        self.seconds = 0.0  # spent in all

    def is_quick(self, size: int) -> bool:
        return self._is_small and 0 < self._worst * (size + CALL_BYTES) <= HOLD_SECONDS

    def time(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        """Do the work here and now. Work that fails is timed too."""
        started = thread_time()
        try:
            return function(*arguments)
        finally:
            seconds = thread_time() - started + 1e-9
            self.seconds += seconds
            self._worst = max(seconds / (size + CALL_BYTES), self._remembered * self._worst)

    async def run(self, size: int, function: Callable[..., T], *arguments: Any) -> T:
        if self.is_quick(size):
            return self.time(size, function, *arguments)
        async with self._budget.claim(Stage.WORK, self._name, self._workspace):
            return await on_thread(self.time, size, function, *arguments)
