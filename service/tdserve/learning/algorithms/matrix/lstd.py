"""Least-squares TD (Bradtke, Barto 1996; Boyan 2002): theta = (A + ridge I)^-1 (b + ridge theta0).

A is the sum of z d^T, where d = phi - g phi_next, and b is the sum of r z.
"""

from abc import abstractmethod

import numpy as np

from tdserve.learning.algorithms.base import Solution, Task
from tdserve.learning.algorithms.matrix import step
from tdserve.learning.algorithms.matrix.algorithm import (
    DOUBLINGS,
    EACH_TENTH,
    MatrixAlgorithm,
    initial_ridge,
    matrix_method,
    step_counts,
)
from tdserve.learning.algorithms.matrix.solving import finite, plus_diagonal, solve
from tdserve.learning.algorithms.matrix.step import CALL, NO_MATRIX, Call, Vectors
from tdserve.learning.algorithms.matrix.sums import add_outer, is_sparse, multiply, sherman_morrison, total
from tdserve.learning.kernels.jit import FLOAT, OUT_MATRICES, OUT_MATRIX, OUT_VECTOR, Floats, inlined, kernel
from tdserve.learning.kernels.rows import dot
from tdserve.learning.model.arrays import State
from tdserve_client.batch import NO_VALUES, RHO

AUTOMATIC_RIDGE = 0.01  # times each column's mean square
QUICK_SOLVE_FEATURES, SLOW_SOLVE_FEATURES = 32, 1024
LEAST_BLOCK = 32  # from so many transitions on, one matrix product adds them to A sooner than the kernel would
RHO_SUM, RHO_SQUARES = range(2)  # places in `rho_sums`


@inlined
def recursive_lstd(theta: Floats, a_inverse: Floats, v: Vectors) -> bool:
    """u = A^-1 z;  theta += delta u / (1 + d.u);  A^-1 -= u d^T A^-1 / (1 + d.u). Say whether A^-1 is finite."""
    multiply(a_inverse, v.z, v.u, v.places)
    gain = 1 / (1 + dot(v.d, v.u))
    step.add_rows(theta, gain, v.delta, v.u)
    return sherman_morrison(a_inverse, v.u, v.d, -gain, 1.0)


@kernel(CALL, FLOAT, OUT_MATRIX, OUT_MATRIX, OUT_MATRIX)
def _recurse(call: Call, trace_decay: float, theta: Floats, b: Floats, a_inverse: Floats) -> bool:
    batch, v = step.unpack(call)
    for row in range(len(batch.outcomes)):
        sound = step.begin(batch, row, theta, v) & step.advance_trace(batch, row, trace_decay, v)
        step.add_rows(b, 1.0, batch.rewards[row], v.z)
        if not (sound and recursive_lstd(theta, a_inverse, v)):
            return False
    return step.is_finite(theta)


