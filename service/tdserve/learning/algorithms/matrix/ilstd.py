"""Incremental LSTD (Geramifard, Bowling, Sutton 2006), which keeps the residual mu = b - A theta current."""

from tdserve.learning.algorithms.base import Task
from tdserve.learning.algorithms.matrix import step
from tdserve.learning.algorithms.matrix.algorithm import MatrixAlgorithm, matrix_method
from tdserve.learning.algorithms.matrix.step import CALL, Call, Vectors
from tdserve.learning.algorithms.matrix.sums import add_outer, multiply_sum, total
from tdserve.learning.algorithms.stepping import Schedule, schedule, step_size
from tdserve.learning.kernels.jit import INT, OUT_MATRIX, OUT_VECTOR, Floats, inlined, kernel
from tdserve.learning.kernels.rows import add_scaled, fill
from tdserve.learning.model.arrays import State


@inlined
def ilstd(theta: Floats, mu: Floats, a: Floats, alpha: float, is_automatic: bool, v: Vectors) -> None:
    """theta_j += alpha mu_j, for the j where mu is largest in size;  mu -= alpha mu_j A e_j."""
    best, column = _largest(mu), v.spare
    fill(v.u, 0.0)
    v.u[best] = 1.0
    multiply_sum(a, v.u, column, v.places)
    if is_automatic:  # never take mu_j past zero, as a large rho would
        alpha /= max(1.0, alpha * column[best])
    change = alpha * mu[best]
    theta[best] += change
    add_scaled(mu, -change, column)


@inlined
def _largest(x: Floats) -> int:
    best = 0
    for j in range(len(x)):
        if abs(x[j]) > abs(x[best]):
            best = j
    return best


@kernel(CALL, step.SCHEDULE, INT, *[OUT_MATRIX] * 4, OUT_VECTOR, OUT_VECTOR)
def _learn(
    call: Call, given: Schedule, updates: int, theta: Floats, a: Floats, b: Floats, mu: Floats, squares: Floats,
    seen: Floats,
) -> bool:  # fmt: skip
    batch, v = step.unpack(call)
    for row in range(len(batch.outcomes)):
        if not step.begin(batch, row, theta, v) & step.advance_trace(batch, row, 0.0, v):
            return False
        add_outer(a, 1.0, v.z, v.d, v.places, False)
        step.add_rows(b, 1.0, batch.rewards[row], v.z)
        step.add_rows(mu, 1.0, v.delta, v.z)
        step.count_columns(v.phi, squares, seen)
        alpha, largest = step_size(*given, batch.steps + row), squares[_largest(squares)]
        automatic = 1 / largest if largest > 0.0 else 0.0
        for r in range(len(theta)):
            for _ in range(updates):
                ilstd(theta[r], mu[r], a, alpha or automatic, not alpha, v)
    return step.is_finite(theta) and step.is_finite(mu)


class Ilstd(MatrixAlgorithm):
    _NAMES = "a", "b", "residual", "squares", "seen"

    def __init__(self, task: Task) -> None:
        super().__init__(task, *self._NAMES)
        self._tuning = schedule(task.settings.alpha), task.settings.updates_per_step or 1

    def learn(self, state: State, call: Call, count: int) -> bool:
        return _learn(call, *self._tuning, state["theta"], *[state[name] for name in self._NAMES])

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return {"a": total(state["a"]), "b": state["b"][reward].copy(), "mu": state["residual"][reward].copy()}


METHOD = matrix_method(
    "ilstd", "Incremental LSTD: a few weights a step; may diverge off-policy", "Geramifard, Bowling, Sutton 2006",
    Ilstd, {"alpha": "auto", "updates_per_step": 1, "theta0": None},
)  # fmt: skip
