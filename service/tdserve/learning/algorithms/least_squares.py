"""The methods built on the sums A = sum z d^T, b = sum r z and C = sum phi phi^T, where d = phi - g phi_next.

lstd    theta = (ridge + A)^-1 (b + ridge theta0)
lspe    theta += alpha C^-1 (b - A theta)
ilstd   theta_j += alpha (b - A theta)_j, for the j where that is largest
"""

import math
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from tdserve.learning.algorithms import matrix
from tdserve.learning.algorithms.base import TD_ERROR, Method, Solution, Task
from tdserve.learning.algorithms.matrix import PHI, THETA, TRACE, D, MatrixMethod, U, V, begin_step
from tdserve.learning.algorithms.scales import TINY, size
from tdserve.learning.algorithms.stepping import LAST_DISCOUNT, schedule, step_size
from tdserve.learning.algorithms.sums import add_outer, multiply, multiply_sum, sherman_morrison, total
from tdserve.learning.kernels.jit import Floats, Ints, inlined, kernel
from tdserve.learning.kernels.outcomes import discount, ends_episode
from tdserve.learning.kernels.rows import add_scaled, all_finite, dot, fill
from tdserve.learning.model.arrays import State
from tdserve_client.batch import REWARD, RHO, Rows

SUMS_ONLY, LSTD_RECURSION, LSPE, LSPE_RECURSION, ILSTD = range(5)
B, SQUARES, SEEN, EXTRA = range(1, 5)  # rows of "vectors". EXTRA is ilstd's b - A theta, or td-ist's sum rho r d
A, C, H = range(3)  # of "sums", as many as a method keeps. H is sum rho d d^T
RHO_SUM, RHO_SQUARES, REWARD_SQUARES = range(3)  # of "totals". The last is sum rho r^2
QUICK_SOLVE_FEATURES = 1024
AUTOMATIC_RIDGE = 0.01  # times each column's mean square
FAINT = 1e-12  # the least scale. A column seen only in its far tail, as RBFs are, must not get a weight that overflows


class Tuning(NamedTuple):
    method: float
    alpha: float  # 0 for the method's own
    alpha_offset: float
    alpha_power: float
    decay: float
    updates: float


TUNINGS = len(Tuning._fields)


@inlined
def _is_half(which: int, sums: int) -> bool:
    """Whether only a triangle is kept: of td-ist's two symmetric sums, by which no kernel multiplies."""
    return which != A and sums > H


@inlined
def _accumulate(
    vectors: Floats, sums: Floats, totals: Floats, scratch: Floats, places: Ints, reward: float, rho: float
) -> None:
    phi = scratch[PHI]
    add_scaled(vectors[B], reward, scratch[TRACE])
    for j in range(len(phi)):
        vectors[SQUARES, j] += size(phi[j]) ** 2
        vectors[SEEN, j] += 1.0 if size(phi[j]) > 0.0 else 0.0
    totals[RHO_SUM] += rho
    totals[RHO_SQUARES] += rho * rho
    totals[REWARD_SQUARES] += rho * reward * reward
    if len(sums) > H:
        add_scaled(vectors[EXTRA], rho * reward, scratch[D])
    for which in range(len(sums)):
        left, right, weight = (TRACE, D, 1.0) if which == A else (PHI, PHI, 1.0) if which == C else (D, D, rho)
        add_outer(sums[which], weight, scratch[left], scratch[right], places, _is_half(which, len(sums)))


@inlined
def _add_to_inverse(inverse: Floats, left: Floats, right: Floats, u: Floats, places: Ints) -> tuple[float, bool]:
    """Keep P = M^-1 as M gains left right^T. The new P left is u times the returned gain."""
    multiply(inverse, left, u, places)
    gain = 1 / (1 + dot(right, u))
    return gain, sherman_morrison(inverse, u, right, -gain, 1.0)


@inlined
def _lspe(
    vectors: Floats, sums: Floats, inverse: Floats, scratch: Floats, places: Ints, alpha: float, safeguard: bool
) -> None:
    """With the safeguard, the inverse is the last rebuild's, and a line search makes up for its age."""
    residual, u = scratch[V], scratch[U]
    multiply_sum(sums[A], vectors[THETA], residual, places)
    for j in range(len(u)):
        residual[j] = vectors[B, j] - residual[j]
    multiply(inverse, residual, u, places)
    if safeguard:
        slope = dot(u, residual)
        multiply_sum(sums[C], u, residual, places)
        alpha *= slope / max(dot(u, residual), 1e-6 * slope) if slope > 0.0 else 0.0
    add_scaled(vectors[THETA], alpha, u)


