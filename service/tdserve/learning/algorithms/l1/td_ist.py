"""td-ist: the minimiser of J(theta) + eta |theta|_1 over all the data (Meyer, Shen, Diepold, eq. 12-13).

With q = (b - A theta) / n, J is mean(rho delta^2) / 2 for msbe, q.(C / n)^-1 q / 2 for mspbe, and q.q / 2 for neu.
"""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tdserve.learning.algorithms.base import NotFiniteError, Task
from tdserve.learning.algorithms.l1 import fista
from tdserve.learning.algorithms.matrix.algorithm import matrix_method
from tdserve.learning.algorithms.matrix.lstd import RHO_SQUARES, RHO_SUM, Solved, ridge_solution
from tdserve.learning.algorithms.matrix.solving import finite, plus_diagonal
from tdserve.learning.algorithms.matrix.sums import total
from tdserve.learning.algorithms.one_thread import one_thread
from tdserve.learning.algorithms.stepping import MEYER, noise_span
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
        super().__init__(task, "rho_sums", "reward_squares", "c", "h", "reward_d", solve_matrices=12)

    @one_thread()
    def solved(self, state: State, steps: int) -> Floats:
        settings, weights = self.task.settings, []
        sums = _ScaledSums(state, steps, self.column_scales(state))
        hessian, slopes = sums.objective(str(settings.objective), settings.ridge)
        start = self.task.theta0 * sums.scales if len(self.task.theta0) else None
        for reward, linear in enumerate(slopes):
            if isinstance(settings.eta, float):
                theta = fista.minimise(hessian, linear, settings.eta / sums.scales, start)
                weights.append(sums.refit(reward, theta != 0) if settings.refit else theta)
            else:
                weights.append(sums.select(reward, hessian, linear, bool(settings.refit)))
        return np.array(weights) / sums.scales

    def expose(self, state: State, steps: int, reward: int) -> dict[str, Floats]:
        return super().expose(state, steps, reward) | {name: total(state[name], half=True) for name in "ch"}


class _ScaledSums:
    """The sums for columns scaled to a unit mean square. So are the weights in here.

    C is the sum of phi phi^T, H that of rho d d^T, and `reward_d` that of rho r d.
    """

    def __init__(self, state: State, steps: int, scales: Floats) -> None:
        units = np.outer(scales, scales)
        self.a, self.c, self.h = (total(state[name], half=name != "a") / units for name in "ach")
        self.b, self.reward_d = state["b"] / scales, state["reward_d"] / scales
        self.reward_squares, self.rho_sums = state["reward_squares"], state["rho_sums"]
        self.n, self.scales = steps, scales

    def objective(self, name: str, ridge: float | str | None) -> tuple[Floats, Floats]:
        """J's Hessian, and for each reward its downhill slope at zero."""
        if name == "msbe":
            return self.h / self.n, self.reward_d / self.n
        both, k = np.hstack([self.a, self.b.T]), len(self.a)
        weighted = both * self.scales[:, None] / math.sqrt(self.n) if name == "neu" else self._whiten(both, ridge)
        left = weighted[:, :k]
        return left.T @ left / self.n, weighted[:, k:].T @ left / self.n

    def _whiten(self, columns: Floats, ridge: float | str | None) -> Floats:
        """L^-1 columns, where C = L L^T."""
        given = ridge / self.scales**2 if isinstance(ridge, float) else 0.0
        c = finite(plus_diagonal(self.c.copy(), given))
        root = np.sqrt(np.where(c.diagonal() > 0, c.diagonal(), 1))
        c /= np.outer(root, root)
        return _solve_lower(_cholesky(c), columns / root[:, None])

    def refit(self, reward: int, support: NDArray[np.bool_]) -> Floats:
        """LSTD on the chosen features alone, which undoes their shrinkage."""
        theta = np.zeros(len(support))
        theta[support] = ridge_solution(self.a[np.ix_(support, support)], self.b[reward, support], theta[support])
        return theta

    def select(self, reward: int, hessian: Floats, linear: Floats, refit: bool) -> Floats:
        """Set each feature's penalty just above what noise would give it, then add those that the residual demands."""
        span, theta = noise_span(len(linear)), np.zeros(len(linear))
        spread = np.sqrt(np.maximum(hessian.diagonal(), 0) / self.n)
        for _ in range(2):
            penalised = fista.minimise(hessian, linear, span * self._noise(reward, theta) * spread)
            support = penalised != 0
            theta = self.refit(reward, support)
        if not refit:
            return penalised
        for _ in range(ADDING_ROUNDS):
            residual = self.b[reward] - self.a @ theta
            demanded = np.abs(residual) > span * self._noise(reward, theta) * np.sqrt(self.c.diagonal())
            if not (demanded & ~support).any():
                break
            support |= demanded
            theta = self.refit(reward, support)
        return theta

    def _noise(self, reward: int, theta: Floats) -> float:
        rewards = self.reward_squares[reward]
        errors = rewards - 2 * theta @ self.reward_d[reward] + theta @ self.h @ theta
        return noise_level(max(errors, 1e-6 * rewards), self.rho_sums, self.n)


def _cholesky(c: Floats) -> Floats:
    for jitter in JITTERS:
        with suppress(np.linalg.LinAlgError):
            return finite(np.asarray(np.linalg.cholesky(plus_diagonal(c, jitter)), np.float64))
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


def noise_level(squared_errors: float, rho_sums: Floats, steps: int) -> float:
    """The standard deviation of rho delta, from the sum of rho delta^2."""
    if not rho_sums[RHO_SUM] > 0:
        return 0.0
    return math.sqrt(abs(squared_errors / steps * (rho_sums[RHO_SQUARES] / rho_sums[RHO_SUM])))


METHOD = matrix_method(
    "td-ist", "The l1-penalised minimiser over all the data, by FISTA, then LSTD on the features kept", MEYER, TdIst,
    {"eta": "auto", "objective": "mspbe", "refit": True, "ridge": "auto", "theta0": None}, "O(k^2); O(k^3) a read",
)  # fmt: skip
