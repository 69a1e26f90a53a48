"""Undoing a batch that fails half way, without copying the state for every batch.

A base copy of the state is kept with the batches learned since. Going back is replaying them on the copy. The copy is
renewed once they are too large or took too long, so both cost a constant share of the learning.
"""

import numpy as np

from tdserve.learning.algorithms.base import State
from tdserve.learning.batch import Batch
from tdserve.learning.streams import Carry

BATCH_BYTES = 1024  # the Python objects around a batch's arrays
REPLAY_WORK = 8  # multiply-adds to replay, at most, for each byte of state


class Rollback:
    def __init__(self, state_bytes: int, *, is_new: bool) -> None:
        self._byte_limit, self._work_limit = self.held_bytes(state_bytes), REPLAY_WORK * state_bytes + 1e6
        self._base: State | None = None  # None stands for a new learner's state
        self._steps = 0
        self._since: list[tuple[Batch, Carry]] = []
        self._bytes, self._work = 0, 0.0
        self._outdated = not is_new

    @staticmethod
    def held_bytes(state_bytes: int) -> int:
        return state_bytes // 8 + 8 * BATCH_BYTES

    def is_due(self) -> bool:
        """Whether the next `prepare` copies the state."""
        return self._outdated

    def prepare(self, state: State, steps: int) -> None:
        """Call before learning a batch."""
        if not self._outdated:
            return
        base = self._base or {}
        for name, array in state.items():
            if not array.flags.writeable:
                base[name] = array
            elif name in base:
                np.copyto(base[name], array)
            else:
                base[name] = array.copy()
        self._base, self._steps, self._outdated = base, steps, False

    def record(self, batch: Batch, carry: Carry, work: float) -> None:
        """Call after learning a batch, with the carry from before it."""
        self._bytes += BATCH_BYTES + batch.nbytes + 12 * len(carry.trace_values)
        self._work += work
        if self._bytes > self._byte_limit or self._work > self._work_limit:
            self._forget()
        else:
            self._since.append((batch.owned(), carry))

    def take(self) -> tuple[State | None, int, list[tuple[Batch, Carry]]]:
        """Hand over the base copy, its step count, and the batches to replay on it."""
        taken = self._base, self._steps, self._since
        self._base = None
        self._forget()
        return taken

    def _forget(self) -> None:
        self._since, self._bytes, self._work, self._outdated = [], 0, 0.0, True