@inlined
def _ilstd(vectors: Floats, sums: Floats, scratch: Floats, places: Ints, alpha: float, updates: int) -> None:
    """The automatic step never takes an entry of the residual past zero, as a large rho would make it do."""
    residual, automatic = vectors[EXTRA], alpha == 0.0
    if automatic:
        largest = 0.0
        for j in range(len(residual)):
            largest = max(largest, vectors[SQUARES, j])
        alpha = 1 / largest if largest > 0.0 else 0.0
    for _ in range(updates):
        best = 0
        for j in range(len(residual)):
            if abs(residual[j]) > abs(residual[best]):
                best = j
        fill(scratch[U], 0.0)
        scratch[U, best] = 1.0
        multiply_sum(sums[A], scratch[U], scratch[V], places)
        step = alpha * residual[best] / (max(1.0, alpha * scratch[V, best]) if automatic else 1.0)
        vectors[THETA, best] += step
        add_scaled(residual, -step, scratch[V])


@kernel(*matrix.KERNEL_TYPES)
def _learn(
    values: Floats, indptr: Ints, indices: Ints, next_values: Floats, next_indptr: Ints, next_indices: Ints,
    outcomes: Floats, steps: int, settings: Floats, _theta0: Floats, vectors: Floats, sums: Floats, inverse: Floats,
    totals: Floats, carry: Floats, scratch: Floats, places: Ints, predictions: Floats,
) -> bool:  # fmt: skip
    tuning = Tuning(*to_fixed_tuple(settings, TUNINGS))
    phi, phi_next = Rows(values, indptr, indices), Rows(next_values, next_indptr, next_indices)
    theta, z, method = vectors[THETA], scratch[TRACE], tuning.method
    for row in range(len(outcomes)):
        sound = begin_step(phi, phi_next, outcomes, row, theta, scratch, predictions)
        rho, delta = outcomes[row, RHO], predictions[row, TD_ERROR]
        keep = carry[LAST_DISCOUNT] * tuning.decay
        for j in range(len(z)):
            z[j] = rho * ((keep * z[j] if abs(z[j]) > TINY else 0.0) + scratch[PHI, j])
        sound &= math.isfinite(dot(z, z))  # which bounds every sum
        _accumulate(vectors, sums, totals, scratch, places, outcomes[row, REWARD], rho)

        alpha = step_size(tuning.alpha, tuning.alpha_offset, tuning.alpha_power, steps + row)
        if method in (LSTD_RECURSION, LSPE_RECURSION):
            left, right = (TRACE, D) if method == LSTD_RECURSION else (PHI, PHI)
            gain, stayed_finite = _add_to_inverse(inverse, scratch[left], scratch[right], scratch[U], places)
            sound &= stayed_finite
            if method == LSTD_RECURSION:
                add_scaled(theta, gain * delta, scratch[U])
        if method in (LSPE, LSPE_RECURSION):
            _lspe(vectors, sums, inverse, scratch, places, alpha or 1.0, method == LSPE)
        elif method == ILSTD:
            add_scaled(vectors[EXTRA], delta, z)
            _ilstd(vectors, sums, scratch, places, alpha, int(tuning.updates))
        if not sound:
            return False
        carry[LAST_DISCOUNT] = discount(outcomes, row)
        if ends_episode(outcomes, row):
            fill(z, 0.0)
    return all_finite(theta) and all_finite(vectors[EXTRA])


def matrices(state: State) -> list[Floats]:
    """A, C and H, as far as the method keeps them."""
    sums = state["sums"]
    return [total(running, _is_half.py_func(which, len(sums))) for which, running in enumerate(sums)]  # type: ignore[attr-defined]


class LeastSquares(MatrixMethod):
    def __init__(self, task: Task, method: int, *, sums: int) -> None:
        settings = task.settings
        tuning = Tuning(method, *schedule(settings.alpha), settings.trace_decay or 0.0, settings.updates_per_step or 1)
        recursive = method in (LSTD_RECURSION, LSPE_RECURSION)
        super().__init__(
            task, _learn, tuning, vectors=EXTRA + 1, sums=sums, inverse=recursive or method == LSPE,
            rebuilds=method in (SUMS_ONLY, LSPE),
        )  # fmt: skip
        self._ridge = matrix.initial_ridge(task) if recursive else None

    def start(self, state: State) -> None:
        super().start(state)
        if self._ridge:
            np.fill_diagonal(state["inverse"], 1 / self._ridge)

    def upkeep(self, state: State, steps: int) -> None:
        """Only the subclasses rebuild."""

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        exposed = dict(zip("ach", matrices(state), strict=False))
        exposed["b"] = state["vectors"][B].copy()
        if self._ridge:
            exposed["c_inverse" if "a" in exposed else "a_inverse"] = state["inverse"].T.copy()
        return exposed

    def column_scales(self, state: State) -> Floats:
        """The root mean square of each column's non-zero values; 1 where there are none, or where 1 is its range."""
        squares, seen = state["vectors"][SQUARES], state["vectors"][SEEN]
        known = self.task.unit_scale() if self.task.unit_scale else False
        scales = np.sqrt(squares / np.maximum(seen, 1))
        return np.where(known | (squares <= 0), 1.0, np.maximum(scales, FAINT * min(scales.max(), 1.0)))


