"""TD with a preconditioned update: theta += alpha P (rho delta phi).

ntd's P tracks the inverse of the mean of rho phi d^T, which makes the step Newton's; fpkf's tracks that of phi phi^T.
The literal forms keep P by the Sherman-Morrison formula, and nothing bounds it. The safeguarded forms rebuild a
regularised P from plain sums, in column scales m, and cut any step that would overshoot its own transition.
"""

import math

import numpy as np

from tdserve.learning.algorithms import scales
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
from tdserve.learning.algorithms.matrix.step import CALL, SCHEDULE, Call, Vectors
from tdserve.learning.algorithms.matrix.sums import add_outer, multiply, sherman_morrison, total
from tdserve.learning.algorithms.stepping import Schedule, schedule, step_size
from tdserve.learning.kernels.jit import INT, OUT_MATRIX, OUT_VECTOR, VECTOR, Floats, inlined, kernel
from tdserve.learning.kernels.outcomes import discount
from tdserve.learning.kernels.rows import dot
from tdserve.learning.model.arrays import State
from tdserve_client.batch import RHO
from tdserve_client.errors import InvalidInput

DAMPING = 100.0  # added to the scaled sums before they are inverted


@inlined
def ntd(theta: Floats, a_inverse: Floats, alpha: float, beta: float, rho: float, v: Vectors) -> bool:
    """theta -= alpha A^-1 rho delta phi;  then A = (1 - beta) A - beta rho phi d^T. Say whether A^-1 is finite."""
    multiply(a_inverse, v.phi, v.u, v.places)
    step.add_rows(theta, -alpha * rho, v.delta, v.u)
    weight = beta * rho / (1 - beta - beta * rho * dot(v.d, v.u))
    return sherman_morrison(a_inverse, v.u, v.d, weight, 1 / (1 - beta))


@inlined
def fpkf(theta: Floats, c_inverse: Floats, alpha: float, n: int, rho: float, v: Vectors) -> bool:
    """C += phi phi^T;  then theta += alpha n C^-1 rho delta phi, at the nth transition. Say whether C^-1 is finite."""
    multiply(c_inverse, v.phi, v.u, v.places)
    gain = 1 / (1 + dot(v.phi, v.u))  # the new C^-1 phi is gain u
    step.add_rows(theta, alpha * n * rho * gain, v.delta, v.u)
    return sherman_morrison(c_inverse, v.u, v.phi, -gain, 1.0)


@inlined
def safeguarded(theta: Floats, inverse: Floats, per_scale: Floats, alpha: float, rho: float, v: Vectors) -> None:
    """u = P (phi / m);  theta += alpha rho delta (u / m) / max(1, alpha rho |u| |d / m|)."""
    d_norm = 0.0
    for j in range(len(v.u)):
        v.spare[j] = v.phi[j] * per_scale[j]
        d_norm += (v.d[j] * per_scale[j]) ** 2
    multiply(inverse, v.spare, v.u, v.places)
    length = alpha * rho / max(1.0, alpha * rho * math.sqrt(dot(v.u, v.u) * d_norm))
    for j in range(len(v.u)):
        v.u[j] *= per_scale[j]
    step.add_rows(theta, length, v.delta, v.u)


@kernel(CALL, INT, SCHEDULE, SCHEDULE, OUT_MATRIX, OUT_MATRIX)
def _learn_literally(
    call: Call, is_ntd: bool, alphas: Schedule, betas: Schedule, theta: Floats, inverse: Floats
) -> bool:
    batch, v = step.unpack(call)
    for row in range(len(batch.outcomes)):
        sound, t, rho = step.begin(batch, row, theta, v), batch.steps + row, batch.outcomes[row, RHO]
        if is_ntd:
            sound &= ntd(theta, inverse, step_size(*alphas, t), step_size(*betas, t), rho, v)
        else:
            sound &= fpkf(theta, inverse, step_size(*alphas, t), t + 1, rho, v)
        if not sound:
            return False
    return step.is_finite(theta)


@kernel(CALL, INT, SCHEDULE, VECTOR, *[OUT_MATRIX] * 3, *[OUT_VECTOR] * 3)
def _learn_safely(
    call: Call, is_ntd: bool, alphas: Schedule, theta0: Floats, theta: Floats, inverse: Floats, running: Floats,
    scale: Floats, top: Floats, per_scale: Floats,
) -> bool:  # fmt: skip
    batch, v = step.unpack(call)
    for row in range(len(batch.outcomes)):
        if not step.begin(batch, row, theta, v):
            return False
        if _clip(theta, theta0, scale, top, per_scale, v):
            step.set_difference(v, discount(batch.outcomes, row))
            for r in range(len(theta)):
                v.delta[r] = batch.rewards[row, r] - dot(theta[r], v.d)
        rho = batch.outcomes[row, RHO]
        if rho > 0.0:
            safeguarded(theta, inverse, per_scale, step_size(*alphas, batch.steps + row), rho, v)
        add_outer(running, rho if is_ntd else 1.0, v.phi, v.d if is_ntd else v.phi, v.places, False)
    return step.is_finite(theta)


