"""What blending and selecting share: rows wait in a block, join the sums, and are solved for now and then."""

from abc import abstractmethod
from contextlib import nullcontext
from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Solution, Task
from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.default.blended import blocks, changes, sums
from tdserve.learning.default.blended.blocks import Block
from tdserve.learning.default.blended.schedule import AGES, LEARNED, LIVE, PENDING, SOLVED_AT, rows_between_solves
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import Batch

THREADED_FEATURES = 48  # with fewer, BLAS keeps to one thread by itself
NO_TRACE = np.zeros(0)


class Blockwise(Algorithm):
    origin: Floats  # the weights that b and the solutions are relative to; empty for zeros

    def __init__(self, task: Task, shadows: int) -> None:
        super().__init__(task)
        k, rewards = task.features, task.rewards
        self.arrays = {
            "counts": ArraySpec((LIVE + 1,), np.int64),
            "theta": ArraySpec((rewards, k), reward_axis=0),
            **blocks.arrays(k, rewards),
            **sums.arrays(k, rewards, shadows),
            **changes.arrays(rewards),
        }
        # A read copies the state, and makes a system of all ages and two factors of it.
        self.workspace_bytes = 8 * ((2 * AGES + 2) * k * k + 3 * AGES * shadows * rewards * k)
        self._decay = float(task.settings.trace_decay or 0)
        self._threads = one_thread if k * rewards >= THREADED_FEATURES else nullcontext

    @abstractmethod
    def learn_block(self, state: State, block: Block, rewards: Floats) -> None:
        """Add the waiting rows to the sums."""

    @abstractmethod
    def renew(self, state: State, solve: bool) -> None:
        """Bring state["theta"] up to date after a block, with a solve if one is due."""

    @abstractmethod
    def solution(self, state: State) -> Solution:
        """From a copy of the state, in which no row waits."""

    def start(self, state: State) -> None:
        if len(self.task.theta0):
            state["theta"][:] = self.task.theta0

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        trace = NO_TRACE
        if self._decay:
            trace = np.zeros(self.features)
            trace[carry.trace_indices] = carry.trace_values
        done = blocks.append(state, batch, 0, self._decay, trace, predictions)
        if blocks.is_complete(state):
            with self._threads():
                while blocks.is_complete(state):
                    self._finish_block(state)
                    done = blocks.append(state, batch, done, self._decay, trace, predictions)
        if not self._decay:
            return carry
        kept = trace.nonzero()[0]
        return Carry(carry.scalars, kept.astype(np.int32), trace[kept])

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        theta: Floats = state["theta"]
        return theta.copy() if indices is None else theta[:, indices]

    def solve(self, state: State, steps: int) -> Solution:
        if not state["counts"].any():
            k, rewards = self.features, self.task.rewards
            return Solution(self.weights(state), lambda rows: np.full((rows.length(k), rewards), np.inf))
        with self._threads():
            return self.solution(self._caught_up(state))

    def lag(self, steps: int) -> int:
        """A solve costs about as much as learning k rows, and a small one as much as 32 single rows."""
        return min(steps // 16, max(32, self.features))

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        state = self._caught_up(state)
        a, b = state["a"].sum(axis=0).T, state["b"][:, reward].sum(axis=0)
        return {"a": a, "b": b + a @ self.origin if len(self.origin) else b}

    def report(self, state: State, reward: int) -> dict[str, Any]:
        return {"changes": changes.listed(state, reward)}

    def check(self, state: State, carries: list[Carry]) -> None:
        blocks.check(state)

    def _learn_pending(self, state: State) -> None:
        self.learn_block(state, blocks.pending(state), state["block_rewards"][: state["counts"].item(PENDING)])

    def _finish_block(self, state: State) -> None:
        self._learn_pending(state)
        counts = state["counts"]
        learned = counts.item(LEARNED)
        due = learned - counts.item(SOLVED_AT) >= rows_between_solves(counts.item(SOLVED_AT), counts.item(LIVE))
        self.renew(state, due)
        if due:
            sums.seep(state)
            counts[SOLVED_AT] = learned

    def _caught_up(self, state: State) -> State:
        state = {name: array if name.startswith("block_") else array.copy() for name, array in state.items()}
        if state["counts"][PENDING]:
            self._learn_pending(state)
        return state
