"""Undoing a batch that fails half way, without copying the state for every batch.

A base copy of the state is kept with the batches learned since. Going back is replaying them on the copy. The copy is
renewed once they are too large or took too long, so both cost a constant share of the learning.
"""

import math

import numpy as np

from tdserve.learning.model.arrays import Specs, State, States, aligned_copy
from tdserve_client.batch import Batch

BATCH_BYTES = 1024  # the Python objects around a batch's arrays
LEAST_HELD = 2**15  # bytes of batches, so that a small state is not copied for every few rows
SMALL_BYTES, IDLE_SECONDS = 2**16, 0.02  # a state this small, used this rarely, is copied afresh for each batch
REPLAY_SECONDS, BYTE_SECONDS = 0.001, 8e-9  # replay takes at most the first, plus the second for each byte of the copy


def held_bytes(state_bytes: int) -> int:
    """The most that is kept beside a state of this size and its copy."""
    return state_bytes // 8 + LEAST_HELD


class Rollback:
    def __init__(self, arrays: dict[str, Specs], states: States, *, is_new: bool) -> None:
        self._arrays = arrays
        self.base: States | None = None  # None stands for a new model's state
        self.steps, self._last_used = 0, -math.inf
        self.since: list[tuple[Batch, State]] = []  # each with the state of its stream
        self._streams: dict[int, tuple[State, State]] = {}  # each one's state, and a copy from before those batches
        self._allow(sum(array.nbytes for state in states.values() for array in state.values()))
        self.is_due = not is_new  # whether the copy must be renewed before the next batch

    def renew(self, states: States, steps: int) -> None:
        base, copied = self.base or {part: {} for part in states}, 0
        for part, state in states.items():
            kept, specs = base[part], self._arrays[part]
            for name, array in state.items():
                if specs[name].append_only:
                    kept[name] = array
                    continue
                if name in kept and kept[name].shape == array.shape:
                    np.copyto(kept[name], array)
                else:
                    kept[name] = array.copy()
                copied += array.nbytes
        self.base, self.steps, self.since, self._streams = base, steps, [], {}
        self._allow(copied)
        self.is_due = False

    def keep_stream(self, state: State) -> None:
        """Call before a batch changes this stream's state."""
        if id(state) not in self._streams:
            self._streams[id(state)] = state, {name: array.copy() for name, array in state.items()}
            self._bytes_left -= sum([array.nbytes for array in state.values()])

    def record(self, batch: Batch, stream: State, seconds: float) -> None:
        """Call after learning a batch."""
        self._bytes_left -= BATCH_BYTES + batch.nbytes
        self._seconds_left -= seconds
        if self._bytes_left < 0 or self._seconds_left < 0:
            self.is_due = True
        else:
            self.since.append((batch.owned(), stream))

    def shed(self, now: float) -> None:
        """Call once a batch can no longer be undone, so that thousands of quiet sessions hold no copies."""
        if now > self._last_used + IDLE_SECONDS and self._is_small:
            self.is_due = True
            self.base, self.since, self._streams = None, [], {}
        self._last_used = now

    def rewind(self) -> States | None:
        """Put the streams back to where the base copy was made, and return a copy of that."""
        for state, kept in self._streams.values():
            state.update({name: array.copy() for name, array in kept.items()})
        return self.base and {
            part: {name: a if self._arrays[part][name].append_only else aligned_copy(a) for name, a in state.items()}
            for part, state in self.base.items()
        }

    def _allow(self, state_bytes: int) -> None:
        self._is_small, self._bytes_left = state_bytes <= SMALL_BYTES, held_bytes(state_bytes)
        self._seconds_left = REPLAY_SECONDS + BYTE_SECONDS * state_bytes