class RecursiveLstd(MatrixAlgorithm):
    """With a given ridge, theta is always current."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, "b", "a_inverse")
        self._ridge = initial_ridge(task)

    def start(self, state: State) -> None:
        super().start(state)
        np.fill_diagonal(state["a_inverse"], 1 / self._ridge)

    def learn(self, state: State, call: Call, count: int) -> bool:
        return _recurse(call, self.trace_decay, state["theta"], state["b"], state["a_inverse"])

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return {"b": state["b"][reward].copy(), "a_inverse": state["a_inverse"].T.copy()}


@kernel(CALL, FLOAT, *[OUT_MATRIX] * 3, *[OUT_VECTOR] * 4, *[OUT_MATRIX] * 3, OUT_MATRICES)
def _add_up(
    call: Call, trace_decay: float, theta: Floats, a: Floats, b: Floats, squares: Floats, seen: Floats,
    rho_sums: Floats, reward_squares: Floats, c: Floats, h: Floats, reward_d: Floats, block: Floats,
) -> int:  # fmt: skip
    """Add transitions to the sums, of which those from `rho_sums` on may be empty. Return -1 if one is not finite.

    Where `block` has room, dense pairs of z and d are put there for the caller to add to A. Return their number.
    """
    (batch, v), blocked = step.unpack(call), 0
    for row in range(len(batch.outcomes)):
        if not step.begin(batch, row, theta, v) & step.advance_trace(batch, row, trace_decay, v):
            return -1
        rho, rewards = batch.outcomes[row, RHO], batch.rewards[row]
        step.count_columns(v.phi, squares, seen)
        step.add_rows(b, 1.0, rewards, v.z)
        if blocked < block.shape[1] and not is_sparse(v.z, v.d):
            for j in range(len(v.z)):
                block[0, blocked, j], block[1, blocked, j] = v.z[j], v.d[j]
            blocked += 1
        else:
            add_outer(a, 1.0, v.z, v.d, v.places, False)
        if len(rho_sums):
            rho_sums[RHO_SUM] += rho
            rho_sums[RHO_SQUARES] += rho * rho
            for r in range(len(rewards)):
                reward_squares[r] += rho * rewards[r] ** 2
        if len(c):
            add_outer(c, 1.0, v.phi, v.phi, v.places, True)
            add_outer(h, rho, v.d, v.d, v.places, True)
            step.add_rows(reward_d, rho, rewards, v.d)
    return blocked


class Solved(MatrixAlgorithm):
    """A method that only adds up sums, and solves for its weights when they are wanted.

    Its `theta` is from the last rebuild. What is learned does not depend on it, and reads do their own solves.
    """

    def __init__(self, task: Task, *names: str, solve_matrices: int) -> None:
        super().__init__(task, "a", "b", "squares", "seen", *names)
        self.rebuilds = DOUBLINGS if task.features > SLOW_SOLVE_FEATURES else EACH_TENTH
        self.longest_part = max(2**17 // task.features, min(2 * task.features, 2048))  # in the cache, or worth a pass
        block_bytes = 16 * self.longest_part * task.features + self.matrices_bytes(1)
        self.workspace_bytes = max(self.matrices_bytes(solve_matrices), block_bytes)

    @abstractmethod
    def solved(self, state: State, steps: int) -> Floats:
        """The weights after at least one transition: rewards x features."""

    def learn(self, state: State, call: Call, count: int) -> bool:
        a, block = state["a"], np.empty((2, count if count >= LEAST_BLOCK else 0, self.features))
        blocked = _add_up(
            call, self.trace_decay, state["theta"], a, state["b"], state["squares"], state["seen"],
            state.get("rho_sums", NO_VALUES), state.get("reward_squares", NO_VALUES), state.get("c", NO_MATRIX),
            state.get("h", NO_MATRIX), state.get("reward_d", NO_MATRIX), block,
        )  # fmt: skip
        if blocked > 0:
            a[: self.features] += block[1, :blocked].T @ block[0, :blocked]
        return blocked >= 0

    def rebuild(self, state: State, steps: int) -> None:
        state["theta"][:] = finite(self.solved(state, steps))

    def solve(self, state: State, steps: int) -> Solution:
        return Solution(finite(self.solved(state, steps)) if steps else self.weights(state))

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return {"a": total(state["a"]), "b": state["b"][reward].copy()}


class Lstd(Solved):
    def __init__(self, task: Task) -> None:
        super().__init__(task, solve_matrices=4)
        if QUICK_SOLVE_FEATURES < (k := task.features) <= SLOW_SOLVE_FEATURES:
            # A solve costs about as much as k transitions, so solves that are 4 k apart take a fifth of the time.
            self.rebuilds = step_counts(lambda steps: max(steps // 10, min(3 * steps, 4 * k)))

    def solved(self, state: State, steps: int) -> Floats:
        """A feature that has never been active, and starts at 0, stays there: it is left out, which tiles gain by."""
        theta = np.zeros_like(state["theta"])
        if len(self.task.theta0):
            theta[:] = self.task.theta0
        is_live = (state["seen"] > 0) | (theta[0] != 0)
        among = None if is_live.all() else np.flatnonzero(is_live)
        live = slice(None) if among is None else among
        a, scales = total(state["a"], among=among), self.column_scales(state)[live]
        a /= scales
        a /= scales[:, None]
        theta[:, live] = ridge_solution(a, state["b"][:, live] / scales, theta[:, live] * scales) / scales
        return theta


def ridge_solution(a: Floats, b: Floats, start: Floats) -> Floats:
    """LSTD with the automatic ridge, on columns scaled to a unit mean square. `a` is overwritten."""
    return solve(plus_diagonal(a, AUTOMATIC_RIDGE), (b + AUTOMATIC_RIDGE * start).T).T


METHOD = matrix_method(
    "lstd", "Least-squares TD: the TD solution of all the data so far", "Bradtke, Barto 1996; Boyan 2002",
    lambda task: Lstd(task) if task.settings.ridge == "auto" else RecursiveLstd(task),
    {"ridge": "auto", "trace_decay": 0.0, "theta0": None}, "O(k^2); O(k^3) a read, unless ridge is given",
)  # fmt: skip
