"""Undoing a batch that fails half way, without copying the state for every batch.

A base copy of the state is kept with the batches learned since. Going back is replaying them on the copy. The copy is
renewed once they are too large or took too long, so both cost a constant share of the learning.
"""

import numpy as np

from tdserve.learning.algorithms.base import State
from tdserve.learning.model.streams import Carry
from tdserve_client.batch import Batch

BATCH_BYTES = 1024  # the Python objects around a batch's arrays
REPLAY_SECONDS, BYTE_SECONDS = 0.001, 2e-9  # replay takes at most the first, plus the second for each byte of state


class Rollback:
    def __init__(self, state_bytes: int, *, is_new: bool) -> None:
        self._byte_limit = self.held_bytes(state_bytes)
        self._time_limit = REPLAY_SECONDS + BYTE_SECONDS * state_bytes
        self._base: State | None = None  # None stands for a new learner's state
        self._steps = 0
        self._since: list[tuple[Batch, Carry]] = []
        self._bytes, self._seconds = 0, 0.0
        self.is_due = not is_new  # whether the copy must be renewed before the next batch

    @staticmethod
    def held_bytes(state_bytes: int) -> int:
        return state_bytes // 8 + 8 * BATCH_BYTES

    def renew(self, state: State, steps: int) -> None:
        base = self._base or {}
        for name, array in state.items():
            if not array.flags.writeable:
                base[name] = array
            elif name in base:
                np.copyto(base[name], array)
            else:
                base[name] = array.copy()
        self._base, self._steps, self.is_due = base, steps, False

    def record(self, batch: Batch, carry: Carry, seconds: float) -> None:
        """Call after learning a batch, with the carry from before it."""
        self._bytes += BATCH_BYTES + batch.nbytes + 12 * len(carry.trace_values)
        self._seconds += seconds
        if self._bytes > self._byte_limit or self._seconds > self._time_limit:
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
        self._since, self._bytes, self._seconds, self.is_due = [], 0, 0.0, True
