"""lars-td: the l1-penalised TD fixed point (Kolter, Ng 2009).

With c = (b - A theta) / n, it is the theta where c_j = eta sign(theta_j) on the support and |c_j| <= eta elsewhere.
"""

import math

import numpy as np

from tdserve.learning.algorithms import matrix
from tdserve.learning.algorithms.base import Method
from tdserve.learning.algorithms.gradient import noise_span
from tdserve.learning.algorithms.least_squares import REWARD_SQUARES, SQUARES, A, B, Solved
from tdserve.learning.algorithms.path import follow_path
from tdserve.learning.algorithms.sums import total
from tdserve.learning.algorithms.td_ist import noise_level
from tdserve.learning.kernels.jit import Floats
from tdserve.learning.model.arrays import State


class LarsTd(Solved):
    def solved(self, state: State, steps: int) -> Floats:
        if not steps:
            return self.theta(state)
        squares, eta = state["vectors"][SQUARES], self.task.settings.eta
        scales = np.sqrt(np.where(squares > 0, squares / steps, 1.0))
        a = total(state["sums"][A]) / steps / np.outer(scales, scales)
        b = state["vectors"][B] / steps / scales
        if isinstance(eta, float):
            theta = follow_path(a, b, 1 / scales, eta)
        else:
            noise = noise_level(state["totals"][REWARD_SQUARES], state["totals"], steps)
            theta = follow_path(a, b, np.ones(len(b)), noise_span(len(b)) * noise / math.sqrt(steps))
        return matrix.finite(theta / scales)


METHOD = Method(
    "lars-td", "The l1-penalised TD fixed point of all the data, by following its path", "Kolter, Ng 2009", LarsTd,
    {"eta": "auto"}, "O(k^2); O(k^3) a read", keeps_matrix=True,
)  # fmt: skip
