"""What the methods that keep a k x k matrix share: their arrays, the call of a kernel, and when they rebuild."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tdserve.learning.algorithms.base import Algorithm, Carry, Method, NotFiniteError, Task
from tdserve.learning.algorithms.matrix.step import SCRATCH_ROWS, TRACE, Call
from tdserve.learning.algorithms.matrix.sums import sum_shape
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT
from tdserve.learning.kernels.jit import Floats, Ints
from tdserve.learning.model.arrays import ArraySpec, State
from tdserve_client.batch import NO_VALUES, Batch
from tdserve_client.errors import InvalidInput

FAINT = 1e-12  # the least scale. A column seen only in its far tail, as RBFs are, must not get a weight that overflows
ENDLESS = 2**62


def step_counts(gap: Callable[[int], int]) -> list[int]:
    """From 10 on, with this gap after each."""
    counts = [10]
    while counts[-1] < ENDLESS:
        counts.append(counts[-1] + gap(counts[-1]))
    return counts


EACH_TENTH, DOUBLINGS = step_counts(lambda steps: max(10, steps // 10)), step_counts(lambda steps: steps)


class MatrixAlgorithm(Algorithm):
    """A subclass names its arrays besides `theta`, and has a kernel with its rule."""

    checks_dense_input = True
    rebuilds: Sequence[int] = (ENDLESS,)  # the step counts at which `rebuild` is called
    longest_part = ENDLESS  # the most transitions for one call of `learn`

    def __init__(self, task: Task, *names: str) -> None:
        super().__init__(task)
        k, rewards = task.features, task.rewards
        specs = {
            **dict.fromkeys(("theta", "b", "residual", "reward_d"), ArraySpec((rewards, k), reward_axis=0)),
            **dict.fromkeys(("squares", "seen", "scale", "top", "per_scale"), ArraySpec((k,))),
            **dict.fromkeys(("a", "c", "h"), ArraySpec(sum_shape(k))),
            **dict.fromkeys(("a_inverse", "c_inverse"), ArraySpec((k, k))),
            "rho_sums": ArraySpec((2,)),
            "reward_squares": ArraySpec((rewards,), reward_axis=0),
        }
        self.arrays = {name: specs[name] for name in ("theta", *names)}
        self.trace_decay = task.settings.trace_decay or 0.0

    @abstractmethod
    def learn(self, state: State, call: Call, count: int) -> bool:
        """Run the kernel on so many transitions, and say whether all stayed finite."""

    def rebuild(self, state: State, steps: int) -> None:
        """Renew whatever is worked out from the sums."""

    def start(self, state: State) -> None:
        if len(self.task.theta0):
            state["theta"][:] = self.task.theta0

    def update(self, state: State, batch: Batch, steps: int, carry: Carry, predictions: Floats) -> Carry:
        k, done = self.features, 0
        scratch, deltas, places = np.zeros((SCRATCH_ROWS, k)), np.empty(self.task.rewards), np.empty(k, np.int32)
        if len(carry.trace_indices):
            scratch[TRACE, carry.trace_indices] = carry.trace_values
        while done < len(predictions):
            due = self.rebuilds[bisect_right(self.rebuilds, steps + done)] - steps
            stop = min(len(predictions), due, done + self.longest_part)
            part = batch.part(done, stop, k)
            call = *part.arrays(), part.rewards, predictions[done:stop], steps + done, carry.scalars
            if not self.learn(state, (*call, scratch, deltas, places), stop - done):
                raise NotFiniteError
            if stop == due:
                with np.errstate(all="ignore"):
                    self.rebuild(state, steps + stop)
            done = stop
        if not self.trace_decay:
            return carry
        kept = np.flatnonzero(scratch[TRACE] if carry.scalars[LAST_DISCOUNT] else NO_VALUES)
        return Carry(carry.scalars, kept.astype(np.int32), scratch[TRACE, kept])

    def weights(self, state: State, indices: Ints | None = None) -> Floats:
        return state["theta"].copy() if indices is None else state["theta"].take(indices, 1)

    def column_scales(self, state: State) -> Floats:
        """The root mean square of each column's non-zero values; 1 where there are none, or where 1 is its range."""
        squares, known = state["squares"], self.task.unit_scale() if self.task.unit_scale else False
        scales = np.sqrt(squares / np.maximum(state["seen"], 1))
        return np.where(known | (squares <= 0), 1.0, np.maximum(scales, FAINT * min(scales.max(), 1.0)))

    def matrices_bytes(self, count: float) -> int:
        return int(8 * count * self.features * (self.features + self.task.rewards))


def matrix_method(
    name: str, summary: str, citation: str, build: Callable[[Task], Algorithm], defaults: dict[str, Any],
    cost: str = "O(k^2)",
) -> Method:  # fmt: skip
    return Method(name, summary, citation, build, defaults, cost, keeps_matrix=True, shares_rewards=lambda _: True)


def initial_ridge(task: Task) -> float:
    """The ridge that starts a recursion on an inverse."""
    ridge = task.settings.ridge
    if isinstance(ridge, float) and ridge < 1e-50:
        raise InvalidInput("bad_setting", "ridge must be above 0: the recursion starts from its inverse", "ridge")
    return ridge if isinstance(ridge, float) else 1.0


def refuse_under_safeguard(task: Task, *names: str) -> None:
    for name in names:
        if getattr(task.settings, name) not in (None, "auto"):
            detail = f"{name} belongs to the paper's literal recursion: leave it out, or set safeguard to false"
            raise InvalidInput("unused_setting", detail, name)
