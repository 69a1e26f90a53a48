"""Least-squares policy evaluation (Nedic, Bertsekas 2003), on LSTD's A and b, and C = ridge I + sum phi phi^T."""

import numpy as np

from tdserve.learning.algorithms.base import Task
from tdserve.learning.algorithms.matrix import step
from tdserve.learning.algorithms.matrix.algorithm import (
    EACH_TENTH,
    MatrixAlgorithm,
    initial_ridge,
    matrix_method,
    refuse_under_safeguard,
)
from tdserve.learning.algorithms.matrix.solving import finite, plus_diagonal, solve
from tdserve.learning.algorithms.matrix.step import CALL, NO_MATRIX, Call, Vectors
from tdserve.learning.algorithms.matrix.sums import add_outer, multiply, multiply_sum, sherman_morrison, total
from tdserve.learning.algorithms.stepping import Schedule, schedule, step_size
from tdserve.learning.kernels.jit import FLOAT, OUT_MATRIX, OUT_VECTOR, Floats, inlined, kernel
from tdserve.learning.kernels.rows import add_scaled, dot
from tdserve.learning.model.arrays import State
from tdserve_client.batch import NO_VALUES


@inlined
def lspe(theta: Floats, a: Floats, b: Floats, c: Floats, c_inverse: Floats, alpha: float, v: Vectors) -> None:
    """theta += alpha C^-1 (b - A theta)."""
    residual = v.spare
    multiply_sum(a, theta, residual, v.places)
    for j in range(len(theta)):
        residual[j] = b[j] - residual[j]
    multiply(c_inverse, residual, v.u, v.places)
    if len(c):  # the safeguard: C^-1 is from the last rebuild, and a line search makes up for its age
        slope = dot(v.u, residual)
        multiply_sum(c, v.u, v.spare, v.places)
        alpha *= slope / max(dot(v.u, v.spare), 1e-6 * slope) if slope > 0.0 else 0.0
    add_scaled(theta, alpha, v.u)


@kernel(CALL, FLOAT, step.SCHEDULE, *[OUT_MATRIX] * 5, OUT_VECTOR, OUT_VECTOR)
def _learn(
    call: Call, trace_decay: float, alpha: Schedule, theta: Floats, a: Floats, b: Floats, c_inverse: Floats, c: Floats,
    squares: Floats, seen: Floats,
) -> bool:  # fmt: skip
    """Without the safeguard the last three are empty, and C^-1 is kept current."""
    batch, v = step.unpack(call)
    for row in range(len(batch.outcomes)):
        sound = step.begin(batch, row, theta, v) & step.advance_trace(batch, row, trace_decay, v)
        add_outer(a, 1.0, v.z, v.d, v.places, False)
        step.add_rows(b, 1.0, batch.rewards[row], v.z)
        if len(c):
            add_outer(c, 1.0, v.phi, v.phi, v.places, False)
            step.count_columns(v.phi, squares, seen)
        else:
            multiply(c_inverse, v.phi, v.u, v.places)
            sound &= sherman_morrison(c_inverse, v.u, v.phi, -1 / (1 + dot(v.phi, v.u)), 1.0)
        if not sound:
            return False
        for r in range(len(theta)):
            lspe(theta[r], a, b[r], c, c_inverse, step_size(*alpha, batch.steps + row) or 1.0, v)
    return step.is_finite(theta)


class Lspe(MatrixAlgorithm):
    def __init__(self, task: Task) -> None:
        self._safeguard = task.settings.safeguard
        super().__init__(task, "a", "b", "c_inverse", *(("c", "squares", "seen") if self._safeguard else ()))
        if self._safeguard:
            refuse_under_safeguard(task, "ridge")
            self.rebuilds, self.workspace_bytes = EACH_TENTH, self.matrices_bytes(6)
        self._ridge, self._alpha = initial_ridge(task), schedule(task.settings.alpha)

    def start(self, state: State) -> None:
        super().start(state)
        if not self._safeguard:
            np.fill_diagonal(state["c_inverse"], 1 / self._ridge)

    def learn(self, state: State, call: Call, count: int) -> bool:
        return _learn(
            call, self.trace_decay, self._alpha, state["theta"], state["a"], state["b"], state["c_inverse"],
            state.get("c", NO_MATRIX), state.get("squares", NO_VALUES), state.get("seen", NO_VALUES),
        )  # fmt: skip

    def rebuild(self, state: State, steps: int) -> None:
        scales = self.column_scales(state)
        units = np.outer(scales, scales)
        c = plus_diagonal(total(state["c"]) / units, 1.0)
        state["c_inverse"][:] = finite(solve(c, np.eye(self.features)) / units)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        own = {"c": total(state["c"])} if self._safeguard else {"c_inverse": state["c_inverse"].T.copy()}
        return {"a": total(state["a"]), "b": state["b"][reward].copy(), **own}


METHOD = matrix_method(
    "lspe", "Least-squares policy evaluation; may diverge off-policy", "Nedic, Bertsekas 2003", Lspe,
    {"alpha": "auto", "safeguard": True, "ridge": "auto", "trace_decay": 0.0, "theta0": None},
)  # fmt: skip
