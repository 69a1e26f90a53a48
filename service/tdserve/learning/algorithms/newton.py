"""TD with a preconditioned update: theta += alpha P (rho delta phi).

ntd's P tracks the inverse of the mean of rho phi d^T, which makes the step Newton's; fpkf's tracks that of phi phi^T.
The literal forms keep P by the Sherman-Morrison formula, and nothing bounds it. The safeguarded forms rebuild a
regularised P from plain sums, in column scales, and cut any step that would overshoot its own transition.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tdserve.learning.algorithms import matrix, scales
from tdserve.learning.algorithms.base import TD_ERROR, Method, Task
from tdserve.learning.algorithms.matrix import NEXT, PHI, THETA, D, MatrixMethod, U, V, begin_step, td_error
from tdserve.learning.algorithms.stepping import schedule, step_size
from tdserve.learning.algorithms.sums import add_outer, multiply, sherman_morrison, total
from tdserve.learning.kernels.jit import Floats, Ints, inlined, kernel
from tdserve.learning.kernels.rows import add_scaled, all_finite, dot
from tdserve.learning.model.arrays import State
from tdserve_client.batch import RHO, Rows
from tdserve_client.errors import InvalidInput

SCALE, TOP, PER_SCALE = range(1, 4)  # rows of "vectors"; the last is 1 / SCALE
DAMPING = 100.0  # added to the scaled sums before they are inverted


class Tuning(NamedTuple):
    newton: float  # ntd, not fpkf
    safeguard: float
    alpha: float
    alpha_offset: float
    alpha_power: float
    beta: float
    beta_offset: float
    beta_power: float


TUNINGS = len(Tuning._fields)


@inlined
def _clip(vectors: Floats, scratch: Floats, theta0: Floats) -> bool:
    """Update the column scales and clip the rows. Say whether that may have changed the TD error."""
    phi, phi_next, scale, top = scratch[PHI], scratch[NEXT], vectors[SCALE], vectors[TOP]
    if not scales.is_unusual(phi, phi_next, scale, top):
        for j in range(len(phi)):
            scales.raise_top(phi, top, j)
        return False
    for j in range(len(phi)):
        factor = scales.take_in(phi, phi_next, scale, top, j)
        vectors[PER_SCALE, j] = scales.reciprocal(scale[j])
        if factor != 1.0:
            start = theta0[j] if len(theta0) else 0.0
            vectors[THETA, j] = start + factor * (vectors[THETA, j] - start)
    return True


@inlined
def _safeguarded_step(
    vectors: Floats, inverse: Floats, scratch: Floats, places: Ints, step: float, delta: float
) -> None:
    """u = P (phi / m);  theta += step delta (u / m) / max(1, step |u| |d / m|)."""
    per_scale, u, scaled = vectors[PER_SCALE], scratch[U], scratch[V]
    d_norm = 0.0
    for j in range(len(u)):
        scaled[j] = scratch[PHI, j] * per_scale[j]
        d_norm += (scratch[D, j] * per_scale[j]) ** 2
    multiply(inverse, scaled, u, places)
    factor = step * delta / max(1.0, step * math.sqrt(dot(u, u) * d_norm))
    for j in range(len(u)):
        vectors[THETA, j] += factor * u[j] * per_scale[j]


@kernel(*matrix.KERNEL_TYPES)
def _learn(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, steps: int, settings: Floats, theta0: Floats, vectors: Floats, sums: Floats, inverse: Floats,
    _totals: Floats, _carry: Floats, scratch: Floats, places: Ints, predictions: Floats,
) -> bool:  # fmt: skip
    tuning = Tuning(*to_fixed_tuple(settings, TUNINGS))
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    theta, u = vectors[THETA], scratch[U]
    right = scratch[D if tuning.newton else PHI]  # the matrix gains phi right^T
    for row in range(len(outcomes)):
        sound = begin_step(phi, phi_next, outcomes, row, theta, scratch, predictions)
        t, rho, delta = steps + row, outcomes[row, RHO], predictions[row, TD_ERROR]
        alpha = step_size(tuning.alpha, tuning.alpha_offset, tuning.alpha_power, t)
        if tuning.safeguard:
            if _clip(vectors, scratch, theta0):
                delta = td_error(outcomes, row, theta, scratch)
            if rho > 0.0:
                _safeguarded_step(vectors, inverse, scratch, places, alpha * rho, delta)
            add_outer(sums[0], rho if tuning.newton else 1.0, scratch[PHI], right, places, False)
        else:
            multiply(inverse, scratch[PHI], u, places)
            if tuning.newton:  # P inverts M = (1 - beta) M - beta rho phi d^T, and theta moves first
                beta = step_size(tuning.beta, tuning.beta_offset, tuning.beta_power, t)
                step, keep = -alpha, 1 - beta
                weight = beta * rho / (keep - beta * rho * dot(right, u))
            else:  # P inverts C += phi phi^T, and theta moves by the new P, times the number of transitions
                weight, keep = -1 / (1 + dot(right, u)), 1.0
                step = -alpha * (t + 1) * weight
            add_scaled(theta, step * rho * delta, u)
            sound &= sherman_morrison(inverse, u, right, weight, 1 / keep)
        if not sound:
            return False
    return all_finite(theta)


class Preconditioned(MatrixMethod):
    def __init__(self, task: Task, newton: bool) -> None:
        settings, span = task.settings, task.features + 10.0
        self._newton, self._safeguard = newton, bool(settings.safeguard)
        if self._safeguard:
            matrix.refuse_under_safeguard(task, "beta", "ridge")
        self._ridge = matrix.initial_ridge(task)
        own_alpha = (1 / span, 3 * span, 1.0) if newton else (1 / span, 100 * span, 0.5)
        alpha = own_alpha if settings.alpha == "auto" else schedule(settings.alpha)
        beta = (2**-0.9, 2.0, 0.9) if settings.beta == "auto" else schedule(settings.beta)
        if beta[0] >= 1:
            raise InvalidInput("bad_setting", "ntd's beta must be below 1; unless given, it equals alpha", "beta")
        super().__init__(
            task, _learn, Tuning(newton, self._safeguard, *alpha, *beta), vectors=PER_SCALE + 1,
            sums=int(self._safeguard), inverse=True, rebuilds=self._safeguard,
        )  # fmt: skip

    def start(self, state: State) -> None:
        super().start(state)
        if not self._safeguard:
            np.fill_diagonal(state["inverse"], (-1 if self._newton else 1) / self._ridge)
        elif self.task.unit_scale:
            state["vectors"][SCALE:] = self.task.unit_scale()

    def upkeep(self, state: State, steps: int) -> None:
        """With X the scaled sum: P = n (X^T X + DAMPING)^-1 X^T for ntd, and n (X + DAMPING)^-1 for fpkf."""
        x = self._per_scale(state, total(state["sums"][0]))
        square, right = (x.T @ x, x.T) if self._newton else (x, np.eye(self.features))
        state["inverse"][:] = matrix.finite(steps * matrix.solve(matrix.plus_diagonal(square, DAMPING), right).T)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        inverse = state["inverse"].T.copy()
        if self._safeguard:  # the paper's A is the negative of the mean of phi d^T, and its C is a sum
            inverse = self._per_scale(state, inverse) * (-1 if self._newton else 1 / max(steps, 1))
        return {"a_inverse" if self._newton else "c_inverse": inverse}

    @staticmethod
    def _per_scale(state: State, square: Floats) -> Floats:
        square *= state["vectors"][PER_SCALE]
        square *= state["vectors"][PER_SCALE][:, None]
        return square


METHODS = (
    Method(
        "ntd", "Newton TD: the update is preconditioned by the inverse of A",
        "Yao, Bhatnagar, Szepesvari, Temporal Difference Learning by Direct Preconditioning",
        partial(Preconditioned, newton=True),
        {"alpha": "auto", "beta": "auto", "safeguard": True, "ridge": "auto", "theta0": None}, "O(k^2)",
        keeps_matrix=True,
    ),
    Method(
        "fpkf", "Fixed-point Kalman filter: the update is preconditioned by the inverse of C", "Choi, Van Roy 2006",
        partial(Preconditioned, newton=False), {"alpha": "auto", "safeguard": True, "ridge": "auto", "theta0": None},
        "O(k^2)",
        keeps_matrix=True,
    ),
)  # fmt: skip
