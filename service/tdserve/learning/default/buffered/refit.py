"""A solve: new weights for some of the rewards, from the rows that the buffer had when it began."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tdserve.learning.algorithms.base import NotFiniteError, Task
from tdserve.learning.default.buffered import memory, schedule
from tdserve.learning.default.buffered.buffer import BY_ROW
from tdserve.learning.default.buffered.memory import Memory
from tdserve.learning.default.buffered.operators import Matrix
from tdserve.learning.default.buffered.schedule import FIRST
from tdserve.learning.default.buffered.work import Work, parts
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import State

PART_FEATURES = 2**18


class Weights(NamedTuple):
    """`base` plus `elsewhere`, but for some features, which have their `values`."""

    base: Floats
    elsewhere: float
    features: Ints
    values: Floats

    def write(self, out: Floats) -> Work[Floats]:
        if not (np.isfinite(self.values).all() and np.isfinite(self.elsewhere)):
            raise NotFiniteError
        for part in parts(len(out), PART_FEATURES):
            np.add(self.base[part], self.elsewhere, out[part])
            yield
        out[self.features] = self.values
        return out


class Refit:
    """It takes at once all that it needs of the state, which may then move on."""

    def __init__(
        self,
        task: Task,
        state: State,
        rows: int,
        transitions: int,
        most_features: int,
        *,
        closing: bool,
        for_read: bool,
    ) -> None:
        self.task, self.rows, self.transitions = task, rows, transitions
        self.closing = closing  # whether the rows are given up afterwards
        self.for_read = for_read  # whether only the weights are wanted, and worth more work
        self._state = {name: state[name] for name in ("theta", "entries", *BY_ROW)} | {"counts": state["counts"].copy()}
        self.most_features = most_features
        start = task.theta0 if len(task.theta0) else np.broadcast_to(0.0, task.features)
        self._new, self._memories = memory.read(state, start)
        self._matrix: Matrix | None = None

    def matrix(self, kept: Memory) -> Work[Matrix]:
        """Of the rows that this reward learns from. Rewards share it until one of them follows a change."""
        first = int(kept.marks[FIRST])
        if self._matrix is None or self._matrix.first != first:
            self._matrix = Matrix(self._state, first, self.rows)
            yield from self._matrix.build(self.task.features, self.task.unit_scale() if self.task.unit_scale else None)
        return self._matrix

    def run(
        self, fit: Callable[["Refit", Memory], Work[Weights]], wanted: list[bool], longest_wait: int
    ) -> Work[State]:
        """Return the arrays that change."""
        new, memories, bases = self._new, self._memories, [kept.base for kept in self._memories]
        theta = new["theta"] = np.empty_like(self._state["theta"])
        for kept in sorted(memories, key=lambda kept: int(kept.marks[FIRST])):
            if wanted[kept.reward] and kept.marks[FIRST] < self.rows:
                yield from (yield from fit(self, kept)).write(theta[kept.reward])
                schedule.plan_next(kept.marks, self.rows, longest_wait)
            else:
                theta[kept.reward] = self._state["theta"][kept.reward]
        self._matrix = None
        if self.for_read:
            return new
        if self.closing:
            new["base"] = np.ascontiguousarray(theta.T)
            schedule.start_again(new["marks"], self.rows)
        elif any(kept.base is not base for kept, base in zip(memories, bases, strict=True)):
            new["base"] = np.column_stack([kept.base for kept in memories])
        return new | (yield from memory.lane_arrays(memories))