class Solved(LeastSquares):
    """A method whose weights are worked out from the sums when they are wanted."""

    def __init__(self, task: Task, sums: int = 1) -> None:
        super().__init__(task, SUMS_ONLY, sums=sums)
        if (
            task.features > QUICK_SOLVE_FEATURES
        ):  # what is learned does not depend on these solves, and reads do their own
            self._rebuilds = matrix.DOUBLINGS

    def upkeep(self, state: State, steps: int) -> None:
        state["vectors"][THETA] = self.solved(state, steps)

    def solve(self, state: State, steps: int) -> Solution:
        return Solution(self.solved(state, steps)[None])

    def solved(self, state: State, steps: int) -> Floats:
        """A feature that has never been active, and starts at 0, stays there: it is left out, which tiles gain by."""
        theta = self.task.theta0.copy() if len(self.task.theta0) else np.zeros(self.features)
        live = np.flatnonzero((state["vectors"][SEEN] > 0) | (theta != 0))
        scales = self.column_scales(state)[live]
        a = total(state["sums"][A], among=live if len(live) < self.features else None)
        a /= np.outer(scales, scales)
        theta[live] = ridge_solution(a, state["vectors"][B, live] / scales, theta[live] * scales) / scales
        return matrix.finite(theta)


def ridge_solution(a: Floats, b: Floats, start: Floats) -> Floats:
    """LSTD with the automatic ridge, on columns scaled to a unit mean square. `a` is overwritten."""
    return matrix.solve(matrix.plus_diagonal(a, AUTOMATIC_RIDGE), b + AUTOMATIC_RIDGE * start)


class SafeguardedLspe(LeastSquares):
    def __init__(self, task: Task) -> None:
        matrix.refuse_under_safeguard(task, "ridge")
        super().__init__(task, LSPE, sums=2)

    def upkeep(self, state: State, steps: int) -> None:
        scales = self.column_scales(state)
        units = np.outer(scales, scales)
        c = matrix.plus_diagonal(total(state["sums"][C]) / units, 1.0)
        state["inverse"][:] = matrix.finite(matrix.solve(c, np.eye(self.features)) / units)


class Ilstd(LeastSquares):
    def __init__(self, task: Task) -> None:
        super().__init__(task, ILSTD, sums=1)

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return {**super().expose(state, steps, reward), "mu": state["vectors"][EXTRA].copy()}


def _lstd(task: Task) -> LeastSquares:
    return Solved(task) if task.settings.ridge == "auto" else LeastSquares(task, LSTD_RECURSION, sums=0)


def _lspe_method(task: Task) -> LeastSquares:
    return SafeguardedLspe(task) if task.settings.safeguard else LeastSquares(task, LSPE_RECURSION, sums=1)


METHODS = (
    Method(
        "lstd", "Least-squares TD: the TD solution of all the data so far", "Bradtke, Barto 1996; Boyan 2002", _lstd,
        {"ridge": "auto", "trace_decay": 0.0, "theta0": None}, "O(k^2); O(k^3) a read, unless ridge is given",
        keeps_matrix=True,
    ),
    Method(
        "lspe", "Least-squares policy evaluation; may diverge off-policy", "Nedic, Bertsekas 2003", _lspe_method,
        {"alpha": "auto", "safeguard": True, "ridge": "auto", "trace_decay": 0.0, "theta0": None}, "O(k^2)",
        keeps_matrix=True,
    ),
    Method(
        "ilstd", "Incremental LSTD: a few weights a step; may diverge off-policy", "Geramifard, Bowling, Sutton 2006",
        Ilstd, {"alpha": "auto", "updates_per_step": 1, "theta0": None}, "O(k^2)",
        keeps_matrix=True,
    ),
)  # fmt: skip
