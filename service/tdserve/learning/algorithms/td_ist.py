"""td-ist: the minimiser of J(theta) + eta |theta|_1 over all the data (Meyer, Shen, Diepold, eq. 12-13).

With q = (b - A theta) / n, J is mean(rho delta^2) / 2 for msbe, q.(C / n)^-1 q / 2 for mspbe, and q.q / 2 for neu.
"""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms import fista, matrix
from tdserve.learning.algorithms.base import Method, NotFiniteError, Task
from tdserve.learning.algorithms.gradient import MEYER, noise_span
from tdserve.learning.algorithms.least_squares import (
    EXTRA,
    REWARD_SQUARES,
    RHO_SQUARES,
    RHO_SUM,
    B,
    Solved,
    matrices,
    ridge_solution,
)  # fmt: skip
from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State
from tdserve_client.errors import InvalidInput

JITTERS = 1e-11, 1e-8, 1e-5  # for C's unit diagonal, so that features may be singular; the first that works is used
ADDING_ROUNDS = 20


class TdIst(Solved):
    def __init__(self, task: Task) -> None:
        if task.settings.eta == "auto" and task.settings.objective != "mspbe":
            detail = f'eta "auto" needs the objective mspbe; give eta a number to use {task.settings.objective}'
            raise InvalidInput("bad_setting", detail, "eta")
        super().__init__(task, sums=3)

    @one_thread()
    def solved(self, state: State, steps: int) -> Floats:
        if not steps:
            return self.theta(state)
        settings = self.task.settings
        sums = _ScaledSums(state, steps, self.column_scales(state))
        hessian, linear = sums.objective(str(settings.objective), settings.ridge)
        if isinstance(settings.eta, float):
            start = self.task.theta0 * sums.scales if len(self.task.theta0) else None
            theta = fista.minimise(hessian, linear, settings.eta / sums.scales, start)
            theta = sums.refit(theta != 0) if settings.refit else theta
        else:
            theta = sums.select(hessian, linear, bool(settings.refit))
        return matrix.finite(theta / sums.scales)


class _ScaledSums:
    """The sums for columns scaled to a unit mean square. So are the weights in here."""

    def __init__(self, state: State, steps: int, scales: Floats) -> None:
        units = np.outer(scales, scales)
        self.a, self.c, self.h_matrix = (np.divide(total, units, out=total) for total in matrices(state))
        self.b, self.h = state["vectors"][B] / scales, state["vectors"][EXTRA] / scales
        self.totals, self.n, self.scales = state["totals"], steps, scales

    def objective(self, name: str, ridge: float | str | None) -> tuple[Floats, Floats]:
        """J's Hessian, and its downhill slope at zero."""
        if name == "msbe":
            return self.h_matrix / self.n, self.h / self.n
        both = np.column_stack([self.a, self.b])
        weighted = both * self.scales[:, None] / math.sqrt(self.n) if name == "neu" else self._whiten(both, ridge)
        product = weighted.T @ weighted / self.n
        return product[:-1, :-1], product[-1, :-1]

    def _whiten(self, columns: Floats, ridge: float | str | None) -> Floats:
        """L^-1 columns, where C = L L^T."""
        given = ridge / self.scales**2 if isinstance(ridge, float) else 0.0
        c = matrix.finite(matrix.plus_diagonal(self.c.copy(), given))
        root = np.sqrt(np.where(c.diagonal() > 0, c.diagonal(), 1))
        c /= np.outer(root, root)
        return _solve_lower(_cholesky(c), columns / root[:, None])

    def refit(self, support: NDArray[np.bool_]) -> Floats:
        """LSTD on the chosen features alone, which undoes their shrinkage."""
        theta = np.zeros(len(support))
        theta[support] = ridge_solution(self.a[np.ix_(support, support)], self.b[support], theta[support])
        return theta

    def select(self, hessian: Floats, linear: Floats, refit: bool) -> Floats:
        """Set each feature's penalty just above what noise would give it, then add those that the residual demands."""
        span, theta = noise_span(len(linear)), np.zeros(len(linear))
        spread = np.sqrt(np.maximum(hessian.diagonal(), 0) / self.n)
        for _ in range(2):
            penalised = fista.minimise(hessian, linear, span * self._noise(theta) * spread)
            support = penalised != 0
            theta = self.refit(support)
        if not refit:
            return penalised
        for _ in range(ADDING_ROUNDS):
            demanded = np.abs(self.b - self.a @ theta) > span * self._noise(theta) * np.sqrt(self.c.diagonal())
            if not (demanded & ~support).any():
                break
            support |= demanded
            theta = self.refit(support)
        return theta

    def _noise(self, theta: Floats) -> float:
        rewards = self.totals[REWARD_SQUARES]
        errors = rewards - 2 * theta @ self.h + theta @ self.h_matrix @ theta
        return noise_level(max(errors, 1e-6 * rewards), self.totals, self.n)


def _cholesky(c: Floats) -> Floats:
    for jitter in JITTERS:
        with suppress(np.linalg.LinAlgError):
            return matrix.finite(np.asarray(np.linalg.cholesky(matrix.plus_diagonal(c, jitter)), np.float64))
    raise NotFiniteError


def _solve_lower(lower: Floats, right: Floats) -> Floats:
    """Forward substitution by halves, in place. SciPy's would hold the GIL, and so stall the server."""
    half = len(lower) // 2
    if half < 16:
        right[:] = np.linalg.inv(lower) @ right
    else:
        right[half:] -= lower[half:, :half] @ _solve_lower(lower[:half, :half], right[:half])
        _solve_lower(lower[half:, half:], right[half:])
    return right


def noise_level(squared_errors: float, totals: Floats, steps: int) -> float:
    """The standard deviation of rho delta, from the sum of rho delta^2."""
    if not totals[RHO_SUM] > 0:
        return 0.0
    return math.sqrt(abs(squared_errors / steps * (totals[RHO_SQUARES] / totals[RHO_SUM])))


METHOD = Method(
    "td-ist", "The l1-penalised minimiser over all the data, by FISTA, then LSTD on the features kept", MEYER, TdIst,
    {"eta": "auto", "objective": "mspbe", "refit": True, "ridge": "auto", "theta0": None}, "O(k^2); O(k^3) a read",
        keeps_matrix=True,
)  # fmt: skip