@inlined
def _clip(theta: Floats, theta0: Floats, scale: Floats, top: Floats, per_scale: Floats, v: Vectors) -> bool:
    """Update the column scales and clip the rows. Say whether that may have changed the TD error."""
    if not scales.is_unusual(v.phi, v.phi_next, scale, top):
        for j in range(len(v.phi)):
            scales.raise_top(v.phi, top, j)
        return False
    for j in range(len(v.phi)):
        factor, start = scales.take_in(v.phi, v.phi_next, scale, top, j), theta0[j] if len(theta0) else 0.0
        per_scale[j] = scales.reciprocal(scale[j])
        for r in range(len(theta) if factor != 1.0 else 0):
            theta[r, j] = start + factor * (theta[r, j] - start)
    return True


def _alphas(task: Task) -> Schedule:
    span = task.features + 10.0
    own = (1 / span, 3 * span, 1.0) if task.settings.algorithm == "ntd" else (1 / span, 100 * span, 0.5)
    return own if task.settings.alpha == "auto" else schedule(task.settings.alpha)


class Literal(MatrixAlgorithm):
    def __init__(self, task: Task) -> None:
        self._is_ntd = task.settings.algorithm == "ntd"
        self._inverse = "a_inverse" if self._is_ntd else "c_inverse"
        super().__init__(task, self._inverse)
        self._ridge, self._alphas = initial_ridge(task), _alphas(task)
        self._betas = (2**-0.9, 2.0, 0.9) if task.settings.beta == "auto" else schedule(task.settings.beta)
        if self._betas[0] >= 1:
            raise InvalidInput("bad_setting", "ntd's beta must be below 1; unless given, it equals alpha", "beta")

    def start(self, state: State) -> None:
        super().start(state)
        np.fill_diagonal(state[self._inverse], (-1 if self._is_ntd else 1) / self._ridge)

    def learn(self, state: State, call: Call, count: int) -> bool:
        return _learn_literally(call, self._is_ntd, self._alphas, self._betas, state["theta"], state[self._inverse])

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return {self._inverse: state[self._inverse].T.copy()}


class Safeguarded(MatrixAlgorithm):
    """Its inverse is P, for columns divided by their scales."""

    rebuilds = EACH_TENTH

    def __init__(self, task: Task) -> None:
        refuse_under_safeguard(task, "beta", "ridge")
        self._is_ntd = task.settings.algorithm == "ntd"
        self._inverse, self._sum = ("a_inverse", "a") if self._is_ntd else ("c_inverse", "c")
        super().__init__(task, self._inverse, self._sum, "scale", "top", "per_scale")
        self._alphas, self.workspace_bytes = _alphas(task), self.matrices_bytes(6)

    def start(self, state: State) -> None:
        super().start(state)
        if self.task.unit_scale:
            state["scale"][:] = state["top"][:] = state["per_scale"][:] = self.task.unit_scale()

    def learn(self, state: State, call: Call, count: int) -> bool:
        return _learn_safely(
            call, self._is_ntd, self._alphas, self.task.theta0, state["theta"], state[self._inverse], state[self._sum],
            state["scale"], state["top"], state["per_scale"],
        )  # fmt: skip

    def rebuild(self, state: State, steps: int) -> None:
        """With X the scaled sum: P = n (X^T X + DAMPING)^-1 X^T for ntd, and n (X + DAMPING)^-1 for fpkf."""
        x = _per_scale(state, total(state[self._sum]))
        square, right = (x.T @ x, x.T) if self._is_ntd else (x, np.eye(self.features))
        state[self._inverse][:] = finite(steps * solve(plus_diagonal(square, DAMPING), right).T)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        """The paper's A is the negative of the mean of phi d^T, and its C is a sum."""
        inverse = _per_scale(state, state[self._inverse].T.copy())
        return {self._inverse: inverse * (-1 if self._is_ntd else 1 / max(steps, 1))}


def _per_scale(state: State, square: Floats) -> Floats:
    square *= state["per_scale"]
    square *= state["per_scale"][:, None]
    return square


def _build(task: Task) -> MatrixAlgorithm:
    return Safeguarded(task) if task.settings.safeguard else Literal(task)


METHODS = (
    matrix_method(
        "ntd", "Newton TD: the update is preconditioned by the inverse of A",
        "Yao, Bhatnagar, Szepesvari, Temporal Difference Learning by Direct Preconditioning", _build,
        {"alpha": "auto", "beta": "auto", "safeguard": True, "ridge": "auto", "theta0": None},
    ),
    matrix_method(
        "fpkf", "Fixed-point Kalman filter: the update is preconditioned by the inverse of C", "Choi, Van Roy 2006",
        _build, {"alpha": "auto", "safeguard": True, "ridge": "auto", "theta0": None},
    ),
)  # fmt: skip
